"""Rounds rows to fp8 and float16. Kernels and XLA share this arithmetic."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.formats import spread_axis
from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, Rows, ScaledRows
from tpu_moe_kernels.interface.sizes import round_up

FP8 = jnp.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 2.0**-126


def reciprocal(x: Array) -> Array:
    """`1 / x` in float32, rounded to nearest. XLA's division on a GPU can be two places off."""

    def halves(value: Array) -> tuple[Array, Array]:
        high = lax.bitcast_convert_type(lax.bitcast_convert_type(value, jnp.int32) & -4096, jnp.float32)
        return high, value - high

    # One Newton step. Products of 12-bit halves are exact, so its residual is too.
    estimate, residual = 1 / x, jnp.ones_like(x)
    for a in halves(x):
        for b in halves(estimate):
            residual -= a * b
    return jnp.where(jnp.abs(residual) < 2.0**-20, estimate + estimate * residual, estimate)


def saturate(x: Array, dtype: DTypeLike) -> Array:
    """`x` in `dtype`. In fp8 a number that is too large becomes the largest, and infinity becomes NaN."""
    if jnp.dtype(dtype) == FP8:
        x = jnp.where(jnp.abs(x) < jnp.inf, jnp.clip(x, -FP8_MAX, FP8_MAX), jnp.nan)
    return x.astype(dtype)


def float16_factors(largest: Array) -> tuple[Array, Array]:
    """The power of two that takes float32 `largest` into [2^14, 2^15), and its inverse."""
    exponent = jnp.maximum((lax.bitcast_convert_type(largest, jnp.int32) >> 23) - 14, 1)  # biased
    factor, inverse = (lax.bitcast_convert_type(e << 23, jnp.float32) for e in (254 - exponent, exponent))
    return factor, inverse


def quantize_rows(x: Array, block: int) -> ScaledRows:
    rows, width = x.shape
    x, columns = x.astype(jnp.float32), min(block, round_up(width, ROW_SCALE_WIDTH))
    blocks = jnp.pad(x, ((0, 0), (0, -width % columns))).reshape(rows, -1, columns)
    scale = jnp.maximum(jnp.abs(blocks).max(axis=-1) / FP8_MAX, SMALLEST_SCALE)
    repeated = jnp.repeat(scale, columns // ROW_SCALE_WIDTH, axis=1)[:, : -(-width // ROW_SCALE_WIDTH)]
    return ScaledRows(saturate(x / spread_axis(scale, -1, columns, width), FP8), repeated, block)


def dequantize_rows(rows: Rows) -> Array:
    """`ScaledRows` in float32; any other rows as they are."""
    if not isinstance(rows, ScaledRows):
        return rows
    return rows.values.astype(jnp.float32) * spread_axis(
        rows.scale, -1, ROW_SCALE_WIDTH, rows.values.shape[1]
    )
