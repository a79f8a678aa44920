"""The layouts in which the Hopper matmul reads weights. Plain JAX: it runs on any device.

The matmul works on slabs of 64 columns and slices of 128 rows, and a packed weight is padded to both.

    float    values [G, depth, N], in place if depth % 8 == 0 and the columns are whole slabs
    8 bits   values [G, slices, N, 128]: the contracted axis last, as the fp8 matrix units need
    4 bits   values uint32[G, slices, slabs * 8, 128]: each thread's wgmma registers, in order

Scales take one of three forms, which `block_shape` tells apart:

    (depth, 1)   float32 [G, 1, N], applied once, to the accumulator
    (128, 64)    float32 [G, slabs, slices]
    (rows, 1)    [G, depth / rows, N] in their own dtype, for 8 to 128 rows

Zero points are uint8 or int8 [G, depth / rows, N], with rows as above or 128.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.operands import Weight
from tpu_moe_kernels.sizes import bits, pad_to, round_up

SLAB = 64
SLICE = 128
SLAB_BLOCK = (SLICE, SLAB)
SMALLEST_GROUP = 8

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


def code_dtype(weight: Weight) -> Any:
    """The dtype of the weight's values before they were packed."""
    return weight.values.dtype if weight.layout == "plain" else jnp.dtype(weight.layout.partition(":")[2])


def scale_kind(weight: Weight) -> str | None:
    """Which form a packed weight's scale has: "channel", "slab" or "group"."""
    if weight.scale is None:
        return None
    if weight.block_shape == SLAB_BLOCK:
        return "slab"
    return "channel" if weight.block_shape == (weight.depth, 1) else "group"


def group_rows(weight: Weight) -> int:
    """How many rows of a packed weight share a zero point, or a scale of the "group" kind."""
    assert weight.block_shape is not None
    return weight.block_shape[0] if scale_kind(weight) == "group" else SLICE


def is_packed(weight: Weight) -> bool:
    """Whether the matmul can read `weight` as it is."""
    if weight.first_column % SLAB:
        return False
    if weight.layout != "plain":
        return True
    _, depth, columns = weight.values.shape
    return weight.scale is None and depth % 8 == 0 and columns % SLAB == 0


def can_pack(weight: Weight) -> bool:
    """False for scale blocks so short that the scales outweigh the values."""
    if weight.block_shape is None:
        return True
    rows = weight.block_shape[0]
    return rows >= weight.depth or rows % SMALLEST_GROUP == 0


def pack(weight: Weight) -> Weight:
    if is_packed(weight) or not can_pack(weight):
        return weight
    return _pack(unpack(weight))


@jax.jit
def _pack(weight: Weight) -> Weight:
    columns = round_up(weight.width, SLAB)

    def own_columns(x: Array) -> Array:
        return pad_to(x[..., weight.first_column : weight.first_column + weight.width], columns)

    bias = None if weight.bias is None else own_columns(weight.bias)
    moved = dataclasses.replace(weight, bias=bias, first_column=0)
    if weight.scale is None:
        values = pad_to(own_columns(weight.values), round_up(weight.depth, 8), columns)
        return dataclasses.replace(moved, values=values, layout=f"hopper:{values.dtype}")

    # An expert at a time, so that the temporaries stay small.
    pack_codes = _pack_nibbles if bits(weight.values.dtype) == 4 else _pack_bytes
    depth = round_up(weight.depth, SLICE)
    values = lax.map(
        lambda codes: pack_codes(pad_to(own_columns(_as_bytes(codes)), depth, columns)), weight.values
    )
    return dataclasses.replace(
        moved, values=values, layout=f"hopper:{weight.values.dtype}", **_pack_scales(weight)
    )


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


def _pack_scales(weight: Weight) -> dict[str, Any]:
    assert weight.scale is not None and weight.block_shape is not None
    block_rows, block_columns = weight.block_shape
    depth, columns = round_up(weight.depth, SLICE), round_up(weight.width, SLAB)

    def resample(blocks: Array, rows: int, width: int) -> Array:
        """The block that holds the corner of each smaller block. Padding repeats the edge."""
        row_blocks = jnp.arange(0, depth, rows) // block_rows
        column_blocks = (weight.first_column + jnp.arange(0, columns, width)) // block_columns
        return jnp.take(jnp.take(blocks, row_blocks, 1, mode="clip"), column_blocks, 2, mode="clip")

    rows = SLICE if block_rows >= weight.depth else math.gcd(block_rows, SLICE)
    zero_point = None if weight.zero_point is None else resample(weight.zero_point, rows, 1)
    if zero_point is not None and zero_point.dtype.itemsize * 8 != bits(zero_point.dtype):
        zero_point = zero_point.astype(jnp.int8)  # TMA moves whole bytes
    whole_slabs = block_columns % SLAB == 0 and weight.first_column % SLAB == 0
    if block_rows >= weight.depth:
        scale, block_shape = resample(weight.scale, depth, 1).astype(jnp.float32), (weight.depth, 1)
    elif rows == SLICE and whole_slabs and zero_point is None:
        scale, block_shape = (
            resample(weight.scale, *SLAB_BLOCK).astype(jnp.float32).swapaxes(1, 2),
            SLAB_BLOCK,
        )
    else:
        scale, block_shape = resample(weight.scale, rows, 1), (rows, 1)
    return {"scale": scale, "zero_point": zero_point, "block_shape": block_shape}


def unpack(weight: Weight) -> Weight:
    return weight if weight.layout == "plain" else _unpack(weight)


@jax.jit
def _unpack(weight: Weight) -> Weight:
    columns = weight.first_column + weight.width
    bias = None if weight.bias is None else weight.bias[:, :columns]
    plain = dataclasses.replace(weight, bias=bias, layout="plain")
    if weight.scale is None:
        return dataclasses.replace(plain, values=weight.values[:, : weight.depth, :columns])

    assert weight.block_shape is not None
    block_rows, block_columns = weight.block_shape
    blocks = (slice(None), slice(-(-weight.depth // block_rows)), slice(-(-columns // block_columns)))
    scale = weight.scale.swapaxes(1, 2) if scale_kind(weight) == "slab" else weight.scale
    values = lax.map(functools.partial(_unpack_codes, dtype=code_dtype(weight)), weight.values)
    return dataclasses.replace(
        plain,
        values=values[:, : weight.depth, :columns],
        scale=scale[blocks],
        zero_point=None if weight.zero_point is None else weight.zero_point[blocks],
    )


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
