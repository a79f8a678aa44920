"""Writes a consumer's results, which it holds transposed (columns by rows), to the output.

They pass through SMEM a piece of 32 rows at a time. A tile's last rows border on the next group's,
so nothing past `tile.rows` may be written.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.quantize_rows import store_quantized
from tpu_moe_kernels.gpu.hopper import smem
from tpu_moe_kernels.gpu.hopper.gmm.schedule import Tile
from tpu_moe_kernels.gpu.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.gpu.hopper.layout import SLAB
from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH
from tpu_moe_kernels.interface.rows import FP8

PIECE = 32
_SLAB_ROWS = plgpu.Layout.TILED(  # half a warp to a row
    plgpu.Tiling(((8, SLAB), (2, SLAB), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


Results = Callable[[int], Sequence[Array]]
"""Given a piece's first row, a float32 `[64, rows]` array for each of the consumer's slabs."""


@dataclass(frozen=True)
class Store(ABC):
    out: Any
    staging: Ref
    meeting: Ref  # a barrier for all the consumers
    tiles: Tiles
    width: int

    @staticmethod
    @abstractmethod
    def staging_type(tiles: Tiles, dtype: Any) -> Any: ...

    @abstractmethod
    def _store_piece(self, results: Results, row: int, height: int, tile: Tile) -> None: ...

    def __call__(self, results: Results, height: int, tile: Tile) -> None:
        for row in range(0, height, PIECE):
            pl.when(row < tile.rows)(functools.partial(self._store_piece, results, row, height, tile))

    def drain(self) -> None:  # noqa: B027
        """Called after the last tile."""

    @property
    def share(self) -> Array:
        """Which of the tile's runs of slabs this consumer has."""
        return lax.div(lax.axis_index("warpgroup"), jnp.int32(self.tiles.splits))

    def slabs(self) -> list[Array]:
        return [self.share * self.tiles.slabs + slab for slab in range(self.tiles.slabs)]

    def meet(self) -> None:
        plgpu.barrier_arrive(self.meeting)
        plgpu.barrier_wait(self.meeting)

    def _stage(self, leading: tuple[Any, ...], first_column: Array | int, piece: Array) -> None:
        index, dtype = (*leading, pl.ds(0, piece.shape[1]), pl.ds(first_column, SLAB)), self.staging.dtype
        smem.write(self.staging, index, piece.astype(dtype), _swizzle(dtype), transpose=True)


def _swizzle(dtype: Any) -> int:
    """With no tiling, which would make TMA start at a multiple of 8 rows, a row must span the swizzle."""
    return 128 if jnp.dtype(dtype).itemsize == 2 else smem.NO_SWIZZLE


def output_rows(tile: Tile, rows_in_tile: Array) -> Array:
    return jnp.where(rows_in_tile < tile.rows, tile.first_row + rows_in_tile, -1)


class FloatStore(Store):
    """Whole pieces leave by TMA, while the next piece or the next tile is computed."""

    @staticmethod
    def staging_type(tiles: Tiles, dtype: Any) -> Any:
        shape = (tiles.shares, tiles.store_buffers, tiles.slabs, min(PIECE, tiles.rows), SLAB)
        return plgpu.SMEM(shape, dtype, transforms=smem.transforms(_swizzle(dtype)))

    def __call__(self, results: Results, height: int, tile: Tile) -> None:
        super().__call__(results, height, tile)
        pl.when(tile.rows & (PIECE - 1) != 0)(lambda: self._store_last_rows(tile))

    def _store_piece(self, results: Results, row: int, height: int, tile: Tile) -> None:
        piece, count, pieces = row // PIECE, self.tiles.store_buffers, results(row)
        # Wait until TMA has read the buffer's last contents, then fill it.
        if piece == 0 or piece >= count:
            plgpu.wait_smem_to_gmem(count - 1 if piece else 0, wait_read_only=True)
        for i, values in enumerate(pieces):
            self._stage((self.share, piece % count, i), 0, values)
        plgpu.commit_smem()

        # Only a whole piece may leave by TMA. `_store_last_rows` takes the rest.
        def send() -> None:
            for i, slab in enumerate(self.slabs()):
                window = pl.ds(tile.first_row + row, PIECE), pl.ds(tile.first_column + slab * SLAB, SLAB)
                source = self.staging.at[self.share, piece % count, i]
                plgpu.copy_smem_to_gmem(source, self.out.at[window], commit_group=i == len(pieces) - 1)

        if row + PIECE <= height:
            pl.when(row + PIECE <= tile.rows)(send)

    def _store_last_rows(self, tile: Tile) -> None:
        piece, whole = tile.rows >> 5, [pl.ds(0, size) for size in self.staging.shape[3:]]
        buffer = lax.rem(piece, jnp.int32(self.tiles.store_buffers))
        for i, slab in enumerate(self.slabs()):
            values = smem.read(
                self.staging, (self.share, buffer, i, *whole), _SLAB_ROWS, _swizzle(self.staging.dtype)
            )
            rows, columns = (lanes.iota(values.shape, axis, _SLAB_ROWS) for axis in (0, 1))
            index = output_rows(tile, piece * PIECE + rows), tile.first_column + slab * SLAB + columns
            lanes.store(self.out, index, values, _SLAB_ROWS, runs=True)

    def drain(self) -> None:
        plgpu.wait_smem_to_gmem(0)


class QuantizingStore(Store):
    """A scale covers 128 columns, which two consumers may share, so they trade columns for rows."""

    @staticmethod
    def staging_type(tiles: Tiles, dtype: Any) -> Any:
        # Four spare columns put the rows that a warp writes together in different banks.
        return plgpu.SMEM((min(PIECE, tiles.rows), tiles.columns + 4), jnp.float32)

    def _store_piece(self, results: Results, row: int, height: int, tile: Tile) -> None:
        for slab, values in zip(self.slabs(), results(row), strict=True):
            self._stage((), slab * SLAB, values)
        self.meet()

        count, layout = self.staging.shape[0] // self.tiles.consumers, lanes.row_per_warp(4)
        first = self.share * count
        rows = output_rows(tile, row + first + lanes.iota((count,), 0, layout.reduce(1)))
        for column in range(0, self.tiles.columns, ROW_SCALE_WIDTH):
            block = smem.read(self.staging, (pl.ds(first, count), pl.ds(column, ROW_SCALE_WIDTH)), layout)
            store_quantized(self.out, block, rows, tile.first_column + column, self.width, layout)
        self.meet()


def store_for(dtype: Any) -> type[Store]:
    return QuantizingStore if dtype == FP8 else FloatStore
