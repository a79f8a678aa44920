"""Keeps values from overflowing float16 on the way to a result that fits it."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.rows import float16_factors


def safe_dtype(dtype: DTypeLike) -> DTypeLike:
    """The dtype of intermediate results: float32 in place of float16, which they could overflow."""
    return jnp.dtype(jnp.float32 if dtype == jnp.float16 else dtype)


def narrow_rows(backend: Backend, rows: Array, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """`rows` in `dtype`. To become float16 each takes a power of two, whose inverse comes too."""
    if dtype == jnp.float16 and rows.dtype != dtype:
        return backend.narrow_rows(rows)
    return rows.astype(dtype), None


def narrow_together(rows: Array, start: Array | int, count: Array) -> tuple[Array, Array]:
    """`rows` times one power of two, in float16, and its inverse. Only `count` rows from `start` must fit."""
    rows = rows.astype(jnp.float32)
    row = jnp.arange(len(rows), dtype=jnp.int32)[:, None] - start
    counts = (row >= 0) & (row < count) & jnp.isfinite(rows)
    factor, inverse = float16_factors(jnp.where(counts, jnp.abs(rows), 0).max())
    return (rows * factor).astype(jnp.float16), inverse
