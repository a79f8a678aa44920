"""The ring of SMEM stages between a producer warpgroup and its consumers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.hopper import async_gather

# With two consumers. Three warpgroups start with 168 registers a thread, and these add up to as many.
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232


class Position(NamedTuple):
    """The producer's place in the ring."""

    slot: Array
    filled: Array  # how many stages so far

    @staticmethod
    def start() -> "Position":
        return Position(jnp.int32(0), jnp.int32(0))


class Ring(NamedTuple):
    full: Ref
    empty: Ref

    @staticmethod
    def types(stages: int, tma_copies: int, consumers: int) -> "Ring":
        return Ring(
            full=plgpu.Barrier(num_arrivals=tma_copies + 1, num_barriers=stages),
            empty=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.full.shape[0]

    def slot_after(self, slot: Array, steps: int = 1) -> Array:
        later = slot + steps % self.stages
        return jnp.where(later >= self.stages, later - self.stages, later)

    def fill(self, position: Position, load: Callable[[Array, Ref], None]) -> Position:
        """Calls `load(slot, barrier)` on the next free stage. It starts the TMA copies and any `cp.async`."""
        slot, filled = position
        pl.when(filled >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        load(slot, self.full.at[slot])
        async_gather.arrive_when_done(self.full, slot)
        return Position(self.slot_after(slot), filled + 1)

    def drain(self, position: Position) -> None:
        """The producer's last act: Pallas wants every barrier's last phase awaited."""
        pl.loop(0, jnp.minimum(position.filled, self.stages))(
            lambda slot: plgpu.barrier_wait(self.empty.at[slot])
        )

    def consume(
        self,
        steps: Array | int,
        slot: Array,
        use: Callable[[Array, Any], Any],
        carry: Any,
        for_wgmma: bool = True,
    ) -> tuple[Array, Any]:
        """Folds `use(slot, carry)` over the next stages. No wgmma may be in flight when it returns.

        With `for_wgmma`, it first makes the `cp.async` data visible to wgmma.
        """

        def step(_: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            slot, carry = state
            plgpu.barrier_wait(self.full.at[slot])
            if for_wgmma:
                async_gather.proxy_fence()
            carry = use(slot, carry)
            plgpu.barrier_arrive(self.empty.at[slot])
            return self.slot_after(slot), carry

        return lax.fori_loop(0, steps, step, (slot, carry))
