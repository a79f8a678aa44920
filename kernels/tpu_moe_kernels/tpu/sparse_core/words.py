"""How rows lie in 32-bit words, which are all that a SparseCore can gather.

A TPU stores a narrow type with p = 32 / bits neighbouring *rows* in each word, so reading one row
brings p - 1 others. *Packed* rows put p *columns* in each word, and bring nothing else:

    bits [i * bits, (i + 1) * bits) of word [r, g * 128 + j] = x[r, (g * p + i) * 128 + j]

A TensorCore packs and unpacks them with shifts on whole registers.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.sizes import pad_to, round_up

TILE_ROWS, TILE_COLUMNS = 8, 128
"""The tile of 32-bit words in which arrays lie, in HBM and in VMEM."""


def per_word(dtype: DTypeLike) -> int:
    """The number of elements in a 32-bit word."""
    return 32 // jax.dtypes.itemsize_bits(dtype)


def stored_rows(rows: int, dtype: DTypeLike) -> int:
    """`rows` in whole words, and at least a tile of them: XLA tiles shorter arrays another way."""
    return max(round_up(rows, per_word(dtype)), TILE_ROWS * per_word(dtype))


def packed_width(columns: int) -> int:
    """The words in a packed bfloat16 row that `gather_reduce_packed` reads, with room to split it evenly."""
    groups = -(-columns // (2 * TILE_COLUMNS))
    if groups > 4 and groups % 2 and groups % 3:
        groups += 1
    return groups * TILE_COLUMNS


def stored_columns(columns: int) -> int:
    """`columns` in whole tiles. A long row that must be padded anyway gets a width that splits evenly."""
    if columns % TILE_COLUMNS == 0 or columns < 8 * TILE_COLUMNS:
        return round_up(columns, TILE_COLUMNS)
    return 2 * packed_width(columns)


def pack_columns(x: Array, words: int | None = None) -> Array:
    """The packed form int32[M, words] of an 8- or 16-bit `x[M, H]`, padded with zeros."""
    count, bits = per_word(x.dtype), jax.dtypes.itemsize_bits(x.dtype)
    words = words or round_up(-(-x.shape[1] // count), TILE_COLUMNS)
    fields = pad_to(x.view(f"uint{bits}"), words * count).astype(jnp.int32)
    shifts = jnp.arange(0, 32, bits, dtype=jnp.int32)[:, None]
    fields = fields.reshape(len(x), -1, count, TILE_COLUMNS) << shifts
    return fields.sum(axis=2, dtype=jnp.int32).reshape(len(x), words)


def unpack_columns(words: Array, dtype: DTypeLike, columns: int) -> Array:
    """The first `columns` columns of packed rows."""
    bits = jax.dtypes.itemsize_bits(dtype)
    shifts = jnp.arange(0, 32, bits, dtype=jnp.int32)[:, None]
    fields = words.reshape(len(words), -1, 1, TILE_COLUMNS) >> shifts
    return fields.astype(f"uint{bits}").view(dtype).reshape(len(words), -1)[:, :columns]
