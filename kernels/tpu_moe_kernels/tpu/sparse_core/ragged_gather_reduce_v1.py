"""The ragged gather-reduce, with every DMA issued by hand.

    out[t] = sum of weights[t, j] * x[rows[t, j]] over the j with rows[t, j] >= 0

Subcores take the cells of a grid of token tiles and column blocks in turn. For each, a subcore lists the
tile's valid routes, reads their rows one vector of routes at a time, adds them up, and writes the tile.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.core_map_helper import launch
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import Chip
from tpu_moe_kernels.tpu.sparse_core.token_sums import (
    ReducePlan,
    ReduceScratch,
    Source,
    TokenSums,
    flat_routes,
)


def plan(
    chip: Chip, source: Source, out_dtype: jnp.dtype, routes_shape: tuple[int, ...], columns: int, stored: int
) -> ReducePlan:
    return ReducePlan.fit(chip, source, out_dtype, routes_shape, columns, stored, batch=1, buffers=1)


def run(plan: ReducePlan, x: Array, rows: Array, weights: Array) -> Array:
    chip = plan.chip

    def body(subcore: Index, x: Ref, rows: Ref, weights: Ref, out: Ref, scratch: ReduceScratch) -> None:
        words = sub.word_rows(x)

        @pl.loop(0, sub.divide_up(plan.tiles * plan.blocks - subcore, chip.subcores))
        def _(turn: Index) -> None:
            cell = subcore + turn * chip.subcores
            tile = sub.divide(cell, plan.blocks)
            block = cell - tile * plan.blocks
            sums = TokenSums(plan, scratch, out, block, tile, jnp.int32(1))
            count = sums.load(rows, weights)

            @pl.loop(0, sub.divide_up(count, chip.lanes))
            def _(vector: Index) -> None:
                first = vector * chip.lanes
                end = sub.least(first + chip.lanes, count)
                scratch.reader.start(words, scratch.routes.rows, plan.source.rows, block, first, end)
                scratch.reader.finish(words, first, end, sums.add)

            sums.finish()

    return launch(
        body,
        (x, *flat_routes(rows, weights)),
        name="ragged_gather_reduce_v1",
        chip=chip,
        out_shape=plan.out_shape,
        out_dtype=plan.out_dtype,
        scratch=ReduceScratch.of(plan),
    )
