"""The grouped matmul on a TensorCore. For a row r of group g, in float32:

    pre_activations = [row_scale[r] * (lhs[r] @ w.matrix(g)) + w.bias(g) + addend[r] for w in weights]
    out[r] = activation(*pre_activations)

With `Transposed` weights each takes its own run of lhs's columns, and the products are summed.

The grid is (column tile, visit, part of the depth), where a visit is one group's share of one row tile.
Pallas's pipeline fetches a block only when its index changes. So a row tile stays in VMEM while its
groups pass, a group's weights stay while its row tiles pass, and with the depth in one part each is read
once for a column tile. Row tiles can then be tall, because a visit multiplies only its own rows, in short
passes. The two cores of a v5p take different column tiles.

This file lays out the blocks. `gmm_plan.py` picks the tiles, and `gmm_kernel.py` is one grid step.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, Epilogue, Product, Rows, ScaledRows, static
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.sizes import bits, round_up
from tpu_moe_kernels.interface.weight import Transposed, Weight, Weights
from tpu_moe_kernels.tpu.layout import KERNEL_FLOATS, columns_per_scale, rows_per_scale
from tpu_moe_kernels.tpu.tensor_core import one_hot, weight_ring
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, SUBLANES, launch
from tpu_moe_kernels.tpu.tensor_core.gmm_kernel import Inputs, Scalars, Scratch, kernel
from tpu_moe_kernels.tpu.tensor_core.gmm_plan import Plan, as_multiplied
from tpu_moe_kernels.tpu.tensor_core.row_formats import (
    columns_from,
    scale_words,
)
from tpu_moe_kernels.tpu.tensor_core.tiles import BIAS_ROWS, Tiles, scale_block
from tpu_moe_kernels.tpu.tensor_core.visits import Visits, plan_visits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reduction:
    """The arguments of a `Backend.gather_reduce` of the result's rows."""

    rows: Array
    weights: Array
    out_dtype: DTypeLike = static()


@functools.partial(jax.jit, static_argnames="plan")
def gmm(
    lhs: Rows,
    operands: Weights,
    group_sizes: Array,
    epilogue: Epilogue,
    first_row: Array | None = None,
    *,
    plan: Plan,
    row_of_route: Array | None = None,
    reduction: Reduction | None = None,
) -> Product:
    """`Backend.gmm`. `lhs` may be packed, with any scales joined to it, and padded in rows and columns.

    With `row_of_route` it is `gather_gmm`, and with `reduction` it is `gmm_reduce`; see `one_hot`.
    """
    weights = as_multiplied(operands)
    tiles, depth, width, groups = plan.tiles, weights[0].depth, weights[0].width, len(group_sizes)
    first_experts = jnp.stack([_first_expert(weight, groups) for weight in weights])
    visits, visit_count = plan_visits(
        group_sizes, 0 if first_row is None else first_row, first_experts, plan.rows, tiles.rows
    )
    global_scales = [
        None if w.global_scale is None else lax.dynamic_slice_in_dim(w.global_scale, first, groups)
        for w, first in zip(weights, first_experts, strict=True)
    ]
    weights = tuple(
        replace(weight, first_expert=None, global_scale=None, bias=_in_a_kernel_dtype(weight.bias))
        for weight in weights
    )

    inputs, blocks = _inputs(lhs, operands, weights, epilogue, plan, row_of_route, reduction)
    saved = [] if epilogue.saved_dtype is None else [epilogue.saved_dtype] * len(weights)
    outputs = [output for dtype in (*saved, epilogue.out_dtype) for output in _outputs(plan, width, dtype)]
    if reduction is not None:
        sums = jax.ShapeDtypeStruct((len(reduction.rows), width), reduction.out_dtype)
        outputs = [(sums, _result_block(replace(tiles, rows=round_up(len(sums), SUBLANES)), tiles.columns))]

    column_tiles, parts = pl.cdiv(width, tiles.columns), pl.cdiv(depth, tiles.depth)
    has_ring = tiles.weight_buffers == weight_ring.BUFFERS

    def tile_of(columns: int, dtype: DTypeLike) -> Any:
        return pltpu.VMEM((tiles.rows, columns), dtype)

    gathered = [] if row_of_route is None else jax.tree.leaves((inputs.lhs, inputs.lhs_scale))
    scratch = Scratch(
        accumulators=[tile_of(tiles.columns, jnp.float32)] * len(weights) if parts > 1 else [],
        ring=weight_ring.scratch_types(weights, tiles.columns) if has_ring else None,
        gathered=[tile_of(array.shape[1], array.dtype) for array in gathered],
        unreduced=None if reduction is None else tile_of(tiles.columns, epilogue.out_dtype),
    )
    results = launch(
        functools.partial(kernel, plan, replace(epilogue, row_scale=None, addends=None)),
        name=plan.name,
        chip=plan.chip,
        grid=(column_tiles, visit_count, parts),
        scalars=(visits, Scalars(global_scales, weight_ring.ActiveGroups.of(visits) if has_ring else None)),
        inputs=[(inputs, blocks)],
        outputs=outputs,
        scratch=[scratch],
        cost=_cost(plan, epilogue, weights, groups),
        in_order=has_ring,
    )
    pre_activations, (out, *scales) = tuple(results[: len(saved)]), results[len(saved) :]
    if not scales:
        return Product(out, pre_activations)
    side_by_side = scales[0].transpose(1, 0, 2).reshape(plan.rows, -1)
    out_scale = side_by_side[:, : pl.cdiv(width, ROW_SCALE_WIDTH)]
    return Product(ScaledRows(out, out_scale, epilogue.out_block), pre_activations)


def _inputs(
    lhs: Rows,
    operands: Weights,
    weights: tuple[Weight, ...],
    epilogue: Epilogue,
    plan: Plan,
    row_of_route: Array | None,
    reduction: Reduction | None,
) -> tuple[Inputs, Inputs]:
    """The kernel's arrays, and their blocks."""
    tiles, depth = plan.tiles, weights[0].depth
    values, lhs_scale = (lhs.values, lhs.scale) if isinstance(lhs, ScaledRows) else (lhs, None)
    lhs_tiles = tiles if row_of_route is None else replace(tiles, rows=one_hot.source_rows(len(values)))
    columns_per_word = bits(values.dtype) // bits(plan.lhs_dtype)
    lhs_width = round_up(tiles.depth, LANES * columns_per_word) // columns_per_word
    if isinstance(operands[0], Transposed):
        runs = [_lhs_run(values, i * depth, depth, lhs_width, lhs_tiles) for i in range(len(weights))]
        pairs = enumerate(zip(weights, operands[0].parts, strict=True))
        matrices = [_transposed_blocks(weight, part.first_column, i, tiles) for i, (weight, part) in pairs]
    else:
        runs = [_lhs_run(values, 0, depth, lhs_width, lhs_tiles)]
        matrices = [(weight, _weight_blocks(weight, i, tiles)) for i, weight in enumerate(weights)]

    scales = _whole_rows(lhs_scale, lhs_tiles)
    if plan.lhs_dtype == FP8 and lhs_scale is None:
        words, index = scale_words(depth)
        scales = values, _row_block(tiles, words, lambda *_: jnp.int32(index))
    if row_of_route is not None:
        row_of_route = jnp.pad(
            row_of_route.T, ((0, 0), (0, lhs_tiles.rows - len(values))), constant_values=-1
        )
    terms = None
    if reduction is not None:
        terms = one_hot.terms_of(reduction.rows, reduction.weights, round_up(len(reduction.rows), SUBLANES))
    row_scale, addends = epilogue.row_scale, [_in_a_kernel_dtype(a) for a in epilogue.addends or ()]
    fields: list[Any] = [
        tuple(zip(*runs, strict=True)),
        scales,
        _whole_rows(None if row_scale is None else row_scale.astype(jnp.float32)[:, None], tiles),
        (addends, [_result_block(tiles, tiles.columns)] * len(addends)),
        tuple(zip(*matrices, strict=True)),
        *((whole, jax.tree.map(lambda _: pl.BlockSpec(), whole)) for whole in (row_of_route, terms)),
    ]
    arrays, blocks = zip(*fields, strict=True)
    return Inputs(*arrays), Inputs(*blocks)


def _in_a_kernel_dtype(array: Array | None) -> Array | None:
    return array if array is None or array.dtype in KERNEL_FLOATS else array.astype(jnp.float32)


def _first_expert(weight: Weight, groups: int) -> Array:
    """Held in range, as a dynamic slice would hold it, so that no DMA leaves the array."""
    first = 0 if weight.first_expert is None else weight.first_expert
    return jnp.clip(jnp.asarray(first, jnp.int32), 0, len(weight.values) - groups)


def _row_block(tiles: Tiles, width: int, column_block: Callable[[Array, Array], Any]) -> pl.BlockSpec:
    return pl.BlockSpec(
        (tiles.rows, width),
        lambda column, visit, part, visits, _: (visits.tile[visit], column_block(column, part)),
    )


def _result_block(tiles: Tiles, width: int) -> pl.BlockSpec:
    return _row_block(tiles, width, lambda column, part: column)


def _whole_rows(array: Array | None, tiles: Tiles) -> tuple[Array | None, pl.BlockSpec | None]:
    return array, None if array is None else _row_block(tiles, array.shape[1], lambda *_: jnp.int32(0))


def _lhs_run(
    lhs: Array, first: int, depth: int, block_width: int, tiles: Tiles
) -> tuple[Array, pl.BlockSpec]:
    lhs, first_block = columns_from(lhs, first, depth, block_width)
    return lhs, _row_block(
        tiles,
        min(block_width, lhs.shape[1]),
        lambda column, part: first_block + part if first_block else part,
    )


def _transposed_blocks(weight: Weight, first_column: int, index: int, tiles: Tiles) -> tuple[Weight, Weight]:
    """A weight from `as_multiplied`, whose depth starts at its array's `first_column`; and its blocks."""
    depth = round_up(tiles.depth, LANES)
    values, first_block = columns_from(weight.values, first_column, weight.depth, depth)
    block: Any = pl.BlockSpec(
        (None, tiles.columns, depth),
        lambda column, visit, part, visits, _: (
            visits.first_experts[index] + visits.group[visit],
            column,
            first_block + part,
        ),
    )
    return replace(weight, values=values), replace(weight, values=block)


def _weight_blocks(weight: Weight, index: int, tiles: Tiles) -> Weight:
    """`weight` with a `BlockSpec` in place of each array."""
    first_block = weight.first_column // tiles.columns

    def expert(visit: Array, visits: Visits) -> Array:
        return visits.first_experts[index] + visits.group[visit]

    def matrix(shape: tuple[int, int], moves_down: bool, moves_across: bool) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, *shape),
            lambda column, visit, part, visits, _: (
                expert(visit, visits),
                part if moves_down else jnp.int32(0),
                first_block + column if moves_across else jnp.int32(0),
            ),
        )

    blocks: dict[str, Any] = {"values": matrix((tiles.depth, tiles.columns), True, True)}
    if tiles.weight_buffers == weight_ring.BUFFERS:
        blocks["values"] = pl.BlockSpec(memory_space=pl.ANY)
    for name in ("scale", "zero_point"):
        if getattr(weight, name) is not None:
            moves = rows_per_scale(weight) is not None, columns_per_scale(weight) == 1
            blocks[name] = matrix(scale_block(weight, tiles), *moves)
    if weight.bias is not None:
        bias_rows = min(BIAS_ROWS, len(weight.bias))
        blocks["bias"] = pl.BlockSpec(
            (bias_rows, tiles.columns),
            lambda column, visit, part, visits, _: (
                lax.div(expert(visit, visits), jnp.int32(bias_rows)),
                first_block + column,
            ),
        )
    return replace(weight, **blocks)


def _outputs(plan: Plan, width: int, dtype: DTypeLike) -> list[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]]:
    tiles = plan.tiles
    if plan.out_words is not None:
        words = jax.ShapeDtypeStruct((max(plan.rows, SUBLANES), plan.out_words), jnp.int32)
        return [(words, _result_block(tiles, tiles.columns // 2))]
    out = jax.ShapeDtypeStruct((plan.rows, width), dtype)
    outputs = [(out, _result_block(tiles, tiles.columns))]
    if dtype == FP8:
        # A block cannot be a few of an array's columns, so each column tile has a matrix of its own.
        across = tiles.columns // ROW_SCALE_WIDTH
        scales = jax.ShapeDtypeStruct((pl.cdiv(width, tiles.columns), plan.rows, across), jnp.float32)
        block = pl.BlockSpec(
            (None, tiles.rows, across),
            lambda column, visit, part, visits, _: (column, visits.tile[visit], jnp.int32(0)),
        )
        outputs.append((scales, block))
    return outputs


def _cost(plan: Plan, epilogue: Epilogue, weights: tuple[Weight, ...], groups: int) -> pl.CostEstimate:
    """For XLA's scheduler, which overlaps collectives and SparseCore calls with the kernel."""
    depth, width = weights[0].depth, weights[0].width
    weight_bits = min(groups, plan.rows) * depth * width * sum(bits(w.values.dtype) for w in weights)
    row_bits = plan.rows * (depth * bits(plan.lhs_dtype) + width * bits(epilogue.out_dtype))
    return pl.CostEstimate(
        flops=2 * plan.rows * depth * width * len(weights),
        bytes_accessed=(weight_bits + row_bits) // 8,
        transcendentals=0 if epilogue.activation is None else plan.rows * width,
    )
