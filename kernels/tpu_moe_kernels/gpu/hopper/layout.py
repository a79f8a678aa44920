"""`HopperLayout`, in which the Hopper matmul reads the weights that it cannot read in place.

The matmul works on slabs of 64 columns and slices of 128 rows, and a packed weight is padded to both.

    float    values [G, depth, N], in place if depth % 8 == 0 and the columns are whole slabs
    8 bits   values [G, slices, N, 128]: the contracted axis last, as the fp8 matrix units need
    4 bits   values uint32[G, slices, slabs * 8, 128]: each thread's wgmma registers, in order

Scales take one of three forms, the layout's `scales`:

    "channel"   float32 [G, 1, N], applied once, to the accumulator
    "slab"      float32 [G, slabs, slices]
    "group"     [G, depth / group_rows, N] in their own dtype, for 8 to 128 rows

Zero points are whole bytes or wider, [G, depth / group_rows, N].
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tpu_moe_kernels.interface.formats import (
    BlockShape,
    Format,
    from_storable,
    magnitude_bits,
    resample,
    storable,
)
from tpu_moe_kernels.interface.sizes import bits, pad_to, round_up
from tpu_moe_kernels.interface.weight import PLAIN, Layout, Weight

SLAB = 64
SLICE = 128
SMALLEST_GROUP = 8

EXTREME_FLAGS = {"bfloat16": 1, "float16": 2}
"""The bit of `Weight.extreme_scales` that says that a matrix cannot be decoded to this dtype."""

# A slab's 64 columns by a slice's 128 rows, split into the axes that wgmma spreads over threads:
# row = (half, word, pair, lane % 4, element) and column = (warp, upper, lane // 4).
_TILE_AXES = {
    "slice": -1,
    "half": 2,
    "word": 4,
    "pair": 2,
    "quad": 4,
    "element": 2,
    "slab": -1,
    "warp": 4,
    "upper": 2,
    "group": 8,
}
_WORD_ORDER = ("slice", "slab", "half", "warp", "group", "quad", "word", "element", "pair", "upper")
_TO_WORD_ORDER = tuple(list(_TILE_AXES).index(axis) for axis in _WORD_ORDER)


@dataclass(frozen=True)
class HopperLayout(Layout):
    name = "hopper"
    version = 2
    scales: str | None = None  # None for floats
    group_rows: int = SLICE  # that share a zero point, or a scale of the form "group"

    def matrix_axes(self, format: Format) -> int:
        return 3 if format.is_quantized else 2

    def pack(self, weight: Weight) -> Weight:
        depth, columns = round_up(weight.depth, SLICE), round_up(weight.width, SLAB)
        format = weight.format
        if weight.scale is None:
            return weight.replace(
                values=pad_to(weight.values, round_up(weight.depth, 8), columns), layout=self
            )

        def pack_codes(codes: Array) -> Array:
            padded = pad_to(_as_bytes(from_storable(codes, format.codes)), depth, columns)
            return _pack_nibbles(padded) if bits(format.codes) == 4 else _pack_bytes(padded)

        scale = resample(weight.scale, format.block_shape, self._scale_block(weight), (depth, columns))
        if self.scales != "group":
            scale = scale.astype(jnp.float32)
        zero_point = weight.zero_point
        if zero_point is not None:
            zero_point = resample(zero_point, format.block_shape, (self.group_rows, 1), (depth, columns))
            if bits(zero_point.dtype) == 4:  # TMA moves whole bytes
                zero_point = from_storable(zero_point, format.zero_point).astype(jnp.int8)
        return weight.replace(
            values=lax.map(pack_codes, weight.values),  # an expert at a time, so the temporaries stay small
            scale=scale.swapaxes(1, 2) if self.scales == "slab" else scale,
            zero_point=zero_point,
            extreme_scales=None if self.scales == "channel" else lax.map(_extreme_flags, weight),
            layout=self,
        )

    def unpack(self, weight: Weight) -> Weight:
        format, plain = weight.format, weight.replace(extreme_scales=None, layout=PLAIN)
        if weight.scale is None:
            return plain.replace(values=weight.values[:, : weight.depth, : weight.width])

        def unpack_codes(packed: Array) -> Array:
            return storable(_unpack_codes(packed, format.codes)[: weight.depth, : weight.width])

        scale = weight.scale.swapaxes(1, 2) if self.scales == "slab" else weight.scale
        zero_point = weight.zero_point
        if zero_point is not None:
            zero_point = resample(zero_point, (self.group_rows, 1), format.block_shape, weight.shape)
            zero_point = storable(zero_point.astype(format.zero_point))
        return plain.replace(
            values=lax.map(unpack_codes, weight.values),
            scale=resample(scale, self._scale_block(weight), format.block_shape, weight.shape).astype(
                format.scale
            ),
            zero_point=zero_point,
        )

    def _scale_block(self, weight: Weight) -> BlockShape:
        if self.scales == "channel":
            return round_up(weight.depth, SLICE), 1
        return self.group_rows, SLAB if self.scales == "slab" else 1


def layout_for(weight: Weight) -> Layout | None:
    """`Backend.layout_for`. None for scale blocks so short that the scales would outweigh the values."""
    if isinstance(weight.layout, HopperLayout):
        return weight.layout
    if not weight.format.is_quantized:
        is_aligned = (
            weight.depth % 8 == 0 and math.gcd(weight.values.shape[-1], weight.first_column) % SLAB == 0
        )
        return PLAIN if is_aligned else HopperLayout()
    rows, columns = weight.format.block_shape
    if rows >= weight.depth:
        return HopperLayout("channel")
    if rows % SMALLEST_GROUP:
        return None
    by_slab = (
        rows % SLICE == 0 and (columns % SLAB == 0 or columns >= weight.width) and weight.zero_point is None
    )
    return HopperLayout("slab" if by_slab else "group", math.gcd(rows, SLICE))


def may_have_extreme_scales(weight: Weight, dtype: Any) -> bool:
    """False where every scale that the format can hold decodes to `dtype` with full precision."""
    scale = weight.format.scale
    if dtype == jnp.bfloat16:
        is_mild = scale in (jnp.float16, jnp.float8_e4m3fn)
    else:
        is_mild = scale == jnp.float8_e4m3fn and bits(weight.format.codes) == 4
    return weight.extreme_scales is not None and not is_mild


def _extreme_flags(weight: Weight) -> Array:
    """`EXTREME_FLAGS` for one plain matrix. A block of zeros is right under any small scale."""
    assert weight.scale is not None
    format, (down, across) = weight.format, weight.scale.shape
    rows, columns = (min(*sizes) for sizes in zip(format.block_shape, weight.shape, strict=True))
    codes = pad_to(jnp.abs(format.centered(weight.values, weight.zero_point)), down * rows, across * columns)
    largest_code = codes.reshape(down, rows, across, columns).max(axis=(1, 3))
    scale = weight.scale.astype(jnp.float32)
    size = magnitude_bits(scale)
    largest, is_used = largest_code * jnp.abs(scale), (largest_code > 0) & (size > 0)

    # The decoders' own limits; see `decoders.HEADROOM`.
    least, most = (np.float32(2.0**power).view(np.int32) for power in (-90, 10))
    beyond_bfloat16 = (size > most) | (is_used & (size < least))
    # Subnormal float16 weights lose precision, unless they are whole multiples of a float16 scale.
    is_exact = format.scale == jnp.float16 and jnp.issubdtype(format.codes, jnp.integer)
    beyond_float16 = ~(largest <= 2.0**15) | (is_used & (largest < 2.0**-11) & (not is_exact))
    flags = (
        beyond_bfloat16.any() * EXTREME_FLAGS["bfloat16"] + beyond_float16.any() * EXTREME_FLAGS["float16"]
    )
    return flags.astype(jnp.int32)


def _as_bytes(codes: Array) -> Array:
    """Codes as the decoders want them: 4-bit integers unsigned and 8-bit ones signed."""
    if codes.dtype == jnp.float4_e2m1fn:
        return lax.bitcast_convert_type(codes, jnp.uint4).astype(jnp.uint8)
    if codes.dtype == jnp.float8_e4m3fn:
        return codes
    stored = jnp.uint8 if bits(codes.dtype) == 4 else jnp.int8
    return (codes.astype(jnp.int32) + code_offset(codes.dtype)).astype(stored)


def code_offset(dtype: Any) -> int:
    """What packing adds to each integer code of this dtype."""
    return {"int4": 8, "uint8": -128}.get(jnp.dtype(dtype).name, 0)


def _pack_bytes(codes: Array) -> Array:
    return codes.reshape(-1, SLICE, codes.shape[1]).swapaxes(1, 2)


def _tile_shape(depth: int, columns: int) -> tuple[int, ...]:
    return tuple((_TILE_AXES | {"slice": depth // SLICE, "slab": columns // SLAB}).values())


def _pack_nibbles(codes: Array) -> Array:
    nibbles = codes.reshape(_tile_shape(*codes.shape)).transpose(_TO_WORD_ORDER).reshape(-1, 8)
    words = (nibbles.astype(jnp.uint32) << jnp.arange(0, 32, 4, dtype=jnp.uint32)).sum(
        axis=1, dtype=jnp.uint32
    )
    return words.reshape(len(codes) // SLICE, -1, 128)


def _unpack_codes(packed: Array, dtype: Any) -> Array:
    depth = len(packed) * SLICE
    if bits(dtype) == 4:
        nibbles = (packed[..., None] >> jnp.arange(0, 32, 4, dtype=jnp.uint32)) & 15
        tile_shape = _tile_shape(depth, nibbles.size // depth)
        in_word_order = nibbles.reshape([tile_shape[axis] for axis in _TO_WORD_ORDER])
        codes = jnp.moveaxis(in_word_order, range(len(tile_shape)), _TO_WORD_ORDER).reshape(depth, -1)
    else:
        codes = packed.swapaxes(1, 2).reshape(depth, -1)
    if dtype == jnp.float4_e2m1fn:
        return lax.bitcast_convert_type(codes.astype(jnp.uint4), dtype)
    return (
        codes if dtype == jnp.float8_e4m3fn else (codes.astype(jnp.int32) - code_offset(dtype)).astype(dtype)
    )
