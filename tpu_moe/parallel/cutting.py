"""Cuts one device's shard out of `Experts`, in any weight format, and joins the shards again.

A tensor shard is a run of gate and up's columns, and the same run of down's rows. Runs start on the
boundaries of scale blocks, so no block straddles two shards, and the last ones may pass the end.
There gate and up repeat their last column, which is finite under any activation and leaves fp8 scales
as they were, and down is zero.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe import mesh
from tpu_moe.weights import act_order
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.quantized import Quantized
from tpu_moe.weights.stored import Matrix, format_of
from tpu_moe_kernels.interface.formats import BlockShape

ROWS, COLUMNS = -2, -1


@dataclass(frozen=True, kw_only=True)
class Cut:
    """How experts are divided. Shards are equal, so the last ones may hold padding."""

    num_experts: int
    intermediate_size: int
    expert_shards: int
    tensor_shards: int
    block: int = 1  # tensor shards are a multiple of this wide
    block_shapes: tuple[BlockShape, ...] = ()  # of the whole matrices, which tensor shards may have split

    @property
    def shard_experts(self) -> int:
        return -(-self.num_experts // self.expert_shards)

    @property
    def shard_width(self) -> int:
        if self.tensor_shards == 1:
            return self.intermediate_size
        return -(-self.intermediate_size // (self.tensor_shards * self.block)) * self.block


def expert_dimension(experts: Experts) -> int:
    return len(experts.leading) - 1


def side_of(part: str) -> int | None:
    """The axis of a part of `Experts` that runs along I."""
    return {"down": ROWS, "down_bias": None}.get(part, COLUMNS)


@functools.partial(jax.jit, static_argnames="count")
def take_experts(experts: Experts, first: Array | int, count: int) -> Experts:
    """`count` experts from `first`. Past the end they repeat the last, and no token is sent to them."""
    ids = first + jnp.arange(count)
    dimension = expert_dimension(experts)
    return experts.with_parts(
        **jax.tree.map(lambda a: jnp.take(a, ids, dimension, mode="clip"), experts.parts)
    )


def holding_blocks(cut: Cut, experts: Experts) -> Cut:
    """With tensor shards that hold whole scale blocks, other than those that span all of I."""
    if cut.tensor_shards == 1:
        return cut
    matrices = jax.eval_shape(Experts.unpack, experts).matrices
    sides = [(m, side_of(name)) for name, m in matrices.items() if isinstance(m, Quantized)]
    blocks = (m.block_shape[side] for m, side in sides if m.scale.shape[side] > 1)  # type: ignore[index]
    block_shapes = tuple(format_of(matrix).block_shape for matrix in matrices.values())
    return dataclasses.replace(cut, block=math.lcm(cut.block, *blocks), block_shapes=block_shapes)


class TensorShard(NamedTuple):
    experts: Experts
    column_order: Array | None  # `[E, I]`: where each of the I columns came from, if act-order moved them
    is_exact: Array  # False if a zero point, outside the range of its values, leaves none that means zero


@functools.partial(jax.jit, static_argnames=("width", "block"))
def take_columns(
    experts: Experts, first: Array | int, keeps_bias: Array | bool, *, width: int, block: int
) -> TensorShard:
    """The `width` columns from `first`, both multiples of `block`."""
    parts, order = dict(experts.unpack().parts), None
    if isinstance(parts["down"], Quantized) and parts["down"].group_index is not None:
        # A run of act-order rows would touch every group. Sort them, and gate and up's columns with them.
        parts["down"], order = act_order.sort_rows(parts["down"])
        parts = _permute_columns(parts, order)

    for name, part in parts.items():
        if part is not None and (side := side_of(name)) is not None:
            parts[name] = _take_run(part, side, first, width, block)
    parts["down"], is_exact = _zero_rows_from(parts["down"], experts.intermediate_size - first)
    parts["down_bias"] = bias_once(parts["down_bias"], keeps_bias)
    return TensorShard(experts.with_parts(**parts), order, is_exact)


@mesh.keeping_split
@functools.partial(jax.jit, static_argnums=1)
def join(arguments: tuple[Experts, Array | None], cut: Cut) -> Experts:
    """The whole experts, from plain shards that follow one another along the expert axis."""
    shards, order = arguments
    dimension = expert_dimension(shards)

    def whole(array: Array, side: int | None = None) -> Array:
        """The tensor shards in a row along `side`, or else the first of them."""
        grid = cut.expert_shards, cut.tensor_shards, cut.shard_experts
        array = array.reshape(*array.shape[:dimension], *grid, *array.shape[dimension + 1 :])
        if side is None:
            array = lax.index_in_dim(array, 0, dimension + 1, keepdims=False)
        else:
            array = jnp.moveaxis(array, dimension + 1, side - 1)
            array = lax.collapse(array, array.ndim + side - 1, array.ndim + side + 1)
        return lax.slice_in_dim(
            lax.collapse(array, dimension, dimension + 2), 0, cut.num_experts, axis=dimension
        )

    def joined(part: Any, side: int | None) -> Any:
        if not isinstance(part, Quantized):
            array = whole(part, side)
            return array if side is None else lax.slice_in_dim(array, 0, cut.intermediate_size, axis=side)
        blocks = jax.tree.map(lambda a: whole(a, side), {"scale": part.scale, "zero_point": part.zero_point})
        others = jax.tree.map(whole, {"group_index": part.group_index, "global_scale": part.global_scale})
        return part.replace(values=joined(part.values, side), **blocks, **others)

    parts = {name: joined(part, side_of(name)) for name, part in shards.parts.items() if part is not None}
    if order is not None:
        parts = _permute_columns(parts, act_order.inverse(order := whole(order)))
    for name, block_shape in zip(shards.matrices, cut.block_shapes, strict=False):
        if isinstance(parts[name], Quantized):
            parts[name] = parts[name].with_blocks(block_shape)
    if order is not None:
        parts["down"] = act_order.unsort_rows((parts["down"], order))
    return shards.with_parts(**parts)


def bias_once(bias: Array | None, keeps_bias: Array | bool) -> Array | None:
    """Tensor shards' results are summed, so only one of them may add down's bias."""
    return None if bias is None else jnp.where(keeps_bias, bias, 0)


def freeze_padding(shard: Experts, real_rows: Array | None, keeps_bias: Array) -> Experts:
    """The same tensor shard, whose zeros in down get no gradient: training would make them count.

    They are the rows from `real_rows` (None if no shard has any), and the bias in all shards but one.
    """
    down, bias = shard.parts["down"], shard.parts["down_bias"]
    if real_rows is not None and not format_of(down).is_quantized:
        down = jax.tree.map(
            lambda a: _gradient_where(jnp.arange(a.shape[ROWS])[:, None] < real_rows, a), down
        )
    return shard.with_parts(down=down, down_bias=None if bias is None else _gradient_where(keeps_bias, bias))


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
    return matrix.replace(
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
        return down.replace(values=values), jnp.asarray(True)

    rows, columns = down.block_shape
    first_row = row[::rows]
    zero_point = jnp.where(first_row < end, down.zero_point, jnp.zeros((), down.zero_point.dtype))
    zero = zero_point.astype(down.values.dtype)
    is_exact = (first_row + rows <= end) | (zero.astype(jnp.int32) == zero_point.astype(jnp.int32))
    zero = zero.repeat(rows, ROWS).repeat(columns, COLUMNS)[..., : down.shape[COLUMNS]]
    # A traced caller cannot raise, and a wrong weight must not pass for right.
    scale = jnp.where(is_exact, down.scale, jnp.full((), jnp.nan, down.scale.dtype))
    values = jnp.where(row < end, down.values, zero)
    return down.replace(values=values, scale=scale, zero_point=zero_point), is_exact.all()


def _permute_columns(parts: dict[str, Any], order: Array) -> dict[str, Any]:
    """With column i of gate and up, and of their biases, taken from `order[e, i]`."""

    def take(array: Array, columns: Array) -> Array:
        index = columns if array.ndim == columns.ndim else columns[..., None, :]
        return jnp.take_along_axis(array, index, COLUMNS, mode="clip")

    def permuted(part: Matrix) -> Matrix:
        if not isinstance(part, Quantized):
            return take(part, order)
        rows, columns = part.block_shape
        scale, zero_point = jax.tree.map(lambda a: take(a, order // columns), (part.scale, part.zero_point))
        return part.replace(
            values=take(part.values, order), scale=scale, zero_point=zero_point, block_shape=(rows, 1)
        )

    return {
        name: permuted(part) if part is not None and side_of(name) == COLUMNS else part
        for name, part in parts.items()
    }
