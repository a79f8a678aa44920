"""`Experts`: the weights of one MoE layer, or of a stack of layers."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import activations, backends, checks, quantization
from tpu_moe.projection import Matrix, Operand, Projection, pick_layer
from tpu_moe.pytree import assemble, checked_pytree, updated
from tpu_moe.quantization import BlockShape, Quantized
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import Activation, static


@checked_pytree
@dataclass(frozen=True, init=False, eq=False, repr=False)
class Experts:
    """E experts, each `activation(x @ gate + gate_bias, x @ up + up_bias) @ down + down_bias`. A pytree.

    Args:
        gate: `[E, H, I]`, or None for ungated experts.
        up: `[E, H, I]`.
        down: `[E, I, H]`. Any of the three may be `Quantized`.
        gate_bias, up_bias, down_bias: `[E, I]`, `[E, I]` and `[E, H]`.
        activation: A name from `tpu_moe.activations.NAMED`, or a hashable elementwise function:
            `f(gate)`, which is multiplied by up, or `f(gate, up)`.

    Every array may have a leading layer axis too; see `layer`.
    """

    inputs: tuple[Projection, ...]  # (gate, up), (up,), or the two side by side if `fused`
    output: Projection
    layer_index: Array | None
    fused: bool = static()
    activation: str | Activation = static()
    quantized_from: Any = static()  # the float dtype that `quantize` was given

    def __init__(
        self,
        gate: ArrayLike | Quantized | None,
        up: ArrayLike | Quantized,
        down: ArrayLike | Quantized,
        *,
        gate_bias: ArrayLike | None = None,
        up_bias: ArrayLike | None = None,
        down_bias: ArrayLike | None = None,
        activation: str | Activation = "silu",
    ) -> None:
        named = {"up": Projection.checked("up", up, "up_bias", up_bias)}
        *leading, hidden, intermediate = shape = _shape(named["up"])
        if gate is not None:
            named = {"gate": Projection.checked("gate", gate, "gate_bias", gate_bias)} | named
            checks.shape("gate", named["gate"].matrix, shape, meaning="[E, H, I] like up")
        elif gate_bias is not None:
            raise ValueError("gate_bias is given but gate is None; pass a gate, or leave gate_bias out")
        named["down"] = Projection.checked("down", down, "down_bias", down_bias)
        checks.shape(
            "down", named["down"].matrix, (*leading, intermediate, hidden), meaning="[E, I, H] to match up"
        )
        vars(self).update(_fields(named, activation, fused=False))

    @classmethod
    def from_fused(
        cls,
        w1: ArrayLike | Quantized,
        w2: ArrayLike | Quantized,
        *,
        w1_bias: ArrayLike | None = None,
        w2_bias: ArrayLike | None = None,
        interleaved: bool = False,
        activation: str | Activation = "silu",
    ) -> "Experts":
        """Experts from `w1[E, H, 2I]`, gate then up, which is read in place, and `w2[E, I, H]`.

        With `interleaved`, even columns are the gate and odd ones are up. They are separated here, so
        build such experts once, outside jit.
        """
        named = {
            "w1": Projection.checked("w1", w1, "w1_bias", w1_bias),
            "w2": Projection.checked("w2", w2, "w2_bias", w2_bias),
        }
        *leading, intermediate, hidden = _shape(named["w2"])
        checks.shape(
            "w1", named["w1"].matrix, (*leading, hidden, 2 * intermediate), meaning="[E, H, 2I] to match w2"
        )
        experts = assemble(cls, **_fields(named, activation, fused=True))
        if not interleaved:
            return experts
        halves = tuple(named["w1"].take_columns(slice(first, None, 2)) for first in (0, 1))
        return updated(experts, inputs=halves, fused=False)

    @property
    def num_experts(self) -> int:
        return self.output.leading[-1]

    @property
    def hidden_size(self) -> int:
        return self.output.width

    @property
    def intermediate_size(self) -> int:
        return self.output.depth

    @property
    def num_layers(self) -> int | None:
        """The length of the leading layer axis, if there is one."""
        return self.output.leading[0] if len(self.output.leading) == 2 else None

    @property
    def gated(self) -> bool:
        return self.fused or len(self.inputs) == 2

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (*self.inputs, self.output)

    @property
    def dtype(self) -> Any:
        """The dtype of the float weights, which x must have too. None if all are quantised."""
        return next((p.float_dtype for p in self.projections if p.float_dtype is not None), None)

    @property
    def nbytes(self) -> int:
        """The size of the arrays, with 4-bit values at half a byte."""
        return sum(
            -(-a.size * jax.dtypes.itemsize_bits(a.dtype) // 8) for a in jax.tree.leaves(self.projections)
        )

    @property
    def gate(self) -> Matrix | None:
        return self._plain(0)[0] if self.gated else None

    @property
    def up(self) -> Matrix:
        return self._plain(-2)[0]

    @property
    def down(self) -> Matrix:
        return self._plain(-1)[0]

    @property
    def gate_bias(self) -> Array | None:
        return self._plain(0)[1] if self.gated else None

    @property
    def up_bias(self) -> Array | None:
        return self._plain(-2)[1]

    @property
    def down_bias(self) -> Array | None:
        return self._plain(-1)[1]

    def __repr__(self) -> str:
        leaves = ", ".join(
            f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else repr(leaf)
            for leaf in jax.tree.leaves(self)
        )
        return f"Experts({leaves}, activation={self.activation!r})"

    def layer(self, index: ArrayLike) -> "Experts":
        """One layer of a stack. `index` may be traced, and kernels read the layer in place."""
        layers = self.num_layers
        if layers is None:
            raise ValueError(
                f"layer({index}) needs a layer axis; stack the weights as [layers, E, ...], or stack Experts "
                "with jax.tree.map(lambda *a: jnp.stack(a), *layers)"
            )
        if isinstance(index, numbers.Integral) and not -layers <= int(index) < layers:
            raise IndexError(f"index is {index}, but the stack has {layers} layers; pass 0 to {layers - 1}")
        index = checks.index("index", index)
        # As in JAX's own indexing, a traced index that is out of range is clamped.
        return updated(self, layer_index=jnp.where(index < 0, index + layers, index).clip(0, layers - 1))

    def quantize(
        self, format: str, block_shape: BlockShape | None = None, *, zero_point: bool = False
    ) -> "Experts":
        """The weights rounded to the nearest values of `format`, and packed for this device.

        Args:
            format: "fp8", "int8", "int4", "mxfp4" or "nvfp4".
            block_shape: The (input rows, output columns) that share a scale; None or -1 is a whole axis.
                The defaults are (128, 128), (None, 1), (128, 1), (32, 1) and (16, 1).
            zero_point: Whether the integer formats are asymmetric.
        """
        if any(projection.float_dtype is None for projection in self.projections):
            raise ValueError(
                "the experts are quantised already; call .dequantize() first to round them again"
            )
        experts = self._separated()._map_matrices(
            lambda matrix: quantization.quantize(matrix, format, block_shape, zero_point=zero_point)
        )
        return updated(experts, quantized_from=self.dtype).pack()

    def dequantize(self, dtype: DTypeLike | None = None) -> "Experts":
        """Float experts, by default in the dtype that they were quantised from, or else in float32."""
        if dtype is None:
            dtype = next(
                known for known in (self.dtype, self.quantized_from, jnp.float32) if known is not None
            )
        floats = self._map_matrices(lambda m: m.dequantize(dtype) if isinstance(m, Quantized) else m)
        return updated(floats, quantized_from=None).astype(dtype)

    def astype(self, dtype: DTypeLike) -> "Experts":
        """With the float weights in `dtype`. Quantised weights and biases stay as they are."""
        dtype = checks.dtype_in("dtype", dtype, checks.FLOAT_DTYPES)
        if all(p.float_dtype is None or p.float_dtype == dtype for p in self.projections):
            return self
        return self._map_matrices(lambda m: m if isinstance(m, Quantized) else m.astype(dtype))

    def pack(self, backend: str | None = None) -> "Experts":
        """In the layout that the back end reads with no copy. They still run on every other back end."""
        dtype = jnp.bfloat16 if self.dtype is None else self.dtype
        return self.packed_for(backends.choose(backend, ("gmm",), dtype, self).backend)

    def packed_for(self, backend: Backend) -> "Experts":
        """`pack`, for a back end that is chosen already."""
        inputs = tuple(part for p in self.inputs for part in p.pack(backend, 2 if self.fused else 1))
        (output,) = self.output.pack(backend)
        return updated(self, inputs=inputs, output=output, fused=self.fused and len(inputs) == 1)

    def append(self, other: "Experts") -> "Experts":
        """These experts followed by `other`, packed. With `Routing.with_shared`, a shared expert as wide
        as the routed ones then runs inside the same matmuls. It copies the weights, so call it once.
        """
        checks.instance("other", other, Experts, "pass tpu_moe.Experts")

        def plain(experts: Experts) -> Experts:
            *inputs, output = pick_layer(experts.projections, experts.layer_index)
            experts = updated(experts, inputs=tuple(inputs), output=output, layer_index=None)
            experts = experts._separated()._map_matrices(lambda matrix: matrix)
            return updated(experts, quantized_from=self.quantized_from)

        first, second = plain(self), plain(other)
        axis = len(first.output.leading) - 1

        def form(experts: Experts) -> Any:
            leaves = jax.tree.leaves(experts.projections)
            return jax.tree.structure(experts), [
                (a.dtype, a.shape[:axis], a.shape[axis + 1 :]) for a in leaves
            ]

        if form(first) != form(second):
            raise ValueError(
                f"other is {other}, which differs from {self} in width, format, biases or activation; "
                "pass it to fused_moe_gmm as shared= instead"
            )
        *inputs, output = jax.tree.map(
            lambda *a: jnp.concatenate(a, axis), first.projections, second.projections
        )
        return updated(first, inputs=tuple(inputs), output=output).pack()

    def check_arrays(self, name: str) -> None:
        """Repeats those of the constructor's checks that `jax.tree.map` easily gets around."""
        leading = [projection.leading for projection in self.projections]
        if len(set(leading)) > 1 or len(leading[0]) not in (1, 2):
            raise ValueError(f"{name} is {self}; every weight must start with the same [E] or [layers, E]")
        parts = ("w1", "w2") if self.fused else ("gate", "up", "down")[-len(self.projections) :]
        _check_one_dtype({f"{name}'s {part}": p for part, p in zip(parts, self.projections, strict=True)})
        for projection in self.projections:
            matrix = projection.matrix
            if isinstance(matrix, Quantized) and matrix.values.dtype not in quantization.VALUE_DTYPES:
                raise TypeError(
                    f"{name} has quantised values that were cast to {matrix.values.dtype}; "
                    f"cast with {name}.astype(dtype), which leaves them alone, and not with jax.tree.map"
                )

    def operands(self, backend: Backend) -> tuple[list[Operand], Activation, Operand]:
        """What the layer hands to a back end: gate and up, their activation, and down."""
        parts = 2 if self.fused else 1
        inputs = [operand for p in self.inputs for operand in p.operands(backend, self.layer_index, parts)]
        (output,) = self.output.operands(backend, self.layer_index)
        return inputs, activations.resolve(self.activation, gated=self.gated), output

    def _plain(self, position: int) -> tuple[Matrix, Array | None]:
        experts = self if position == -1 else self._separated()
        return pick_layer(experts.projections[position], self.layer_index).plain()

    def _separated(self) -> "Experts":
        if not self.fused:
            return self
        width = self.intermediate_size
        halves = tuple(self.inputs[0].take_columns(slice(first, first + width)) for first in (0, width))
        return updated(self, inputs=halves, fused=False)

    def _map_matrices(self, function: Callable[[Any], Matrix]) -> "Experts":
        plain = (projection.plain() for projection in self.projections)
        *inputs, output = (Projection(function(matrix), bias) for matrix, bias in plain)
        return updated(self, inputs=tuple(inputs), output=output)


def _shape(projection: Projection) -> tuple[int, ...]:
    return (*projection.leading, projection.depth, projection.width)


def _check_one_dtype(named: dict[str, Projection]) -> None:
    dtypes = {name: p.float_dtype for name, p in named.items() if p.float_dtype is not None}
    if len(set(dtypes.values())) > 1:
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"the weights differ in dtype ({found}); cast them to one")


def _fields(named: dict[str, Projection], activation: str | Activation, *, fused: bool) -> dict[str, Any]:
    """The fields of `Experts`, from the input projections followed by the output's."""
    _check_one_dtype(named)
    *inputs, output = named.values()
    activations.resolve(activation, gated=fused or len(inputs) == 2)
    return {
        "inputs": tuple(inputs),
        "output": output,
        "layer_index": None,
        "fused": fused,
        "activation": activation,
        "quantized_from": None,
    }
