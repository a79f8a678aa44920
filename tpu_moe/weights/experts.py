"""`Experts`: the weights of one MoE layer, or of a stack of layers."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import activations, backends, checks, mesh
from tpu_moe.pytree import assemble, exportable, updated
from tpu_moe.weights import formats, stored
from tpu_moe.weights.quantized import BlockShape, Quantized
from tpu_moe.weights.stored import Matrix, Stored, float_dtype, format_of, pick_layer
from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.interface.operands import Activation
from tpu_moe_kernels.interface.weight import Weight

MATRICES = ("gate", "up", "gate_up", "down")
PARTS = (*MATRICES, *(f"{name}_bias" for name in MATRICES))
"""The names of the leaves, which users' checkpoints hold. Fused experts have `gate_up` for gate and up."""


@exportable
@jax.tree_util.register_pytree_with_keys_class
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

    Every array may have a leading layer axis too; see `layer`. With no array among the arguments, they are
    taken as they are, which builds a tree of `PartitionSpec`s or labels.
    """

    parts: dict[str, Any]  # for each of `PARTS`: a stored matrix, a bias or None
    layer_index: Array | None
    activation: str | Activation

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
        parts = {
            "gate": gate,
            "up": up,
            "down": down,
            "gate_bias": gate_bias,
            "up_bias": up_bias,
            "down_bias": down_bias,
        }
        if _has_arrays(parts):
            if gate is None and gate_bias is not None:
                raise ValueError("gate_bias is given but gate is None; pass a gate, or leave gate_bias out")
            named = _checked({name: name for name in ("up", "down") + ("gate",) * (gate is not None)}, parts)
            *leading, hidden, intermediate = shape = named["up"].shape
            if gate is not None:
                checks.shape("gate", named["gate"], shape, meaning="[E, H, I] like up")
            checks.shape(
                "down", named["down"], (*leading, intermediate, hidden), meaning="[E, I, H] to match up"
            )
        activations.resolve(activation, gated=gate is not None)
        vars(self).update(vars(Experts.of_parts(parts, activation)))

    @staticmethod
    def of_parts(parts: dict[str, Any], activation: str | Activation, layer_index: Any = None) -> "Experts":
        """With nothing checked."""
        parts = {name: parts.get(name) for name in PARTS}
        return assemble(Experts, parts=parts, layer_index=layer_index, activation=activation)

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
        parts = {"gate_up": w1, "down": w2, "gate_up_bias": w1_bias, "down_bias": w2_bias}
        activations.resolve(activation, gated=True)
        if not _has_arrays(parts):
            return Experts.of_parts(parts, activation)
        named = _checked({"gate_up": "w1", "down": "w2"}, parts)
        *leading, intermediate, hidden = named["w2"].shape
        checks.shape(
            "w1", named["w1"], (*leading, hidden, 2 * intermediate), meaning="[E, H, 2I] to match w2"
        )
        experts = Experts.of_parts(parts, activation)
        if not interleaved:
            return experts
        return experts._separated([range(first, 2 * intermediate, 2) for first in (0, 1)])

    @property
    def matrices(self) -> dict[str, Stored]:
        """As they are stored, with down last."""
        return {name: self.parts[name] for name in MATRICES if self.parts[name] is not None}

    @property
    def leading(self) -> tuple[int, ...]:
        """`(E,)` or `(layers, E)`."""
        return self.parts["down"].shape[:-2]

    @property
    def num_experts(self) -> int:
        return self.leading[-1]

    @property
    def hidden_size(self) -> int:
        return self.parts["down"].shape[-1]

    @property
    def intermediate_size(self) -> int:
        return self.parts["down"].shape[-2]

    @property
    def num_layers(self) -> int | None:
        """The length of the leading layer axis, if there is one."""
        return self.leading[0] if len(self.leading) == 2 else None

    @property
    def fused(self) -> bool:
        return self.parts["gate_up"] is not None

    @property
    def gated(self) -> bool:
        return self.fused or self.parts["gate"] is not None

    @property
    def is_quantized(self) -> bool:
        """Whether any of the matrices is."""
        return any(format_of(matrix).is_quantized for matrix in self.matrices.values())

    @property
    def dtype(self) -> Any:
        """The dtype of the float weights, which x must have too. None if all are quantised."""
        return next((t for t in map(float_dtype, self.matrices.values()) if t is not None), None)

    @property
    def nbytes(self) -> int:
        """The size of the arrays, with 4-bit values at half a byte."""
        return stored.nbytes(self.parts)

    @property
    def gate(self) -> Matrix | None:
        return self._plain("gate")

    @property
    def up(self) -> Matrix:
        return self._plain("up")

    @property
    def down(self) -> Matrix:
        return self._plain("down")

    @property
    def gate_bias(self) -> Array | None:
        return self._plain("gate_bias")

    @property
    def up_bias(self) -> Array | None:
        return self._plain("up_bias")

    @property
    def down_bias(self) -> Array | None:
        return self._plain("down_bias")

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

        NaN or infinity in a weight is an error. Under jit, it makes its block NaN.
        """
        if self.is_quantized:
            raise ValueError(
                "the experts are quantised already; call .dequantize() first to round them again"
            )
        floats = self.unpack()
        rounded = {
            name: formats.quantize(matrix, format, block_shape, zero_point=zero_point, name=name)  # type: ignore[arg-type]
            for name, matrix in floats.matrices.items()
        }
        return floats.with_parts(**rounded).pack()

    def dequantize(self, dtype: DTypeLike | None = None) -> "Experts":
        """Float experts, by default in the dtype that they were quantised from, or else in float32."""
        if dtype is None:
            sources = (format_of(matrix).rounded_from for matrix in self.matrices.values())
            dtype = next(known for known in (self.dtype, *sources, jnp.float32) if known is not None)
        plain = self._map_matrices(stored.unpack)
        return plain._map_matrices(lambda m: m.dequantize(dtype) if isinstance(m, Quantized) else m).astype(
            dtype
        )

    def astype(self, dtype: DTypeLike) -> "Experts":
        """With the float weights in `dtype`. Quantised weights and biases stay as they are."""
        dtype = checks.dtype_in("dtype", dtype, checks.FLOAT_DTYPES)
        return self._map_matrices(
            lambda m: (
                m
                if format_of(m).is_quantized or float_dtype(m) == dtype
                else jax.tree.map(lambda a: a.astype(dtype), m)
            )
        )

    def pack(self, backend: str | None = None) -> "Experts":
        """In the layout that the back end reads with no copy. It works on any host.

        Packed experts still run on every other back end.
        """
        return self.packed_for(backends.choose_to_pack(backend, self.problem(), self))

    def packed_for(self, backend: Backend) -> "Experts":
        """`pack`, for a back end that is chosen already."""
        changes: dict[str, Any] = {}
        for name, matrix in self.matrices.items():
            pieces = stored.pack(backend, matrix, self._columns(name))
            if len(pieces) == 1:
                changes[name] = pieces[0]
            else:
                changes |= {"gate_up": None, "gate": pieces[0], "up": pieces[1]}
                changes |= self._halves("gate_up_bias", self._columns(name))
        return self.with_parts(**changes)

    def unpack(self) -> "Experts":
        """With plain gate, up and down, whose shapes depend on no device: the form to checkpoint."""
        return self._map_matrices(stored.unpack)._separated()

    def append(self, other: "Experts") -> "Experts":
        """These experts followed by `other`, packed. With `Routing.with_shared`, a shared expert as wide
        as the routed ones then runs inside the same matmuls. It copies the weights, so call it once.
        """
        checks.instance("other", other, Experts, "pass tpu_moe.Experts")
        first, second = (
            Experts.of_parts(pick_layer(e.parts, e.layer_index), e.activation).unpack() for e in (self, other)
        )
        axis = len(first.leading) - 1

        def form(experts: Experts) -> Any:
            arrays = [
                (path, a.dtype, a.shape[:axis], a.shape[axis + 1 :])
                for path, a in jax.tree.leaves_with_path(experts)
            ]
            return experts.activation, arrays, [format_of(m).block_shape for m in experts.matrices.values()]

        if form(first) != form(second):
            raise ValueError(
                f"other is {other}, which differs from {self} in width, format, biases or activation; "
                "pass it to fused_moe_gmm as shared= instead"
            )
        leaves, structure = jax.tree.flatten(first)
        pairs = zip(leaves, jax.tree.leaves(second), strict=True)
        return jax.tree.unflatten(structure, [_concatenate(pair, axis) for pair in pairs]).pack()

    def with_parts(self, **parts: Any) -> "Experts":
        return updated(self, parts=self.parts | parts)

    def problem(self, dtype: DTypeLike | None = None, shards: int = 1) -> Problem:
        """What their matmuls ask of a back end, on one of `shards` expert shards."""
        dtype = next(known for known in (dtype, self.dtype, jnp.bfloat16) if known is not None)
        matrices = tuple((format_of(matrix), matrix.shape[-2]) for matrix in self.matrices.values())
        return Problem(("gmm",), dtype, experts=-(-self.num_experts // shards), matrices=matrices)

    def check_arrays(self, name: str) -> None:
        """Repeats those of the constructor's checks that `jax.tree.map` easily gets around."""
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self)):
            raise TypeError(f"{name} is {self}; pass Experts whose leaves are arrays")
        leading = [matrix.shape[:-2] for matrix in self.matrices.values()]
        if len(set(leading)) > 1 or len(leading[0]) not in (1, 2):
            raise ValueError(f"{name} is {self}; every weight must start with the same [E] or [layers, E]")
        _check_one_dtype({f"{name}'s {part}": matrix for part, matrix in self.matrices.items()})
        for matrix in self.matrices.values():
            dtype = stored.values_of(matrix).dtype
            if format_of(matrix).is_quantized and dtype in checks.FLOAT_DTYPES:
                raise TypeError(
                    f"{name} has quantised values that were cast to {dtype}; "
                    f"cast with {name}.astype(dtype), which leaves them alone, and not with jax.tree.map"
                )

    def weights(self, backend: Backend, dtype: DTypeLike, *, transposed: bool = False) -> list[Weight]:
        """Gate (if any), up and down, as the back end's matmuls read them for activations of `dtype`."""
        return [
            weight
            for name, matrix in self.matrices.items()
            for weight in stored.readable(
                backend,
                matrix,
                None if transposed else self.parts[f"{name}_bias"],
                self.layer_index,
                dtype,
                self._columns(name),
                transposed=transposed,
            )
        ]

    def _columns(self, name: str) -> list[range]:
        """The runs of a stored matrix's columns that are one projection each. Fused halves may be padded."""
        width = self.parts[name].shape[-1]
        if name != "gate_up":
            return [range(width)]
        return [range(first, first + self.intermediate_size) for first in (0, width // 2)]

    def _plain(self, name: str) -> Any:
        if not self.fused or name.startswith("down"):
            return stored.unpack(pick_layer(self.parts[name], self.layer_index))
        half, _, bias = name.partition("_")
        whole = stored.unpack(pick_layer(self.parts["gate_up_bias" if bias else "gate_up"], self.layer_index))
        return None if whole is None else stored.take_columns(whole, self._columns("gate_up")[half == "up"])

    def _separated(self, columns: list[range] | None = None) -> "Experts":
        if not self.fused:
            return self
        columns = columns or self._columns("gate_up")
        return self.with_parts(**self._halves("gate_up", columns), **self._halves("gate_up_bias", columns))

    def _halves(self, name: str, columns: list[range]) -> dict[str, Any]:
        """The parts that replace a plain fused matrix or bias."""
        whole, halves = self.parts[name], (name.replace("gate_up", half) for half in ("gate", "up"))
        cut = (None if whole is None else stored.take_columns(whole, run) for run in columns)
        return {name: None, **dict(zip(halves, cut, strict=True))}

    def _map_matrices(self, function: Callable[[Any], Any]) -> "Experts":
        return self.with_parts(**{name: function(matrix) for name, matrix in self.matrices.items()})

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [*(self.parts[name] for name in PARTS), self.layer_index], (self.activation,)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = self.tree_flatten()
        return list(
            zip(map(jax.tree_util.GetAttrKey, (*PARTS, "layer_index")), children, strict=True)
        ), structure

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], children: Any) -> "Experts":
        *parts, layer_index = children
        return cls.of_parts(dict(zip(PARTS, parts, strict=True)), structure[0], layer_index)


_concatenate = mesh.keeping_split(jnp.concatenate)


def _has_arrays(parts: dict[str, Any]) -> bool:
    return any(isinstance(part, list) or hasattr(part, "shape") for part in parts.values())


def _checked(names: dict[str, str], parts: dict[str, Any]) -> dict[str, Matrix]:
    """Checks the `parts` in place. Returns the matrices by the `names` of their arguments."""
    for part, name in names.items():
        bias = f"{part}_bias"
        parts[part], parts[bias] = stored.checked(name, parts[part], f"{name}_bias", parts[bias])
    named = {names[part]: parts[part] for part in MATRICES if part in names}
    _check_one_dtype(named)
    return named


def _check_one_dtype(named: dict[str, Any]) -> None:
    dtypes = {name: dtype for name, matrix in named.items() if (dtype := float_dtype(matrix)) is not None}
    if len(set(dtypes.values())) > 1:
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"the weights differ in dtype ({found}); cast them to one")
