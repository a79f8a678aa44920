"""The router: each token's top K experts and their weights.

A warp takes a token. It turns the ranking into integers of the same order, for which a warp's
maximum is one instruction, and K times takes the lowest id that holds the maximum.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.interface.operands import RouterOptions
from tpu_moe_kernels.interface.ranking import OUT_OF_PLAY, from_keys, to_keys
from tpu_moe_kernels.interface.sizes import round_up
from tpu_moe_kernels.xla.routing import RENORMALIZE_EPSILON

NAME = "hopper_route"
LAYOUT = lanes.row_per_warp(1)


@functools.partial(jax.jit, static_argnames="options")
def route(
    logits: Array, bias: Array | None, valid: Array | None, *, options: RouterOptions
) -> tuple[Array, Array]:
    tokens, experts = logits.shape
    ranks_on_scores = bias is not None or options.groups is not None

    def body(logits_ref: Ref, bias_ref: Ref, valid_ref: Ref, ids_ref: Ref, weights_ref: Ref) -> None:
        def logits_of(ids: Array) -> Array:
            return lanes.load(logits_ref, (_tokens(ids), ids), LAYOUT).astype(jnp.float32)

        expert = _positions(experts)
        ranking = jnp.where(expert < experts, logits_of(expert), -jnp.inf)
        score = _scorer(options.score, ranking)
        if ranks_on_scores:
            ranking = score(ranking)
        if bias_ref is not None:
            ranking += lanes.load(bias_ref, (expert,), LAYOUT).astype(jnp.float32)
        if options.groups is not None:
            ranking = _keep_best_groups(ranking, experts, *options.groups)

        choice = _positions(options.top_k)
        ids = _for_each_best(
            ranking,
            experts,
            options.top_k,
            lambda j, best, ids: jnp.where(choice == j, _spread(best, ids), ids),
            choice,
        )
        chosen = jnp.where(choice < options.top_k, logits_of(ids), -jnp.inf)
        if options.score == "softmax" and options.renormalize and not ranks_on_scores:
            weights = _scorer("softmax", chosen)(chosen)  # the other experts cancel out
        else:
            weights = jnp.where(choice < options.top_k, score(chosen), 0.0)
            if options.renormalize:
                weights /= _spread(weights.sum(axis=1) + RENORMALIZE_EPSILON, weights)
        weights *= options.scale
        if valid_ref is not None:
            is_token = lanes.load(valid_ref, (_tokens(ids),), LAYOUT) != 0
            ids, weights = jnp.where(is_token, ids, -1), jnp.where(is_token, weights, 0.0)
        lanes.store(ids_ref, (_tokens(ids), choice), ids, LAYOUT, runs=True)
        lanes.store(weights_ref, (_tokens(ids), choice), weights, LAYOUT, runs=True)

    return launch(
        body,
        logits,
        bias,
        None if valid is None else valid.astype(jnp.int32),
        name=NAME,
        out_type=tuple(
            jax.ShapeDtypeStruct((tokens, options.top_k), dtype) for dtype in (jnp.int32, jnp.float32)
        ),
        blocks=pl.cdiv(tokens, lanes.WARPS),
    )


def _positions(count: int) -> Array:
    """0, 1, ... for each token, padded to whole warps."""
    return lanes.iota((lanes.WARPS, round_up(count, lanes.WARP)), 1, LAYOUT)


def _tokens(like: Array) -> Array:
    return lax.axis_index("block") * lanes.WARPS + lanes.iota(like.shape, 0, LAYOUT)


def _spread(per_token: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(per_token, like.shape, (0,))


def _scorer(name: str, logits: Array) -> Callable[[Array], Array]:
    if name != "softmax":
        return lax.logistic if name == "sigmoid" else _sqrt_softplus
    largest = from_keys(to_keys(logits).max(axis=1))
    inverse_total = 1 / jnp.exp(logits - _spread(largest, logits)).sum(axis=1)
    return lambda x: jnp.exp(x - _spread(largest, x)) * _spread(inverse_total, x)


def _sqrt_softplus(x: Array) -> Array:
    # Mosaic GPU has no log1p. Dividing by the rounded `1 + small - 1` cancels that sum's error.
    small = jnp.exp(-jnp.abs(x))
    total = 1 + small
    return jnp.sqrt(jnp.maximum(x, 0.0) + jnp.where(total == 1, small, jnp.log(total) * small / (total - 1)))


def _take_best(keys: Array) -> tuple[Array, Array, Array]:
    """Each token's largest key, its lowest position, and the keys without it."""
    position = _positions(keys.shape[1])
    largest = keys.max(axis=1)
    # Mosaic GPU has the one-instruction maximum, and no such minimum.
    best = -jnp.where(keys == _spread(largest, keys), -position, OUT_OF_PLAY).max(axis=1)
    return largest, best, jnp.where(position == _spread(best, keys), OUT_OF_PLAY, keys)


def _for_each_best(values: Array, size: int, count: int, visit: Callable[..., Array], result: Array) -> Array:
    """Folds `visit(rank, position, result)` over the `count` largest of the first `size` values."""

    def next_best(rank: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, best, keys = _take_best(state[0])
        return keys, visit(rank, best, state[1])

    keys = jnp.where(_positions(size) < size, to_keys(values), OUT_OF_PLAY)
    return lax.fori_loop(0, count, next_best, (keys, result))[1]


def _keep_best_groups(ranking: Array, experts: int, count: int, kept: int) -> Array:
    """Sets all but the `kept` best groups to -inf. A group counts as the sum of its best two members."""
    size = experts // count
    group_of, keys = lax.div(_positions(experts), jnp.int32(size)), to_keys(ranking)

    def add_merit(group: Array, merits: Array) -> Array:
        first, _, others = _take_best(jnp.where(group_of == group, keys, OUT_OF_PLAY))
        merit = from_keys(first) + (from_keys(others.max(axis=1)) if size > 1 else 0.0)
        return jnp.where(_positions(count) == group, _spread(merit, merits), merits)

    def keep(_: Any, group: Array, result: Array) -> Array:
        return jnp.where(group_of == _spread(group, ranking), ranking, result)

    merits = lax.fori_loop(0, count, add_merit, _positions(count).astype(jnp.float32))
    return _for_each_best(merits, count, kept, keep, jnp.full_like(ranking, -jnp.inf))
