"""The ragged gather-reduce, as a pipeline over `pl.Indirect` blocks.

    out[t] = sum of weights[t, j] * x[rows[t, j]] over the j with rows[t, j] >= 0

The work is a two-dimensional grid: rows of the output in tiles of tokens, by column blocks. Each subcore
takes a run of its cells, cut so that the runs cost the same however the routes fall. It lists the run's
valid routes with a prefix sum. The pipeline then gathers their rows as one stream across the tiles, while
the subcore adds up the rows before them and an earlier tile is on its way out.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.tpu.sparse_core import routes
from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.core_map_helper import launch
from tpu_moe_kernels.tpu.sparse_core.routes import TILE_TOKENS
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import GRANULE, Chip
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
    tokens, top_k = routes_shape
    batch = routes.tiles_in_batch(chip, pl.cdiv(tokens, TILE_TOKENS), top_k)
    return ReducePlan.fit(chip, source, out_dtype, routes_shape, columns, stored, batch=batch, buffers=3)


def _tile_costs(plan: ReducePlan, rows: Array) -> Array:
    """Roughly in instructions."""
    vectors = plan.width // plan.chip.lanes
    counts = (routes.by_tile(rows, -1) >= 0).sum(axis=2, dtype=jnp.int32)
    # A token's first route only stores. The later ones load and add too.
    adding = counts * (7 * vectors + 25) + (counts - 1) * 2 * vectors
    adding_or_clearing = jnp.where(counts > 0, adding, 2 * vectors)
    return (adding_or_clearing + (3 * vectors + 15)).sum(axis=1) + routes.listing_cost(plan.chip, plan.top_k)


def run(plan: ReducePlan, x: Array, rows: Array, weights: Array) -> Array:
    chip = plan.chip

    def body(
        subcore: Index, x: Ref, rows: Ref, weights: Ref, shares: Ref, out: Ref, own: tuple[ReduceScratch, Ref]
    ) -> None:
        scratch, share = own
        first_cell, end_cell = sub.load_range(shares, subcore, share, chip.lanes)

        @routes.for_each_batch(first_cell, end_cell, plan.tiles, plan.batch)
        def _(block: Index, first_tile: Index, end_tile: Index) -> None:
            sums = TokenSums(plan, scratch, out, block, first_tile, end_tile - first_tile)
            count = sums.load(rows, weights)
            scratch.reader.stream(
                sub.word_rows(x), scratch.routes.rows, plan.source.rows, block, count, sums.add
            )
            sums.finish()

    return launch(
        body,
        (
            x,
            *flat_routes(rows, weights),
            routes.even_shares(_tile_costs(plan, rows), plan.blocks, chip.subcores),
        ),
        name="ragged_gather_reduce_v2",
        chip=chip,
        out_shape=plan.out_shape,
        out_dtype=plan.out_dtype,
        scratch=(ReduceScratch.of(plan), pltpu.VMEM((GRANULE,), jnp.int32)),
    )
