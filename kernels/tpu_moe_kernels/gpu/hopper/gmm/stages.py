"""What the matmul's producer and consumers share: the stages in SMEM, and the ring that guards them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.hopper import async_gather
from tpu_moe_kernels.gpu.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.gpu.hopper.layout import SLICE
from tpu_moe_kernels.gpu.hopper.ring import Position, Ring
from tpu_moe_kernels.interface.rows import FP8

SCALE_BATCH = async_gather.THREADS_PER_ROW
"""With `Tiles.by_rows`, the scales of this many steps come together: a whole L2 sector for each row."""


class RowStages(NamedTuple):
    values: Ref  # [stages, rows, depth]
    scales: Ref | None  # for fp8 rows: [stages, slices, rows], or [buffers, SCALE_BATCH, rows]

    @staticmethod
    def types(tiles: Tiles, dtype: Any, steps: int) -> "RowStages":
        shape = tiles.stages, tiles.rows, tiles.depth
        values = plgpu.SMEM(shape, dtype, transforms=async_gather.swizzled(dtype))
        buffers, slices = tiles.stages, tiles.depth // SLICE
        if tiles.by_rows:
            # Two buffers do if the ring turns between a batch's last step and the next but one's first.
            shortest_batch = (steps - 1) % SCALE_BATCH + 1
            buffers, slices = 2 if shortest_batch + 1 >= tiles.stages else tiles.stages, SCALE_BATCH
        scales = plgpu.SMEM((buffers, slices, tiles.rows), jnp.float32) if dtype == FP8 else None
        return RowStages(values, scales)


@dataclass(frozen=True, kw_only=True)
class Role:
    """The producer, or a consumer."""

    readers: Sequence[Any]  # a `Reader` for each weight
    rows: RowStages
    ring: Ring
    tiles: Tiles
    steps: int  # for each tile

    def _scale_buffer(self, start: Position, step: Array) -> Array:
        """Which buffer has the batch of scales for a step of the tile that began at `start`."""
        assert self.rows.scales is not None
        earlier = lanes.quotient(start.filled, self.steps) * pl.cdiv(self.steps, SCALE_BATCH)
        return lanes.divide(earlier + lanes.quotient(step, SCALE_BATCH), self.rows.scales.shape[0])[1]
