"""The router on one device. The choice of experts is constant, so only the weights have a gradient.

The backward pass goes through the logarithms of the scores, which stay finite where the scores underflow.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tpu_moe.operation import Operation, operation
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.operands import RouterOptions
from tpu_moe_kernels.xla.routing import SCORES, weights_of

_SOFTPLUS_IS_EXP_BELOW = -20.0  # to float32's precision


def _log_sqrtsoftplus(logits: Array) -> Array:
    is_small = logits < _SOFTPLUS_IS_EXP_BELOW
    return 0.5 * jnp.where(is_small, logits, jnp.log(jax.nn.softplus(jnp.where(is_small, 0.0, logits))))


LOG_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.log_softmax,
    "sigmoid": jax.nn.log_sigmoid,
    "sqrtsoftplus": _log_sqrtsoftplus,
}


@operation("route", per_token=("logits", "valid"), any_token_axes=True)
def route_on_device(
    backend: Backend, logits: Array, bias: Array | None, valid: Array | None, *, options: RouterOptions
) -> tuple[Array, Array]:
    shape = (*logits.shape[:-1], options.top_k)
    if logits.size == 0:
        return jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)
    bias = None if bias is None else bias.astype(jnp.float32)
    valid = None if valid is None else valid.ravel()
    ids, weights = backend.route(logits.reshape(-1, logits.shape[-1]), options, bias, valid)
    return ids.reshape(shape), weights.reshape(shape)


@operation("route", per_token=("logits", "ids", "valid"), any_token_axes=True)
def replay_on_device(
    backend: Backend, logits: Array, ids: Array, valid: Array | None, *, options: RouterOptions
) -> tuple[Array, Array]:
    """The weights of given choices. With no top-k to speed up, it is plain JAX on every back end."""
    shape, num_experts = ids.shape, logits.shape[-1]
    is_live = (ids >= 0) & (ids < num_experts)
    ids = jnp.where(is_live if valid is None else is_live & valid[..., None], ids, -1).reshape(-1, shape[-1])
    scores = SCORES[options.score](logits.reshape(-1, num_experts).astype(jnp.float32))
    weights = jnp.where(ids >= 0, jnp.take_along_axis(scores, ids, axis=1), 0.0)
    return ids.reshape(shape), jnp.where(ids >= 0, weights_of(weights, options, axis=1), 0.0).reshape(shape)


def _forward(
    router: Operation, backend: Backend, wanted: Any, logits: Array, *others: Any, **options: Any
) -> Any:
    out = router.function(backend, logits, *others, **options)
    return out, (logits, *out)


def _backward(backend: Backend, wanted: Any, residuals: Any, d_out: Any, *, options: RouterOptions) -> Any:
    (logits, ids, weights), d_weights = residuals, d_out[1]
    if options.renormalize and options.scale:
        d_weights -= (d_weights * weights).sum(axis=-1, keepdims=True) / options.scale
    is_chosen = ids[..., None] == jnp.arange(logits.shape[-1], dtype=jnp.int32)
    d_log_scores = jnp.where(is_chosen, (d_weights * weights)[..., None], 0.0).sum(axis=-2)
    (d_logits,) = jax.vjp(LOG_SCORES[options.score], logits.astype(jnp.float32))[1](d_log_scores)
    return jnp.where((ids >= 0).any(axis=-1, keepdims=True), d_logits, 0.0), None, None


for _router in route_on_device, replay_on_device:
    _router.define_gradient(functools.partial(_forward, _router), _backward)
