"""A new array on a CPU device whose memory the caller fills.

XLA writes a CPU's 4-bit values one at a time, at a tenth of the speed of the rest of a load, and cannot
adopt memory that holds them. Writing into an array is safe only while nothing else has seen it.
"""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

HUGE_PAGE_BYTES = 2**21


def unwritten(shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, np.ndarray]:
    """The array, and its bytes. `lax.empty` would fill it, and a callback that does nothing does not."""
    array = _allocator(shape, dtype)().block_until_ready()
    return array, _memory_at(array.unsafe_buffer_pointer(), array.on_device_size_in_bytes())


@functools.lru_cache(maxsize=64)
def _allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], Array]:
    return jax.jit(buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(shape, dtype)))


def _memory_at(address: int, size: int) -> np.ndarray:
    if sys.platform == "linux" and size > HUGE_PAGE_BYTES:
        # NumPy asks for huge pages and XLA does not. Without them, page faults take half of a load's time.
        skipped = -address % mmap.PAGESIZE
        span = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
