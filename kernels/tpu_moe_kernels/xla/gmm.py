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

from tpu_moe_kernels.operands import Activation, Rows, Transposed, Weight, Weights
from tpu_moe_kernels.xla.formats import FP8, decode, dequantize_rows, quantize_rows
from tpu_moe_kernels.xla.manual_axes import vary_like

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
    *,
    tile_rows: int,
    out_dtype: DTypeLike,
    first_row: Array | None,
    row_scale: Array | None,
    activation: Activation | None,
) -> Rows:
    rows = len(jax.tree.leaves(lhs)[0])
    group_ends = jnp.cumsum(group_sizes, dtype=jnp.int32) + (0 if first_row is None else first_row)
    tiles_in_group = -(-group_sizes // tile_rows)
    tile_ends = jnp.cumsum(tiles_in_group, dtype=jnp.int32)

    def compute(group: Array | int, start: Array | int) -> Rows:
        tile, scale = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, tile_rows), (lhs, row_scale))
        products = [_product(dequantize_rows(tile), weight, group, scale) for weight in weights]
        result = products[0] if activation is None else activation(*products)
        return quantize_rows(result) if jnp.dtype(out_dtype) == FP8 else result.astype(out_dtype)

    def visit(tile: Array, out: Rows) -> Rows:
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
    out = vary_like(out, (lhs, weights, group_ends, row_scale))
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
        terms = (_dot(columns, _matrix_and_bias(part, group)[0].T) for columns, part in pairs)
        product, bias = functools.reduce(jnp.add, terms), None
    else:
        matrix, bias = _matrix_and_bias(weight, group)
        product = _dot(tile, matrix)
    if row_scale is not None:
        product *= row_scale[:, None]
    if bias is None:
        return product
    assert isinstance(weight, Weight)
    return product + bias[_columns(weight)].astype(jnp.float32)


def _columns(weight: Weight) -> slice:
    return slice(weight.first_column, weight.first_column + weight.width)


def _matrix_and_bias(weight: Weight, group: Array | int) -> tuple[Array, Array | None]:
    """The group's matrix, decoded, and the bias of all the array's columns."""
    expert = group if weight.first_expert is None else group + weight.first_expert
    # XLA widens narrow types before it slices them. Without the barrier it moves that step out of the
    # loop, and so copies every expert's weights.
    arrays = weight.values, weight.bias, weight.scale, weight.zero_point, weight.global_scale
    arrays, expert = lax.optimization_barrier((arrays, expert))
    matrix, bias, scale, zero_point, global_scale = jax.tree.map(
        lambda a: lax.dynamic_index_in_dim(a, expert, keepdims=False), arrays
    )
    if scale is not None:
        assert weight.block_shape is not None
        matrix = decode(matrix, scale, zero_point, global_scale, weight.block_shape)
    return matrix[:, _columns(weight)], bias


def _dot(lhs: Array, rhs: Array) -> Array:
    # By default, accelerators round the operands to bfloat16 or to TensorFloat-32.
    precision = lax.Precision.DEFAULT if lhs.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    return jnp.dot(lhs, rhs, precision=precision, preferred_element_type=jnp.float32)
