"""One grid step of the grouped matmul: a group's rows of one row tile, times a tile of its weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, Epilogue
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.weight import Weight
from tpu_moe_kernels.tpu.tensor_core import one_hot
from tpu_moe_kernels.tpu.tensor_core.chip import Ref, row_multiple
from tpu_moe_kernels.tpu.tensor_core.decode import WeightTile, pick, slab_depth
from tpu_moe_kernels.tpu.tensor_core.gmm_plan import Plan
from tpu_moe_kernels.tpu.tensor_core.row_formats import (
    load_columns,
    pack_bfloat16,
    scale_for_fp8,
)
from tpu_moe_kernels.tpu.tensor_core.visits import Visits
from tpu_moe_kernels.tpu.tensor_core.weight_ring import ActiveGroups, WeightRing


class Scalars(NamedTuple):
    global_scales: Sequence[Any]  # for each weight: float32 [groups], or None
    active: ActiveGroups | None  # for the weights' ring


class Inputs(NamedTuple):
    """The arrays, or their `BlockSpec`s, or inside the kernel their blocks."""

    lhs: Sequence[Any]  # a run of columns for each transposed weight, or else one
    lhs_scale: Any
    row_scale: Any
    addends: Sequence[Any]
    weights: tuple[Weight, ...]
    row_of_route: Any  # [K, T]: lhs then holds the tokens, which the kernel gathers
    terms: one_hot.Terms | None  # the result is then each token's weighted sum


class Scratch(NamedTuple):
    accumulators: Sequence[Any]  # for each weight, if the depth is in parts
    ring: Any  # the weights' buffers and semaphores
    gathered: Sequence[Any]  # the tile's rows of lhs, and their scales
    unreduced: Any  # the tile's rows of the result


def kernel(
    plan: Plan, epilogue: Epilogue, visits: Visits, scalars: Scalars, inputs: Inputs, *rest: Any
) -> None:
    """`rest` is the pre-activations to save, the result, its fp8 scales, and the `Scratch`."""
    lhs, lhs_scale, row_scale, addends, weights = inputs[:5]
    refs, scratch = iter(rest), rest[-1]
    saved = [] if epilogue.saved_dtype is None else [next(refs) for _ in weights]
    result_ref, out_scale = next(refs), next(refs) if epilogue.out_dtype == FP8 else None
    out, accumulators = result_ref if inputs.terms is None else scratch.unreduced, scratch.accumulators

    # Find this step's group, and its rows in the tile.
    tiles, depth, width = plan.tiles, weights[0].depth, weights[0].width
    first_column, visit, part = pl.program_id(0) * tiles.columns, pl.program_id(1), pl.program_id(2)
    group, first_row = visits.group[visit], visits.tile[visit] * tiles.rows
    start = jnp.maximum(visits.bounds[group] - first_row, 0)
    end = jnp.minimum(visits.bounds[group + 1] - first_row, tiles.rows)

    # Bring the operands that Pallas's pipeline does not.
    if scalars.active is not None:
        is_first_visit = (start < end) & (visits.bounds[group] >= first_row)
        weights = WeightRing(weights, visits, scalars.active, *scratch.ring).advance(group, is_first_visit)
    if inputs.row_of_route is not None:
        pairs = list(zip((lhs[0], lhs_scale), scratch.gathered, strict=False))
        filled = visits.bounds[visits.bounds.shape[0] - 1]
        pl.when(visit == 0)(lambda: one_hot.gather_tokens(inputs.row_of_route, filled, pairs))
        lhs, lhs_scale = scratch.gathered[:1], None if lhs_scale is None else scratch.gathered[1]

    depth_left = depth - part * tiles.depth if accumulators else None
    weight_tiles = [WeightTile(w, w.first_column + first_column, depth_left, plan.chip) for w in weights]
    slabs = (slab_depth(weight, plan.lhs_dtype, plan.lhs_block, plan.chip) for weight in weights)
    slab = math.gcd(*slabs, tiles.depth if accumulators and lhs_scale is not None else 0)
    alignment = max(row_multiple(ref.dtype) for ref in (lhs[0], out, *saved, *addends))

    def multiply(rows: pl.Slice, part_depth: int) -> list[Array]:
        sums: list[Array] = []
        # Scales that came with packed rows are words.
        scales = None if lhs_scale is None else pltpu.bitcast(lhs_scale[rows, :], jnp.float32)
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
            if scales is not None:
                blocks_before = part * (tiles.depth // ROW_SCALE_WIDTH) if accumulators else 0
                scale = pick(scales, blocks_before + first // ROW_SCALE_WIDTH, 1)
                products = [product * scale for product in products]
            sums = [a + b for a, b in zip(sums, products, strict=True)] if sums else products
        pairs = zip(sums, weight_tiles, strict=True)
        return [total if tile.factor is None else total * tile.factor for total, tile in pairs]

    def finish(products: list[Array], rows: pl.Slice, store: Callable[[Ref, Array], None]) -> None:
        for index, (weight, global_scale) in enumerate(zip(weights, scalars.global_scales, strict=True)):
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
            result, scales = scale_for_fp8(result, epilogue.out_block)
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

    # Multiply the group's rows, each pass at the least height that holds what is left of them.
    tallest = tiles.pass_rows[-1]
    aligned_start = start & -alignment

    @pl.loop(jnp.int32(0), jnp.where(start < end, pl.cdiv(end - aligned_start, jnp.int32(tallest)), 0))
    def _(index: Array) -> None:
        first = aligned_start + index * tallest
        needed = jnp.minimum(end - first, tallest)
        for shorter, height in zip((0, *tiles.pass_rows), tiles.pass_rows, strict=False):
            pl.when((shorter < needed) & (needed <= height))(functools.partial(run_pass, first, height))

    if (terms := inputs.terms) is not None:
        pl.when(visit == pl.num_programs(1) - 1)(lambda: one_hot.reduce_rows(terms, out, result_ref))
