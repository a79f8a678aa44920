"""Which tile of the output each step of a persistent block computes.

A group's rows are split evenly over as few row tiles as hold them. Tiles are numbered group by
group, row tiles first, so that blocks running at the same time share a weight and HBM sends it once.
A group whose matrix has extreme scales gets short tiles, which `exact_product.py` takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref, quotient
from tpu_moe_kernels.gpu.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.interface.operands import OneToken

BAND = 16  # row tiles that cross all the columns before the next ones start, so their rows stay in L2
MOST_UNROLLED_ROUTES = 16


class Tile(NamedTuple):
    group: Array
    first_row: Array
    rows: Array
    first_column: Array
    is_extreme: Array | None  # None if no matrix of this format can be


class Tables(NamedTuple):
    """In SMEM. Entry g is the count before group g, for g up to the number of groups."""

    rows_before: Ref
    tiles_before: Ref  # doubled, with the group's `is_extreme` in the lowest bit
    warp_totals: Ref
    filled: Ref  # a barrier

    @staticmethod
    def types(groups: int) -> "Tables":
        counts = plgpu.SMEM((groups + 1,), jnp.int32)
        return Tables(counts, counts, plgpu.SMEM((2, lanes.WARPS), jnp.int32), plgpu.Barrier())


@dataclass(frozen=True)
class Schedule(ABC):
    tiles: Tiles
    column_tiles: int
    is_extreme: Callable[[Array], Array] | None  # of a group, or of one for each thread

    @abstractmethod
    def for_each_tile(self, visit: Callable[[Tile, Any], Any], carry: Any) -> Any:
        """Folds `visit(tile, carry)` over this block's tiles."""

    def _for_each_number(self, count: Array | int, visit: Callable[[Array, Any], Any], carry: Any) -> Any:
        block, blocks = lax.axis_index("block"), self.tiles.blocks
        turns = quotient(count - block + (blocks - 1), blocks)
        return lax.fori_loop(0, turns, lambda turn, carry: visit(turn * blocks + block, carry), carry)


@dataclass(frozen=True)
class GroupSchedule(Schedule):
    tables: Tables
    groups: int

    def fill(self, group_sizes: Ref, first_row: Ref | None) -> None:
        """Run by one warpgroup."""
        rows_before, tiles_before, warp_totals, filled = self.tables
        groups = lanes.chunk_indices(self.groups + 1)
        sizes = [jnp.maximum(lanes.load(group_sizes, (g,), lanes.EACH_THREAD), 0) for g in groups]
        flags = [None if self.is_extreme is None else self.is_extreme(g) for g in groups]
        row_tiles = list(map(self._row_tiles, sizes, flags))
        sums = lanes.sums_before(sizes, warp_totals.at[0]), lanes.sums_before(row_tiles, warp_totals.at[1])
        for g, flag, rows, tiles in zip(groups, flags, *sums, strict=True):
            lanes.store(
                rows_before, (g,), rows if first_row is None else first_row[0] + rows, lanes.EACH_THREAD
            )
            entry = tiles * (2 * self.column_tiles) + (0 if flag is None else flag.astype(jnp.int32))
            lanes.store(tiles_before, (g,), entry, lanes.EACH_THREAD)
        plgpu.barrier_arrive(filled)

    def for_each_tile(self, visit: Callable[[Tile, Any], Any], carry: Any) -> Any:
        count = self.tables.tiles_before[self.groups] >> 1
        return self._for_each_number(count, lambda number, carry: visit(self._tile(number), carry), carry)

    def _tile(self, number: Array) -> Tile:
        (rows_before, tiles_before, *_), groups = self.tables, self.groups
        # Find the tile's group by binary search.
        group = jnp.int32(0)
        for bit in reversed(range((groups - 1).bit_length())):
            further = jnp.minimum(group + (1 << bit), groups)
            group = jnp.where(tiles_before[further] <= 2 * number + 1, further, group)

        # Find its row tile and column tile: the group's tiles run band by band, down before across.
        start = rows_before[group]
        size = rows_before[group + 1] - start
        entry = tiles_before[group]
        is_extreme = None if self.is_extreme is None else entry & 1 == 1
        row_tiles, in_group = self._row_tiles(size, is_extreme), number - (entry >> 1)
        band_start = quotient(in_group, BAND * self.column_tiles) * BAND
        band_height = jnp.minimum(row_tiles - band_start, BAND)
        in_band = in_group - band_start * self.column_tiles
        column_tile = quotient(in_band, band_height)
        row_tile = band_start + in_band - column_tile * band_height

        # Share the group's rows evenly between its row tiles.
        rows = quotient(size + row_tiles - 1, row_tiles)
        offset = row_tile * rows
        return Tile(
            group,
            start + offset,
            jnp.minimum(rows, size - offset),
            column_tile * self.tiles.columns,
            is_extreme,
        )

    def _row_tiles(self, size: Array, is_extreme: Array | None) -> Array:
        usual, exact = (
            quotient(size + (rows - 1), rows) for rows in (self.tiles.rows, self.tiles.exact_rows)
        )
        return usual if is_extreme is None else jnp.where(is_extreme, exact, usual)


@dataclass(frozen=True)
class OneTokenSchedule(Schedule):
    """Each route is a group of one row, so a tile is known after one load and needs no tables."""

    one_token: OneToken

    def for_each_tile(self, visit: Callable[[Tile, Any], Any], carry: Any) -> Any:
        is_extreme = None if self.is_extreme is None else self._is_any_extreme(self.is_extreme)

        def visit_if_here(number: Array, carry: Any) -> Any:
            route, column_tile = lanes.divide(number, self.column_tiles)
            expert = self.one_token.expert(route)
            tile = Tile(expert, route, jnp.int32(1), column_tile * self.tiles.columns, is_extreme)
            return lax.cond(expert >= 0, lambda: visit(tile, carry), lambda: carry)

        return self._for_each_number(self.one_token.ids.shape[0] * self.column_tiles, visit_if_here, carry)

    def _is_any_extreme(self, is_extreme: Callable[[Array], Array]) -> Array:
        """Asked once for all the routes, while the first weights arrive, so that no tile waits for a flag."""

        def include(route: Array, found: Array) -> Array:
            expert = self.one_token.expert(route)
            return found | ((expert >= 0) & is_extreme(jnp.maximum(expert, 0)))

        routes = self.one_token.ids.shape[0]
        return lax.fori_loop(0, routes, include, jnp.bool_(False), unroll=routes <= MOST_UNROLLED_ROUTES)
