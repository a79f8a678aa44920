"""The auxiliary loss that keeps a router from favouring a few experts."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tpu_moe import checks, mesh
from tpu_moe.ops.route import LOG_SCORES
from tpu_moe.routing import Routing


def load_balancing_loss(logits: ArrayLike, routing: Routing, *, score: str = "softmax") -> Array:
    """The Switch Transformer's loss, a float32 scalar. It is 1 when the load is even.

        E * sum over e of (e's share of the routes) * (e's mean share of a token's scores)

    Tokens outside `routing.valid`, and ids outside `[0, E)`, don't count. Only the logits get a gradient.

    Args:
        logits: `[T, E]`, or with more leading axes, as `route` was given.
        score: As for `route`.
    """
    logits = checks.floats("logits", logits)
    checks.axes("logits", logits, "[T, E]", 1)
    checks.instance("routing", routing, Routing, "pass what tpu_moe.route(logits, top_k) returned")
    routing, tokens = routing.checked(), logits.shape[:-1]
    checks.shape(
        "routing.ids", routing.ids, (*tokens, routing.ids.shape[-1]), meaning="K ids for each token of logits"
    )
    checks.one_of("score", score, LOG_SCORES)
    return _loss((logits, routing), score)


@functools.partial(mesh.keeping_split, replicated=True)
def _loss(arguments: tuple[Array, Routing], score: str) -> Array:
    logits, routing = arguments
    tokens, num_experts = logits.shape[:-1], logits.shape[-1]
    valid = (jnp.ones(tokens, jnp.bool_) if routing.valid is None else routing.valid)[..., None]

    # Padding may hold NaN, which a mask after the softmax would let into the gradient.
    scores = jax.nn.softmax(LOG_SCORES[score](jnp.where(valid, logits.astype(jnp.float32), 0.0)))
    is_chosen = jax.nn.one_hot(checks.as_int32(routing.ids), num_experts, dtype=jnp.bool_)

    def shares(amounts: Array) -> Array:
        totals = jnp.where(valid, amounts, 0).sum(axis=tuple(range(len(tokens)))).astype(jnp.float32)
        return totals / jnp.maximum(totals.sum(), 0.5)  # the sum is a whole number, and may be zero

    return num_experts * (shares(is_chosen.sum(axis=-2, dtype=jnp.int32)) * shares(scores)).sum()
