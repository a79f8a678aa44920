"""The router's backward pass. The choice of experts is constant, so only the weights have a gradient.

It goes through the logarithms of the scores, which stay finite where the scores underflow.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import RouterOptions

_SOFTPLUS_IS_EXP_BELOW = -20.0  # to float32's precision


def _log_sqrtsoftplus(logits: Array) -> Array:
    is_small = logits < _SOFTPLUS_IS_EXP_BELOW
    return 0.5 * jnp.where(is_small, logits, jnp.log(jax.nn.softplus(jnp.where(is_small, 0.0, logits))))


LOG_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.log_softmax,
    "sigmoid": jax.nn.log_sigmoid,
    "sqrtsoftplus": _log_sqrtsoftplus,
}


def route(backend: Backend, wanted: Any, out: Any, logits: Array, *_: Any, options: RouterOptions) -> Partial:
    def backward(logits: Array, ids: Array, weights: Array, d_out: Any) -> tuple[Any, ...]:
        d_weights = d_out[1]
        if options.renormalize and options.scale:
            d_weights -= (d_weights * weights).sum(axis=-1, keepdims=True) / options.scale
        is_chosen = ids[..., None] == jnp.arange(logits.shape[-1], dtype=jnp.int32)
        d_log_scores = jnp.where(is_chosen, (d_weights * weights)[..., None], 0.0).sum(axis=-2)
        (d_logits,) = jax.vjp(LOG_SCORES[options.score], logits.astype(jnp.float32))[1](d_log_scores)
        return jnp.where(ids[..., :1] >= 0, d_logits, 0.0), None, None

    return Partial(backward, logits, *out)
