"""The half of the grouped matmul that multiplies a tile's stages and finishes its results."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import ptx
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.hopper import async_gather, smem
from tpu_moe_kernels.gpu.hopper.gmm import exact_product, stores, warp_product
from tpu_moe_kernels.gpu.hopper.gmm.epilogue import TileEpilogue
from tpu_moe_kernels.gpu.hopper.gmm.fp8_product import fp8_product
from tpu_moe_kernels.gpu.hopper.gmm.schedule import Schedule, Tile
from tpu_moe_kernels.gpu.hopper.gmm.stages import Role
from tpu_moe_kernels.gpu.hopper.gmm.weights import PART
from tpu_moe_kernels.gpu.hopper.layout import SLAB, SLICE
from tpu_moe_kernels.gpu.hopper.ring import CONSUMER_REGISTERS

EACH_ROW = plgpu.Layout.WGMMA.reduce(0)


@dataclass(frozen=True, kw_only=True)
class Consumer(Role):
    """Consumers take different slabs of a tile, and with `tiles.splits` also different slices of a step."""

    epilogue: TileEpilogue
    store: stores.Store
    saving_stores: Sequence[stores.Store]  # for each weight's pre-activations, if they are saved
    partial_sums: Ref

    def run(self, schedule: Schedule) -> None:
        if self.tiles.lends_registers:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")

        def compute_tile(tile: Tile, slot: Array) -> Array:
            # wgmma's N is fixed in the instruction, so there is a copy of the loop for each height.
            def at_first_that_fits(height: int, *taller: int) -> list[Array]:
                compute = functools.partial(self._products_at, slot, height)
                if not taller:
                    return compute()
                return lax.cond(tile.rows <= height, compute, lambda: at_first_that_fits(*taller))

            # Multiply: the quick way, unless packing found scales that the decoders cannot take.
            quickly = functools.partial(at_first_that_fits, *self.tiles.heights)
            if tile.is_extreme is None:
                products = quickly()
            else:
                products = lax.cond(tile.is_extreme, lambda: self._multiply_exactly(slot), quickly)

            # Apply the epilogue, and store.
            (self._finish if self.tiles.splits == 1 else self._finish_together)(products, tile)
            return self.ring.slot_after(slot, self.steps)

        schedule.for_each_tile(compute_tile, jnp.int32(0))
        self.store.drain()

    @property
    def _split(self) -> Array | int:
        """Which of each step's runs of slices this consumer has."""
        return (
            0
            if self.tiles.splits == 1
            else lax.rem(lax.axis_index("warpgroup"), jnp.int32(self.tiles.splits))
        )

    def _products(self) -> list[tuple[Any, Array]]:
        """The reader and the slab of each accumulator."""
        return [(reader, slab) for slab in self.store.slabs() for reader in self.readers]

    def _products_at(self, slot: Array, height: int) -> list[Array]:
        if self.rows.scales is not None:
            products = self._multiply_fp8(slot, height)
        elif height <= warp_product.MOST_ROWS and all(reader.decodes for reader in self.readers):
            products = self._multiply_by_warps(slot, height)
        else:
            products = self._multiply(slot, height)
        return self._padded(products, f"a tile of {height} rows")

    def _padded(self, products: list[Array], what: str) -> list[Array]:
        """To the tallest height. One epilogue then serves all, which is much quicker to compile."""
        if (height := products[0].shape[1]) < self.tiles.rows:
            products = [
                jnp.concatenate(pair, axis=1)
                for pair in zip(products, self._zeros(self.tiles.rows - height), strict=True)
            ]
        # Left to merge the heights' equal endings, the compiler would tangle their accumulators.
        ptx.mark(f"the end of {what}")
        return products

    def _parts(self) -> list[tuple[Array | int, int]]:
        """The slice and the half of each part of a step that this consumer multiplies."""
        count = self.tiles.depth // PART // self.tiles.splits
        return [(self._split * (count // 2) + part // 2, part % 2) for part in range(count)]

    def _multiply(self, first_slot: Array, height: int) -> list[Array]:
        products, parts = self._products(), self._parts()

        def accumulate(*accumulators: Ref) -> list[Array]:
            def use(slot: Array, _: None) -> None:
                for slice_, half in parts:
                    columns = pl.ds(slice_ * SLICE + half * PART, PART)
                    rows = self.rows.values.at[slot, pl.ds(0, height), columns].transpose((1, 0))
                    for accumulator, (reader, slab) in zip(accumulators, products, strict=True):
                        operand = reader.operand(slot, slab, slice_, half)
                        plgpu.wgmma(accumulator, operand, rows)
                        if reader.decodes:
                            plgpu.wgmma_wait(1)  # frees the registers of the operand before
                # The other consumer keeps the matrix units busy meanwhile. If a register operand were
                # still in flight here, ptxas would run every wgmma of the kernel one at a time.
                plgpu.wgmma_wait(0)
                if any(reader.decodes for reader in self.readers):
                    async_gather.proxy_fence()  # the decoders' reads come before TMA's next writes

            self.ring.consume(self.steps, first_slot, use, None)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(accumulate, *[plgpu.ACC((SLAB, height), jnp.float32)] * len(products))

    def _multiply_by_warps(self, first_slot: Array, height: int) -> list[Array]:
        products, parts = self._products(), self._parts()

        def use(slot: Array, totals: list[Array]) -> list[Array]:
            for slice_, half in parts:
                operands = [reader.operand(slot, slab, slice_, half) for reader, slab in products]
                totals = warp_product.add_products(
                    totals, operands, self.rows.values.at[slot], 2 * slice_ + half
                )
            async_gather.proxy_fence()  # the decoders' reads come before TMA's next writes
            return totals

        return self.ring.consume(self.steps, first_slot, use, self._zeros(height), for_wgmma=False)[1]

    def _multiply_exactly(self, first_slot: Array) -> list[Array]:
        products, depth = self._products(), self.tiles.depth // self.tiles.splits

        def use(slot: Array, totals: list[Array]) -> list[Array]:
            stage: Any = slot, self.rows.values.at[slot], self._split * depth, depth
            totals = [
                exact_product.add_product(t, reader, slab, *stage)
                for t, (reader, slab) in zip(totals, products, strict=True)
            ]
            async_gather.proxy_fence()  # the decoders' reads come before TMA's next writes
            return totals

        zeros = self._zeros(self.tiles.exact_rows)
        totals = self.ring.consume(self.steps, first_slot, use, zeros, for_wgmma=False)[1]
        return self._padded(totals, "a tile with extreme scales")

    def _multiply_fp8(self, first_slot: Array, height: int) -> list[Array]:
        """Each slice is multiplied on its own, then scaled and added while the other consumer multiplies."""
        products = self._products()

        def scaled_product(reader: Any, slab: Array, slot: Array, slice_: int) -> Array:
            product = fp8_product(
                reader.codes(slot, slab, slice_), self.rows.values.at[slot, pl.ds(0, height)], slice_
            )
            # Read only now: registers have no room for the scales while the product is under way.
            scale = smem.read(self.rows.scales, (slot, slice_, pl.ds(0, height)), EACH_ROW)
            if (slab_scale := reader.slab_scale(slot, slab, slice_)) is not None:
                scale *= slab_scale
            return product * lax.broadcast_in_dim(scale, product.shape, (1,))

        def use(slot: Array, totals: list[Array]) -> list[Array]:
            for slice_ in range(self.tiles.depth // SLICE):
                totals = [t + scaled_product(*p, slot, slice_) for t, p in zip(totals, products, strict=True)]
            return totals

        return self.ring.consume(self.steps, first_slot, use, self._zeros(height))[1]

    def _zeros(self, height: int) -> list[Array]:
        zeros = plgpu.layout_cast(jnp.zeros((SLAB, height), jnp.float32), plgpu.Layout.WGMMA)
        return [zeros] * self.tiles.slabs * len(self.readers)

    def _finish_together(self, products: list[Array], tile: Tile) -> None:
        """Of the consumers that share slabs, the first adds the others' partial sums, in a fixed order."""
        split, share, whole = self._split, self.store.share, [pl.ds(0, size) for size in products[0].shape]

        @pl.when(split > 0)
        def _() -> None:
            for i, product in enumerate(products):
                smem.write(self.partial_sums, (share, split - 1, i, *whole), product)

        self.store.meet()

        def total(i: int, product: Array) -> Array:
            for other in range(self.tiles.splits - 1):
                product += smem.read(self.partial_sums, (share, other, i, *whole), plgpu.Layout.WGMMA)
            return product

        totals = lax.cond(
            split == 0, lambda: [total(*pair) for pair in enumerate(products)], lambda: products
        )
        self.store.meet()  # the others start the next tile from here
        pl.when(split == 0)(lambda: self._finish(totals, tile))

    def _finish(self, products: list[Array], tile: Tile) -> None:
        finish = self.epilogue.for_slabs(tile, self.store.slabs(), row_axis=1)
        count, height = len(self.readers), products[0].shape[1]

        # A piece at a time, as the accumulators leave few registers free.
        def pre_activations(row: int) -> list[Array]:
            return finish([product[:, row : row + stores.PIECE] for product in products], row)

        self.store(lambda row: self.epilogue.activate(pre_activations(row)), height, tile)
        for i, store in enumerate(self.saving_stores):
            store(lambda row, i=i: pre_activations(row)[i::count], height, tile)  # type: ignore[misc]
