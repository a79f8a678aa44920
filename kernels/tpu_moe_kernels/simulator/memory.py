"""Simulated memory: buffers of 32-bit words, and views that list their elements' addresses."""

import functools
import math
from typing import Any

import numpy as np

from tpu_moe_kernels.simulator.alignment import TILE_COLUMNS, TILE_ROWS
from tpu_moe_kernels.simulator.bits import UNWRITTEN, bit_width, bitcast, from_bits, interleave, to_bits
from tpu_moe_kernels.simulator.errors import KernelFault
from tpu_moe_kernels.simulator.refs import Space

# Masked lanes are sent to a spare word at the end of each buffer, so that arrays keep their shape.
NOWHERE = -1
WORD = np.dtype(np.uint32)


class Layout:
    """How the elements of one array lie in words. All the subcores' copies of a scratch share it."""

    def __init__(self, role: str, aval: Any, space: Space, tensor_core_tiling: bool) -> None:
        self.space, self.shape = space, aval.shape
        self.dtype = WORD if space is Space.SEMAPHORE else np.dtype(aval.dtype)
        kind = "" if space is Space.SEMAPHORE else f" {self.dtype}"
        self.name = f"{role} ({space.name}{kind}{list(self.shape)})"
        self.packing = 32 // bit_width(self.dtype)
        # TensorCore tiling packs neighbouring rows into a word; the other packs neighbouring columns.
        self.packed_axis = -2 if tensor_core_tiling and len(self.shape) >= 2 else -1
        word_shape = list(self.shape or (1,))
        word_shape[self.packed_axis] = -(-word_shape[self.packed_axis] // self.packing)
        self.word_shape, self.num_words = tuple(word_shape), math.prod(word_shape)
        self.logical = tuple(map(slice, self.shape)) or (0, ...)

    @functools.cached_property
    def word_addresses(self) -> np.ndarray:
        return np.arange(self.num_words).reshape(self.word_shape)

    @functools.cached_property
    def addresses(self) -> np.ndarray:
        return _split(self.word_addresses, self.packing, self.packed_axis)[self.logical]


def _split(addresses: np.ndarray, parts: int, axis: int) -> np.ndarray:
    """The addresses of each element's `parts` pieces, counted in pieces."""
    return addresses if parts == 1 else interleave([addresses * parts + i for i in range(parts)], axis)


class Buffer:
    """An allocation, with the words that DMAs in flight are using."""

    def __init__(self, layout: Layout, contents: np.ndarray | None = None, read_only: bool = False) -> None:
        self.layout, self.name, self.read_only = layout, layout.name, read_only
        self.words = np.full(layout.num_words + 1, UNWRITTEN, WORD)
        if contents is not None:
            padded = self._unpacked()
            padded[layout.logical] = contents
            self.words[:-1] = bitcast(padded, WORD, layout.packed_axis).ravel()
        self.dmas_writing = self.dmas_reading = 0

    @functools.cached_property
    def being_written(self) -> np.ndarray:
        return np.zeros(len(self.words), np.bool_)

    @functools.cached_property
    def being_read(self) -> np.ndarray:
        """How many DMAs in flight read each word."""
        return np.zeros(len(self.words), np.int32)

    def _unpacked(self) -> np.ndarray:
        layout = self.layout
        return bitcast(self.words[:-1].reshape(layout.word_shape), layout.dtype, layout.packed_axis)

    def contents(self) -> np.ndarray:
        return np.array(self._unpacked()[self.layout.logical], order="C")

    def view(self) -> "View":
        return View(self, None, self.layout.dtype)


class View:
    """Some elements of a buffer, as some dtype.

    While a loop's iterations run at once, `offsets` holds how far each one's elements lie from
    `addresses`, and loaded and stored values have those leading axes too.
    """

    __slots__ = ("_addresses", "buffer", "dtype", "offsets", "packing")

    def __init__(self, buffer: Buffer, addresses: Any, dtype: np.dtype, offsets: Any = None) -> None:
        self.buffer, self.dtype, self.offsets = buffer, dtype, offsets
        self._addresses = addresses  # None for the whole buffer, which many kernels only bitcast
        self.packing = 32 // bit_width(dtype)

    @property
    def addresses(self) -> np.ndarray:
        return self.buffer.layout.addresses if self._addresses is None else self._addresses

    def index(self, *dims: Any, into_padding: bool = False) -> "View":
        """Indexes each dimension by an integer, or slices it by `(start, size, stride)`."""
        addresses, offsets = self.addresses, self.offsets
        key: list[Any] = []
        for axis, (dim, length) in enumerate(zip(dims, addresses.shape, strict=True)):
            is_slice = type(dim) is tuple
            start, size, stride = dim if is_slice else (dim, 1, 1)
            span = (size - 1) * stride + 1 if size else 0
            low = high = start
            if type(start) is not int:
                low, high = int(start.min()), int(start.max())
                offsets = self._moved(offsets, axis, start)
                start = 0
            past_end = high + span > length and not (into_padding and high + span <= self._padded(axis))
            if low < 0 or size < 0 or past_end:
                raise self._out_of_bounds(low, high + span, axis)
            key.append(slice(start, start + span, stride) if is_slice else start)
        return View(self.buffer, addresses[*key, ...], self.dtype, offsets)

    def _moved(self, offsets: Any, axis: int, steps: np.ndarray) -> np.ndarray:
        addresses = self.addresses
        neighbour = math.prod(addresses.shape[axis + 1 :]) if addresses.shape[axis] > 1 else 0
        moved = steps.astype(np.intp) * (addresses.item(neighbour) - addresses.item(0))
        return moved if offsets is None else offsets + moved

    def _padded(self, axis: int) -> int:
        """A dimension's length with its last tile filled up. A pipeline's last block may reach so far."""
        shape = self.addresses.shape
        tile = self.packing * {1: TILE_COLUMNS, 2: TILE_ROWS}.get(len(shape) - axis, 0) or 1
        return -(-shape[axis] // tile) * tile

    def _out_of_bounds(self, start: int, end: int, axis: int) -> KernelFault:
        return KernelFault(
            f"out of bounds: elements [{start}, {end}) along axis {axis} of a view of shape "
            f"{list(self.addresses.shape)} into {self.buffer.name}"
        )

    def pick(self, indices: list[np.ndarray], mask: np.ndarray | None) -> np.ndarray:
        """The addresses at one vector of indices for each leading dimension; `NOWHERE` off the mask."""
        if mask is not None:
            indices = [np.where(mask, index, 0) for index in indices]
        for axis, index in enumerate(indices):
            low, high = int(index.min(initial=0)), int(index.max(initial=0))
            if low < 0 or high >= self.addresses.shape[axis]:
                raise self._out_of_bounds(low, high + 1, axis)
        picked = self.addresses[tuple(indices)]
        if self.offsets is not None:
            picked = picked + self.offsets[..., None]
        if mask is None:
            return picked
        return np.where(mask[..., *(None,) * (self.addresses.ndim - len(indices))], picked, NOWHERE)

    def all(self) -> np.ndarray:
        """The addresses of every element, for every iteration that is running."""
        if self.offsets is None:
            return self.addresses
        return self.addresses + self.offsets[..., *(None,) * self.addresses.ndim]

    def bitcast(self, dtype: np.dtype) -> "View":
        """As `ref.bitcast`: a wider element holds neighbouring rows, the first in its lowest bits."""
        layout, packing = self.buffer.layout, 32 // bit_width(dtype)
        if packing == self.packing:
            return View(self.buffer, self._addresses, dtype, self.offsets)
        if packing > self.packing:
            return View(self.buffer, _split(self.addresses, packing // self.packing, -2), dtype)
        whole_words = packing == 1 and layout.packed_axis == -2 and layout.shape[-2] % self.packing == 0
        if self._addresses is None and whole_words:
            return View(self.buffer, layout.word_addresses, dtype)
        parts = self.packing // packing
        joined = self.addresses[..., ::parts, :] // parts
        if not np.array_equal(_split(joined, parts, -2), self.addresses):
            raise KernelFault(f"a bitcast of {self.buffer.name} joins rows that do not share a word")
        return View(self.buffer, joined, dtype)

    def reshape(self, shape: tuple[int, ...]) -> "View":
        return View(self.buffer, self.addresses.reshape(shape), self.dtype, self.offsets)

    def words_at(self, addresses: np.ndarray) -> np.ndarray:
        return addresses if self.packing == 1 else addresses // self.packing

    def get(self, addresses: np.ndarray) -> np.ndarray:
        bits = self.buffer.words[self.words_at(addresses)]
        if self.packing > 1:
            bits = bits >> (addresses % self.packing * bit_width(self.dtype)).astype(WORD)
        return from_bits(bits, self.dtype)

    def put(self, addresses: np.ndarray, values: np.ndarray) -> None:
        words, bits = self.buffer.words, to_bits(values)
        if self.packing == 1:
            words[addresses] = bits
            return
        width = bit_width(self.dtype)
        bits = np.broadcast_to(bits, addresses.shape)
        for part in range(self.packing):
            chosen = addresses % self.packing == part
            at = addresses[chosen] // self.packing
            others = UNWRITTEN ^ (((1 << width) - 1) << part * width)
            words[at] = words[at] & others | bits[chosen] << part * width
