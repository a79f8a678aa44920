"""The valid routes of a run of tokens, listed in token order by a prefix sum, and the rows they name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels._jax.sparse_core import pipeline
from tpu_moe_kernels.interface.sizes import pad_to, round_up
from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import GRANULE, Chip
from tpu_moe_kernels.tpu.sparse_core.words import TILE_COLUMNS

TILE_TOKENS = 16
"""Tokens are dealt to subcores in tiles: a tile of bfloat16 rows, and whole granules of routes."""

MAX_TOP_K = 512
"""The routes of one tile must fit in VMEM."""


def tiles_in_batch(chip: Chip, tiles: int, top_k: int) -> int:
    """How many tiles' routes a subcore lists at once. Each list may take a 64th of its VMEM."""
    return max(1, min(tiles, chip.vmem_bytes // 64 // (4 * TILE_TOKENS * top_k)))


def listing_cost(chip: Chip, top_k: int) -> int:
    """The instructions that it takes to load and scan a tile's routes, valid or not."""
    return 18 * (TILE_TOKENS * top_k // chip.lanes) + 10


def by_tile(per_route: Array, fill: int) -> Array:
    """`[T, K]` as `[tiles, TILE_TOKENS, K]`."""
    tokens, top_k = per_route.shape
    return pad_to(per_route, round_up(tokens, TILE_TOKENS), top_k, fill=fill).reshape(-1, TILE_TOKENS, top_k)


def even_shares(tile_costs: Array, blocks: int, subcores: int) -> Array:
    """Cuts the grid of column blocks and tiles into one run for each subcore, all of about equal cost.

    Cell (block, tile) has the number `block * tiles + tile`. Granule s of the result starts with the
    first cell of subcore s and the first of the next.
    """
    costs = tile_costs.astype(jnp.float32)
    middles = jnp.cumsum(costs) - costs / 2
    block, remainder = np.divmod(np.arange(subcores + 1, dtype=np.int32) * blocks, subcores)
    targets = (remainder / subcores).astype(np.float32) * costs.sum()
    cuts = block * len(costs) + (middles < targets[:, None]).sum(axis=1, dtype=jnp.int32)
    return pad_to(jnp.stack([cuts[:-1], cuts[1:]], axis=1), GRANULE).reshape(-1)


def for_each_batch(first_cell: Index, end_cell: Index, tiles: int, batch: int) -> Callable[..., None]:
    """Calls `body(block, first_tile, end_tile)` over a run of cells, at most `batch` tiles at a time."""

    def run(body: Callable[[Index, Index, Index], None]) -> None:
        @pl.loop(sub.divide(first_cell, tiles), sub.divide_up(end_cell, tiles))
        def _(block: Index) -> None:
            first = sub.greatest(first_cell - block * tiles, 0)
            end = sub.least(end_cell - block * tiles, tiles)

            @pl.loop(0, sub.divide_up(end - first, batch))
            def _(number: Index) -> None:
                first_tile = first + number * batch
                body(block, first_tile, sub.least(first_tile + batch, end))

    return run


def compact(
    length: Index,
    lanes: int,
    lists: Sequence[Ref],
    candidates: Callable[[Index, Array], tuple[Array, Sequence[Array]]],
) -> Index:
    """Fills `lists` with the entries to keep among `length` candidates, in order, and counts them.

    `candidates(vector, positions)` gives a mask of those to keep, and a vector for each list.
    """

    def append(vector: Index, count: Index) -> Index:
        keep, entries = candidates(vector, vector * lanes + jnp.arange(lanes, dtype=jnp.int32))
        ones = keep.astype(jnp.int32)
        counts = plsc.cumsum(ones) + count
        for ref, values in zip(lists, entries, strict=True):
            plsc.store_scatter(ref, [counts - ones], values, mask=keep)
        return counts[lanes - 1]

    return lax.fori_loop(0, sub.divide_up(length, lanes), append, jnp.int32(0))


class RouteList(NamedTuple):
    """Entry i is a valid route: its row, and its number counted from the first tile that was loaded."""

    rows: Ref
    numbers: Ref
    semaphore: Ref

    @classmethod
    def scratch(cls, capacity: int) -> "RouteList":
        entries = pltpu.VMEM((capacity,), jnp.int32)
        return cls(entries, entries, pltpu.SemaphoreType.DMA)

    def load(self, rows_hbm: Ref, first_tile: Index, tiles: Index, top_k: int, lanes: int) -> Index:
        """Lists the routes whose row is not negative, and counts them."""
        sub.load_blocks(rows_hbm, self.rows, first_tile, tiles, TILE_TOKENS * top_k, self.semaphore)

        def valid_routes(vector: Index, numbers: Array) -> tuple[Array, Sequence[Array]]:
            rows = self.rows[pl.ds(vector * lanes, lanes)]  # compacted in place: entries only move forward
            return rows >= 0, (rows, numbers)

        return compact(tiles * (TILE_TOKENS * top_k), lanes, (self.rows, self.numbers), valid_routes)


Visitor = Callable[[Index, Ref, Index], None]
"""Takes an entry's position in its list, and the buffer and row of that buffer that hold its words."""


class RowReader(NamedTuple):
    """Reads one column block of the word rows `x[indices[i] // per_row]`, and hands each to a visitor."""

    buffer: Ref  # [lanes, words in a block], for the rows that are read by hand
    semaphore: Ref

    @classmethod
    def scratch(cls, lanes: int, words: int, dtype: jnp.dtype) -> "RowReader":
        return cls(pltpu.VMEM((lanes, words), dtype), pltpu.SemaphoreType.DMA)

    def start(self, x: Ref, indices: Ref, per_row: int, block: Index, first: Index, end: Index) -> None:
        """Starts to read entries `first` to `end`, which lie in one vector, each into the row of its lane."""
        lanes, pieces = self.buffer.shape[0], self.buffer.shape[1] // TILE_COLUMNS

        @pl.loop(first, end)
        def _(entry: Index) -> None:
            row = sub.divide(sub.splat(indices, entry, lanes)[0], per_row)
            sub.start_row(
                (x, row, block * pieces), (self.buffer, entry & (lanes - 1), 0), pieces, self.semaphore
            )

    def wait(self, x: Ref, rows: Index) -> None:
        sub.wait_for_pieces(rows * (self.buffer.shape[1] // TILE_COLUMNS), x, self.buffer, self.semaphore)

    def finish(self, x: Ref, first: Index, end: Index, visit: Visitor) -> None:
        """Visits the entries that `start` read, of which `first` is in lane 0."""
        self.wait(x, end - first)
        pl.loop(first, end)(lambda entry: visit(entry, self.buffer, entry - first))

    def stream(self, x: Ref, indices: Ref, per_row: int, block: Index, count: Index, visit: Visitor) -> None:
        """Visits the first `count` entries in order, while a pipeline gathers the next vector of rows."""
        lanes, words = self.buffer.shape
        steps = sub.divide(count, lanes)

        def visit_gathered(step: Index, gathered: Ref) -> None:
            first = step * lanes
            pl.loop(0, lanes)(lambda lane: visit(first + lane, gathered, lane))

        # An indirect DMA moves a whole vector of rows. Reading the rest by hand wastes no byte.
        self.start(x, indices, per_row, block, steps * lanes, count)
        rows = pl.BlockSpec(
            (pl.Indirect(lanes), words),
            lambda step: (sub.divide(indices[pl.ds(step * lanes, lanes)], per_row), block),
        )
        pipeline(visit_gathered, steps, rows)(x)
        self.finish(x, steps * lanes, count, visit)
