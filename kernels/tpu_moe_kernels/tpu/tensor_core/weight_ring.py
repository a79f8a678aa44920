"""Fetches the matmul's weights into a ring of three buffers, where Pallas's pipeline has only two.

With two, the next expert's weights start to arrive only at this expert's last visit, and HBM idles while
a large group is multiplied. The ring keeps two experts' weights on their way.

The fetches are numbered as the grid needs them: column tile by column tile, and in each the groups that
have rows. Fetch n goes to buffer n % 3.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.interface.weight import Weight
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, Ref
from tpu_moe_kernels.tpu.tensor_core.visits import Visits

BUFFERS = 3


class ActiveGroups(NamedTuple):
    """The groups that have rows, as int32 vectors in scalar memory."""

    before: Array  # [groups + 1]: how many come before each group
    group: Array  # [groups]: each of them, in order

    @staticmethod
    def of(visits: Visits) -> "ActiveGroups":
        before = jnp.cumulative_sum(jnp.diff(visits.bounds) > 0, dtype=jnp.int32, include_initial=True)
        rank = jnp.arange(len(before) - 1, dtype=jnp.int32)[:, None]
        return ActiveGroups(before, (before[1:] <= rank).sum(axis=1, dtype=jnp.int32))


def scratch_types(weights: Sequence[Weight], columns: int) -> tuple[list[Any], Any]:
    buffers = [pltpu.VMEM((BUFFERS, w.depth, columns), w.values.dtype) for w in weights]
    return buffers, pltpu.SemaphoreType.DMA((BUFFERS, len(weights)))


@dataclass(frozen=True)
class WeightRing:
    """Inside the kernel. The weights' values are whole arrays in HBM."""

    weights: Sequence[Weight]
    visits: Visits
    active: ActiveGroups
    buffers: Sequence[Ref]
    semaphores: Ref

    def advance(self, group: Array, is_first_visit: Array) -> tuple[Weight, ...]:
        """The weights with this step's block for their values. A group's first visit waits for it."""
        count = self.active.before[self.active.group.shape[0]]
        fetch = pl.program_id(0) * count + self.active.before[group]
        total = pl.num_programs(0) * count

        @pl.when(is_first_visit)
        def _() -> None:
            # The buffer of the fetch before this one is free now. The first step fills them all.
            @pl.loop(jnp.where(fetch == 0, 0, fetch + BUFFERS - 1), jnp.minimum(fetch + BUFFERS, total))
            def _(ahead: Array) -> None:
                for copy in self._copies(ahead, count):
                    copy.start()

            for copy in self._copies(fetch, count):
                copy.wait()

        slot = lax.rem(fetch, jnp.int32(BUFFERS))
        return tuple(
            w.replace(values=own.at[slot]) for w, own in zip(self.weights, self.buffers, strict=True)
        )

    def _copies(self, fetch: Array, count: Array) -> list[Any]:
        slot, columns = lax.rem(fetch, jnp.int32(BUFFERS)), self.buffers[0].shape[2]
        group, column_tile = self.active.group[lax.rem(fetch, count)], lax.div(fetch, count)
        copies = []
        for i, (weight, buffer) in enumerate(zip(self.weights, self.buffers, strict=True)):
            first = pl.multiple_of(weight.first_column + column_tile * columns, LANES)
            source = weight.values.at[self.visits.first_experts[i] + group, :, pl.ds(first, columns)]
            copies.append(pltpu.make_async_copy(source, buffer.at[slot], self.semaphores.at[slot, i]))
        return copies
