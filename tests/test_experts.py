"""`Experts` as a container, and the model shapes in configs/."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import random_layer
from tpu_moe import Experts, activations
from tpu_moe.shapes import LayerShape

CONFIGS = Path(__file__).parents[1] / "configs"
PARTS = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias")


def assert_same_weights(actual, expected):
    for part in PARTS:
        np.testing.assert_array_equal(getattr(actual, part), getattr(expected, part))


def test_the_arrays_come_back_as_they_were_given():
    gate, up, down = jnp.zeros((3, 8, 5)), jnp.ones((3, 8, 5)), jnp.ones((3, 5, 8))
    experts = Experts(gate, up, down)
    assert experts.gate is gate and experts.up is up and experts.down is down
    assert (experts.num_experts, experts.hidden_size, experts.intermediate_size) == (3, 8, 5)
    assert len(jax.tree.leaves(experts)) == 3 and Experts(None, up, down).gate is None


@pytest.mark.parametrize("interleaved", [False, True])
def test_from_fused(interleaved):
    experts = random_layer(0, "float32", intermediate=24, biases=True)[1]

    def fuse(gate, up):
        return jnp.stack([gate, up], axis=-1 if interleaved else -2).reshape(*up.shape[:-1], -1)

    w1, w1_bias = fuse(experts.gate, experts.up), fuse(experts.gate_bias, experts.up_bias)
    fused = Experts.from_fused(
        w1, experts.down, w1_bias=w1_bias, w2_bias=experts.down_bias, interleaved=interleaved
    )
    assert_same_weights(fused, experts)


def test_a_stack_quantizes_as_its_layers_do():
    layers = [random_layer(seed, "float32", biases=True)[1] for seed in range(2)]
    stack = Experts(**{part: jnp.stack([getattr(layer, part) for layer in layers]) for part in PARTS})
    assert (stack.num_layers, stack.num_experts) == (2, 4)
    assert_same_weights(stack.layer(-1), layers[1])
    assert_same_weights(
        stack.quantize("nvfp4").layer(1).dequantize(), layers[1].quantize("nvfp4").dequantize()
    )


def test_append_takes_each_sides_own_layer():
    layers = [random_layer(seed, "float32", biases=True)[1] for seed in range(2)]
    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)
    for other in (stack.layer(1), layers[1]):
        assert_same_weights(stack.layer(0).append(other), layers[0].append(layers[1]))


def test_any_leaves_survive_a_tree_map_and_a_pickle():
    experts = random_layer(0, "float32", activation=activations.ClampedSwiglu(10))[1].quantize("int8")
    assert set(jax.tree.leaves(jax.tree.map(lambda _: "leaf", experts))) == {"leaf"}
    restored = pickle.loads(pickle.dumps(experts))
    assert jax.tree.structure(restored) == jax.tree.structure(experts)
    assert_same_weights(restored.dequantize(), experts.dequantize())


def test_every_config_gives_a_shape():
    shapes = {path.stem: LayerShape.from_file(path) for path in CONFIGS.glob("*.json")}
    assert shapes["Qwen3.5-397B-A17B"] == LayerShape(4096, 1024, 512, 10)
    assert shapes["DeepSeek-V3"] == LayerShape(7168, 2048, 256, 8)
    assert shapes["gpt-oss-120b"] == LayerShape(2880, 2880, 128, 4)


def test_a_nested_config_with_a_byte_order_mark(tmp_path):
    text = {"hidden_size": 8, "intermediate_size": 99, "moe_intermediate_size": 4, "num_experts": 3}
    config = {"hidden_size": 1, "text_config": text | {"num_experts_per_tok": 2}}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    assert LayerShape.from_file(tmp_path / "config.json") == LayerShape(8, 4, 3, 2)
    with pytest.raises(ValueError, match="no num_experts_per_tok"):
        LayerShape.from_config(text)
