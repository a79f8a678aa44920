"""From a tile's float32 products to its results: scales, biases, addends and the activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.hopper.gmm import activation as activations
from tpu_moe_kernels.gpu.hopper.gmm.schedule import Tile
from tpu_moe_kernels.gpu.hopper.gmm.weights import Reader
from tpu_moe_kernels.gpu.hopper.layout import SLAB
from tpu_moe_kernels.interface.operands import Epilogue

Finish = Callable[[Sequence[Array], Array | int], list[Array]]
"""Given the products of some rows, and the first one's place in the tile: their pre-activations."""


@dataclass(frozen=True)
class TileEpilogue:
    readers: Sequence[Reader]
    refs: Epilogue  # with refs for its arrays

    def for_slabs(self, tile: Tile, slabs: Sequence[Array | int], row_axis: int) -> Finish:
        """The products are in order of slab and then of weight, with their rows along `row_axis`."""
        column_axis, count = 1 - row_axis, len(self.readers)
        each_row, each_column = (plgpu.Layout.WGMMA.reduce(axis) for axis in (column_axis, row_axis))
        terms = [reader.column_terms(tile, slab, each_column) for slab in slabs for reader in self.readers]
        headrooms = [reader.headroom(tile) for reader in self.readers] * len(slabs)

        def finish(products: Sequence[Array], first_row: Array | int) -> list[Array]:
            row_scale = None
            if self.refs.row_scale is not None:
                rows = tile.first_row + first_row + lanes.iota((products[0].shape[row_axis],), 0, each_row)
                row_scale = lanes.load(self.refs.row_scale, (rows,), each_row, consecutive=False)
            results = []
            for product, headroom, (scale, bias) in zip(products, headrooms, terms, strict=True):
                product = _apply(jnp.multiply, product, headroom, column_axis)
                product = _apply(jnp.multiply, product, row_scale, row_axis)
                product = _apply(jnp.multiply, product, scale, column_axis)
                results.append(_apply(jnp.add, product, bias, column_axis))
            for i, addend in enumerate(self.refs.addends or ()):
                for j, slab in enumerate(slabs):
                    corner = tile.first_row + first_row, tile.first_column + slab * SLAB
                    results[j * count + i] += _load_block(addend, corner, products[0].shape, row_axis)
            return results

        return finish

    def activate(self, pre_activations: Sequence[Array]) -> list[Array]:
        """A result for each slab."""
        activation, count = self.refs.activation, len(self.readers)
        if activation is None:
            return list(pre_activations)
        return [
            activations.apply(activation, pre_activations[i : i + count])
            for i in range(0, len(pre_activations), count)
        ]


def _load_block(
    source: lanes.Ref, corner: tuple[Array, Array], shape: tuple[int, ...], row_axis: int
) -> Array:
    """The float32 block of `source` at `corner`, with its rows along `row_axis`."""
    rows, columns = (lanes.iota(shape, axis, plgpu.Layout.WGMMA) for axis in (row_axis, 1 - row_axis))
    index = corner[0] + rows, corner[1] + columns
    return lanes.load(source, index, plgpu.Layout.WGMMA, consecutive=False).astype(jnp.float32)


def _apply(
    operation: Callable[[Array, Array], Array], product: Array, terms: Array | None, axis: int
) -> Array:
    if terms is None:
        return product
    return operation(product, lax.broadcast_in_dim(terms, product.shape, (axis,) * terms.ndim))
