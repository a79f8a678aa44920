"""The ragged gather-reduce, as a stream of indirect DMAs.

    out[t] = sum of weights[t, j] * x[rows[t, j]] over the j with rows[t, j] >= 0

The work is a two-dimensional grid: rows of the output in tiles of tokens, by spans of columns. Each subcore
takes a run of its cells, cut so that the runs cost the same however the routes fall. It lists the run's
valid routes with a prefix sum. It then gathers their rows as one stream across the tiles, while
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
    PAIRED_ROUTES,
    ReducePlan,
    ReduceScratch,
    Source,
    flat_routes,
    reduce_tiles,
)


def plan(
    chip: Chip, source: Source, out_dtype: jnp.dtype, routes_shape: tuple[int, ...], columns: int, stored: int
) -> ReducePlan:
    tokens, top_k = routes_shape
    batch = routes.tiles_in_batch(chip, pl.cdiv(tokens, TILE_TOKENS), top_k)
    return ReducePlan.fit(chip, source, out_dtype, routes_shape, columns, stored, batch=batch)


def _tile_costs(plan: ReducePlan, rows: Array) -> Array:
    """Roughly in instructions."""
    vectors = plan.width // plan.chip.lanes
    counts = (routes.by_tile(rows, -1) >= 0).sum(axis=2, dtype=jnp.int32)
    # A token's first route is loaded, unpacked and weighted. The later ones are added too.
    terms = counts * (3 * vectors + 10) + jnp.maximum(counts - 1, 0) * vectors
    is_long = counts.reshape(len(counts), -1, 2).max(axis=2) > PAIRED_ROUTES
    pairs = jnp.where(is_long & (plan.out_dtype != jnp.float32), 11 * vectors + 150, 4 * vectors + 50)
    return plan.span * (terms.sum(axis=1) + pairs.sum(axis=1)) + routes.listing_cost(plan.chip, plan.top_k)


def run(plan: ReducePlan, x: Array, rows: Array, weights: Array) -> Array:
    chip = plan.chip

    def body(
        subcore: Index, x: Ref, rows: Ref, weights: Ref, shares: Ref, out: Ref, own: tuple[ReduceScratch, Ref]
    ) -> None:
        scratch, share = own
        first_cell, end_cell = sub.load_range(shares, subcore, share, chip.lanes)

        @routes.for_each_batch(first_cell, end_cell, plan.tiles, plan.batch)
        def _(span: Index, first_tile: Index, end_tile: Index) -> None:
            refs = x, rows, weights, out
            reduce_tiles(plan, scratch, refs, span, first_tile, end_tile - first_tile, indirect=True)

    return launch(
        body,
        (
            x,
            *flat_routes(rows, weights),
            routes.even_shares(_tile_costs(plan, rows), plan.spans, chip.subcores),
        ),
        name="ragged_gather_reduce_v2",
        chip=chip,
        out_shape=plan.out_shape,
        out_dtype=plan.out_dtype,
        scratch=(ReduceScratch.of(plan), pltpu.VMEM((GRANULE,), jnp.int32)),
        cost=plan.cost,
    )
