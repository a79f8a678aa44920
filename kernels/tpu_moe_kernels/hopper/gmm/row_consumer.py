"""The consumers of a tall fp8 tile, which take different rows and do not transpose their product.

Each slice's product is scaled by row. A thread holds two of wgmma's M rows but a quarter of its N
columns, so with the tokens as N, reading their scales takes SMEM half as long as wgmma's operands do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import lanes, smem
from tpu_moe_kernels.hopper.gmm.consumer import RowStages
from tpu_moe_kernels.hopper.gmm.epilogue import Epilogue
from tpu_moe_kernels.hopper.gmm.fp8_product import fp8_product
from tpu_moe_kernels.hopper.gmm.schedule import Schedule, Tile
from tpu_moe_kernels.hopper.gmm.stores import output_rows
from tpu_moe_kernels.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.hopper.packing import SLAB
from tpu_moe_kernels.hopper.quantize_rows import quantize_block
from tpu_moe_kernels.hopper.ring import CONSUMER_REGISTERS, Ring
from tpu_moe_kernels.operands import ScaledRows

ROWS = 64  # for each consumer
LAYOUT = plgpu.Layout.WGMMA
EACH_ROW = LAYOUT.reduce(1)
LINE_BYTES = 128  # results pass through SMEM this much of each row at a time


def staging_type(tiles: Tiles, dtype: Any) -> Any:
    shape = tiles.consumers, ROWS, LINE_BYTES // jnp.dtype(dtype).itemsize
    return plgpu.SMEM(shape, dtype, transforms=smem.transforms(LINE_BYTES))


@dataclass(frozen=True)
class RowConsumer:
    """A step is one slice deep, and a product two slabs wide."""

    readers: Sequence[Any]  # each a `QuantizedReader`
    rows: RowStages
    ring: Ring
    tiles: Tiles
    steps: int
    epilogue: Epilogue
    out: Any
    staging: Ref
    width: int

    def run(self, schedule: Schedule) -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")

        def compute_tile(tile: Tile, slot: Array) -> Array:
            def let_pass() -> None:
                self.ring.consume(self.steps, slot, lambda *_: None, None, for_wgmma=False)

            lax.cond(self._first_row < tile.rows, lambda: self._finish(self._multiply(slot), tile), let_pass)
            return self.ring.slot_after(slot, self.steps)

        schedule.for_each_tile(compute_tile, jnp.int32(0))

    @property
    def _first_row(self) -> Array:
        return lax.axis_index("warpgroup") * ROWS

    def _multiply(self, first_slot: Array) -> list[list[Array]]:
        """For each slab, a `[64, 64]` total for each weight."""
        own_rows = pl.ds(self._first_row, ROWS)

        def use(slot: Array, totals: list[list[Array]]) -> list[list[Array]]:
            row_scale = smem.read(self.rows.scales, (slot, 0, own_rows), EACH_ROW)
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
            return totals

        zeros = plgpu.layout_cast(jnp.zeros((ROWS, SLAB), jnp.float32), LAYOUT)
        return self.ring.consume(
            self.steps, first_slot, use, [[zeros] * len(self.readers)] * self.tiles.slabs
        )[1]

    def _finish(self, totals: list[list[Array]], tile: Tile) -> None:
        def result(slab: int) -> Array:
            return self.epilogue.for_slabs(tile, [slab], row_axis=0)(totals[slab], self._first_row)[0]

        for slab in range(0, self.tiles.slabs, 2):
            block, column = (
                jnp.concatenate([result(slab), result(slab + 1)], axis=1),
                tile.first_column + slab * SLAB,
            )
            if isinstance(self.out, ScaledRows):
                values, scale = quantize_block(block, LAYOUT, column, self.width)
                rows = output_rows(tile, self._first_row + lanes.iota((ROWS,), 0, EACH_ROW))
                lanes.store(self.out.scale, (rows, column >> 7), scale, EACH_ROW)
                self._store(self.out.values, values, tile, column)
            else:
                self._store(self.out, block.astype(self.out.dtype), tile, column)

    def _store(self, out: Ref, values: Array, tile: Tile, first_column: Array) -> None:
        """By way of SMEM, after which a thread holds 16 bytes of a row and eight threads hold a line."""
        shape = _, line = self.staging.shape[1:]
        tiling = plgpu.Tiling(((16, line), (4, line), (line // 8,)))
        layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
        own = lax.axis_index("warpgroup"), pl.ds(0, ROWS), pl.ds(0, line)
        rows = output_rows(tile, self._first_row + lanes.iota(shape, 0, layout))
        for column in range(0, values.shape[1], line):
            lanes.sync()
            smem.write(self.staging, own, values[:, column : column + line], LINE_BYTES)
            lanes.sync()
            index = rows, first_column + column + lanes.iota(shape, 1, layout)
            lanes.store(out, index, smem.read(self.staging, own, layout, LINE_BYTES), layout, runs=True)
