"""Turns a tile of weights, in any format, into what the matrix unit multiplies. Runs inside the kernel.

A format is only a type of values, a type of scales and a block shape. The product is taken a slab of
the depth at a time. A scale that is constant over the slab multiplies the product, which is exact and
cheap when the rows are few; smaller blocks are scaled first, so that the matrix unit stays full.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.formats import balance, scale_to_float32
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.sizes import bits
from tpu_moe_kernels.interface.weight import Weight
from tpu_moe_kernels.tpu.layout import columns_per_scale, rows_per_scale
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, precision, row_multiple

_SLAB_DEPTH = 1024  # bounds the decoded values that are alive at once
_BFLOAT16_SUBSETS = jnp.bfloat16, FP8, jnp.float8_e8m0fnu


def slab_depth(weight: Weight, lhs_dtype: DTypeLike, lhs_block: int, chip: pltpu.TpuInfo) -> int:
    """How much of the depth one matmul takes. fp8 rows have one scale for each `lhs_block` columns."""
    rows = rows_per_scale(weight) or 0
    is_fp8 = bits(lhs_dtype) == 8
    if is_fp8 and _multiplies_fp8(weight, chip) and rows % LANES == 0:
        spans, most = [rows], _SLAB_DEPTH
    elif rows % chip.mxu_column_size == 0:
        spans, most = [rows and math.gcd(rows, _SLAB_DEPTH)], _SLAB_DEPTH
    else:
        spans, most = [], _SLAB_DEPTH // 2
    # The slab lies within one block of each scale that multiplies its product.
    span = math.gcd(*spans, lhs_block if is_fp8 and lhs_block < weight.depth else 0)
    return span if 0 < span <= most else math.gcd(span, most)


def _multiplies_fp8(weight: Weight, chip: pltpu.TpuInfo) -> bool:
    return weight.values.dtype == FP8 and chip.is_matmul_supported(FP8, FP8)


def pick(values: Array, index: Array | int, axis: int) -> Array:
    """One row or column of a 32-bit matrix, with its axis kept. The others may hold NaN."""
    if isinstance(index, int):
        return lax.slice_in_dim(values, index, index + 1, axis=axis)
    is_chosen = lax.broadcasted_iota(jnp.int32, values.shape, axis) == index
    return jnp.where(is_chosen, values, 0).sum(axis, keepdims=True)


def _across_lanes(column: Array, width: int) -> Array:
    """`column[R, 1]` in every one of `width` lanes.

    The compiler would merge a plain broadcast with a later one down the rows, and then refuse the result.
    """
    lane = lax.broadcasted_iota(jnp.int32, (len(column), width), 1)
    return jnp.where(lane >= 0, column, 0)


def _e2m1_from_codes(codes: Array) -> Array:
    codes = codes.astype(jnp.int32)
    magnitude = codes & 7
    # Codes 2 to 7 are a float32's top bits once the exponent is rebiased; 0 and 1 are 0 and a half.
    unsigned = jnp.where(magnitude < 2, magnitude * (126 << 23), (magnitude + (126 << 1)) << 22)
    return lax.bitcast_convert_type(unsigned | ((codes >> 3) << 31), jnp.float32)


def _to_float32(values: Array, dtype: DTypeLike) -> Array:
    """`values` may be only the bits of `dtype`."""
    if dtype == jnp.float4_e2m1fn and values.dtype != dtype:
        return _e2m1_from_codes(values)
    if dtype == jnp.uint4:
        values = lax.bitcast_convert_type(values, jnp.uint4)
    if jnp.issubdtype(values.dtype, jnp.integer):
        values = values.astype(jnp.int32)  # a chip converts signed integers only
    return values.astype(jnp.float32)


class WeightTile:
    """One visit's block of a weight. `refs` holds the kernel's references in place of the arrays."""

    def __init__(self, refs: Weight, first_column: Array, rows: Array | None, chip: pltpu.TpuInfo) -> None:
        """Only `rows` of the block lie inside the matrix, or all of them for None."""
        self.refs, self.chip = refs, chip
        self.scale = self.factor = self.zero_point = None
        if refs.scale is not None:
            scale = self._for_each_column(scale_to_float32(refs.scale[...]), first_column)
            if rows is not None and len(scale) > 1:
                first_rows = lax.broadcasted_iota(jnp.int32, scale.shape, 0) * refs.block_shape[0]
                scale = jnp.where(first_rows < rows, scale, 0)
            self.scale, self.factor = balance(scale, 0)
        if refs.zero_point is not None:
            zero_point = _to_float32(refs.zero_point[...], refs.format.zero_point)
            self.zero_point = self._for_each_column(zero_point, first_column)

    def multiply(self, lhs: Array, start: int) -> Array:
        """The float32 product of `lhs` and as many rows as it has columns, from row `start` of the tile.

        The sum of such products must be multiplied by `factor`.
        """
        stop = start + lhs.shape[1]
        values = self.refs.values[start:stop, :]
        block_rows = rows_per_scale(self.refs)
        scale_product = block_rows is None or start // block_rows == (stop - 1) // block_rows

        is_direct = scale_product and self.zero_point is None
        if not (lhs.dtype == FP8 and is_direct and _multiplies_fp8(self.refs, self.chip)):
            if bits(lhs.dtype) == 8:
                lhs = lhs.astype(jnp.float32 if values.dtype == jnp.float32 else jnp.bfloat16)
            if not (is_direct and values.dtype == lhs.dtype):
                values = self._decode(values, start, stop, lhs.dtype, scaled=not scale_product)

        product = jnp.dot(lhs, values, precision=precision(lhs.dtype), preferred_element_type=jnp.float32)
        if self.scale is not None and scale_product:
            product *= self._for_each_row(self.scale, start, stop)
        return product

    def multiply_transposed(self, lhs: Array, start: int) -> Array:
        """As `multiply`, by the transpose of a float tile. The matrix unit turns it as it loads it."""
        values = self.refs.values[:, start : start + lhs.shape[1]]
        options: dict[str, Any] = {"precision": precision(lhs.dtype), "preferred_element_type": jnp.float32}
        return lax.dot_general(lhs, values, (((1,), (1,)), ((), ())), **options)

    def _decode(self, values: Array, start: int, stop: int, dtype: DTypeLike, *, scaled: bool) -> Array:
        values = _to_float32(values, self.refs.format.codes)
        if self.zero_point is not None:
            values -= self._for_each_row(self.zero_point, start, stop)
        if self.scale is not None and scaled:
            work_dtype = dtype if self._scales_in_bfloat16 else jnp.float32
            values = values.astype(work_dtype) * self._for_each_row(self.scale, start, stop, work_dtype)
        return values.astype(dtype)

    @property
    def _scales_in_bfloat16(self) -> bool:
        """Where that type holds both factors exactly, it gives the same product in half the registers."""
        format = self.refs.format
        is_small = format.zero_point is None or bits(format.zero_point) == bits(format.codes) == 4
        is_exact = is_small and format.scale in _BFLOAT16_SUBSETS
        fills_registers = self.refs.block_shape[0] % row_multiple(jnp.bfloat16) == 0
        return is_exact and fills_registers and self.chip.generation >= 6  # older chips compute in float32

    def _for_each_column(self, blocks: Array, first_column: Array) -> Array:
        """`[blocks down, blocks across]` as `[blocks down, the tile's columns]`."""
        width, block_columns = self.refs.values.shape[1], columns_per_scale(self.refs)
        if block_columns == 1:
            return blocks
        if block_columns is None:
            return _across_lanes(blocks, width)
        strips = [pick(blocks, (first_column + c) // block_columns, 1) for c in range(0, width, LANES)]
        return jnp.concatenate([_across_lanes(strip, LANES) for strip in strips], axis=1)

    def _for_each_row(self, blocks: Array, start: int, stop: int, dtype: DTypeLike = jnp.float32) -> Array:
        """What `blocks` holds for the rows from `start` to `stop`; one row if they all share it."""
        block_rows = rows_per_scale(self.refs)
        if block_rows is None:
            return blocks.astype(dtype)
        first, last = start // block_rows, (stop - 1) // block_rows
        if first == last or block_rows == 1:
            return blocks[first : last + 1].astype(dtype)
        pieces = []
        for block in range(first, last + 1):
            height = min(stop, (block + 1) * block_rows) - max(start, block * block_rows)
            pieces.append(jnp.broadcast_to(pick(blocks, block, 0), (height, blocks.shape[1])).astype(dtype))
        return jnp.concatenate(pieces)
