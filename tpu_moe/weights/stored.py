"""One stored matrix, and the one place that decides whether a back end needs a copy of it.

`Experts` stores a matrix as the user gave it, an array or `Quantized`, or else packed, as a `Weight`. Its
arrays start with `[E]`, or with `[layers, E]`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe import checks, mesh
from tpu_moe.pytree import exportable
from tpu_moe.weights import act_order
from tpu_moe.weights.quantized import Quantized, check_weight_shape
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.formats import FLOAT, Format
from tpu_moe_kernels.interface.rows import float16_factors
from tpu_moe_kernels.interface.weight import PLAIN, Layout, Weight

Matrix = Array | Quantized
Stored = Matrix | Weight
Tree = TypeVar("Tree")

exportable(Weight)


def checked(name: str, matrix: Any, bias_name: str, bias: Any) -> tuple[Matrix, Array | None]:
    if not isinstance(matrix, Quantized):
        matrix = checks.array(name, matrix)
        if matrix.dtype not in checks.FLOAT_DTYPES:
            raise TypeError(
                f"{name} has dtype {matrix.dtype}; use bfloat16, float16 or float32, "
                "or wrap quantised values in tpu_moe.Quantized(values, scale)"
            )
        check_weight_shape(name, matrix)
    if bias is not None:
        bias = checks.floats(bias_name, bias)
        expected = (*matrix.shape[:-2], matrix.shape[-1])
        checks.shape(bias_name, bias, expected, meaning=f"one value for each expert and column of {name}")
    return matrix, bias


def format_of(stored: Stored) -> Format:
    return stored.format if isinstance(stored, Quantized | Weight) else FLOAT


def values_of(stored: Stored) -> Array:
    return jax.tree.leaves(stored)[0]


def float_dtype(stored: Stored) -> Any:
    """The dtype that activations must have; None for a quantised matrix, which serves any."""
    return None if format_of(stored).is_quantized else values_of(stored).dtype


def has_act_order(stored: Stored) -> bool:
    return _is_unsorted(stored) or (isinstance(stored, Weight) and stored.row_order is not None)


def _is_unsorted(stored: Stored) -> bool:
    return isinstance(stored, Quantized) and stored.group_index is not None


def pick_layer(tree: Tree, layer: Array | None) -> Tree:
    return tree if layer is None else jax.tree.map(lambda a: a[layer], tree)


def as_weight(stored: Stored) -> Weight:
    """The same arrays, unless act-order rows must be sorted."""
    if isinstance(stored, Weight):
        return stored
    if not isinstance(stored, Quantized):
        return Weight(values=stored, depth=stored.shape[-2], width=stored.shape[-1])
    stored, row_order = act_order.sort_rows(stored) if _is_unsorted(stored) else (stored, None)
    return stored.as_weight().replace(row_order=row_order)


def _as_matrix(weight: Weight) -> Matrix:
    """A plain weight's own arrays. Act-order rows stay sorted."""
    return Quantized.from_weight(weight) if weight.format.is_quantized else weight.values


def unpack(stored: Stored) -> Matrix:
    """In the form that users give."""
    if not isinstance(stored, Weight):
        return stored
    matrix = _as_matrix(_in_layout(stored, PLAIN))
    return matrix if stored.row_order is None else act_order.unsort_rows((matrix, stored.row_order))  # type: ignore[arg-type]


@mesh.keeping_split
def take_columns(matrix: Matrix, columns: range) -> Matrix:
    """Of a matrix or of a bias."""
    cut = slice(columns.start, columns.stop, columns.step)
    return matrix.take_columns(cut) if isinstance(matrix, Quantized) else matrix[..., cut]


def _in_layout(weight: Weight, layout: Layout) -> Weight:
    if weight.layout == layout:
        return weight
    return mesh.on_own_rows(_Conversion(layout), weight, len(weight.leading))


@dataclass(frozen=True)
class _Conversion:
    layout: Layout

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, weight: Weight) -> Weight:
        converted = self.layout.pack(weight.layout.unpack(_merge_layers(weight, weight.leading)))
        return jax.tree.map(lambda a: a.reshape(*weight.leading, *a.shape[1:]), converted)


def _merge_layers(tree: Tree, leading: tuple[int, ...]) -> Tree:
    return tree if len(leading) == 1 else jax.tree.map(lambda a: lax.collapse(a, 0, 2), tree)


def _view(weight: Weight, columns: range) -> Weight:
    return weight.replace(first_column=columns.start, width=len(columns))


def _reads_in_place(backend: Backend, stored: Stored, parts: Sequence[range], transposed: bool) -> bool:
    if _is_unsorted(stored):
        return False
    weight = as_weight(stored)
    layouts = (backend.layout_for(_view(weight, part), transposed=transposed) for part in parts)
    return all(layout == weight.layout for layout in layouts)


def pack(backend: Backend, stored: Stored, parts: Sequence[range], transposed: bool = False) -> list[Stored]:
    """The matrix in the back end's layout; or each of `parts`, runs of its columns, if it must be cut.

    What the back end has no layout for stays plain.
    """
    if _reads_in_place(backend, stored, parts, transposed):
        return [stored]
    whole = _in_layout(as_weight(stored), PLAIN)
    pieces = [whole]
    if len(parts) > 1 and not _reads_in_place(backend, whole, parts, transposed):
        pieces = [
            as_weight(take_columns(_as_matrix(whole), part)).replace(row_order=whole.row_order)
            for part in parts
        ]
    if len(pieces) == len(parts):
        pieces = [_in_layout(w, backend.layout_for(w, transposed=transposed) or PLAIN) for w in pieces]
    return [_as_matrix(w) if w.layout == PLAIN and w.row_order is None else w for w in pieces]


def readable(
    backend: Backend,
    stored: Stored,
    bias: Array | None,
    layer: Array | None,
    dtype: DTypeLike,
    parts: Sequence[range] | None = None,
    *,
    transposed: bool = False,
) -> list[Weight]:
    """What a matmul with activations of `dtype` reads, for each of `parts`: in place if it can be."""
    parts = parts or [range(stored.shape[-1])]
    pieces = [stored]
    if is_copied := not _reads_in_place(backend, stored, parts, transposed):
        (stored, bias), layer = pick_layer((stored, bias), layer), None
        pieces = pack(backend, stored, parts, transposed)

    leading = stored.shape[:-2]
    if len(pieces) == 1:
        whole = _merge_layers(as_weight(pieces[0]).replace(bias=bias), leading)
        first_expert = None if layer is None else layer * leading[-1]
        weights = [_view(whole, part).replace(first_expert=first_expert) for part in parts]
    else:
        biases = [None if bias is None else take_columns(bias, part) for part in parts]
        weights = [as_weight(piece).replace(bias=own) for piece, own in zip(pieces, biases, strict=True)]

    if all(backend.layout_for(weight, transposed=transposed) is not None for weight in weights):
        if is_copied:
            backend.report("weight_copy", "the weights are converted on every call; call Experts.pack() once")
        return weights
    blocks = format_of(stored).block_shape[0]
    detail = f"blocks of {blocks} rows are decoded on every call; use a multiple of 8"
    backend.report(
        "weight_copy", f"the backward pass decodes the weights to {dtype}" if transposed else detail
    )
    return [_as_floats(backend, weight, dtype, transposed) for weight in weights]


def _as_floats(backend: Backend, weight: Weight, dtype: DTypeLike, transposed: bool) -> Weight:
    """A quantised weight decoded. A power of two that `dtype` could not hold goes to `output_scale`."""
    axis, output_scale = -1 if transposed else -2, None
    matrices, factor = _in_layout(weight, PLAIN).decoded(axis)
    assert factor is not None
    if dtype == jnp.float16:
        gain, inverse = float16_factors(jnp.abs(matrices).max(axis, keepdims=True))
        factor, output_scale = gain, (inverse * factor).squeeze(axis)
    elif not transposed:
        output_scale = jnp.broadcast_to(factor[:, 0], (len(matrices), matrices.shape[-1]))
        factor = jnp.float32(1)
    floats = as_weight((matrices * factor).astype(dtype))
    floats = _in_layout(floats, backend.layout_for(floats, transposed=transposed) or PLAIN)
    return floats.replace(bias=weight.bias, row_order=weight.row_order, output_scale=output_scale)


def gradient_like(stored: Any, gradient: Array, layer: Array | None) -> Any:
    """One layer's plain gradient of a float matrix or a bias in its stored form: packed, or in a stack."""
    like = _in_layout(as_weight(gradient), stored.layout) if isinstance(stored, Weight) else gradient
    if layer is None:
        return like

    def in_stack(array: Array) -> Array:
        zeros = jnp.zeros_like(array, shape=(stored.shape[0], *array.shape))
        return lax.dynamic_update_index_in_dim(zeros, array, layer, 0)

    return jax.tree.map(in_stack, like)


def nbytes(tree: Any) -> int:
    """With 4-bit values at half a byte."""
    return sum(math.ceil(a.size * jax.dtypes.itemsize_bits(a.dtype) / 8) for a in jax.tree.leaves(tree))
