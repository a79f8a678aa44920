"""The grouped matmul on a TensorCore. For a row r of group g, in float32:

    pre_activations = [row_scale[r] * (lhs[r] @ w.matrix(g)) + w.bias(g) + addend[r] for w in weights]
    out[r] = activation(*pre_activations)

With `Transposed` weights each takes its own run of lhs's columns, and the products are summed.

The grid is (column tile, visit, part of the depth), where a visit is one group's share of one row tile.
Pallas's pipeline fetches a block only when its index changes. So a row tile stays in VMEM while its
groups pass, a group's weights stay while its row tiles pass, and with the depth in one part each is read
once for a column tile. Row tiles can then be tall, because a visit multiplies only its own rows, in short
passes. The two cores of a v5p take different column tiles.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, Epilogue, Product, Rows, ScaledRows
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.sizes import bits, round_up
from tpu_moe_kernels.interface.weight import Transposed, Weight, Weights
from tpu_moe_kernels.tpu.layout import KERNEL_FLOATS, columns_per_scale, rows_per_scale
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, SUBLANES, Ref, launch, row_multiple
from tpu_moe_kernels.tpu.tensor_core.decode import WeightTile, pick, slab_depth
from tpu_moe_kernels.tpu.tensor_core.row_formats import (
    columns_from,
    load_columns,
    pack_bfloat16,
    scale_for_fp8,
)
from tpu_moe_kernels.tpu.tensor_core.tiles import BIAS_ROWS, Matmul, Tiles, choose_tiles, scale_block
from tpu_moe_kernels.tpu.tensor_core.visits import Visits, plan_visits

NAME = "tensor_core_gmm"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything static about a call."""

    chip: pltpu.TpuInfo
    tiles: Tiles
    rows: int
    lhs_dtype: DTypeLike
    name: str
    out_words: int | None  # the width of the result, if it is packed bfloat16
    transposed: bool


def plan_gmm(
    rows: int,
    groups: int,
    weights: Weights,
    epilogue: Epilogue,
    *,
    chip: pltpu.TpuInfo,
    lhs_dtype: DTypeLike,
    out_words: int | None = None,
) -> Plan:
    lhs_dtype, out_dtype = jnp.dtype(lhs_dtype), jnp.dtype(epilogue.out_dtype)
    column_multiple = LANES if out_words is None else 2 * LANES
    transposed, matrices = isinstance(weights[0], Transposed), _as_multiplied(weights)
    lhs_parts = len(matrices) if transposed else 1
    matmul = Matmul(rows, groups, matrices, lhs_dtype, out_dtype, chip, column_multiple, lhs_parts)
    saved = () if epilogue.saved_dtype is None else (epilogue.saved_dtype,) * len(weights)
    return Plan(
        chip=chip,
        tiles=choose_tiles(matmul, (*saved, *(addend.dtype for addend in epilogue.addends or ()))),
        rows=rows,
        lhs_dtype=lhs_dtype,
        name=NAME if epilogue.activation is None else f"{NAME}_activation",
        out_words=out_words,
        transposed=transposed,
    )


def _as_multiplied(weights: Any) -> tuple[Weight, ...]:
    """Transposed weights get the depth and width of their transposes. Their arrays stay as they are."""
    if not isinstance(weights[0], Transposed):
        return weights
    return tuple(
        replace(w, depth=w.width, width=w.depth, first_column=0, bias=None) for w in weights[0].parts
    )


@functools.partial(jax.jit, static_argnames="plan")
def gmm(
    lhs: Rows,
    operands: Weights,
    group_sizes: Array,
    epilogue: Epilogue,
    first_row: Array | None = None,
    *,
    plan: Plan,
) -> Product:
    """`Backend.gmm`. `lhs` may be packed, and padded in rows and columns."""
    weights = _as_multiplied(operands)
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

    values, lhs_scale = (lhs.values, lhs.scale) if isinstance(lhs, ScaledRows) else (lhs, None)
    columns_per_word = bits(values.dtype) // bits(plan.lhs_dtype)
    lhs_width = round_up(tiles.depth, LANES * columns_per_word) // columns_per_word
    if isinstance(operands[0], Transposed):
        runs = [_lhs_run(values, i * depth, depth, lhs_width, tiles) for i in range(len(weights))]
        pairs = enumerate(zip(weights, operands[0].parts, strict=True))
        matrices = [_transposed_blocks(weight, part.first_column, i, tiles) for i, (weight, part) in pairs]
    else:
        runs = [_lhs_run(values, 0, depth, lhs_width, tiles)]
        matrices = [(weight, _weight_blocks(weight, i, tiles)) for i, weight in enumerate(weights)]
    row_scale, addends = epilogue.row_scale, [_in_a_kernel_dtype(a) for a in epilogue.addends or ()]
    inputs: list[Any] = [
        tuple(zip(*runs, strict=True)),
        _whole_rows(lhs_scale, tiles),
        _whole_rows(None if row_scale is None else row_scale.astype(jnp.float32)[:, None], tiles),
        (addends, [_result_block(tiles, tiles.columns)] * len(addends)),
        tuple(zip(*matrices, strict=True)),
    ]
    column_tiles, parts = pl.cdiv(width, tiles.columns), pl.cdiv(depth, tiles.depth)
    accumulator = pltpu.VMEM((tiles.rows, tiles.columns), jnp.float32)
    saved = [] if epilogue.saved_dtype is None else [epilogue.saved_dtype] * len(weights)
    outputs = [output for dtype in (*saved, epilogue.out_dtype) for output in _outputs(plan, width, dtype)]
    results = launch(
        functools.partial(_kernel, plan, replace(epilogue, row_scale=None, addends=None)),
        name=plan.name,
        chip=plan.chip,
        grid=(column_tiles, visit_count, parts),
        scalars=(visits, global_scales),
        inputs=inputs,
        outputs=outputs,
        scratch=[accumulator] * len(weights) if parts > 1 else [],
        cost=_cost(plan, epilogue, weights, groups),
    )
    pre_activations, (out, *scales) = tuple(results[: len(saved)]), results[len(saved) :]
    if not scales:
        return Product(out, pre_activations)
    side_by_side = scales[0].transpose(1, 0, 2).reshape(plan.rows, -1)
    return Product(ScaledRows(out, side_by_side[:, : pl.cdiv(width, ROW_SCALE_WIDTH)]), pre_activations)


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
    """A weight from `_as_multiplied`, whose depth starts at its array's `first_column`; and its blocks."""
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


def _kernel(
    plan: Plan,
    epilogue: Epilogue,
    visits: Visits,
    global_scales: Sequence[Ref | None],
    lhs: Sequence[Ref],
    lhs_scale: Ref | None,
    row_scale: Ref | None,
    addends: Sequence[Ref],
    weights: tuple[Weight, ...],
    *rest: Ref,
) -> None:
    refs = iter(rest)
    saved = [] if epilogue.saved_dtype is None else [next(refs) for _ in weights]
    out, out_scale = next(refs), next(refs) if epilogue.out_dtype == FP8 else None
    accumulators = list(refs)
    tiles, depth, width = plan.tiles, weights[0].depth, weights[0].width
    first_column, visit, part = pl.program_id(0) * tiles.columns, pl.program_id(1), pl.program_id(2)
    group, first_row = visits.group[visit], visits.tile[visit] * tiles.rows
    start = jnp.maximum(visits.bounds[group] - first_row, 0)
    end = jnp.minimum(visits.bounds[group + 1] - first_row, tiles.rows)
    depth_left = depth - part * tiles.depth if accumulators else None
    weight_tiles = [WeightTile(w, w.first_column + first_column, depth_left, plan.chip) for w in weights]
    slab = math.gcd(*(slab_depth(weight, plan.lhs_dtype, plan.chip) for weight in weights))
    alignment = max(row_multiple(ref.dtype) for ref in (lhs[0], out, *saved, *addends))

    def multiply(rows: pl.Slice, part_depth: int) -> list[Array]:
        sums: list[Array] = []
        for first in range(0, part_depth, slab):
            runs = [
                load_columns(run, rows, first, min(first + slab, part_depth), plan.lhs_dtype) for run in lhs
            ]
            if plan.transposed:
                products = [
                    tile.multiply_transposed(run, first) for tile, run in zip(weight_tiles, runs, strict=True)
                ]
            else:
                products = [tile.multiply(runs[0], first) for tile in weight_tiles]
            if lhs_scale is not None:
                blocks_before = part * (tiles.depth // ROW_SCALE_WIDTH) if accumulators else 0
                scale = pick(lhs_scale[rows, :], blocks_before + first // ROW_SCALE_WIDTH, 1)
                products = [product * scale for product in products]
            sums = [a + b for a, b in zip(sums, products, strict=True)] if sums else products
        pairs = zip(sums, weight_tiles, strict=True)
        return [total if tile.factor is None else total * tile.factor for total, tile in pairs]

    def finish(products: list[Array], rows: pl.Slice, store: Callable[[Ref, Array], None]) -> None:
        for index, (weight, global_scale) in enumerate(zip(weights, global_scales, strict=True)):
            if global_scale is not None:
                products[index] *= global_scale[group]
            if row_scale is not None:
                products[index] *= row_scale[rows, :]
            if weight.bias is not None:
                biases = weight.bias[...].astype(jnp.float32)
                products[index] += pick(biases, (visits.first_experts[index] + group) % len(biases), 0)
            if addends:
                products[index] += addends[index][rows, :].astype(jnp.float32)
            if saved:
                store(saved[index], products[index])
        result = (
            functools.reduce(jnp.add, products)
            if epilogue.activation is None
            else epilogue.activation(*products)
        )
        if out_scale is not None:
            if width % ROW_SCALE_WIDTH:  # what lies past the last column must not set a scale
                column = first_column + lax.broadcasted_iota(jnp.int32, result.shape, 1)
                result = jnp.where(column < width, result, 0)
            result, scales = scale_for_fp8(result)
            store(out_scale, scales)
        store(out, result if plan.out_words is None else pack_bfloat16(result))

    def run_pass(first: Array, height: int) -> None:
        # At the tile's end the pass slides back, over rows that it then leaves as they are.
        top = pl.multiple_of(jnp.minimum(first, tiles.rows - height), alignment)
        rows = pl.ds(top, height)

        def store(ref: Ref, values: Array) -> None:
            row = top + lax.broadcasted_iota(jnp.int32, values.shape, 0)
            is_own = (row >= jnp.maximum(first, start)) & (row < end)
            ref[rows, :] = jnp.where(is_own, values, ref[rows, :].astype(values.dtype)).astype(ref.dtype)

        if not accumulators:
            return finish(multiply(rows, depth), rows, store)
        last_part = (depth - 1) // tiles.depth

        def running_sums(part_depth: int) -> list[Array]:
            pairs = zip(multiply(rows, part_depth), accumulators, strict=True)
            return [product + jnp.where(part == 0, 0, earlier[rows, :]) for product, earlier in pairs]

        @pl.when(part < last_part)
        def _() -> None:
            for accumulator, values in zip(accumulators, running_sums(tiles.depth), strict=True):
                store(accumulator, values)

        pl.when(part == last_part)(lambda: finish(running_sums(depth - last_part * tiles.depth), rows, store))

    tallest = tiles.pass_rows[-1]
    aligned_start = start & -alignment

    @pl.loop(jnp.int32(0), jnp.where(start < end, pl.cdiv(end - aligned_start, jnp.int32(tallest)), 0))
    def _(index: Array) -> None:
        first = aligned_start + index * tallest
        needed = jnp.minimum(end - first, tallest)
        for shorter, height in zip((0, *tiles.pass_rows), tiles.pass_rows, strict=False):
            pl.when((shorter < needed) & (needed <= height))(functools.partial(run_pass, first, height))
