"""The half of the grouped matmul that loads: weights by TMA, and rows by `cp.async`, which can gather."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.hopper import async_gather
from tpu_moe_kernels.gpu.hopper.gmm.schedule import Schedule, Tile
from tpu_moe_kernels.gpu.hopper.gmm.stages import SCALE_BATCH, Role
from tpu_moe_kernels.gpu.hopper.layout import SLICE
from tpu_moe_kernels.gpu.hopper.ring import PRODUCER_REGISTERS, Position


@dataclass(frozen=True, kw_only=True)
class Producer(Role):
    lhs: Ref
    lhs_scale: Ref | None
    gather: Ref | None
    top_k: int
    row_count: int

    def run(self, schedule: Schedule) -> None:
        if self.tiles.lends_registers:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
        self.ring.drain(schedule.for_each_tile(self._load_tile, Position.start()))

    def _load_tile(self, tile: Tile, start: Position) -> Position:
        # Find what stays the same for the whole tile: its rows of lhs, and its expert's place.
        rows = self._source_rows(tile, async_gather.THREADS_PER_ROW)
        load_scales = None if self.lhs_scale is None else self._scale_loader(tile, rows, start)
        loaders = [reader.loader(tile) for reader in self.readers]

        # Start one step's copies into each stage, as the consumers free it.
        def load(step: Array, slot: Array, barrier: Ref) -> None:
            for load_weight in loaders:
                load_weight(step, slot, barrier)
            async_gather.start_rows(self.lhs, rows, step * self.tiles.depth, self.rows.values, slot)
            if load_scales is not None:
                load_scales(step, slot)

        return lax.fori_loop(
            0, self.steps, lambda step, at: self.ring.fill(at, functools.partial(load, step)), start
        )

    def _source_rows(self, tile: Tile, repeats: int) -> Array:
        """The row of `lhs` for each of the tile's rows, or -1, in `repeats` neighbouring threads."""
        in_tile = async_gather.row_numbers(self.tiles.rows, repeats)
        rows = tile.first_row + in_tile
        wanted = (in_tile < tile.rows) & (rows < self.row_count)
        routes = rows if self.gather is None else lanes.load(self.gather, (rows,), lanes.strided(rows.shape))
        return jnp.where(wanted, lax.div(routes, jnp.int32(self.top_k)), -1)

    def _scale_loader(self, tile: Tile, rows: Array, start: Position) -> Callable[[Array, Array], None]:
        source, buffers = self.lhs_scale, self.rows.scales
        if not self.tiles.by_rows:
            own_rows, slices = self._source_rows(tile, 1), self.tiles.depth // SLICE
            return lambda step, slot: async_gather.start_scales(
                source, own_rows, step * slices, buffers, slot
            )

        def load_batch(step: Array, slot: Array) -> None:
            @pl.when(step & (SCALE_BATCH - 1) == 0)
            def _() -> None:
                buffer = self._scale_buffer(start, step)
                async_gather.start_scales(source, rows, step, buffers, buffer, repeats=SCALE_BATCH)

        return load_batch
