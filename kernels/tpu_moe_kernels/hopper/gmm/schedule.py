"""Which tile of the output each step of a persistent block computes.

A group's rows are split evenly over as few row tiles as hold them. Tiles are numbered group by
group, row tiles first, so that blocks running at the same time share a weight and HBM sends it once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import lanes
from tpu_moe_kernels.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.hopper.lanes import Ref

BAND = 16  # row tiles that cross all the columns before the next ones start, so their rows stay in L2


class Tile(NamedTuple):
    group: Array
    first_row: Array
    rows: Array
    first_column: Array


class Tables(NamedTuple):
    """In SMEM. Entry g is the count before group g, and the last entry is the total."""

    rows_before: Ref
    tiles_before: Ref
    warp_totals: Ref

    @staticmethod
    def types(groups: int) -> "Tables":
        counts = plgpu.SMEM((groups + 1,), jnp.int32)
        return Tables(counts, counts, plgpu.SMEM((2, lanes.WARPS), jnp.int32))


def _div(a: Array, b: Array | int) -> Array:
    # Nothing here is negative, and unsigned division is the shorter one.
    return lax.div(a.astype(jnp.uint32), jnp.asarray(b).astype(jnp.uint32)).astype(jnp.int32)


@dataclass(frozen=True)
class Schedule:
    tables: Tables
    tiles: Tiles
    column_tiles: int
    blocks: int

    def fill(self, group_sizes: Ref, first_row: Array | int) -> None:
        """Run by one warpgroup, before any calls `for_each_tile`."""
        groups = lanes.chunk_indices(self.tables.rows_before.shape[0])
        sizes = [jnp.maximum(lanes.load(group_sizes, (g,), lanes.EACH_THREAD), 0) for g in groups]
        row_tiles = [_div(size + (self.tiles.rows - 1), self.tiles.rows) for size in sizes]
        rows_before = lanes.sums_before(sizes, self.tables.warp_totals.at[0])
        row_tiles_before = lanes.sums_before(row_tiles, self.tables.warp_totals.at[1])
        for g, rows, tiles in zip(groups, rows_before, row_tiles_before, strict=True):
            lanes.store(self.tables.rows_before, (g,), first_row + rows, lanes.EACH_THREAD)
            lanes.store(self.tables.tiles_before, (g,), tiles * self.column_tiles, lanes.EACH_THREAD)

    def for_each_tile(self, visit: Callable[[Tile, Any], Any], carry: Any) -> Any:
        block = lax.axis_index("block")
        total = self.tables.tiles_before[self.tables.tiles_before.shape[0] - 1]
        turns = _div(total - block + (self.blocks - 1), self.blocks)
        return lax.fori_loop(0, turns, lambda turn, carry: visit(self._tile(turn * self.blocks + block), carry), carry)

    def _tile(self, number: Array) -> Tile:
        rows_before, tiles_before, _ = self.tables
        groups = tiles_before.shape[0] - 1
        group = jnp.int32(0)
        for bit in reversed(range((groups - 1).bit_length())):
            further = jnp.minimum(group + (1 << bit), groups)
            group = jnp.where(tiles_before[further] <= number, further, group)

        start = rows_before[group]
        size = rows_before[group + 1] - start
        row_tiles = _div(size + (self.tiles.rows - 1), self.tiles.rows)
        in_group = number - tiles_before[group]
        band_start = _div(in_group, BAND * self.column_tiles) * BAND
        band_height = jnp.minimum(row_tiles - band_start, BAND)
        in_band = in_group - band_start * self.column_tiles
        column_tile = _div(in_band, band_height)
        row_tile = band_start + in_band - column_tile * band_height

        rows = _div(size + row_tiles - 1, row_tiles)
        offset = row_tile * rows
        return Tile(group, start + offset, jnp.minimum(rows, size - offset), column_tile * self.tiles.columns)
