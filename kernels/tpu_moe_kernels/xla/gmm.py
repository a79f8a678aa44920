"""The grouped matmul and its weight gradient, as loops over the tiles that hold rows.

    for (group, first row) in tiles:
        out[tile] = activation(lhs[tile] @ w.matrix(group) for w in weights)

`jax.lax.ragged_dot` multiplies every row by every group's matrix on CPUs and GPUs. Here a tile starts
at its group's first row, so the work follows the rows, and an empty group's weights are never read.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.manual_axes import vary_like
from tpu_moe_kernels.interface.operands import Epilogue, Product, Rows, values_of
from tpu_moe_kernels.interface.rows import FP8, dequantize_rows, quantize_rows
from tpu_moe_kernels.interface.weight import Transposed, Weight, Weights

MAX_TILE_ROWS = 256


def choose_tile_rows(rows: int, groups: int) -> int:
    """Enough for nearly every group under even routing, as each further tile reads the weights again."""
    mean = rows / groups
    if mean <= 0.25:
        return 1
    return min(rows, MAX_TILE_ROWS, 8 * math.ceil((mean + 2 * math.sqrt(mean)) / 8))


def gmm(
    lhs: Rows,
    weights: Weights,
    group_sizes: Array,
    epilogue: Epilogue,
    first_row: Array | None,
    *,
    tile_rows: int,
) -> Product:
    rows = len(values_of(lhs))
    group_ends = jnp.cumsum(group_sizes, dtype=jnp.int32) + (0 if first_row is None else first_row)
    tiles_in_group = -(-group_sizes // tile_rows)
    tile_ends = jnp.cumsum(tiles_in_group, dtype=jnp.int32)

    def compute(group: Array | int, start: Array | int) -> Product:
        tile, own = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, tile_rows), (lhs, epilogue))
        products = [_product(dequantize_rows(tile), weight, group, own.row_scale) for weight in weights]
        if own.addends is not None:
            products = [product + addend for product, addend in zip(products, own.addends, strict=True)]
        result = products[0] if own.activation is None else own.activation(*products)
        is_fp8 = jnp.dtype(own.out_dtype) == FP8
        out = quantize_rows(result, own.out_block) if is_fp8 else result.astype(own.out_dtype)
        if own.saved_dtype is None:
            return Product(out)
        return Product(out, tuple(product.astype(own.saved_dtype) for product in products))

    def visit(tile: Array, out: Product) -> Product:
        group = jnp.sum(tile_ends <= tile, dtype=jnp.int32)
        tiles_before = tile - (tile_ends[group] - tiles_in_group[group])
        first = group_ends[group] - group_sizes[group] + tiles_before * tile_rows
        # A tile that would pass the end moves back, and must keep the earlier rows that it then covers.
        # Rows past the group's end need no care: later tiles overwrite them.
        start = jnp.minimum(first, rows - tile_rows)
        is_new = (start + jnp.arange(tile_rows, dtype=jnp.int32) >= first)[:, None]

        def store(whole: Array, new: Array) -> Array:
            old = lax.dynamic_slice_in_dim(whole, start, tile_rows)
            return lax.dynamic_update_slice_in_dim(whole, jnp.where(is_new, new, old), start, axis=0)

        return jax.tree.map(store, out, compute(group, start))

    out = jax.tree.map(
        lambda a: jnp.zeros((rows, a.shape[1]), a.dtype), jax.eval_shape(lambda: compute(0, 0))
    )
    out = vary_like(out, (lhs, weights, group_ends, epilogue))
    return lax.fori_loop(jnp.int32(0), tile_ends[-1], visit, out)


def weight_gradient(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    *,
    tile_rows: int,
    out_dtype: DTypeLike,
    first_row: Array | None,
    parts: int,
) -> tuple[Array, ...]:
    group_ends = jnp.cumsum(group_sizes, dtype=jnp.int32) + (0 if first_row is None else first_row)
    zeros = vary_like(jnp.zeros((lhs.shape[1], rhs.shape[1]), jnp.float32), (lhs, rhs, group_ends))

    def group_sum(size_and_end: tuple[Array, Array]) -> tuple[Array, ...]:
        size, end = size_and_end

        def add_tile(tile: Array, total: Array) -> Array:
            first = end - size + tile * tile_rows
            start = jnp.minimum(first, len(lhs) - tile_rows)
            row = start + jnp.arange(tile_rows, dtype=jnp.int32)[:, None]
            left, right = (
                jnp.where((row >= first) & (row < end), lax.dynamic_slice_in_dim(side, start, tile_rows), 0)
                for side in (lhs, rhs)
            )
            return total + _dot(left.T, right)

        total = lax.fori_loop(jnp.int32(0), -(-size // tile_rows), add_tile, zeros)
        return tuple(jnp.split(total.astype(out_dtype), parts, axis=1))

    return lax.map(group_sum, (group_sizes, group_ends))


def _product(tile: Array, weight: Weight | Transposed, group: Array | int, row_scale: Array | None) -> Array:
    """`row_scale * (tile @ weight.matrix(group)) + weight.bias(group)` in float32."""
    if isinstance(weight, Transposed):
        pairs = zip(jnp.split(tile, len(weight.parts), axis=1), weight.parts, strict=True)
        terms = (_times(columns, _of_group(part, group), transposed=True) for columns, part in pairs)
        product, bias = functools.reduce(jnp.add, terms), None
    else:
        own = _of_group(weight, group)
        product, bias = _times(tile, own), None if own.bias is None else own.bias[own.columns]
    if row_scale is not None:
        product *= row_scale[:, None]
    return product if bias is None else product + bias.astype(jnp.float32)


def _of_group(weight: Weight, group: Array | int) -> Weight:
    expert = group if weight.first_expert is None else group + weight.first_expert
    # XLA widens narrow types before it slices them. Without the barrier it moves that step out of the
    # loop, and so copies every expert's weights.
    weight, expert = lax.optimization_barrier((weight.replace(first_expert=None), expert))
    return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, expert, keepdims=False), weight)


def _times(tile: Array, weight: Weight, *, transposed: bool = False) -> Array:
    matrix, factor = weight.decoded(-1 if transposed else -2)
    product = _dot(tile, matrix.T if transposed else matrix)
    return product if factor is None else product * factor.ravel()


def _dot(lhs: Array, rhs: Array) -> Array:
    # By default, accelerators round the operands to bfloat16 or to TensorFloat-32.
    precision = lax.Precision.DEFAULT if lhs.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    return jnp.dot(lhs, rhs, precision=precision, preferred_element_type=jnp.float32)
