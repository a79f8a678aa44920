"""`Format`: what a weight's numbers mean, however they are laid out in memory."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BlockShape = tuple[int, int]
"""The (rows, columns) of a matrix that share a scale."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """A quantised weight is `(codes - zero_point) * scale * global_scale`, with a scale for each block.

    `FLOAT`, which has none of these, is a matrix of floats. The dtypes are those that the user gave.
    """

    codes: Any = None
    block_shape: BlockShape = (1, 1)
    scale: Any = None
    zero_point: Any = None
    rounded_from: Any = None  # the dtype of the floats, if this package rounded them

    @property
    def is_quantized(self) -> bool:
        return self.codes is not None

    def decode(self, codes: Array, scale: Array, zero_point: Array | None) -> Array:
        """`(codes - zero_point) * scale` in float32, for arrays in the plain layout."""
        decoded = self.centered(codes, zero_point)
        return decoded * spread(scale.astype(jnp.float32), self.block_shape, codes.shape)

    def centered(self, codes: Array, zero_point: Array | None) -> Array:
        """`codes - zero_point` in float32."""
        decoded = from_storable(codes, self.codes).astype(jnp.float32)
        if zero_point is None:
            return decoded
        zero_point = from_storable(zero_point, self.zero_point).astype(jnp.float32)
        return decoded - spread(zero_point, self.block_shape, codes.shape)


FLOAT = Format()


def storable(array: Any) -> Any:
    """uint4 as the int4 with the same bits, since Orbax cannot save uint4. Other arrays as they are."""
    return _view(array, jnp.int4) if array.dtype == jnp.uint4 else array


def from_storable(array: Any, dtype: Any) -> Any:
    """The inverse of `storable`, for an array that had `dtype`."""
    return _view(array, jnp.uint4) if dtype == jnp.uint4 and array.dtype == jnp.int4 else array


def _view(array: Any, dtype: Any) -> Any:
    return array.view(dtype) if hasattr(array, "view") else array.update(dtype=dtype)  # a ShapeDtypeStruct


def spread_axis(blocks: Array, axis: int, block: int, size: int) -> Array:
    """One value for each of `size` positions along `axis`, or a single one that broadcasts."""
    if blocks.shape[axis] == 1:
        return blocks
    return lax.slice_in_dim(jnp.repeat(blocks, block, axis), 0, size, axis=axis)


def spread(blocks: Array, block_shape: BlockShape, shape: tuple[int, ...]) -> Array:
    """A value for each block, as an array that broadcasts to the matrices of `shape`."""
    per_row = spread_axis(blocks, -2, block_shape[0], shape[-2])
    return spread_axis(per_row, -1, block_shape[1], shape[-1])


def resample(blocks: Array, old: BlockShape, new: BlockShape, shape: tuple[int, ...]) -> Array:
    """A value for each `new` block of matrices of `shape`: that of the `old` block at its first corner.

    Blocks past the end of the old ones repeat the last.
    """
    for axis in (-2, -1):
        index = np.minimum(np.arange(0, shape[axis], new[axis]) // old[axis], blocks.shape[axis] - 1)
        if not np.array_equal(index, np.arange(blocks.shape[axis])):
            blocks = jnp.take(blocks, index, axis, mode="clip")
    return blocks


def scale_to_float32(scale: Array) -> Array:
    """Inside a kernel, where uint8 stands for e8m0. Its smallest value is a subnormal float32."""
    if scale.dtype != jnp.uint8:
        return scale.astype(jnp.float32)
    codes = scale.astype(jnp.int32)
    bits = jnp.where(codes == 255, 0x7FC00000, jnp.maximum(codes << 23, 1 << 22))
    return lax.bitcast_convert_type(bits, jnp.float32)


def magnitude_bits(values: Array) -> Array:
    """Integers that order as float32 `abs(values)` do. CPUs and TPUs compare subnormal floats as zero."""
    return lax.bitcast_convert_type(values, jnp.int32) & 0x7FFFFFFF


def balance(scale: Array, axis: int) -> tuple[Array, Array]:
    """float32 `scale` as the product of milder scales and a power of two, which is constant along `axis`.

    Near the ends of float32's range a decoded weight would overflow, or be flushed to zero, where its
    product with an activation would not. The power multiplies that product, and is 1 for ordinary scales.
    """
    bits = magnitude_bits(scale)
    exponent = (jnp.where(bits < 255 << 23, bits, 0).max(axis, keepdims=True) >> 23) - 127
    is_tiny, is_huge = exponent < -72, exponent > 103

    def power(tiny: float, huge: float) -> Array:
        return jnp.where(is_tiny, jnp.float32(tiny), jnp.where(is_huge, jnp.float32(huge), jnp.float32(1)))

    # A subnormal float is its bits times 2**-149.
    signed_bits = jnp.where(lax.bitcast_convert_type(scale, jnp.int32) < 0, -bits, bits)
    raised = signed_bits.astype(jnp.float32) * 2.0 ** (48 - 149)
    is_subnormal = jnp.where(is_tiny, jnp.int32(1 << 23), jnp.int32(0)) > bits
    return jnp.where(is_subnormal, raised, scale * power(2.0**48, 2.0**-24)), power(2.0**-48, 2.0**24)
