"""The weights that the matmul reads in place, and the one-time conversion of the others.

Nearly every plain weight is read as it is. The exceptions:

- a view whose first column is not a multiple of 128 is cut out of its array;
- scale blocks that straddle vector registers are split into smaller ones;
- float16 scales and biases, which chips refuse, become float32;
- float4 values take the layout "tpu", with the plain shapes. There an e8m0 scale is its uint8 code,
  and on a chip that cannot convert float4 the values are their uint4 codes.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.operands import Weight
from tpu_moe_kernels.tensor_core.chip import LANES, SUBLANES

FLOAT4_LAYOUT = "tpu"
_KERNEL_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn)


def pack(weight: Weight, chip: pltpu.TpuInfo) -> Weight:
    """`weight` in a form that the matmul reads on `chip`; the same object if it is so already."""
    is_float4 = weight.values.dtype == jnp.float4_e2m1fn
    code_values = is_float4 and chip.generation < 7
    code_scale = is_float4 and weight.scale is not None and weight.scale.dtype == jnp.float8_e8m0fnu
    is_view = weight.width < weight.values.shape[-1]
    if weight.first_column % LANES or (is_view and (code_values or code_scale)):
        weight = _cut_out_view(weight)
    weight = _align_blocks(weight)
    if code_values:
        values = lax.bitcast_convert_type(weight.values, jnp.uint4)
        weight = replace(weight, values=values, layout=FLOAT4_LAYOUT)
    if code_scale and weight.scale is not None:
        scale = lax.bitcast_convert_type(weight.scale, jnp.uint8)
        weight = replace(weight, scale=scale, layout=FLOAT4_LAYOUT)
    if weight.scale is not None and weight.scale.dtype not in (*_KERNEL_FLOATS, jnp.uint8):
        weight = replace(weight, scale=weight.scale.astype(jnp.float32))
    if weight.bias is not None and weight.bias.dtype not in _KERNEL_FLOATS:
        weight = replace(weight, bias=weight.bias.astype(jnp.float32))
    return weight


def unpack(weight: Weight) -> Weight:
    """The plain form of what `pack` returned."""
    if weight.layout != FLOAT4_LAYOUT:
        return weight
    scale = weight.scale
    if scale is not None and scale.dtype == jnp.uint8:
        scale = lax.bitcast_convert_type(scale, jnp.float8_e8m0fnu)
    values = lax.bitcast_convert_type(weight.values, jnp.float4_e2m1fn)
    return replace(weight, values=values, scale=scale, layout="plain")


def rows_per_scale(weight: Weight) -> int | None:
    """The height of a scale block; None if no scale changes along the depth."""
    if weight.scale is None or weight.block_shape is None or weight.scale.shape[-2] == 1:
        return None
    return weight.block_shape[0]


def columns_per_scale(weight: Weight) -> int | None:
    """The width of a scale block; None if no scale changes from column to column."""
    if weight.scale is None or weight.block_shape is None or weight.scale.shape[-1] == 1:
        return None
    return weight.block_shape[1]


def _map_blocks(weight: Weight, function: Callable[[Array], Array]) -> Weight:
    scale, zero_point = (None if a is None else function(a) for a in (weight.scale, weight.zero_point))
    return replace(weight, scale=scale, zero_point=zero_point)


def _split_blocks(weight: Weight, axis: int, size: int) -> Weight:
    """Repeats the scales, so that along `axis` a block has `size`, a divisor of its present size."""
    assert weight.block_shape is not None
    rows, columns = weight.block_shape
    repeats = weight.block_shape[axis - 1] // size
    count = -(-weight.values.shape[axis] // size)
    weight = _map_blocks(weight, lambda a: lax.slice_in_dim(a.repeat(repeats, axis), 0, count, axis=axis))
    return replace(weight, block_shape=(size, columns) if axis == 1 else (rows, size))


def _align_blocks(weight: Weight) -> Weight:
    rows, columns = rows_per_scale(weight), columns_per_scale(weight)
    if rows is not None and rows % LANES:
        common = math.gcd(rows, LANES)
        size = common if common >= SUBLANES else 1
        if size != rows:
            weight = _split_blocks(weight, 1, size)
    if columns is not None and columns > 1 and columns % LANES:
        weight = _split_blocks(weight, 2, 1)
    return weight


def _cut_out_view(weight: Weight) -> Weight:
    view = slice(weight.first_column, weight.first_column + weight.width)
    if columns_per_scale(weight) is not None:
        weight = _map_blocks(_split_blocks(weight, 2, 1), lambda blocks: blocks[..., view])
    bias = None if weight.bias is None else weight.bias[..., view]
    return replace(weight, values=weight.values[..., view], bias=bias, first_column=0)
