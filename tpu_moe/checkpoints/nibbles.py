"""4-bit matrices on the host, which stay two to a byte all the way from the file to the device.

NumPy's own 4-bit types take a byte for each value, and unpacking to those would double every pass.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

TILE_BYTES = 2**19
TRANSPOSED_TILE_ROWS = 240  # with a power of two, its columns would compete for the same cache sets
STRIP = 64  # a transpose in strips this wide stays in the cache


@dataclass(frozen=True, eq=False)
class Nibbles:
    """`[experts, rows, columns]` of a 4-bit `dtype`, with as much of an array's interface as the loader uses.

    Each of `words`, which are unsigned, holds neighbours along `axis`, the first in its lowest bits.
    """

    words: np.ndarray
    axis: int  # -2 or -1
    dtype: np.dtype
    recode: Callable[[np.ndarray], np.ndarray] = np.asarray  # applied to the words as they are read

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.words.shape)
        shape[self.axis] *= 2 * self.words.itemsize
        return tuple(shape)

    def view(self, dtype: Any) -> "Nibbles":
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def __getitem__(self, key: tuple[Any, slice, slice] | tuple[Any, slice]) -> Any:
        """`[..., rows, columns]` or `[..., columns]`. A cut through a word gives an ordinary array."""
        cuts = [slice(None), *key[1:]][-2:]
        start, stop, step = cuts[self.axis].indices(self.shape[self.axis])
        per_word = 2 * self.words.itemsize
        if step != 1 or start % per_word or stop % per_word:
            return self.unpacked()[key]
        cuts[self.axis] = slice(start // per_word, stop // per_word)
        return dataclasses.replace(self, words=self.words[..., cuts[0], cuts[1]])

    def unpacked(self) -> np.ndarray:
        fields = unpack(self.recode(self.words).swapaxes(self.axis, -1))
        return fields.swapaxes(self.axis, -1).view(self.dtype)

    def pack_into(self, target: np.ndarray) -> None:
        """Fills contiguous uint8 `[experts, rows, columns / 2]`, the even columns in the low bits."""
        words, per_word = self.words, 2 * self.words.itemsize
        if self.axis == -1:
            for tile in _tiles(words):
                copy(target.view(words.dtype)[tile], self.recode(words[tile]))
        elif words.shape[-1] % per_word:
            pack(target, self.unpacked())
        else:
            # A word from each of `per_word` neighbouring columns makes a square. Transposed, it is a word for
            # each of as many rows. Whole words move far faster than bytes do.
            source = words.reshape(*words.shape[:2], -1, per_word)
            target = target.view(words.dtype).reshape(*words.shape[:2], per_word, -1).mT
            order = (3, 0, 2, 1) if _is_transposed(words) else (3, 0, 1, 2)  # follows the file's memory
            for tile in _tiles(source):
                squares = self.recode(source[tile].transpose(order).copy())
                _transpose_squares(squares)
                target[tile].transpose(order)[...] = squares


def pack(target: np.ndarray, source: np.ndarray) -> None:
    """`Nibbles.pack_into`, for an array with a byte for each 4-bit value."""
    for tile in _tiles(target):
        fields = source.view(np.uint8).reshape(*target.shape, 2)[tile]
        copy(target[tile], fields[..., 0] & 0x0F | fields[..., 1] * 16)


def _tiles(array: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Cuts of `[experts, rows, columns, ...]` that stay in the cache from one pass to the next."""
    _, rows, columns, *_ = array.shape
    elements = TILE_BYTES // array[0, 0, :1].nbytes
    height, width = min(rows, max(1, elements // columns)), columns
    if array.strides[1] < array.strides[2]:
        height, width = min(rows, TRANSPOSED_TILE_ROWS), min(columns, STRIP)
    steps = max(1, elements // (height * width)), height, width
    cuts = (
        [slice(first, first + step) for first in range(0, size, step)]
        for size, step in zip(array.shape, steps, strict=False)
    )
    return itertools.product(*cuts)


def _transpose_squares(squares: np.ndarray) -> None:
    """In place, nibble j of `squares[i]` trades places with nibble i of `squares[j]`.

    Each round swaps the off-diagonal quarters of every block, and the blocks double from 2 x 2.
    """
    scratch = np.empty(squares.size // 2, squares.dtype)
    for step in (1, 2, 4)[: len(squares).bit_length() - 1]:
        upper, lower = squares.reshape(-1, 2, step * squares[0].size).swapaxes(0, 1)
        differences = np.right_shift(upper, 4 * step, out=scratch.reshape(upper.shape))
        differences ^= lower
        differences &= np.iinfo(squares.dtype).max // (16**step + 1)  # 0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF
        lower ^= differences
        differences <<= 4 * step
        upper ^= differences


def paired_rows(pairs: np.ndarray, dtype: np.dtype) -> Nibbles:
    """From uint8 `[experts, rows / 2, columns]`, in the widest words that its memory allows."""
    if _is_transposed(pairs) and pairs.strides[1] == 1 and pairs.shape[1] % 4 == 0:
        pairs = pairs.mT.view(np.uint32).mT
    return Nibbles(pairs, -2, dtype)


def in_every_byte(byte: int, dtype: np.dtype) -> np.ndarray:
    return np.full(dtype.itemsize, byte, np.uint8).view(dtype)[0]


def unpack(words: np.ndarray) -> np.ndarray:
    """The 4-bit fields along the last axis, each in a byte."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def copy(target: np.ndarray, source: np.ndarray) -> None:
    # As unsigned integers, since NumPy copies those faster than ml_dtypes' types, and without the GIL.
    target, source = (array.view(f"u{array.itemsize}") for array in (target, source))
    if source.ndim > 2 and abs(source.strides[-1]) > 8:
        for first in range(0, source.shape[-1], STRIP):
            target[..., first : first + STRIP] = source[..., first : first + STRIP]
    else:
        target[...] = source


def _is_transposed(array: np.ndarray) -> bool:
    return array.strides[-2] < array.strides[-1]
