"""Writes a consumer's results, which it holds transposed (columns by rows), to the output.

They pass through SMEM a piece of 32 rows at a time. A tile's last rows border on the next group's,
so nothing past `tile.rows` may be written.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import lanes, smem
from tpu_moe_kernels.hopper.gmm.schedule import Tile
from tpu_moe_kernels.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.hopper.packing import SLAB
from tpu_moe_kernels.hopper.quantize_rows import quantize_block
from tpu_moe_kernels.operands import ROW_SCALE_WIDTH
from tpu_moe_kernels.xla import FP8

PIECE = 32
_SLAB_ROWS = plgpu.Layout.TILED(  # half a warp to a row
    plgpu.Tiling(((8, SLAB), (2, SLAB), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


Results = Callable[[int], Sequence[Array]]
"""Given a piece's first row, a float32 `[64, rows]` array for each of the consumer's slabs."""


@dataclass(frozen=True)
class Store:
    out: Any
    staging: dict[str, Ref]
    tiles: Tiles
    consumer: Array
    width: int

    def _first_columns(self, tile: Tile) -> list[Array]:
        first_slab = self.consumer * self.tiles.slabs
        return [tile.first_column + (first_slab + slab) * SLAB for slab in range(self.tiles.slabs)]

    def drain(self) -> None:
        """Called after the last tile."""


def _stage(buffer: Ref, leading: tuple[Any, ...], first_column: Array | int, piece: Array) -> None:
    index = (*leading, pl.ds(0, piece.shape[1]), pl.ds(first_column, SLAB))
    smem.write_transposed(buffer, index, piece.astype(buffer.dtype), _swizzle(buffer.dtype))


def _swizzle(dtype: Any) -> int:
    """With no tiling, which would make TMA start at a multiple of 8 rows, a row must span the swizzle."""
    return 128 if jnp.dtype(dtype).itemsize == 2 else smem.NO_SWIZZLE


def _output_rows(tile: Tile, rows_in_tile: Array) -> Array:
    return jnp.where(rows_in_tile < tile.rows, tile.first_row + rows_in_tile, -1)


class FloatStore(Store):
    """Whole pieces leave by TMA, while the next piece or the next tile is computed."""

    @staticmethod
    def staging_types(tiles: Tiles, dtype: Any) -> dict[str, Any]:
        shape = (tiles.consumers, tiles.store_buffers, tiles.slabs, min(PIECE, tiles.rows), SLAB)
        return dict(buffers=plgpu.SMEM(shape, dtype, transforms=smem.transforms(_swizzle(dtype))))

    def __call__(self, results: Results, height: int, tile: Tile) -> None:
        for row in range(0, height, PIECE):
            pl.when(row < tile.rows)(functools.partial(self._store_piece, results, row, row + PIECE <= height, tile))
        pl.when(tile.rows & (PIECE - 1) != 0)(lambda: self._store_last_rows(tile))

    def _store_piece(self, results: Results, row: int, may_be_whole: bool, tile: Tile) -> None:
        piece, count, buffers = row // PIECE, self.tiles.store_buffers, self.staging["buffers"]
        pieces = results(row)
        if piece == 0 or piece >= count:
            plgpu.wait_smem_to_gmem(count - 1 if piece else 0, wait_read_only=True)
        for slab, values in enumerate(pieces):
            _stage(buffers, (self.consumer, piece % count, slab), 0, values)
        plgpu.commit_smem()
        for slab, column in enumerate(self._first_columns(tile) if may_be_whole else ()):
            plgpu.copy_smem_to_gmem(
                buffers.at[self.consumer, piece % count, slab],
                self.out.at[pl.ds(tile.first_row + row, PIECE), pl.ds(column, SLAB)],
                predicate=row + PIECE <= tile.rows,
                commit_group=slab == len(pieces) - 1,
            )

    def _store_last_rows(self, tile: Tile) -> None:
        piece, buffers = tile.rows >> 5, self.staging["buffers"]
        buffer, whole = lax.rem(piece, jnp.int32(self.tiles.store_buffers)), [pl.ds(0, n) for n in buffers.shape[3:]]
        for slab, column in enumerate(self._first_columns(tile)):
            values = smem.read(buffers, (self.consumer, buffer, slab, *whole), _SLAB_ROWS, _swizzle(buffers.dtype))
            rows, columns = (lanes.iota(values.shape, axis, _SLAB_ROWS) for axis in (0, 1))
            index = _output_rows(tile, piece * PIECE + rows), column + columns
            lanes.store(self.out, index, values, _SLAB_ROWS, runs=True)

    def drain(self) -> None:
        plgpu.wait_smem_to_gmem(0)


class QuantizingStore(Store):
    """A scale covers 128 columns, which two consumers may share, so they trade columns for rows."""

    @staticmethod
    def staging_types(tiles: Tiles, dtype: Any) -> dict[str, Any]:
        # Four spare columns put the rows that a warp writes together in different banks.
        shape = (min(PIECE, tiles.rows), tiles.columns + 4)
        return dict(
            buffer=plgpu.SMEM(shape, jnp.float32),
            turn=plgpu.Barrier(num_arrivals=tiles.consumers),
        )

    def __call__(self, results: Results, height: int, tile: Tile) -> None:
        for row in range(0, height, PIECE):
            pl.when(row < tile.rows)(functools.partial(self._store_piece, results, row, tile))

    def _store_piece(self, results: Results, row: int, tile: Tile) -> None:
        buffer = self.staging["buffer"]
        for slab, values in enumerate(results(row)):
            _stage(buffer, (), (self.consumer * self.tiles.slabs + slab) * SLAB, values)
        self._meet()

        share, layout = buffer.shape[0] // self.tiles.consumers, lanes.row_per_warp(4)
        rows = _output_rows(tile, row + self.consumer * share + lanes.iota((share,), 0, layout.reduce(1)))
        for column in range(0, self.tiles.columns, ROW_SCALE_WIDTH):
            block = smem.read(buffer, (pl.ds(self.consumer * share, share), pl.ds(column, ROW_SCALE_WIDTH)), layout)
            first_column = tile.first_column + column
            if self.width % ROW_SCALE_WIDTH:  # columns past the end must not set the scale
                block = jnp.where(first_column + lanes.iota(block.shape, 1, layout) < self.width, block, 0.0)
            quantize_block(self.out, block, rows, first_column, layout)
        self._meet()

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.staging["turn"])
        plgpu.barrier_wait(self.staging["turn"])


def store_for(dtype: Any) -> type[FloatStore | QuantizingStore]:
    return QuantizingStore if dtype == FP8 else FloatStore
