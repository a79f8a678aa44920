"""What differs between the supported versions of JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

CORE_MAP_IS_A_LOWERING = jax.__version_info__ < (0, 11, 2)
"""Later, `pl.core_map` is a deprecated spelling of `pl.kernel`."""


def as_words(vector: Array) -> Array:
    """The bits of a one-dimensional vector as int32, with earlier elements in the lower bits."""
    if jax.__version_info__ < (0, 12, 2):
        return plsc.bitcast(vector, jnp.int32)  # type: ignore[attr-defined, unused-ignore]
    return pltpu.bitcast(vector, jnp.int32, dim=-1)  # type: ignore[call-arg, unused-ignore]


def pipeline(
    body: Callable[..., None],
    steps: Array,
    sources: Sequence[pl.BlockSpec],
    targets: Sequence[pl.BlockSpec] = (),
) -> Callable[..., None]:
    """`pltpu.emit_pipeline` along one axis, for a `body(step, *buffers)`."""

    def numbered(step: Any, *buffers: Any) -> None:
        body(step[0] if isinstance(step, tuple) else step.index[0], *buffers)

    # JAX 0.12 deprecates `pl.program_id` in a pipeline, and asks for this argument.
    return pltpu.emit_pipeline(
        numbered, grid=(steps,), in_specs=list(sources), out_specs=list(targets), _explicit_indices=True
    )
