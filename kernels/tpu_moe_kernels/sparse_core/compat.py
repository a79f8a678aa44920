"""What differs between the supported versions of JAX."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

CORE_MAP_IS_A_LOWERING = jax.__version_info__ < (0, 11, 2)
"""Later, `pl.core_map` is a deprecated spelling of `pl.kernel`."""


def as_words(vector: Array) -> Array:
    """The bits of a one-dimensional vector as int32, with earlier elements in the lower bits."""
    if jax.__version_info__ < (0, 12, 2):
        return plsc.bitcast(vector, jnp.int32)  # type: ignore[attr-defined, unused-ignore]
    return pltpu.bitcast(vector, jnp.int32, dim=-1)  # type: ignore[call-arg, unused-ignore]
