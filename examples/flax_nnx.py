"""The layer inside a Flax NNX module."""

import jax
import jax.numpy as jnp
from flax import nnx

import tpu_moe


class MoeLayer(nnx.Module):
    def __init__(self, hidden: int, width: int, num_experts: int, top_k: int, *, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.lecun_normal(batch_axis=0, dtype=jnp.bfloat16)
        shapes = (hidden, width), (hidden, width), (width, hidden)
        gate, up, down = (init(rngs.params(), (num_experts, *shape)) for shape in shapes)
        # Experts is a pytree, so one variable holds it, whether float or quantised.
        self.experts = nnx.Param(tpu_moe.Experts(gate, up, down).pack())
        self.router = nnx.Linear(hidden, num_experts, use_bias=False, rngs=rngs)
        self.top_k = top_k

    def __call__(self, x: jax.Array) -> jax.Array:
        routing = tpu_moe.route(self.router(x), self.top_k)
        return tpu_moe.fused_moe_gmm(x, self.experts.get_value(), routing)


if __name__ == "__main__":
    layer = MoeLayer(256, 128, num_experts=8, top_k=2, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(1), (2, 16, 256), jnp.bfloat16)
    print(nnx.jit(MoeLayer.__call__)(layer, x).shape)
