"""Trains a small MoE to imitate a function that is a different linear map on each cluster of inputs."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import tpu_moe

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 64, 128, 8, 2
BALANCE_WEIGHT, LEARNING_RATE, MOMENTUM = 0.01, 1.0, 0.9


def random_matrices(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape) * shape[-2] ** -0.5


def batch(step: int) -> tuple[Array, Array]:
    cluster = jnp.arange(TOKENS) % EXPERTS
    centres, maps = random_matrices(0, EXPERTS, 1, HIDDEN), random_matrices(1, EXPERTS, HIDDEN, HIDDEN)
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(2), step), (TOKENS, HIDDEN))
    x = (centres[cluster, 0] + noise) * 0.5**0.5
    return x, jnp.einsum("th,thk->tk", x, maps[cluster])


def loss(parameters: Any, x: Array, target: Array) -> tuple[Array, tuple[Array, Array]]:
    router, experts = parameters
    logits = x @ router
    routing = tpu_moe.route(logits, TOP_K)
    # The optimiser keeps float32 weights, and the layer runs in bfloat16.
    y = tpu_moe.fused_moe_gmm(x.astype(jnp.bfloat16), experts.astype(jnp.bfloat16), routing)
    error, balance = jnp.mean((y - target) ** 2), tpu_moe.load_balancing_loss(logits, routing)
    return error + BALANCE_WEIGHT * balance, (error, balance)


@jax.jit
def update(parameters: Any, velocity: Any, step: int) -> tuple[Any, Any, tuple[Array, Array]]:
    gradient, figures = jax.grad(loss, has_aux=True)(parameters, *batch(step))
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradient)
    return jax.tree.map(lambda p, v: p - LEARNING_RATE * v, parameters, velocity), velocity, figures


def train(steps: int) -> Iterator[tuple[Array, Array]]:
    """Yields each step's squared error and load-balancing loss, on a batch that is new to the model."""
    gate, up = random_matrices(3, 2, EXPERTS, HIDDEN, WIDTH)
    experts = tpu_moe.Experts(gate, up, random_matrices(4, EXPERTS, WIDTH, HIDDEN))
    parameters = random_matrices(5, HIDDEN, EXPERTS), experts
    velocity = jax.tree.map(jnp.zeros_like, parameters)
    for step in range(steps):
        parameters, velocity, figures = update(parameters, velocity, step)
        yield figures


if __name__ == "__main__":
    for step, (error, balance) in enumerate(train(301)):
        if step % 50 == 0:
            print(f"step {step:3}  error {error:.3f}  balance {balance:.2f}")
