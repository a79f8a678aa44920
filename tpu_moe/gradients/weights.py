"""A `Projection` in the backward pass: reading it transposed, and the gradients of its matrix and bias."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe import float16
from tpu_moe.gradients.sums import part_dtype
from tpu_moe.projection import Projection, pick_layer
from tpu_moe.quantization import Quantized
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import Gathered, Transposed, Weight


def wants_matrix(wanted: Projection) -> bool:
    matrix = wanted.matrix
    return any(
        jax.tree.leaves(dataclasses.replace(matrix, bias=None) if isinstance(matrix, Weight) else matrix)
    )


def wants_bias(wanted: Projection) -> bool:
    return bool(wanted.matrix.bias if isinstance(wanted.matrix, Weight) else wanted.bias)


def check_frozen(name: str, projections: Sequence[Projection], wanted: Sequence[Projection]) -> None:
    if any(
        p.float_dtype is None and wants_matrix(flags) for p, flags in zip(projections, wanted, strict=True)
    ):
        raise NotImplementedError(
            f"the gradient of {name} was asked for, but a quantised weight has none; "
            f"pass {name} through jax.lax.stop_gradient, or train {name}.dequantize()"
        )


def readable(
    backend: Backend, projection: Projection, layer: Array | None, dtype: DTypeLike, parts: int = 1
) -> list[Weight]:
    """The weights that a matmul reads, with their rows in the order of the input's columns."""
    if projection.has_act_order:
        backend.report("weight_copy", f"gradients decode act-order weights to {jnp.dtype(dtype)}")
        matrix, bias = pick_layer(projection, layer).plain()
        assert isinstance(matrix, Quantized)
        projection, layer = Projection(matrix.dequantize(dtype), bias), None
    return [operand.weight for operand in projection.operands(backend, layer, parts)]


def transposed(
    backend: Backend, projections: Sequence[Projection], layer: Array | None, dtype: DTypeLike
) -> Transposed:
    return Transposed(tuple(weight for p in projections for weight in readable(backend, p, layer, dtype)))


@dataclasses.dataclass(frozen=True)
class Groups:
    """The rows that each expert's gradient sums over, and the dtype in which they are multiplied."""

    backend: Backend
    dtype: DTypeLike
    sizes: Array
    first_row: Array | None = None

    def gradients(
        self,
        projections: Sequence[Projection],
        wanted: Sequence[Projection],
        layer: Array | None,
        *,
        for_matrix: tuple[Array | Gathered, Array | Gathered],
        for_bias: tuple[Array, Array | Gathered],
    ) -> tuple[Projection, ...]:
        """From the two sides of each product. The projections' columns lie side by side on the right."""
        parts = len(projections)
        matrices: Sequence[Array | None] = [None] * parts
        biases: Sequence[Array | None] = [None] * parts
        if any(map(wants_matrix, wanted)):
            matrices = self._sum(*for_matrix, part_dtype(wanted, self.dtype), parts)
        if any(map(wants_bias, wanted)):
            biases = [bias[:, 0] for bias in self._sum(*for_bias, jnp.float32, parts)]
        return tuple(
            _as_stored(*arguments, layer)
            for arguments in zip(projections, wanted, matrices, biases, strict=True)
        )

    def _sum(
        self, lhs: Array | Gathered, rhs: Array | Gathered, out_dtype: DTypeLike, parts: int
    ) -> list[Array]:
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


def _as_stored(
    projection: Projection, wanted: Projection, matrix: Array | None, bias: Array | None, layer: Array | None
) -> Projection:
    """One layer's plain gradients in the projection's own form, which may be packed, or a stack."""
    leaves, structure = jax.tree.flatten(projection)
    chosen = {
        i: leaves[i].astype(part_dtype(flag, leaves[i].dtype))
        for i, flag in enumerate(jax.tree.leaves(wanted))
        if flag
    }
    given = {
        i: a for i, (a, wants) in enumerate([(matrix, wants_matrix), (bias, wants_bias)]) if wants(wanted)
    }

    def plain(chosen: dict[int, Array]) -> dict[int, Any]:
        whole = jax.tree.unflatten(structure, [chosen.get(i, leaf) for i, leaf in enumerate(leaves)])
        return {i: part for i, part in enumerate(pick_layer(whole, layer).plain()) if i in given}

    if chosen:
        arrays, pull_back = jax.vjp(plain, chosen)
        (chosen,) = pull_back(
            jax.tree.map(lambda gradient, array: gradient.astype(array.dtype), given, arrays)
        )
    return jax.tree.unflatten(structure, [chosen.get(i) for i in range(len(leaves))])
