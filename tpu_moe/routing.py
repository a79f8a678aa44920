"""The router: from logits to each token's experts and weights."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tpu_moe import backends, checks, mesh
from tpu_moe.mesh import Parallel
from tpu_moe.ops.route import replay_on_device, route_on_device
from tpu_moe.pytree import exportable
from tpu_moe_kernels.interface.backend import Problem
from tpu_moe_kernels.interface.operands import RouterOptions, static
from tpu_moe_kernels.xla import XlaBackend
from tpu_moe_kernels.xla.routing import SCORES


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Routing:
    """Each token's experts and their weights. A pytree; `route` makes one, or build your own.

    Attributes:
        ids: int32 `[T, K]`. An id outside `[0, E)` contributes nothing.
        weights: float32 `[T, K]`.
        on_input: Whether the weights multiply the experts' input, as in Llama 4, and not their output.
        valid: `[T]` mask of the real tokens. The others visit no expert, routed or shared, and give zeros.
    """

    ids: Array
    weights: Array
    on_input: bool = static(default=False)
    valid: Array | None = None

    def checked(self) -> "Routing":
        """With arrays for fields, or an error. The constructor cannot check: JAX calls it on anything."""
        ids = checks.integers("routing.ids", self.ids)
        checks.axes("routing.ids", ids, "[T, K]", 1)
        checks.route_count("routing.ids", math.prod(ids.shape))
        weights = checks.floats("routing.weights", self.weights)
        checks.shape("routing.weights", weights, ids.shape, meaning="one weight for each id")
        return Routing(ids, weights, bool(self.on_input), _token_mask("routing.valid", self.valid, ids))

    def live_ids(self) -> Array:
        """A checked routing's ids as int32, with -1 for padding tokens."""
        ids = checks.as_int32(self.ids)
        return ids if self.valid is None else jnp.where(self.valid.reshape(*ids.shape[:-1], 1), ids, -1)

    def token_counts(self, num_experts: int) -> Array:
        """How many routes each expert receives, as int32 `[num_experts]`."""
        return _token_counts(self.checked(), checks.count("num_experts", num_experts))

    def remap(self, expert_map: ArrayLike) -> "Routing":
        """With each id replaced by the place that holds its expert.

        Args:
            expert_map: `[E]`, where -1 means nowhere; or `[E, R]` for redundant experts, with -1 in the
                unused slots. Token t takes copy `t % copies`, which spreads the load with no randomness.
        """
        routing = self.checked()
        places = checks.as_int32(checks.integers("expert_map", expert_map))
        checks.axes("expert_map", places, "[E] or [E, copies]", 1, 2)
        if places.size == 0:
            raise ValueError(f"expert_map has shape {places.shape}; pass a place for each expert")
        return dataclasses.replace(routing, ids=_remap((checks.as_int32(routing.ids), places)))

    def with_shared(self, expert_id: int, gate: ArrayLike | None = None) -> "Routing":
        """With one more route for every token, to a shared expert that `Experts.append` put at `expert_id`.

        Its weight is `gate[T]`, or 1. Routes that already had that id had no expert, and still have none.
        """
        routing = self.checked()
        expert_id = checks.count("expert_id", expert_id, at_least=0)
        tokens = routing.ids.shape[:-1]
        if gate is None:
            gate = jnp.ones(tokens, jnp.float32)
        elif routing.on_input:
            raise ValueError(
                "gate weights the shared expert's output, but routing.on_input is True; "
                "pass shared=(experts, gate) to fused_moe_gmm instead"
            )
        gate = checks.floats("gate", gate)
        checks.shape("gate", gate, tokens, (*tokens, 1), meaning="one weight for each token")
        return _with_shared((routing, gate), expert_id)


@functools.partial(mesh.keeping_split, replicated=True)
def _token_counts(routing: Routing, num_experts: int) -> Array:
    counts = jnp.zeros(num_experts, jnp.int32)
    return counts.at[routing.live_ids()].add(1, mode="drop", wrap_negative_indices=False)


@mesh.keeping_split
def _remap(arrays: tuple[Array, Array]) -> Array:
    ids, places = arrays
    places = places.reshape(len(places), -1)
    places = jnp.take_along_axis(places, jnp.argsort(places < 0, axis=1, stable=True), axis=1)
    copies = jnp.maximum((places >= 0).sum(axis=1, dtype=jnp.int32), 1)

    known = ids.clip(0, len(places) - 1)
    tokens = jnp.arange(math.prod(ids.shape[:-1]), dtype=jnp.int32).reshape(*ids.shape[:-1], 1)
    return jnp.where(ids == known, places[known, tokens % copies[known]], -1)


@mesh.keeping_split
def _with_shared(arguments: tuple[Routing, Array], expert_id: int) -> Routing:
    routing, gate = arguments
    ids = checks.as_int32(routing.ids)
    shared_ids = jnp.full(ids.shape[:-1], expert_id, jnp.int32)
    if routing.valid is not None:
        shared_ids = jnp.where(routing.valid, shared_ids, -1)
    gate = gate.reshape(*shared_ids.shape, 1)
    return dataclasses.replace(
        routing,
        ids=jnp.concatenate([jnp.where(ids == expert_id, -1, ids), shared_ids[..., None]], axis=-1),
        weights=jnp.concatenate([routing.weights, gate], axis=-1, dtype=jnp.float32),
    )


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    groups: tuple[int, int] | None = None,
    scale: float = 1.0,
    ids: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    on_input: bool = False,
    parallel: Parallel | None = None,
    backend: str | None = None,
) -> Routing:
    """Picks each token's `top_k` experts, in float32. Ties go to the lowest id.

        scores  = score(logits)
        ids     = top_k(scores + bias), among the best groups
        weights = scale * scores[ids] / sum(scores[ids])

    Args:
        logits: `[T, E]`, or with more leading axes.
        score: "softmax", "sigmoid" or "sqrtsoftplus".
        renormalize: Whether to divide by the sum. With softmax, that is a softmax after the top-k.
        bias: `[E]`. It steers the choice and never the weight.
        groups: `(count, kept)`, DeepSeek's group limit. A group ranks by the sum of its best two.
        ids: `[T, top_k]` choices to replay, on which `bias` and `groups` then have no bearing. One outside
            `[0, E)` becomes -1, with weight 0.
        valid: `[T]` mask of the real tokens. The others get id -1 and weight 0.
        on_input: Weights the experts' input and not their output, as Llama 4 does.
        parallel: Its `token_axis` says where the tokens are, which a trace cannot see on Auto axes.
    """
    logits = checks.floats("logits", logits)
    checks.axes("logits", logits, "[T, E]", 1)
    num_experts = logits.shape[-1]
    top_k = checks.count("top_k", top_k)
    if top_k > num_experts:
        raise ValueError(
            f"top_k is {top_k}, but logits has {num_experts} experts; pass {num_experts} or fewer"
        )
    checks.one_of("score", score, SCORES)
    if bias is not None:
        bias = checks.floats("bias", bias)
        checks.shape("bias", bias, (num_experts,), meaning="one value for each expert")
    valid = _token_mask("valid", valid, logits)
    options = RouterOptions(
        top_k=top_k,
        score=score,
        renormalize=bool(renormalize),
        groups=_checked_groups(groups, num_experts, top_k),
        scale=checks.number("scale", scale),
    )
    located = logits if parallel is None else mesh.array_on(mesh.checked(parallel))
    chosen = backends.choose(backend, Problem(("route",), logits.dtype, experts=num_experts), located)
    if ids is None:
        ids, weights = route_on_device(chosen, logits, bias, valid, options=options, parallel=parallel)
    else:
        ids = checks.as_int32(checks.integers("ids", ids))
        checks.shape("ids", ids, (*logits.shape[:-1], top_k), meaning="top_k experts for each token")
        ids, weights = replay_on_device(XlaBackend(), logits, ids, valid, options=options, parallel=parallel)
    return Routing(ids, weights, bool(on_input), valid)


def _token_mask(name: str, valid: Any, per_token: Array) -> Array | None:
    if valid is None:
        return None
    valid = checks.mask(name, valid)
    checks.shape(name, valid, per_token.shape[:-1], meaning="one flag for each token")
    return valid


def _checked_groups(groups: Any, num_experts: int, top_k: int) -> tuple[int, int] | None:
    if groups is None:
        return None
    if not isinstance(groups, tuple | list) or len(groups) != 2:
        raise ValueError(f"groups is {groups!r}; pass (count, kept), such as (8, 4)")
    count, kept = (checks.count(f"groups[{position}]", value) for position, value in enumerate(groups))
    if num_experts % count or kept > count:
        raise ValueError(
            f"groups is {groups}; pass a count that divides the {num_experts} experts, and kept <= count"
        )
    if kept * (num_experts // count) < top_k:
        raise ValueError(
            f"groups is {groups}, which keeps fewer experts than top_k={top_k}; keep more groups"
        )
    return None if kept == count else (count, kept)
