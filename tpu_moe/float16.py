"""Keeps values from overflowing float16 on the way to a result that fits it."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def safe_dtype(dtype: DTypeLike) -> DTypeLike:
    """What a matmul writes when its result is not yet the last."""
    return jnp.float32 if dtype == jnp.float16 else dtype


def narrow_rows(rows: Array, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """`rows` in `dtype`. Float16 takes a power of two for each, and the factors that undo it come too."""
    if dtype != jnp.float16:
        return rows.astype(dtype), None
    rows = rows.astype(jnp.float32)
    factor, inverse = _powers_of_two(jnp.abs(rows).max(axis=1))
    return (rows * factor[:, None]).astype(jnp.float16), inverse


def narrow_together(rows: Array, start: Array | int, count: Array) -> tuple[Array, Array]:
    """`rows` in float16 by one power of two, which suits `count` of them from `start`; and its inverse."""
    rows = rows.astype(jnp.float32)
    row = jnp.arange(len(rows), dtype=jnp.int32)[:, None] - start
    counts = (row >= 0) & (row < count) & jnp.isfinite(rows)
    factor, inverse = _powers_of_two(jnp.where(counts, jnp.abs(rows), 0).max())
    return (rows * factor).astype(jnp.float16), inverse


def _powers_of_two(largest: Array) -> tuple[Array, Array]:
    """The factor that takes float32 `largest` into [2^14, 2^15), and its inverse."""
    exponent = jnp.maximum((lax.bitcast_convert_type(largest, jnp.int32) >> 23) - 14, 1)  # biased
    factor, inverse = (lax.bitcast_convert_type(e << 23, jnp.float32) for e in (254 - exponent, exponent))
    return factor, inverse
