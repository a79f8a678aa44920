"""The consumers of a tall fp8 tile, which take different rows and do not transpose their product.

Each slice's product is scaled by row. A thread holds two of wgmma's M rows but a quarter of its N
columns, so with the tokens as N, reading their scales takes SMEM half as long as wgmma's operands do.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.quantize_rows import quantize_block
from tpu_moe_kernels.gpu.hopper import smem
from tpu_moe_kernels.gpu.hopper.gmm.epilogue import TileEpilogue
from tpu_moe_kernels.gpu.hopper.gmm.fp8_product import fp8_product
from tpu_moe_kernels.gpu.hopper.gmm.schedule import Schedule, Tile
from tpu_moe_kernels.gpu.hopper.gmm.stages import SCALE_BATCH, Role
from tpu_moe_kernels.gpu.hopper.gmm.stores import output_rows
from tpu_moe_kernels.gpu.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.gpu.hopper.layout import SLAB
from tpu_moe_kernels.gpu.hopper.ring import CONSUMER_REGISTERS, Position
from tpu_moe_kernels.interface.operands import ScaledRows

ROWS = 64  # for each consumer
LAYOUT = plgpu.Layout.WGMMA
EACH_ROW = LAYOUT.reduce(1)


@dataclass(frozen=True, kw_only=True)
class RowConsumer(Role):
    """A step is one slice deep, and a product two slabs wide."""

    epilogue: TileEpilogue
    out: Any
    staging: Ref
    width: int

    @staticmethod
    def staging_type(tiles: Tiles, dtype: Any) -> Any:
        # Sixteen spare bytes put the rows that a warp writes together in different banks.
        return plgpu.SMEM((tiles.consumers, ROWS, tiles.columns + 16 // jnp.dtype(dtype).itemsize), dtype)

    def run(self, schedule: Schedule) -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")

        def compute_tile(tile: Tile, position: Position) -> Position:
            # A consumer with no rows in this tile only frees the stages.
            def let_pass() -> None:
                self.ring.consume(self.steps, position.slot, lambda *_: None, None, for_wgmma=False)

            lax.cond(
                self._first_row < tile.rows, lambda: self._finish(self._multiply(position), tile), let_pass
            )
            return Position(self.ring.slot_after(position.slot, self.steps), position.filled + self.steps)

        schedule.for_each_tile(compute_tile, Position.start())
        smem.wait_for_sent_rows()

    @property
    def _first_row(self) -> Array:
        return lax.axis_index("warpgroup") * ROWS

    def _multiply(self, start: Position) -> list[list[Array]]:
        """For each slab, a `[64, 64]` total for each weight."""
        own_rows = pl.ds(self._first_row, ROWS)

        def use(slot: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            step, totals = state
            index = self._scale_buffer(start, step), step & (SCALE_BATCH - 1), own_rows
            row_scale = smem.read(self.rows.scales, index, EACH_ROW)
            for first in range(0, self.tiles.slabs, 2):
                for i, reader in enumerate(self.readers):
                    slab_scales = [reader.slab_scale(slot, slab, 0) for slab in (first, first + 1)]
                    scales = [row_scale if scale is None else row_scale * scale for scale in slab_scales]
                    product = fp8_product(
                        self.rows.values.at[slot, own_rows], reader.codes(slot, first, 0, 2)
                    )
                    for j, scale in enumerate(scales):
                        spread = lax.broadcast_in_dim(scale, (ROWS, SLAB), (0,))
                        totals[first + j][i] += product[:, j * SLAB : (j + 1) * SLAB] * spread
            return step + 1, totals

        zeros = plgpu.layout_cast(jnp.zeros((ROWS, SLAB), jnp.float32), LAYOUT)
        totals = [[zeros] * len(self.readers)] * self.tiles.slabs
        return self.ring.consume(self.steps, start.slot, use, (jnp.int32(0), totals))[1][1]

    def _finish(self, totals: list[list[Array]], tile: Tile) -> None:
        """The results leave from SMEM while the next tile is multiplied."""
        warpgroup, out = lax.axis_index("warpgroup"), self.out

        def result(slab: int) -> Array:
            finish = self.epilogue.for_slabs(tile, [slab], row_axis=0)
            return self.epilogue.activate(finish(totals[slab], self._first_row))[0]

        # Write the results to SMEM, once the last tile's have left it.
        smem.wait_for_sent_rows()
        for slab in range(0, self.tiles.slabs, 2):
            block, column = jnp.concatenate([result(slab), result(slab + 1)], axis=1), slab * SLAB
            if isinstance(out, ScaledRows):
                block, scale = quantize_block(block, LAYOUT, tile.first_column + column, self.width)
                rows = output_rows(tile, self._first_row + lanes.iota((ROWS,), 0, EACH_ROW))
                lanes.store(out.scale, (rows, (tile.first_column + column) >> 7), scale, EACH_ROW)
            window = warpgroup, pl.ds(0, ROWS), pl.ds(column, 2 * SLAB)
            smem.write(self.staging, window, block.astype(self.staging.dtype))

        # Send each row that belongs to the tile.
        plgpu.commit_smem()
        corner = tile.first_row + self._first_row, tile.first_column
        size = jnp.minimum(tile.rows - self._first_row, ROWS), self.tiles.columns
        smem.send_rows(
            self.staging.at[warpgroup], out.values if isinstance(out, ScaledRows) else out, corner, size
        )
