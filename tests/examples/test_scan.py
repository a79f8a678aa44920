"""The examples' way to scan over stacked experts reads each layer in place."""

import jax
import jax.numpy as jnp
import pytest

import tpu_moe

LAYERS, E, H, I = 3, 64, 256, 128  # noqa: E741


@pytest.mark.versions
@pytest.mark.parametrize("form", ["float32", "bfloat16", "int8", "int4"])
def test_the_compiled_scan_has_no_room_for_a_layer(form):
    dtype = "float32" if form == "float32" else "bfloat16"

    def stack():
        experts = tpu_moe.Experts(*(jnp.zeros((LAYERS, E, *s), dtype) for s in [(H, I), (H, I), (I, H)]))
        return experts.quantize(form) if form.startswith("int") else experts

    def in_place(x, experts, routing):
        def step(x, index):
            return tpu_moe.fused_moe_gmm(x, experts.layer(index), routing), None

        return jax.lax.scan(step, x, jnp.arange(LAYERS))[0]

    def sliced(x, experts, routing):
        return jax.lax.scan(lambda x, layer: (tpu_moe.fused_moe_gmm(x, layer, routing), None), x, experts)[0]

    def workspace(model):
        return jax.jit(model).lower(x, experts, routing).compile().memory_analysis().temp_size_in_bytes

    x, experts = jnp.zeros((2, H), dtype), jax.eval_shape(stack)
    routing = tpu_moe.Routing(jnp.zeros((2, 2), jnp.int32), jnp.ones((2, 2)))
    one_matrix = experts.nbytes / LAYERS / 3
    assert workspace(in_place) < one_matrix / 2
    if form == "float32":
        assert workspace(sliced) > one_matrix  # so the measure can see a copy
