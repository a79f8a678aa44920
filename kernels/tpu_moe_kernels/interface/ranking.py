"""The order in which every router ranks floats, as int32 keys: NaN first, and 0.0 level with -0.0."""

import jax.numpy as jnp
from jax import Array, lax

OUT_OF_PLAY = jnp.iinfo(jnp.int32).min
"""Below the key of every float, even -inf. It marks padding, and what has already been chosen."""


def _flip_negatives(bits: Array) -> Array:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def to_keys(x: Array) -> Array:
    bits = lax.bitcast_convert_type(jnp.where(x == 0, 0.0, x), jnp.int32)
    return jnp.where(x == x, _flip_negatives(bits), ~OUT_OF_PLAY)  # a NaN is chosen, and so shows


def from_keys(keys: Array) -> Array:
    return lax.bitcast_convert_type(_flip_negatives(keys), jnp.float32)
