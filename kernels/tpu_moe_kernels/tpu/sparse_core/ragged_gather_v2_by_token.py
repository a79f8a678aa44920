"""The v2 gather for the layer, which knows every row that a token goes to.

    out[rows[t, j]] = packed(x[t])    where rows[t, j] >= 0

Going by output row reads a token once for each of its routes, and its neighbours with it. Going by
token reads each word row of x at most once, and needs no pass to pack x beforehand.

Each subcore takes a run of the grid of columns and token tiles, cut so that the runs cost the
same. It lists the valid routes, and then the word rows that have any. A stream of indirect DMAs brings
those in. The subcore splits a group of word rows into their tokens' packed rows, and starts one DMA for
each route; it splits the next group while those are sent. 32-bit rows need no splitting, and are sent
from where they arrived.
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
from tpu_moe_kernels.tpu.sparse_core.routes import TILE_TOKENS, RouteList
from tpu_moe_kernels.tpu.sparse_core.row_stream import SLOTS, RowRing, RowStream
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
    span: int  # column blocks for each listing of the routes

    @property
    def group(self) -> int:
        """The word rows that are sent together. Half a vector of them leaves VMEM for wider blocks."""
        return self.chip.lanes if self.fields == 1 else self.chip.lanes // 2

    def __str__(self) -> str:
        return f"by token, into packed rows; blocks of {self.width} columns on {self.chip.subcores} subcores"


def plan(chip: Chip, dtype: jnp.dtype, tokens: int, top_k: int, columns: int) -> ByTokenPlan:
    fields, tiles = per_word(dtype), pl.cdiv(tokens, TILE_TOKENS)
    batch = routes.tiles_in_batch(chip, tiles, top_k)
    width = chip.block_width(
        columns,
        row_blocks=tiles,
        column_bytes=4 * chip.lanes * (SLOTS + (fields > 1)),
        other_bytes=4 * batch * TILE_TOKENS * (3 * top_k + 2),
        unit=TILE_COLUMNS * fields,
    )
    span = chip.blocks_in_span(columns // width, width, row_blocks=tiles)
    return ByTokenPlan(chip, fields, top_k, batch, width, span)


class _Scratch(NamedTuple):
    share: Ref
    routes: RouteList
    sources: Ref  # the word rows of x that have a route
    route_ends: Ref  # for each of those, the end of its entries in `routes`
    ring: RowRing
    packed: Ref | None  # the packed rows of two groups; None for 32-bit rows
    sent: Ref  # semaphore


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
    """Lists the word rows that the `count` listed routes come from, and counts them.

    It leaves in `routes.ranks`, for each listed route, the place of its word row in that list.
    """

    def source_of(entries: Array) -> Array:
        numbers = plsc.load_gather(scratch.routes.numbers, [sub.least(entries, count - 1)])
        return sub.divide(numbers, plan.top_k * plan.fields)

    def last_of_each(_: pl.Slice, entries: Array) -> tuple[Array, Sequence[Array]]:
        source, ends = source_of(entries), entries + 1
        is_last = source != lax.select(ends == count, source + 1, source_of(ends))
        return is_last, (source + first_tile * (TILE_TOKENS // plan.fields), ends)

    lists = scratch.sources, scratch.route_ends
    return routes.compact(count, plan.chip.lanes, lists, scratch.routes.ranks, last_of_each)


def _list_origins(plan: ByTokenPlan, listed: RouteList, count: Index) -> Ref:
    """For each listed route, the row of VMEM from which it will be sent. The list replaces `ranks`."""
    lanes, fields = plan.chip.lanes, plan.fields

    @pl.loop(0, sub.divide_up(count, lanes))
    def _(vector: Index) -> None:
        entries = pl.ds(vector * lanes, lanes)
        source = listed.ranks[entries]
        if fields == 1:
            listed.ranks[entries] = source - sub.divide(source, SLOTS * lanes) * (SLOTS * lanes)
        else:
            token = sub.divide(listed.numbers[entries], plan.top_k)
            listed.ranks[entries] = (source & (2 * plan.group - 1)) * fields + (token & (fields - 1))

    return listed.ranks


def _split(plan: ByTokenPlan, stream: RowStream, packed: Ref, first: Index) -> None:
    """Turns a group's words of `fields` tokens in one column into words of `fields` columns of one token."""
    fields = plan.fields
    first_read, first_written = stream.row_of(first), (first & plan.group) * fields
    read = [first_read + row for row in range(plan.group)]
    written = [first_written + row for row in range(plan.group * fields)]

    @sub.for_each_vector(packed.shape[1], plan.chip.lanes, fields)
    def _(in_words: slice, *in_columns: slice) -> None:
        for source, row in enumerate(read):
            loaded = [stream.ring.rows[row, columns] for columns in in_columns]
            for token in range(fields):
                moved = (_move_field(vector, token, field, fields) for field, vector in enumerate(loaded))
                packed[written[source * fields + token], in_words] = functools.reduce(operator.or_, moved)


def _send_block(plan: ByTokenPlan, scratch: _Scratch, stream: RowStream, origins: Ref, out: Ref) -> None:
    """Sends the stream's column block of each listed route to its row of `out`."""
    lanes, words = plan.chip.lanes, plan.width // plan.fields
    ready = scratch.ring.rows if scratch.packed is None else scratch.packed
    columns = sub.aligned(stream.block, words)

    def wait_until_sent(first_entry: Index, end_entry: Index) -> None:
        sub.wait_for(end_entry - first_entry, ready.at[0, :words], out.at[0, :words], scratch.sent)

    def send_group(number: Index, previous: tuple[Index, Index]) -> tuple[Index, Index]:
        """`previous` is the range of routes that the group before is sending. Returns this group's."""
        first = number * plan.group
        end = sub.least(first + plan.group, stream.count)
        stream.wait(first, end)
        if scratch.packed is not None:
            _split(plan, stream, scratch.packed, first)

        # Wait before starting more: on JAX 0.12.2 a wait for a write waits for every DMA in flight.
        wait_until_sent(*previous)
        if scratch.packed is None:  # the previous group was sent from the ring, and is free only now
            stream.release(sub.greatest(first - plan.group, 0), first)
        else:
            stream.release(first, end)

        entries = previous[1], sub.scalar_at(scratch.route_ends, end - 1, lanes)

        @pl.loop(*entries)
        def _(entry: Index) -> None:
            origin, target = (sub.scalar_at(ref, entry, lanes) for ref in (origins, scratch.routes.rows))
            pltpu.make_async_copy(ready.at[origin, :words], out.at[target, columns], scratch.sent).start()

        return entries

    stream.begin()
    no_routes = jnp.int32(0), jnp.int32(0)
    wait_until_sent(*lax.fori_loop(0, sub.divide_up(stream.count, plan.group), send_group, no_routes))


def _body(
    plan: ByTokenPlan, subcore: Index, x: Ref, rows: Ref, shares: Ref, out: Ref, scratch: _Scratch
) -> None:
    first_cell, end_cell = sub.load_range(shares, subcore, scratch.share, plan.chip.lanes)

    @routes.for_each_batch(first_cell, end_cell, rows.shape[0] // (TILE_TOKENS * plan.top_k), plan.batch)
    def _(span: Index, first_tile: Index, end_tile: Index) -> None:
        count = scratch.routes.load(rows, first_tile, end_tile - first_tile, plan.top_k, plan.chip.lanes)
        sources = _list_sources(plan, scratch, first_tile, count)
        origins = _list_origins(plan, scratch.routes, count)

        @sub.for_each_in_block(span, plan.span)
        def _(block: Index) -> None:
            stream = RowStream(scratch.ring, sub.word_rows(x), scratch.sources, 1, block, sources)
            _send_block(plan, scratch, stream, origins, out)


def _tile_costs(plan: ByTokenPlan, tiled: Array) -> Array:
    """Roughly in instructions, counting one for each vector that is read or sent."""
    vectors = plan.width // plan.chip.lanes
    counts = (tiled >= 0).reshape(len(tiled), -1, plan.fields * plan.top_k).sum(axis=2, dtype=jnp.int32)
    reading = jnp.where(counts > 0, (3 * plan.fields - 2) * vectors + 10, 0)
    sending = counts * (vectors // plan.fields + 15)
    return plan.span * (reading + sending).sum(axis=1) + routes.listing_cost(plan.chip, plan.top_k)


def run(plan: ByTokenPlan, x: Array, rows: Array, num_rows: int) -> Array:
    """`rows` is int32[T, K], and names no row twice."""
    chip, fields = plan.chip, plan.fields
    dtype = x.dtype if fields == 1 else jnp.dtype(jnp.int32)
    tiled = routes.by_tile(rows, -1)
    shares = routes.even_shares(
        _tile_costs(plan, tiled), x.shape[1] // (plan.width * plan.span), chip.subcores
    )

    sources = pltpu.VMEM((plan.batch * TILE_TOKENS + GRANULE,), jnp.int32)
    scratch = _Scratch(
        share=pltpu.VMEM((GRANULE,), jnp.int32),
        routes=RouteList.scratch(plan.batch * TILE_TOKENS * plan.top_k),
        sources=sources,
        route_ends=sources,
        ring=RowRing.scratch(chip.lanes, plan.width, dtype),
        packed=None if fields == 1 else pltpu.VMEM((2 * plan.group * fields, plan.width // fields), dtype),
        sent=pltpu.SemaphoreType.DMA,
    )
    row_bytes = 4 * x.shape[1] // fields
    moved = (len(x) + min(rows.size, num_rows)) * row_bytes  # with every route valid
    return launch(
        functools.partial(_body, plan),
        (x, tiled.reshape(-1), shares),
        name="ragged_gather_v2",
        chip=chip,
        out_shape=(max(num_rows, TILE_ROWS), x.shape[1] // fields),
        out_dtype=dtype,
        scratch=scratch,
        cost=pl.CostEstimate(flops=0, transcendentals=0, bytes_accessed=moved),
    )
