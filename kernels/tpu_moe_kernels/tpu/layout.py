"""The weights that the TensorCore reads in place, and `TpuLayout`, which holds the others.

Nearly every plain weight is read as it is. The exceptions:

- a view whose first column is not a multiple of 128;
- scale blocks that straddle vector registers, which are split into smaller ones;
- float16 scales, which chips refuse, and which become float32;
- e8m0 scales, which become their uint8 codes;
- float4 values before v7x, which become their 4-bit codes.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.interface.formats import BlockShape, Format, resample
from tpu_moe_kernels.interface.weight import PLAIN, Layout, Weight
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, SUBLANES

KERNEL_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn)


@dataclass(frozen=True)
class TpuLayout(Layout):
    """The plain shapes, with scale blocks and dtypes that a chip can read."""

    version = 2
    blocks: BlockShape
    float4_as_bits: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "tpu_bits" if self.float4_as_bits else "tpu"

    def block_shape(self, format: Format) -> BlockShape:
        return self.blocks

    def pack(self, weight: Weight) -> Weight:
        if weight.scale is None:
            return weight
        weight = _with_blocks(weight, self)
        scale: Any = weight.scale
        if scale.dtype not in KERNEL_FLOATS:
            is_e8m0 = scale.dtype == jnp.float8_e8m0fnu
            weight = weight.replace(scale=_bits(scale, jnp.uint8) if is_e8m0 else scale.astype(jnp.float32))
        return weight.replace(values=_bits(weight.values, jnp.int4)) if self.float4_as_bits else weight

    def unpack(self, weight: Weight) -> Weight:
        weight = _with_blocks(weight, PLAIN)
        values, scale, format = weight.values, weight.scale, weight.format
        assert scale is not None
        return weight.replace(
            values=values.view(format.codes) if self.float4_as_bits else values,
            scale=scale.view(format.scale) if scale.dtype == jnp.uint8 else scale.astype(format.scale),
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _bits(floats: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type(floats, dtype)


@_bits.defjvp
def _(*_: Any) -> Any:
    # Integers carry no tangent, so the gradient would otherwise be zeros.
    raise NotImplementedError(
        "a quantised weight has no gradient; pass the weights through jax.lax.stop_gradient before packing"
    )


def _with_blocks(weight: Weight, layout: Layout) -> Weight:
    old, new = weight.block_shape, layout.block_shape(weight.format)
    scale, zero_point = jax.tree.map(
        lambda a: resample(a, old, new, weight.shape), (weight.scale, weight.zero_point)
    )
    return weight.replace(scale=scale, zero_point=zero_point, layout=layout)


def layout_for(weight: Weight, generation: int) -> Layout:
    """`Backend.layout_for`. A float weight that needs a copy comes out of it plain."""
    format = weight.format
    float4_as_bits = format.codes == jnp.float4_e2m1fn and generation < 7
    if isinstance(weight.layout, TpuLayout) and weight.layout.float4_as_bits >= float4_as_bits:
        return weight.layout
    columns = weight.values.shape[-1] if weight.layout == PLAIN else weight.width
    blocks = aligned_blocks(format, weight.depth, columns)
    is_ready = not format.is_quantized or (
        format.scale in KERNEL_FLOATS and blocks == format.block_shape and not float4_as_bits
    )
    return PLAIN if is_ready and weight.first_column % LANES == 0 else TpuLayout(blocks, float4_as_bits)


def aligned_blocks(format: Format, depth: int, width: int) -> BlockShape:
    """The largest parts of the format's blocks that straddle no vector register."""
    rows, columns = format.block_shape
    if rows < depth and rows % LANES:
        rows = math.gcd(rows, LANES)
        rows = rows if rows >= SUBLANES else 1
    return rows, 1 if columns < width and columns % LANES else columns


def rows_per_scale(weight: Weight) -> int | None:
    """The height of a scale block; None if no scale changes along the depth."""
    return None if weight.scale is None or weight.block_shape[0] >= weight.depth else weight.block_shape[0]


def columns_per_scale(weight: Weight) -> int | None:
    """The width of a scale block; None if no scale changes from column to column."""
    return None if weight.scale is None or weight.scale.shape[-1] == 1 else weight.block_shape[1]
