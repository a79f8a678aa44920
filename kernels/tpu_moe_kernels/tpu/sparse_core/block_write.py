"""Writes a buffer of word rows to its place in an output, whole or in part."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.words import TILE_COLUMNS


class BlockWrite:
    """The copy of `buffer` to a block of `out`: one DMA for a whole block, and row by row for a part.

    `place` is the block's number along each axis. It leaves out the rows of `buffer` that are not in
    the range `rows`, and whatever would lie outside `out`.
    """

    def __init__(
        self,
        buffer: Ref,
        out: Ref,
        place: tuple[Index, Index],
        semaphore: Ref,
        rows: tuple[Index, Index] | None = None,
    ) -> None:
        self.buffer, self.out, self.place, self.semaphore = buffer, out, place, semaphore
        height, width = buffer.shape
        self.first_row, self.first_piece = place[0] * height, place[1] * (width // TILE_COLUMNS)
        first, end = (0, height) if rows is None else rows
        self.first: Index = first
        count = sub.least(out.shape[0] - self.first_row, end) - self.first
        self.pieces = sub.least(out.shape[1] // TILE_COLUMNS - self.first_piece, width // TILE_COLUMNS)
        self.is_whole = (count == height) & (self.pieces == width // TILE_COLUMNS)
        self.single_rows = jnp.where(self.is_whole, 0, count)

    def start(self) -> None:
        self._if_whole("start")

        @pl.loop(self.first, self.first + self.single_rows)
        def _(row: Index) -> None:
            target = (self.out, self.first_row + row, self.first_piece)
            sub.start_row((self.buffer, row, 0), target, self.pieces, self.semaphore)

    def wait(self) -> None:
        self._if_whole("wait")
        sub.wait_for_pieces(self.single_rows * self.pieces, self.buffer, self.out, self.semaphore)

    def _if_whole(self, action: str) -> None:
        if any(block > size for block, size in zip(self.buffer.shape, self.out.shape, strict=True)):
            return  # no block is whole, and its slice would not lower

        @pl.when(self.is_whole)
        def _() -> None:
            block = tuple(map(sub.aligned, self.place, self.buffer.shape))
            getattr(pltpu.make_async_copy(self.buffer, self.out.at[block], self.semaphore), action)()
