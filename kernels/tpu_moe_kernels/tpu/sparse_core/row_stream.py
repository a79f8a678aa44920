"""Reads listed rows from HBM through a ring in VMEM, with several gathers in flight.

    stream.begin()
    for each run of at most `lanes` entries, in order:
        stream.wait(first, end)
        ... ring.rows[stream.row_of(entry)] ...
        stream.release(first, end)

The ring has a slot for each gather, which is a vector of rows. Where a run starts and ends says which
gather to wait for and which slot is free again, so the stream keeps no state.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import GATHERS_IN_FLIGHT

SLOTS = GATHERS_IN_FLIGHT + 1  # the subcore works on one


class RowRing(NamedTuple):
    rows: Ref  # [SLOTS * lanes, words in a column block]
    arrived: Ref  # a semaphore for each slot

    @classmethod
    def scratch(cls, lanes: int, words: int, dtype: jnp.dtype) -> "RowRing":
        return cls(pltpu.VMEM((SLOTS * lanes, words), dtype), pltpu.SemaphoreType.DMA((SLOTS,)))


@dataclass(frozen=True)
class RowStream:
    """Entry i, below `count`, is one column block of the word row `x[indices[i] // per_row]`."""

    ring: RowRing
    x: Ref
    indices: Ref
    per_row: int
    block: Index
    count: Index
    indirect: bool = True  # whether a whole vector of rows is one DMA, or one for each row

    @property
    def lanes(self) -> int:
        return self.ring.rows.shape[0] // SLOTS

    def begin(self) -> None:
        pl.loop(0, SLOTS)(lambda vector: self._gather(vector, "start"))

    def wait(self, first: Index, end: Index) -> None:
        """Makes entries `first` to `end` readable. The previous run ended at `first`."""
        vector = sub.divide_up(first, self.lanes)
        pl.when(vector * self.lanes < end)(lambda: self._gather(vector, "wait"))

    def row_of(self, entry: Index) -> Index:
        return lax.rem(entry, jnp.int32(self.ring.rows.shape[0]))

    def release(self, first: Index, end: Index) -> None:
        """Gives up entries `first` to `end`. If that frees a slot, the next gather starts into it."""
        vector = sub.divide(first, self.lanes)
        pl.when(vector < sub.divide(end, self.lanes))(lambda: self._gather(vector + SLOTS, "start"))

    def _gather(self, vector: Index, action: Literal["start", "wait"]) -> None:
        lanes, words = self.lanes, self.ring.rows.shape[1]
        slot, first = lax.rem(vector, jnp.int32(SLOTS)), vector * lanes
        arrived, columns = self.ring.arrived.at[slot], sub.aligned(self.block, words)
        single_rows = sub.least(self.count - first, lanes)

        if self.indirect:

            @pl.when(single_rows == lanes)
            def _() -> None:
                rows = sub.divide(self.indices[pl.ds(first, lanes)], self.per_row)
                ends = self.x.at[rows, columns], self.ring.rows.at[sub.aligned(slot, lanes)]
                getattr(pltpu.make_async_copy(*ends, arrived), action)()

            # An indirect DMA moves a whole vector of rows. Reading the rest singly wastes no byte.
            single_rows = jnp.where(single_rows == lanes, 0, single_rows)

        @pl.loop(0, single_rows)
        def _(lane: Index) -> None:
            row = sub.divide(sub.splat(self.indices, first + lane, lanes)[0], self.per_row)
            ends = self.x.at[row, columns], self.ring.rows.at[slot * lanes + lane, :words]
            getattr(pltpu.make_async_copy(*ends, arrived), action)()
