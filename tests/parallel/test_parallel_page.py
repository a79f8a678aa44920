"""The examples in docs/parallel.md run, and give the reference."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import tpu_moe
from tests.inputs import normal, random_experts, random_layer
from tests.targets import assert_close
from tpu_moe import reference


@pytest.mark.slow
def test_the_examples():
    page = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text(encoding="utf-8")
    first, from_reader, by_hand = re.findall(r"```python\n(.*?)```", page, re.S)
    x, experts, _ = random_layer(0, "float32", tokens=16, hidden=8, intermediate=4, num_experts=8)
    rng = np.random.default_rng(0)
    logits, shared = normal(rng, (16, 8), "float32"), random_experts(rng, 1, 8, 4, "float32")
    names = {"jax": jax, "P": jax.P, "tpu_moe": tpu_moe, "x": x, "logits": logits, "E": 8, "I": 4}
    names |= {
        "experts": experts,
        "shared": shared,
        "gate": experts.gate,
        "up": experts.up,
        "down": experts.down,
    }
    exec(first + from_reader + by_hand, names)

    routing = tpu_moe.route(logits, 2)
    assert_close(names["y"], reference.fused_moe_gmm(x, experts, routing, shared=shared), "float32")
    jax.tree.map(np.testing.assert_array_equal, names["placed"], names["experts"])
    with jax.set_mesh(names["mesh"]):
        y = jax.jit(names["layer"])(x, jax.device_put(experts, jax.P("ep")), routing)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")
