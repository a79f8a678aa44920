"""The layer inside a Flax NNX module, trained with Optax."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import tpu_moe


class MoeLayer(nnx.Module):
    def __init__(self, hidden: int, width: int, num_experts: int, top_k: int, *, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.lecun_normal(batch_axis=0, dtype=jnp.bfloat16)
        shapes = (hidden, width), (hidden, width), (width, hidden)
        gate, up, down = (init(rngs.params(), (num_experts, *shape)) for shape in shapes)
        # A variable for each array, so that optimisers and sharding rules see experts.gate, .up and .down.
        self.experts = nnx.data(jax.tree.map(nnx.Param, tpu_moe.Experts(gate, up, down)))
        self.router = nnx.Linear(hidden, num_experts, use_bias=False, rngs=rngs)
        self.top_k = top_k

    def __call__(self, x: jax.Array) -> jax.Array:
        routing = tpu_moe.route(self.router(x), self.top_k)
        return tpu_moe.fused_moe_gmm(x, nnx.as_pure(self.experts), routing)


@nnx.jit
def train_step(layer: MoeLayer, optimizer: nnx.Optimizer, x: jax.Array, wanted: jax.Array) -> jax.Array:
    def loss_of(layer: MoeLayer) -> jax.Array:
        return jnp.mean((layer(x).astype(jnp.float32) - wanted) ** 2)

    loss, gradients = nnx.value_and_grad(loss_of)(layer)
    optimizer.update(layer, gradients)
    return loss


def train(steps: int = 30) -> list[float]:
    """Teaches a layer to return its input, and returns the loss at each step."""
    layer = MoeLayer(256, 128, num_experts=8, top_k=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adamw(3e-3), wrt=nnx.Param)
    x = jax.random.normal(jax.random.key(1), (2, 16, 256), jnp.bfloat16)
    return [float(train_step(layer, optimizer, x, x)) for _ in range(steps)]


if __name__ == "__main__":
    first, *_, last = train()
    print(f"The loss fell from {first:.3f} to {last:.3f}.")
