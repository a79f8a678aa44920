"""From a tile's float32 products to its results: scales, biases and the activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import lanes
from tpu_moe_kernels.hopper.gmm import activation as activations
from tpu_moe_kernels.hopper.gmm.schedule import Tile
from tpu_moe_kernels.hopper.gmm.weights import Reader
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.operands import Activation

Finish = Callable[[Sequence[Array], Array | int], list[Array]]
"""Given the products of some rows, and the first one's place in the tile: a result for each slab."""


@dataclass(frozen=True)
class Epilogue:
    readers: Sequence[Reader]
    row_scale: Ref | None
    activation: Activation | None

    def for_slabs(self, tile: Tile, slabs: Sequence[Array | int], row_axis: int) -> Finish:
        """The products are in order of slab and then of weight, with their rows along `row_axis`."""
        column_axis, count = 1 - row_axis, len(self.readers)
        each_row, each_column = (plgpu.Layout.WGMMA.reduce(axis) for axis in (column_axis, row_axis))
        terms = [reader.column_terms(tile, slab, each_column) for slab in slabs for reader in self.readers]

        def finish(products: Sequence[Array], first_row: Array | int) -> list[Array]:
            row_scale = None
            if self.row_scale is not None:
                rows = tile.first_row + first_row + lanes.iota((products[0].shape[row_axis],), 0, each_row)
                row_scale = lanes.load(self.row_scale, (rows,), each_row, consecutive=False)
            results = []
            for product, (scale, bias) in zip(products, terms, strict=True):
                product = _apply(jnp.multiply, product, row_scale, row_axis)
                product = _apply(jnp.multiply, product, scale, column_axis)
                results.append(_apply(jnp.add, product, bias, column_axis))
            if self.activation is None:
                return results
            return [
                activations.apply(self.activation, results[i : i + count])
                for i in range(0, len(results), count)
            ]

        return finish


def _apply(
    operation: Callable[[Array, Array], Array], product: Array, terms: Array | None, axis: int
) -> Array:
    if terms is None:
        return product
    return operation(product, lax.broadcast_in_dim(terms, product.shape, (axis,) * terms.ndim))
