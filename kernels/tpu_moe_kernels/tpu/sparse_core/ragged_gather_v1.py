"""The ragged gather, with every DMA issued by hand.

    out[i] = x[indices[i]]    for start <= i < end

The range is cut into chunks of one row for each lane, and the rows into column blocks. Subcores take
the cells of that grid in turn. For each, a subcore loads the indices, reads the word rows that hold the
wanted rows, moves each row's bits to their place in the output's words, and writes those.
"""

import functools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.block_write import BlockWrite
from tpu_moe_kernels.tpu.sparse_core.core_map_helper import launch
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import GRANULE, Chip
from tpu_moe_kernels.tpu.sparse_core.words import per_word, stored_rows


@dataclass(frozen=True)
class GatherPlan:
    chip: Chip
    dtype: jnp.dtype
    rows: int  # of the output
    columns: int
    width: int  # of a column block

    @classmethod
    def fit(
        cls, chip: Chip, dtype: jnp.dtype, rows: int, columns: int, buffers: int, other_bytes: int
    ) -> "GatherPlan":
        """The plan for a kernel that holds `buffers` cells at once, each as read and as written."""
        written = 0 if per_word(dtype) == 1 else chip.lanes // per_word(dtype)
        width = chip.block_width(
            columns,
            row_blocks=pl.cdiv(rows, chip.lanes),
            column_bytes=buffers * 4 * (chip.lanes + written),
            other_bytes=other_bytes,
        )
        return cls(chip, dtype, rows, columns, width)

    @property
    def blocks(self) -> int:
        return self.columns // self.width

    @property
    def out_shape(self) -> tuple[int, int]:
        return stored_rows(self.rows, self.dtype), self.columns

    @property
    def cost(self) -> pl.CostEstimate:
        """With every row in the range. Each is read as a word row, and written as its share of one."""
        read = 4 * self.rows * self.columns
        return pl.CostEstimate(flops=0, transcendentals=0, bytes_accessed=read + read // per_word(self.dtype))

    def locate(self, cell: Index) -> tuple[Index, Index]:
        """The chunk and the column block of a cell."""
        chunk = sub.divide(cell, self.blocks)
        return chunk, cell - chunk * self.blocks

    def __str__(self) -> str:
        return f"blocks of {self.chip.lanes} rows x {self.width} columns on {self.chip.subcores} subcores"


def interleave(gathered: Ref, indices: Array, out: Ref) -> None:
    """Moves row i from field `indices[i] % p` of `gathered[i]` to field i % p of `out[i // p]`."""
    lanes, width = gathered.shape
    fields = lanes // out.shape[0]
    bits = 32 // fields
    offsets = (indices & (fields - 1)) * bits
    shifts = [jnp.full((lanes,), offsets[row]) for row in range(lanes)]

    def placed(row: int, columns: slice) -> Array:
        field = lax.shift_right_logical(gathered[row, columns], shifts[row])
        if row % fields < fields - 1:  # the shift below clears the last field's upper bits
            field &= (1 << bits) - 1
        return field << (row % fields * bits) if row % fields else field

    @plsc.parallel_loop(0, width, lanes)
    def _(column: Index) -> None:
        columns = pl.ds(column, lanes)
        for word_row in range(out.shape[0]):
            rows = range(word_row * fields, (word_row + 1) * fields)
            out[word_row, columns] = functools.reduce(operator.or_, (placed(row, columns) for row in rows))


class CellMover(NamedTuple):
    """Gathers one cell at a time, and touches no row outside the range."""

    indices: Ref
    gathered: Ref
    interleaved: Ref | None  # 32-bit rows are written as they were read
    semaphore: Ref

    @classmethod
    def scratch(cls, plan: GatherPlan) -> "CellMover":
        lanes, fields = plan.chip.lanes, per_word(plan.dtype)
        return cls(
            pltpu.VMEM((GRANULE,), jnp.int32),
            pltpu.VMEM((lanes, plan.width), plan.dtype if fields == 1 else jnp.int32),
            None if fields == 1 else pltpu.VMEM((lanes // fields, plan.width), jnp.int32),
            pltpu.SemaphoreType.DMA,
        )

    def move(
        self, plan: GatherPlan, refs: tuple[Ref, Ref, Ref], cell: Index, start: Index, end: Index
    ) -> None:
        """`refs` are the word rows of x, the indices, and the word rows of the output."""
        x, indices, out = refs
        lanes, fields = plan.chip.lanes, per_word(plan.dtype)
        chunk, block = plan.locate(cell)
        first_row = chunk * lanes
        first, last = sub.greatest(start - first_row, 0), sub.least(end - first_row, lanes)

        pltpu.sync_copy(indices.at[sub.aligned(sub.divide(first_row, GRANULE), GRANULE)], self.indices)
        offset = first_row & (GRANULE - 1)
        columns = sub.aligned(block, plan.width)

        @pl.loop(first, last)
        def _(lane: Index) -> None:
            row = sub.divide(sub.splat(self.indices, offset + lane, lanes)[0], fields)
            pltpu.make_async_copy(
                x.at[row, columns], self.gathered.at[lane, : plan.width], self.semaphore
            ).start()

        sub.wait_for(last - first, x.at[0, : plan.width], self.gathered.at[0, : plan.width], self.semaphore)

        ready = self.gathered
        if self.interleaved is not None:
            interleave(ready, self.indices[pl.ds(pl.multiple_of(offset, lanes), lanes)], self.interleaved)
            ready = self.interleaved
        word_rows = sub.divide(first, fields), sub.divide_up(last, fields)
        write = BlockWrite(ready, out, (chunk, block), self.semaphore, word_rows)
        write.start()
        write.wait()


def plan(chip: Chip, dtype: jnp.dtype, rows: int, columns: int) -> GatherPlan:
    return GatherPlan.fit(chip, dtype, rows, columns, buffers=1, other_bytes=0)


def run(plan: GatherPlan, x: Array, indices: Array, bounds: Array) -> Array:
    """`bounds` is a granule that begins with `start` and `end`; an empty range is (0, 0)."""
    chip = plan.chip

    def body(subcore: Index, x: Ref, indices: Ref, bounds: Ref, out: Ref, mover: CellMover) -> None:
        start, end = sub.load_range(bounds, 0, mover.indices, chip.lanes)
        first_cell = sub.divide(start, chip.lanes) * plan.blocks + subcore
        end_cell = sub.divide_up(end, chip.lanes) * plan.blocks

        @pl.loop(0, sub.divide_up(end_cell - first_cell, chip.subcores))
        def _(turn: Index) -> None:
            refs = sub.word_rows(x), indices, sub.word_rows(out)
            mover.move(plan, refs, first_cell + turn * chip.subcores, start, end)

    return launch(
        body,
        (x, indices, bounds),
        name="ragged_gather_v1",
        chip=chip,
        out_shape=plan.out_shape,
        out_dtype=x.dtype,
        scratch=CellMover.scratch(plan),
        cost=plan.cost,
    )
