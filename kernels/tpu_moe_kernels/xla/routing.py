"""The router, and the sort of its routes by expert."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.interface.operands import RouterOptions, SortedRoutes, local_experts

SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}

RENORMALIZE_EPSILON = 1e-20
"""Added to the sum of a token's scores, which may all have underflowed."""


def route(
    logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None
) -> tuple[Array, Array]:
    logits = logits.astype(jnp.float32)
    scores = SCORES[options.score](logits)

    # Scores saturate into ties that the logits don't have, so rank on the logits where that is equivalent.
    ranking = logits if bias is None and options.groups is None else scores
    if bias is not None:
        ranking += bias.astype(jnp.float32)
    if options.groups is not None:
        ranking = _keep_best_groups(ranking, *options.groups)
    ids = _top_ids(ranking, options.top_k)

    weights = jnp.take_along_axis(scores, ids, axis=1)
    if options.renormalize:
        weights /= weights.sum(axis=1, keepdims=True) + RENORMALIZE_EPSILON
    weights *= options.scale
    if valid is None:
        return ids, weights
    return jnp.where(valid[:, None], ids, -1), jnp.where(valid[:, None], weights, 0.0)


def _top_ids(ranking: Array, count: int) -> Array:
    # top_k is stable, but it puts 0.0 before -0.0, and the two are a tie.
    return lax.top_k(jnp.where(ranking == 0, 0.0, ranking), count)[1]


def _keep_best_groups(ranking: Array, count: int, kept: int) -> Array:
    """Sets all but the `kept` best groups to -inf. A group counts as the sum of its best two members."""
    grouped = ranking.reshape(len(ranking), count, -1)
    merit = lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(axis=2)
    is_kept = (_top_ids(merit, kept)[:, :, None] == jnp.arange(count)).any(axis=1)
    return jnp.where(is_kept[:, :, None], grouped, -jnp.inf).reshape(ranking.shape)


def sort_routes(ids: Array, num_experts: int, expert_offset: Array | None, *, unrolled: bool) -> SortedRoutes:
    local_ids = local_experts(ids, 0 if expert_offset is None else expert_offset, num_experts)
    is_here = local_ids >= 0
    routes = jnp.arange(ids.size, dtype=jnp.int32)

    # Sorts and a search, since a TPU runs a scatter one element at a time.
    expert_of_row, route_of_row = lax.sort_key_val(jnp.where(is_here, local_ids, num_experts).ravel(), routes)
    _, row_of_route = lax.sort_key_val(route_of_row, routes, is_stable=False)
    first_rows = jnp.searchsorted(
        expert_of_row,
        jnp.arange(num_experts + 1, dtype=jnp.int32),
        method="scan_unrolled" if unrolled else "scan",
    )
    return SortedRoutes(
        group_sizes=jnp.diff(first_rows).astype(jnp.int32),
        route_of_row=route_of_row,
        row_of_route=jnp.where(is_here, row_of_route.reshape(ids.shape), -1),
    )
