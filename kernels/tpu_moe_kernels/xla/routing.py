"""The router, and the sort of its routes by expert."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.interface.operands import RouterOptions, SortedRoutes, local_experts
from tpu_moe_kernels.interface.ranking import from_keys, to_keys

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
    scores, ranking = scores_and_ranking(logits, options, bias)
    if options.groups is not None:
        ranking = _keep_best_groups(ranking, *options.groups)
    ids = _top_k(ranking, options.top_k)[1]
    weights = weights_of(jnp.take_along_axis(scores, ids, axis=1), options, axis=1)
    return without_padding(ids, weights, valid)


def scores_and_ranking(logits: Array, options: RouterOptions, bias: Array | None) -> tuple[Array, Array]:
    """What the weights come from, and what the experts are chosen by. Both are float32 `[T, E]`."""
    logits = logits.astype(jnp.float32)
    scores = SCORES[options.score](logits)
    if bias is not None:
        return scores, scores + bias.astype(jnp.float32)
    # Scores saturate into ties that the logits don't have, so rank on the logits where that is equivalent.
    return scores, logits if options.groups is None else scores


def weights_of(chosen_scores: Array, options: RouterOptions, *, axis: int) -> Array:
    """A token's K scores lie along `axis`."""
    if options.renormalize:
        chosen_scores /= chosen_scores.sum(axis=axis, keepdims=True) + RENORMALIZE_EPSILON
    return chosen_scores * options.scale


def without_padding(ids: Array, weights: Array, valid: Array | None) -> tuple[Array, Array]:
    """Gives the tokens that are not `valid` the id -1 and the weight 0."""
    if valid is None:
        return ids, weights
    return jnp.where(valid[:, None], ids, -1), jnp.where(valid[:, None], weights, 0.0)


def _top_k(ranking: Array, count: int) -> Sequence[Array]:
    # top_k is stable, but it orders zeros and NaNs by their bits. The round trip leaves one of each.
    return lax.top_k(from_keys(to_keys(ranking)), count)


def _keep_best_groups(ranking: Array, count: int, kept: int) -> Array:
    """Sets all but the `kept` best groups to -inf. A group counts as the sum of its best two members."""
    grouped = ranking.reshape(len(ranking), count, -1)
    merit = _top_k(grouped, min(2, grouped.shape[2]))[0].sum(axis=2)
    is_kept = (_top_k(merit, kept)[1][:, :, None] == jnp.arange(count)).any(axis=1)
    return jnp.where(is_kept[:, :, None], grouped, -jnp.inf).reshape(ranking.shape)


def sort_routes(ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
    local_ids = local_experts(ids, 0 if expert_offset is None else expert_offset, num_experts)
    is_here = local_ids >= 0
    routes = jnp.arange(ids.size, dtype=jnp.int32)

    # Sorts and a search, since some devices run a scatter one element at a time.
    expert_of_row, route_of_row = lax.sort_key_val(jnp.where(is_here, local_ids, num_experts).ravel(), routes)
    _, row_of_route = lax.sort_key_val(route_of_row, routes, is_stable=False)
    # Unrolled, the search would take a CPU many seconds to compile.
    first_rows = jnp.searchsorted(expert_of_row, jnp.arange(num_experts + 1, dtype=jnp.int32), method="scan")
    return SortedRoutes(
        group_sizes=jnp.diff(first_rows).astype(jnp.int32),
        route_of_row=route_of_row,
        row_of_route=jnp.where(is_here, row_of_route.reshape(ids.shape), -1),
    )
