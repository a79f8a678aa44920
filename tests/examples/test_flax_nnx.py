import jax
import jax.numpy as jnp
import pytest

import tpu_moe
from tpu_moe import reference

pytestmark = pytest.mark.models


def test_the_module_in_the_docs_matches_the_reference():
    from flax import nnx

    from examples.flax_nnx import MoeLayer

    layer = MoeLayer(256, 128, num_experts=8, top_k=2, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(1), (2, 16, 256), jnp.bfloat16)
    routing = tpu_moe.route(layer.router(x), 2)
    floats = nnx.as_pure(layer.experts)
    for experts in floats, floats.quantize("int4"):
        layer.experts = nnx.data(jax.tree.map(nnx.Param, experts))
        y = nnx.jit(MoeLayer.__call__)(nnx.merge(*nnx.split(layer)), x)
        expected = reference.fused_moe_gmm(x, experts, routing)
        assert reference.relative_error(y, expected) < reference.TOLERANCES["bfloat16"]


def test_it_trains_with_optax():
    from examples.flax_nnx import train

    first, *_, last = train()
    assert last < first / 10
