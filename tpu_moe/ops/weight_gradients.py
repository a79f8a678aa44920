"""The gradients of grouped matrices and their biases, for the layer and for `gmm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe.ops import float16
from tpu_moe.weights.stored import Stored, format_of, gradient_like
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.operands import Gathered

Side = Array | Gathered


def check_frozen(name: str, matrices: Sequence[Stored], wanted: Sequence[Any]) -> None:
    if any(format_of(m).is_quantized and jax.tree.leaves(w) for m, w in zip(matrices, wanted, strict=True)):
        raise NotImplementedError(
            f"the gradient of {name} was asked for, but a quantised weight has none; "
            f"pass {name} through jax.lax.stop_gradient, or train {name}.dequantize()"
        )


@dataclass(frozen=True)
class Groups:
    """The rows that each expert's gradient sums over, and the dtype in which they are multiplied."""

    backend: Backend
    dtype: DTypeLike
    sizes: Array
    first_row: Array | None = None

    def gradients(
        self, matrices: Sequence[Stored], wanted: Sequence[Any], layer: Array | None, lhs: Side, rhs: Side
    ) -> list[Any]:
        """`lhs.T @ rhs`, in which the matrices' columns lie side by side. Those not `wanted` are None."""
        if not (types := jax.tree.leaves(wanted)):
            return [None] * len(matrices)
        sums = self._sum(lhs, rhs, max((t.dtype for t in types), key=lambda t: t.itemsize), len(matrices))
        return _as_stored(matrices, wanted, sums, layer)

    def bias_gradients(
        self, biases: Sequence[Any], wanted: Sequence[Any], layer: Array | None, factors: Array, rhs: Side
    ) -> list[Any]:
        """As `gradients`: the sums of rhs's rows, times `factors[rows, 1]`."""
        if not jax.tree.leaves(wanted):
            return [None] * len(biases)
        sums = self._sum(factors, rhs, jnp.float32, len(biases))
        return _as_stored(biases, wanted, [total[:, 0] for total in sums], layer)

    def _sum(self, lhs: Side, rhs: Side, out_dtype: DTypeLike, parts: int) -> list[Array]:
        sides, factors = [lhs, rhs], []
        for position, side in enumerate(sides):
            if isinstance(side, Gathered) or side.dtype == self.dtype:
                continue
            if self.dtype == jnp.float16:
                # A sum over rows cannot undo a scale for each.
                start = 0 if self.first_row is None else self.first_row
                sides[position], factor = float16.narrow_together(
                    side, start, self.sizes.sum(dtype=jnp.int32)
                )
                factors.append(factor)
            else:
                sides[position] = side.astype(self.dtype)
        sum_dtype = jnp.float32 if factors else out_dtype
        lhs, rhs = sides
        sums = self.backend.weight_gradient(
            lhs, rhs, self.sizes, out_dtype=sum_dtype, first_row=self.first_row, parts=parts
        )
        for factor in factors:
            sums = tuple(total * factor for total in sums)
        return [total.astype(out_dtype) for total in sums]


def _as_stored(parts: Sequence[Any], wanted: Sequence[Any], sums: Sequence[Array], layer: Any) -> list[Any]:
    triples = zip(parts, wanted, sums, strict=True)
    return [gradient_like(part, total, layer) if jax.tree.leaves(w) else None for part, w, total in triples]
