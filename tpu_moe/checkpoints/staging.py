"""Host memory in which the experts' arrays are put together, and its transfer to the device."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tpu_moe._jax import cpu_buffer
from tpu_moe.checkpoints.nibbles import Nibbles, copy, pack

ALIGNMENT = 64  # a CPU device adopts memory that is aligned so, and copies any other


class Staged:
    """An array with a leading axis of experts, in the bytes that a device holds it in."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._dtype = dtype
        self._is_paired = jax.dtypes.itemsize_bits(dtype) == 4 and shape[-1] % 2 == 0
        self._owner: Array | None
        fills_in_place = self._is_paired and is_on_cpu()
        self._owner, memory = cpu_buffer.unwritten(shape, dtype) if fills_in_place else (None, None)
        if self._is_paired:
            shape, dtype = (*shape[:-1], shape[-1] // 2), np.dtype(np.uint8)
        size = math.prod(shape) * dtype.itemsize
        if memory is None or len(memory) != size:  # XLA may give each 4-bit value a byte
            self._owner, memory = None, np.empty(size + ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGNMENT :][:size]
        self._array = memory.view(dtype).reshape(shape)

    def write(self, first: int, source: np.ndarray | Nibbles) -> None:
        """Fills the experts from `first` on. Threads may write different experts at once."""
        target = self._array[first : first + source.shape[0]]
        if not self._is_paired:
            copy(target, source.unpacked() if isinstance(source, Nibbles) else source)
        elif isinstance(source, Nibbles):
            source.pack_into(target)
        else:
            pack(target, source)

    def reorder_rows(self, first: int, orders: np.ndarray) -> None:
        for matrix, order in zip(self._array[first:], orders, strict=False):
            matrix[...] = matrix.take(order, axis=0)

    def to_device(self) -> Array:
        """The device may adopt the memory, so this is the last use of it."""
        staged = vars(self).pop("_array")
        if self._owner is not None:
            return self._owner
        array = jax.device_put(staged)
        return (_split_bytes(array, self._dtype) if self._is_paired else array).block_until_ready()


def is_on_cpu() -> bool:
    """Whether the default device is the host."""
    return jax.device_put(np.int32(0)).device.platform == "cpu"


@functools.partial(jax.jit, static_argnums=1)
def _split_bytes(pairs: Array, dtype: np.dtype) -> Array:
    fields = jnp.stack([pairs & 0x0F, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)
    return lax.bitcast_convert_type(fields.astype(jnp.uint4), dtype)
