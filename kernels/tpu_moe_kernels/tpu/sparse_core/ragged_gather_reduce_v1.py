"""The ragged gather-reduce, with every DMA issued by hand.

    out[t] = sum of weights[t, j] * x[rows[t, j]] over the j with rows[t, j] >= 0

Subcores take the cells of a grid of token tiles and column spans in turn. For each, a subcore lists the
tile's valid routes, reads each of their rows with a DMA of its own, adds them up, and writes the tile.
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
    flat_routes,
    reduce_tiles,
)


def plan(
    chip: Chip, source: Source, out_dtype: jnp.dtype, routes_shape: tuple[int, ...], columns: int, stored: int
) -> ReducePlan:
    return ReducePlan.fit(chip, source, out_dtype, routes_shape, columns, stored, batch=1)


def run(plan: ReducePlan, x: Array, rows: Array, weights: Array) -> Array:
    chip = plan.chip

    def body(subcore: Index, x: Ref, rows: Ref, weights: Ref, out: Ref, scratch: ReduceScratch) -> None:
        @pl.loop(0, sub.divide_up(plan.tiles * plan.spans - subcore, chip.subcores))
        def _(turn: Index) -> None:
            cell = subcore + turn * chip.subcores
            tile = sub.divide(cell, plan.spans)
            span = cell - tile * plan.spans
            refs = x, rows, weights, out
            reduce_tiles(plan, scratch, refs, span, tile, 1, indirect=False)

    return launch(
        body,
        (x, *flat_routes(rows, weights)),
        name="ragged_gather_reduce_v1",
        chip=chip,
        out_shape=plan.out_shape,
        out_dtype=plan.out_dtype,
        scratch=ReduceScratch.of(plan),
        cost=plan.cost,
    )
