"""A real model's layer, on real hidden states, against transformers' own MoE block."""

import jax.numpy as jnp
import pytest

from benchmarks import granite_layer
from tests.targets import Target, assert_close
from tpu_moe import fused_moe_gmm, route

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def layer():
    return granite_layer.load()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "place",
    [Target("xla"), Target("tpu", True, "v6e", "v1"), Target("tpu", True, "v7x", "v2")],
    ids=str,
)
def test_layer_0_matches_transformers(layer, place, dtype):
    routing = route(layer.x @ layer.router, layer.top_k)
    y = place.run(fused_moe_gmm, jnp.asarray(layer.x, dtype), layer.experts.astype(dtype), routing)
    assert_close(y, layer.y, dtype)
