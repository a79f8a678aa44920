"""Quantised weights and fp8 rows, to and from float32."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe_kernels.operands import ROW_SCALE_WIDTH, Rows, ScaledRows

FP8 = jnp.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 2.0**-126


def spread(blocks: Array, axis: int, block: int, size: int) -> Array:
    """One value for each of `size` positions along `axis`, or a single one that broadcasts."""
    if blocks.shape[axis] == 1:
        return blocks
    return jnp.repeat(blocks, block, axis).swapaxes(axis, -1)[..., :size].swapaxes(axis, -1)


def decode(
    values: Array,
    scale: Array,
    zero_point: Array | None,
    global_scale: Array | None,
    block_shape: tuple[int, int],
) -> Array:
    """`(values - zero_point) * scale * global_scale` in float32, for `values[..., depth, N]`."""

    def per_element(blocks: Array) -> Array:
        per_row = spread(blocks, -2, block_shape[0], values.shape[-2])
        return spread(per_row, -1, block_shape[1], values.shape[-1])

    decoded, scale = values.astype(jnp.float32), scale.astype(jnp.float32)
    if zero_point is not None:
        decoded -= per_element(zero_point.astype(jnp.float32))
    if global_scale is not None:
        scale *= global_scale[..., None, None]
    return decoded * per_element(scale)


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
    """`x` in `dtype`. A plain cast to fp8 would turn what is too large into NaN."""
    return (jnp.clip(x, -FP8_MAX, FP8_MAX) if jnp.dtype(dtype) == FP8 else x).astype(dtype)


def float16_factors(largest: Array) -> tuple[Array, Array]:
    """The power of two that takes float32 `largest` into [2^14, 2^15), and its inverse."""
    exponent = jnp.maximum((lax.bitcast_convert_type(largest, jnp.int32) >> 23) - 14, 1)  # biased
    factor, inverse = (lax.bitcast_convert_type(e << 23, jnp.float32) for e in (254 - exponent, exponent))
    return factor, inverse


def quantize_rows(x: Array) -> ScaledRows:
    rows, width = x.shape
    x = x.astype(jnp.float32)
    blocks = jnp.pad(x, ((0, 0), (0, -width % ROW_SCALE_WIDTH))).reshape(rows, -1, ROW_SCALE_WIDTH)
    scale = jnp.maximum(jnp.abs(blocks).max(axis=-1) / FP8_MAX, SMALLEST_SCALE)
    return ScaledRows(saturate(x / spread(scale, -1, ROW_SCALE_WIDTH, width), FP8), scale)


def dequantize_rows(rows: Rows) -> Array:
    """`ScaledRows` in float32; any other rows as they are."""
    if not isinstance(rows, ScaledRows):
        return rows
    return rows.values.astype(jnp.float32) * spread(rows.scale, -1, ROW_SCALE_WIDTH, rows.values.shape[1])
