"""The product for a matrix whose scales are too large or too small to decode it to a 16-bit float.

    total += scale[group] * (codes[group] @ rows)        for each group of rows of the depth

The bare codes are exact in any dtype, and the scales meet only float32, so every finite scale is right.
It takes several times as long, and only short tiles, so packing flags the matrices that need it.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes, ptx
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.hopper.gmm import warp_product
from tpu_moe_kernels.gpu.hopper.gmm.weights import PART
from tpu_moe_kernels.interface.formats import balance

LAYOUT = plgpu.Layout.WGMMA


def _scaled_twin(product: Array, scale: Array) -> Array:
    """XLA flushes a subnormal scale to zero on a CPU."""
    scale, power = lax.optimization_barrier(balance(scale, 1))
    return lax.optimization_barrier(product * scale) * power


@ptx.with_twin(_scaled_twin)
def _scaled(product: Array, scale: Array) -> Array:
    return product * scale


def add_product(
    total: Array, reader: Any, slab: Array, slot: Array, rows: Ref, first: Array | int, depth: int
) -> Array:
    """Adds to `total[64, height]` the product over `depth` of a stage's rows of the weight, from `first`."""
    group_rows = min(reader.weight.layout.group_rows, PART)

    def add_group(group: Array, total: Array) -> Array:
        row = first + group * group_rows
        codes, scale = reader.unscaled_operand(slot, slab, row)
        if group_rows < PART:
            is_own = lanes.iota(codes.shape, 1, LAYOUT) & -group_rows == row & (PART - 1)
            codes = jnp.where(is_own, codes, 0)
        zeros = plgpu.layout_cast(jnp.zeros(total.shape, jnp.float32), LAYOUT)
        [product] = warp_product.add_products([zeros], [codes], rows, lanes.quotient(row, PART))
        if scale is None:
            return total + product
        return total + _scaled(product, lax.broadcast_in_dim(scale, product.shape, (0,) * scale.ndim))

    return lax.fori_loop(0, depth // group_rows, add_group, total)
