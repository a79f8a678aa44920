"""The valid routes of a run of tokens, listed in token order by a prefix sum."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels.interface.sizes import pad_to, round_up
from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import GRANULE, Chip

TILE_TOKENS = 16
"""Tokens are dealt to subcores in tiles: a tile of bfloat16 rows, and whole granules of routes."""

MAX_TOP_K = 512
"""The routes of one tile must fit in VMEM."""


def tiles_in_batch(chip: Chip, tiles: int, top_k: int) -> int:
    """How many tiles' routes a subcore lists at once. Each list may take a 48th of its VMEM."""
    return max(1, min(tiles, chip.vmem_bytes // 48 // (4 * TILE_TOKENS * top_k)))


def listing_cost(chip: Chip, top_k: int) -> int:
    """The instructions that it takes to load and scan a tile's routes, valid or not."""
    return 20 * (TILE_TOKENS * top_k // chip.lanes) + 10


def by_tile(per_route: Array, fill: int) -> Array:
    """`[T, K]` as `[tiles, TILE_TOKENS, K]`."""
    tokens, top_k = per_route.shape
    return pad_to(per_route, round_up(tokens, TILE_TOKENS), top_k, fill=fill).reshape(-1, TILE_TOKENS, top_k)


def even_shares(tile_costs: Array, spans: int, subcores: int) -> Array:
    """Cuts the grid of column spans and tiles into one run for each subcore, all of about equal cost.

    Cell (span, tile) has the number `span * tiles + tile`. Granule s of the result starts with the
    first cell of subcore s and the first of the next.
    """
    costs = tile_costs.astype(jnp.float32)
    middles = jnp.cumsum(costs) - costs / 2
    span, remainder = np.divmod(np.arange(subcores + 1, dtype=np.int32) * spans, subcores)
    targets = (remainder / subcores).astype(np.float32) * costs.sum()
    cuts = span * len(costs) + (middles < targets[:, None]).sum(axis=1, dtype=jnp.int32)
    return pad_to(jnp.stack([cuts[:-1], cuts[1:]], axis=1), GRANULE).reshape(-1)


def for_each_batch(first_cell: Index, end_cell: Index, tiles: int, batch: int) -> Callable[..., None]:
    """Calls `body(span, first_tile, end_tile)` over a run of cells, at most `batch` tiles at a time."""

    def run(body: Callable[[Index, Index, Index], None]) -> None:
        @pl.loop(sub.divide(first_cell, tiles), sub.divide_up(end_cell, tiles))
        def _(span: Index) -> None:
            first = sub.greatest(first_cell - span * tiles, 0)
            end = sub.least(end_cell - span * tiles, tiles)

            @pl.loop(0, sub.divide_up(end - first, batch))
            def _(number: Index) -> None:
                first_tile = first + number * batch
                body(span, first_tile, sub.least(first_tile + batch, end))

    return run


def compact(
    length: Index,
    lanes: int,
    lists: Sequence[Ref],
    ranks: Ref,
    candidates: Callable[[pl.Slice, Array], tuple[Array, Sequence[Array]]],
) -> Index:
    """Fills `lists` with the entries to keep among `length` candidates, in order, and counts them.

    `candidates(place, positions)` takes a vector of them, as a slice and as numbers. It gives a mask of
    those to keep, and a vector for each list. `ranks[i]` becomes the number kept before candidate i.
    """
    lane_numbers = jnp.arange(lanes, dtype=jnp.int32)

    def append(vector: Index, count: Index) -> Index:
        first = vector * lanes
        keep, entries = candidates(pl.ds(first, lanes), first + lane_numbers)
        ones = keep.astype(jnp.int32)
        counts = plsc.cumsum(ones) + count
        ranks[pl.ds(first, lanes)] = before = counts - ones
        for ref, values in zip(lists, entries, strict=True):
            plsc.store_scatter(ref, [before], values, mask=keep)
        return counts[lanes - 1]

    return lax.fori_loop(0, sub.divide_up(length, lanes), append, jnp.int32(0))


class RouteList(NamedTuple):
    """Entry i is a valid route: its row, and its number counted from the first tile that was loaded."""

    rows: Ref
    numbers: Ref
    ranks: Ref  # by route number, and for one past the last: how many valid routes come before it
    semaphore: Ref

    @classmethod
    def scratch(cls, capacity: int) -> "RouteList":
        entries = pltpu.VMEM((capacity + GRANULE,), jnp.int32)
        return cls(entries, entries, entries, pltpu.SemaphoreType.DMA)

    def load(self, rows_hbm: Ref, first_tile: Index, tiles: Index, top_k: int, lanes: int) -> Index:
        """Lists the routes whose row is not negative, and counts them."""
        sub.load_blocks(rows_hbm, self.rows, first_tile, tiles, TILE_TOKENS * top_k, self.semaphore)

        def valid_routes(place: pl.Slice, numbers: Array) -> tuple[Array, Sequence[Array]]:
            rows = self.rows[place]  # compacted in place: entries only move forward
            return rows >= 0, (rows, numbers)

        length = tiles * (TILE_TOKENS * top_k)
        count = compact(length, lanes, (self.rows, self.numbers), self.ranks, valid_routes)
        self.ranks[pl.ds(length, lanes)] = jnp.full((lanes,), count)
        return count
