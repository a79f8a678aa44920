"""Writes a buffer of word rows to its place in an output, whole or in part."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref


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
        first, end = (0, height) if rows is None else rows
        self.first: Index = first
        count = sub.least(out.shape[0] - place[0] * height, end) - self.first
        self.is_full_width = place[1] < out.shape[1] // width
        self.is_whole = (count == height) & self.is_full_width
        self.single_rows = jnp.where(self.is_whole, 0, count)

    def start(self) -> None:
        self._copy("start")

    def wait(self) -> None:
        self._copy("wait")

    def _copy(self, action: Literal["start", "wait"]) -> None:
        (height, width), (out_height, out_width) = self.buffer.shape, self.out.shape

        def copy(source: Ref, target: Ref) -> None:
            getattr(pltpu.make_async_copy(source, target, self.semaphore), action)()

        def copy_rows(words: int) -> None:
            columns = pl.ds(pl.multiple_of(self.place[1] * width, width), words)

            @pl.loop(self.first, self.first + self.single_rows)
            def _(row: Index) -> None:
                copy(self.buffer.at[row, :words], self.out.at[self.place[0] * height + row, columns])

        # A slice that is larger than `out` would not lower, even in a branch that never runs.
        if height <= out_height and width <= out_width:
            block = tuple(map(sub.aligned, self.place, self.buffer.shape))
            pl.when(self.is_whole)(lambda: copy(self.buffer, self.out.at[block]))
        if width <= out_width:
            pl.when(self.is_full_width)(functools.partial(copy_rows, width))
        if out_width % width:
            pl.when(~self.is_full_width)(functools.partial(copy_rows, out_width % width))
