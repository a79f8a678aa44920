"""Cuts one device's shard out of `Experts`, in any weight format.

A tensor shard is a run of gate and up's columns, and the same run of down's rows. Runs start on the
boundaries of scale blocks, so no block straddles two shards, and the last ones may pass the end.
There gate and up repeat their last column, which is finite under any activation and leaves fp8 scales
as they were, and down is zero.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tpu_moe.experts import Experts
from tpu_moe.projection import Matrix, Projection
from tpu_moe.pytree import updated
from tpu_moe.quantization import Quantized

ROWS, COLUMNS = -2, -1


def expert_dimension(experts: Experts) -> int:
    return len(experts.output.leading) - 1


def map_weights(experts: Experts, function: Any) -> Experts:
    """Applies `function` to each array that has an expert axis."""
    *inputs, output = jax.tree.map(function, experts.projections)
    return updated(experts, inputs=tuple(inputs), output=output)


@functools.partial(jax.jit, static_argnames="count")
def take_experts(experts: Experts, first: Array | int, count: int) -> Experts:
    """`count` experts from `first`. Past the end they repeat the last, and no token is sent to them."""
    ids = first + jnp.arange(count)
    return map_weights(experts, lambda a: jnp.take(a, ids, expert_dimension(experts), mode="clip"))


def plain_projections(experts: Experts) -> list[Projection]:
    """Gate (if any), up and down of every layer, unpacked."""
    experts = updated(experts, layer_index=None)
    pairs = (
        (experts.gate, experts.gate_bias),
        (experts.up, experts.up_bias),
        (experts.down, experts.down_bias),
    )
    return [Projection(matrix, bias) for matrix, bias in pairs if matrix is not None]


def scale_block(experts: Experts) -> int:
    """The shortest run along I that holds whole scale blocks, other than those that span all of I."""
    *inputs, output = jax.eval_shape(plain_projections, experts)
    sides = [(projection.matrix, COLUMNS) for projection in inputs] + [(output.matrix, ROWS)]
    return math.lcm(
        *(m.block_shape[side] for m, side in sides if isinstance(m, Quantized) and m.scale.shape[side] > 1)
    )


@functools.partial(jax.jit, static_argnames=("width", "block"))
def take_columns(
    experts: Experts, first: Array | int, keeps_bias: Array | bool, *, width: int, block: int
) -> tuple[Experts, Array]:
    """The tensor shard of `width` columns from `first`, both multiples of `block`; and whether it is exact.

    It is exact unless a zero point, outside the range of its values, leaves no value that means zero.
    """
    *inputs, output = plain_projections(experts)
    down = output.matrix
    if isinstance(down, Quantized) and down.group_index is not None:
        # A run of act-order rows would touch every group. Sort them, and gate and up's columns with them.
        down, order = down.sort_rows()
        inputs = [_permute_columns(projection, order) for projection in inputs]

    def cut(array: Any, side: int) -> Any:
        return None if array is None else _take_run(array, side, first, width, block)

    inputs = [Projection(cut(p.matrix, COLUMNS), cut(p.bias, COLUMNS)) for p in inputs]
    down, is_exact = _zero_rows_from(cut(down, ROWS), experts.intermediate_size - first)
    output = Projection(down, bias_once(output.bias, keeps_bias))
    return updated(experts, inputs=tuple(inputs), output=output, fused=False), is_exact


def bias_once(bias: Array | None, keeps_bias: Array | bool) -> Array | None:
    """Tensor shards' results are summed, so only one of them may add down's bias."""
    return None if bias is None else jnp.where(keeps_bias, bias, 0)


def freeze_padding(shard: Experts, real_rows: Array | None, keeps_bias: Array) -> Experts:
    """The same tensor shard, whose zeros in down get no gradient: training would make them count.

    They are the rows from `real_rows` (None if no shard has any), and the bias in all shards but one.
    """

    def freeze(path: tuple[Any, ...], array: Array) -> Array:
        if path[-1].name == "bias":
            return _gradient_where(keeps_bias, array)
        if real_rows is None or shard.output.float_dtype is None:
            return array
        return _gradient_where(jnp.arange(array.shape[ROWS])[:, None] < real_rows, array)

    return updated(shard, output=jax.tree_util.tree_map_with_path(freeze, shard.output))


@jax.custom_jvp
def _gradient_where(mask: Array, array: Array) -> Array:
    return array


_gradient_where.defjvp(lambda primals, tangents: (primals[1], jnp.where(primals[0], tangents[1], 0)))


def _take_run(matrix: Matrix, side: int, first: Array | int, width: int, block: int) -> Matrix:
    if not isinstance(matrix, Quantized):
        return jnp.take(matrix, first + jnp.arange(width), side, mode="clip")
    size = matrix.block_shape[side]
    if block % size:
        if matrix.scale.shape[side] > 1:
            raise ValueError(
                f"column_block is {block}, but the weights have scale blocks of {matrix.block_shape}; "
                f"pass a multiple of {size}"
            )
        size = width
    blocks = first // size + jnp.arange(width // size)
    scale, zero_point = jax.tree.map(
        lambda a: jnp.take(a, blocks, side, mode="clip"), (matrix.scale, matrix.zero_point)
    )
    return updated(
        matrix,
        values=_take_run(matrix.values, side, first, width, block),
        scale=scale,
        zero_point=zero_point,
        block_shape=(size, matrix.block_shape[1]) if side == ROWS else (matrix.block_shape[0], size),
    )


def _zero_rows_from(down: Matrix, end: Array | int) -> tuple[Matrix, Array]:
    row = jnp.arange(down.shape[ROWS])[:, None]
    if not isinstance(down, Quantized):
        return jnp.where(row < end, down, 0), jnp.asarray(True)
    if down.zero_point is None:
        values = jnp.where(row < end, down.values, jnp.zeros((), down.values.dtype))
        return updated(down, values=values), jnp.asarray(True)

    rows, columns = down.block_shape
    first_row = row[::rows]
    zero_point = jnp.where(first_row < end, down.zero_point, jnp.zeros((), down.zero_point.dtype))
    zero = zero_point.astype(down.values.dtype)
    is_exact = (first_row + rows <= end) | (zero.astype(jnp.int32) == zero_point.astype(jnp.int32))
    zero = zero.repeat(rows, ROWS).repeat(columns, COLUMNS)[..., : down.shape[COLUMNS]]
    # A traced caller cannot raise, and a wrong weight must not pass for right.
    scale = jnp.where(is_exact, down.scale, jnp.full((), jnp.nan, down.scale.dtype))
    values = jnp.where(row < end, down.values, zero)
    return updated(down, values=values, scale=scale, zero_point=zero_point), is_exact.all()


def _permute_columns(projection: Projection, order: Array) -> Projection:
    def take(array: Array, columns: Array) -> Array:
        return jnp.take_along_axis(array, columns[..., None, :], COLUMNS, mode="clip")

    matrix, bias = projection.plain()
    if bias is not None:
        bias = jnp.take_along_axis(bias, order, COLUMNS, mode="clip")
    if not isinstance(matrix, Quantized):
        return Projection(take(matrix, order), bias)
    rows, columns = matrix.block_shape
    scale, zero_point = jax.tree.map(lambda a: take(a, order // columns), (matrix.scale, matrix.zero_point))
    values = take(matrix.values, order)
    return Projection(
        updated(matrix, values=values, scale=scale, zero_point=zero_point, block_shape=(rows, 1)), bias
    )
