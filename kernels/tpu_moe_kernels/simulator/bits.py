"""Bit-level views of NumPy arrays, for elements of 2 to 32 bits."""

import functools
from typing import Any

import jax
import numpy as np

# A NaN in every float format that has one, and as an integer -1, which no index may be.
UNWRITTEN = 0xFFFFFFFF


@functools.cache
def bit_width(dtype: Any) -> int:
    """The bits that one element takes in a TPU's memory."""
    return 32 if dtype == np.bool_ else jax.dtypes.itemsize_bits(dtype)


def to_bits(x: np.ndarray) -> np.ndarray:
    """Each element's bits, at the low end of a uint32."""
    width = bit_width(x.dtype)
    bits = x.view(f"u{x.itemsize}").astype(np.uint32, copy=False)
    return bits & ((1 << width) - 1) if width < 8 else bits


def from_bits(bits: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The elements held by the low bits of uint32s."""
    if dtype == np.bool_:
        return bits != 0
    width = bit_width(dtype)
    if width < 8:
        bits = bits & ((1 << width) - 1)
    return bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)


def bitcast(x: np.ndarray, dtype: np.dtype, axis: int) -> np.ndarray:
    """Joins or splits neighbours along the negative `axis`, the first in the lowest bits."""
    old, new = bit_width(x.dtype), bit_width(dtype)
    bits = to_bits(x)
    if new == old:
        return from_bits(bits, dtype)
    if new > old:
        count = new // old
        parts = (bits.swapaxes(axis, -1)[..., part::count] << part * old for part in range(count))
        return from_bits(functools.reduce(np.bitwise_or, parts).swapaxes(axis, -1), dtype)
    return from_bits(interleave([bits >> shift for shift in range(0, old, new)], axis), dtype)


def interleave(parts: list[np.ndarray], axis: int) -> np.ndarray:
    """One element of each part in turn, along the negative `axis`."""
    parts = list(np.broadcast_arrays(*parts))
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    return np.stack(parts, axis).reshape(shape)


def unwritten(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """What memory holds before anything is stored in it."""
    return np.full(shape, from_bits(np.array(UNWRITTEN, np.uint32), dtype), dtype)
