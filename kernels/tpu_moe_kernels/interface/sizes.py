"""Sizes and padding, for every back end."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def bits(dtype: DTypeLike) -> int:
    return jax.dtypes.itemsize_bits(jnp.dtype(dtype))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: Array, *sizes: int, fill: int = 0) -> Array:
    """Pads the last axes up to `sizes`."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    if shape == x.shape:
        return x
    if x.dtype == jnp.bfloat16 and fill == 0:
        # XLA may pad bfloat16 by way of float32, which changes a NaN's bits. On some CPUs it also does so
        # for integers, if it sees that they are a bfloat16's.
        padded = pad_to(lax.optimization_barrier(x.view(jnp.int16)), *sizes)
        return lax.optimization_barrier(padded).view(x.dtype)
    ends = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, jnp.array(fill, x.dtype), ends)
