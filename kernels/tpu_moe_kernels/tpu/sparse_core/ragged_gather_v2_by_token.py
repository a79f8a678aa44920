"""The v2 gather for the layer, which knows every row that a token goes to.

    out[rows[t, j]] = packed(x[t])    where rows[t, j] >= 0

Going by output row reads a token once for each of its routes, and its neighbours with it. Going by
token reads each word row of x at most once, and needs no pass to pack x beforehand.

Each subcore takes a run of the grid of column blocks and token tiles, cut so that the runs cost the
same. It lists the valid routes, and then the word rows that have any. A pipeline over `pl.Indirect`
blocks brings those in. The subcore splits each into its tokens' packed rows and starts one DMA for each
route. It fills one half of a ring while the other half is being sent.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels.tpu.sparse_core import routes
from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.core_map_helper import launch
from tpu_moe_kernels.tpu.sparse_core.routes import TILE_TOKENS, RouteList, RowReader
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import GRANULE, Chip
from tpu_moe_kernels.tpu.sparse_core.words import TILE_COLUMNS, TILE_ROWS, per_word


@dataclass(frozen=True)
class ByTokenPlan:
    chip: Chip
    fields: int  # tokens in a word of x, and columns in a word of the output
    top_k: int
    batch: int  # tiles
    width: int  # of a column block

    def __str__(self) -> str:
        return f"by token, into packed rows; blocks of {self.width} columns on {self.chip.subcores} subcores"


def plan(chip: Chip, dtype: jnp.dtype, tokens: int, top_k: int, columns: int) -> ByTokenPlan:
    fields, tiles = per_word(dtype), pl.cdiv(tokens, TILE_TOKENS)
    batch = routes.tiles_in_batch(chip, tiles, top_k)
    width = chip.block_width(
        columns,
        row_blocks=tiles,
        column_bytes=4 * chip.lanes * (3 + 2),
        other_bytes=4 * batch * TILE_TOKENS * (2 * top_k + 2),
        unit=TILE_COLUMNS * fields,
    )
    return ByTokenPlan(chip, fields, top_k, batch, width)


class _Scratch(NamedTuple):
    share: Ref
    routes: RouteList
    sources: Ref  # the word rows of x that have a route
    route_ends: Ref  # for each of those, the end of its entries in `routes`
    reader: RowReader
    ring: Ref  # packed rows: `fields` of them for each of two vectors of word rows
    in_flight: Ref  # for each half of the ring, how many DMAs are reading it
    sent: Ref  # a semaphore for each half


def _move_field(words: Array, source: int, target: int, fields: int) -> Array:
    """Field `source` of each word in the place of field `target`, and zeros in the others."""
    bits = 32 // fields
    distance = abs(target - source)
    if distance:
        shift = lax.shift_left if target > source else lax.shift_right_logical
        words = shift(words, jnp.int32(distance * bits))
    if distance == fields - 1:
        return words
    return words & np.uint32(((1 << bits) - 1) << (target * bits)).view(np.int32)


def _list_sources(plan: ByTokenPlan, scratch: _Scratch, first_tile: Index, count: Index) -> Index:
    """Lists the word rows that the `count` listed routes come from, and counts them."""

    def source_of(entries: Array) -> Array:
        numbers = plsc.load_gather(scratch.routes.numbers, [sub.least(entries, count - 1)])
        return sub.divide(numbers, plan.top_k * plan.fields)

    def last_of_each(_: Index, entries: Array) -> tuple[Array, Sequence[Array]]:
        source, ends = source_of(entries), entries + 1
        is_last = source != lax.select(ends == count, source + 1, source_of(ends))
        return is_last, (source + first_tile * (TILE_TOKENS // plan.fields), ends)

    return routes.compact(count, plan.chip.lanes, (scratch.sources, scratch.route_ends), last_of_each)


def _body(
    plan: ByTokenPlan, subcore: Index, x: Ref, rows: Ref, shares: Ref, out: Ref, scratch: _Scratch
) -> None:
    lanes, fields, words = plan.chip.lanes, plan.fields, plan.width // plan.fields
    first_cell, end_cell = sub.load_range(shares, subcore, scratch.share, lanes)
    scratch.in_flight[0] = scratch.in_flight[1] = jnp.int32(0)

    # Only a constant index into a vector subcore's SMEM is known to work on a chip.
    def add_in_flight(half: Index, count: Index) -> None:
        for each in range(2):
            scratch.in_flight[each] += jnp.where(half == each, count, 0)

    def free(half: Index) -> None:
        count = jnp.where(half == 0, scratch.in_flight[0], scratch.in_flight[1])
        sub.wait_for(count, scratch.ring.at[0, :words], out.at[0, :words], scratch.sent.at[half])
        add_in_flight(half, -count)

    @routes.for_each_batch(first_cell, end_cell, rows.shape[0] // (TILE_TOKENS * plan.top_k), plan.batch)
    def _(block: Index, first_tile: Index, end_tile: Index) -> None:
        count = scratch.routes.load(rows, first_tile, end_tile - first_tile, plan.top_k, lanes)
        sources = _list_sources(plan, scratch, first_tile, count)

        def send(source: Index, gathered: Ref, row: Index) -> None:
            slot = source & (2 * lanes - 1)
            half = sub.divide(slot, lanes)
            packed_rows = [slot * fields + token for token in range(fields)]

            # Words of `fields` tokens in one column become words of `fields` columns of one token.
            @sub.for_each_vector(words, lanes, fields)
            def _(in_words: slice, *in_columns: slice) -> None:
                loaded = [gathered[row, columns] for columns in in_columns]
                for token, packed_row in enumerate(packed_rows):
                    moved = (_move_field(vector, token, field, fields) for field, vector in enumerate(loaded))
                    scratch.ring[packed_row, in_words] = functools.reduce(operator.or_, moved)

            previous_end = sub.splat(scratch.route_ends, sub.greatest(source - 1, 0), lanes)[0]
            first, end = (
                jnp.where(source == 0, 0, previous_end),
                sub.splat(scratch.route_ends, source, lanes)[0],
            )
            add_in_flight(half, end - first)

            # Wait once a vector, and late: on JAX 0.12.2 a wait for a write waits for every DMA in flight.
            pl.when(slot & (lanes - 1) == lanes - 1)(lambda: free(1 - half))

            @pl.loop(first, end)
            def _(entry: Index) -> None:
                token = sub.divide(sub.splat(scratch.routes.numbers, entry, lanes), plan.top_k)[0]
                target = sub.splat(scratch.routes.rows, entry, lanes)[0]
                pltpu.make_async_copy(
                    scratch.ring.at[packed_rows[0] + (token & (fields - 1)), :words],
                    out.at[target, sub.aligned(block, words)],
                    scratch.sent.at[half],
                ).start()

        scratch.reader.stream(sub.word_rows(x), scratch.sources, 1, block, sources, send)
        pl.loop(0, 2)(free)


def _tile_costs(plan: ByTokenPlan, tiled: Array) -> Array:
    """Roughly in instructions, counting one for each vector that is sent."""
    vectors = plan.width // plan.chip.lanes
    counts = (tiled >= 0).reshape(len(tiled), -1, plan.fields * plan.top_k).sum(axis=2, dtype=jnp.int32)
    splitting = jnp.where(counts > 0, 3 * plan.fields * vectors + 40, 0)
    sending = counts * (vectors // plan.fields + 20)
    return (splitting + sending).sum(axis=1) + routes.listing_cost(plan.chip, plan.top_k)


def run(plan: ByTokenPlan, x: Array, rows: Array, num_rows: int) -> Array:
    """`rows` is int32[T, K], and names no row twice."""
    chip, fields = plan.chip, plan.fields
    dtype = x.dtype if fields == 1 else jnp.dtype(jnp.int32)
    tiled = routes.by_tile(rows, -1)
    shares = routes.even_shares(_tile_costs(plan, tiled), x.shape[1] // plan.width, chip.subcores)

    sources = pltpu.VMEM((plan.batch * TILE_TOKENS + GRANULE,), jnp.int32)
    scratch = _Scratch(
        share=pltpu.VMEM((GRANULE,), jnp.int32),
        routes=RouteList.scratch(plan.batch * TILE_TOKENS * plan.top_k),
        sources=sources,
        route_ends=sources,
        reader=RowReader.scratch(chip.lanes, plan.width, dtype),
        ring=pltpu.VMEM((2 * chip.lanes * fields, plan.width // fields), dtype),
        in_flight=pltpu.SMEM((2,), jnp.int32),
        sent=pltpu.SemaphoreType.DMA((2,)),
    )
    return launch(
        functools.partial(_body, plan),
        (x, tiled.reshape(-1), shares),
        name="ragged_gather_v2",
        chip=chip,
        out_shape=(max(num_rows, TILE_ROWS), x.shape[1] // fields),
        out_dtype=dtype,
        scratch=scratch,
    )
