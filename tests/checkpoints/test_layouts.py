"""Blocks with more than a router and experts, and names that transformers never writes, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.checkpoints import tiny
from tests.checkpoints.test_errors import refused
from tests.checkpoints.test_mesh import on_mesh
from tests.checkpoints.tiny import E, H, I, K
from tpu_moe import reference
from tpu_moe.checkpoints import nibbles
from tpu_moe.reference import relative_error
from tpu_moe.shapes import LayerShape

X = 3 * tiny.tokens(8)
RNG = np.random.default_rng(1)
LATENT, VOCABULARY = 48, 11


def normal(*shape):
    return (RNG.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)


def mlp(name, width, inputs=H, projections=("w1", "w3", "w2")):
    shapes = (width, inputs), (width, inputs), (inputs, width)
    return {f"{name}.{p}.weight": normal(*shape) for p, shape in zip(projections, shapes, strict=True)}


def routed(inputs=H):
    return {name: array for e in range(E) for name, array in mlp(f"experts.{e}", I, inputs).items()}


def apply(tensors, name, x, activation):
    gate, up, down = (
        array.astype(np.float64) for key, array in tensors.items() if key.startswith(f"{name}.")
    )
    return activation(x @ gate.T, x @ up.T) @ down.T


def mixture(tensors, x, ids, weights, activation):
    outputs = np.stack([apply(tensors, f"experts.{e}", x, activation) for e in range(E)], axis=1)
    return (np.take_along_axis(outputs, ids[..., None], 1) * weights[..., None]).sum(axis=1)


def under(prefix, tensors):
    return {prefix + name: array for name, array in tensors.items()}


KIMI_K3 = routed(LATENT) | mlp("shared_experts", 2 * I, projections=tiny.PROJECTIONS)
KIMI_K3 |= {
    "gate.weight": normal(E, H),
    "gate.e_score_correction_bias": normal(E),
    "routed_expert_down_proj.weight": normal(LATENT, H),
    "routed_expert_norm.weight": normal(LATENT),
    "routed_expert_up_proj.weight": normal(H, LATENT),
}
KIMI_TEXT = {
    "model_type": "kimi_linear",
    "hidden_size": H,
    "routed_expert_hidden_size": LATENT,
    "moe_intermediate_size": I,
    "num_experts": E,
    "num_experts_per_token": K,
    "num_shared_experts": 2,
    "routed_scaling_factor": 1.0,
    "latent_moe_use_norm": True,
    "rms_norm_eps": 0.1,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 5.0,
}


def save_kimi(folder, **changes):
    config = {"model_type": "kimi_k3", "text_config": KIMI_TEXT | changes}
    return tiny.save(folder, under("language_model.model.layers.0.block_sparse_moe.", KIMI_K3), config)


@pytest.mark.parametrize("shards", [None, pytest.param((2, 2), marks=pytest.mark.slow)])
def test_kimi_k3(tmp_path, shards):
    def situ(gate, up):
        return 4 * np.tanh(gate / 4) / (1 + np.exp(-gate)) * 5 * np.tanh(up / 5)

    logits, bias = X @ KIMI_K3["gate.weight"].T, KIMI_K3["gate.e_score_correction_bias"]
    choices = reference.route(logits, K, score="sigmoid", bias=bias)
    y = mixture(KIMI_K3, X @ KIMI_K3["routed_expert_down_proj.weight"].T, *choices, situ)
    y *= KIMI_K3["routed_expert_norm.weight"] / np.sqrt((y * y).mean(-1, keepdims=True) + 0.1)
    y = y @ KIMI_K3["routed_expert_up_proj.weight"].T + apply(KIMI_K3, "shared_experts", X, situ)

    block = tpu_moe.load_moe_block(save_kimi(tmp_path), 0, parallel=shards and on_mesh(*shards))
    valid = np.arange(8) % 3 > 0
    actual = jax.jit(lambda block, x: block(x, valid=valid))(block, np.where(valid[:, None], X, np.nan))
    assert relative_error(np.where(valid[:, None], actual, 0), valid[:, None] * y) < 1e-5
    np.testing.assert_array_equal(np.asarray(actual)[~valid], 0)
    assert LayerShape.from_config(KIMI_TEXT) == LayerShape(LATENT, I, E, K)


@pytest.mark.parametrize("up_limit", [None, 5])
def test_situ_agrees_with_the_reference(up_limit):
    situ = tpu_moe.activations.Situ(4, up_limit)
    expected = reference.activate(situ, X.astype(np.float64), X[::-1].astype(np.float64))
    assert relative_error(situ(jnp.array(X), jnp.array(X[::-1])), expected) < 1e-6


KIMI_FAULTS = [
    ({"latent_moe_use_norm": False}, "routed_expert_norm.weight has no place"),
    ({"routed_expert_hidden_size": None}, "routed_expert_down_proj.weight has no place"),
    ({"activation_situ_beta": None}, "activation_situ_beta is None"),
    ({"moe_router_activation_func": "softmax"}, "moe_router_activation_func is 'softmax'"),
    ({"first_k_dense_replace": 1}, "first_k_dense_replace .* dense"),
    ({"first_k_dense_replace": 0, "mlp_layer_types": ["dense"]}, "mlp_layer_types .* dense"),
]


@pytest.mark.parametrize(("changes", "message"), KIMI_FAULTS)
def test_kimi_k3_faults(tmp_path, changes, message):
    refused(save_kimi(tmp_path, **changes), ValueError, message)


TABLE = RNG.integers(0, E, (VOCABULARY, K))
V4 = routed() | mlp("shared_experts", I) | {"gate.weight": normal(E, H)}
V4_CONFIG = {
    "model_type": "deepseek_v4",
    "hidden_size": H,
    "moe_intermediate_size": I,
    "n_routed_experts": E,
    "num_experts_per_tok": K,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "swiglu_limit": 2.0,
}


def save_v4(folder, table=TABLE, **changes):
    tensors = under("layers.0.ffn.", V4 | {"gate.tid2eid": table})
    tensors |= under("mtp.0.ffn.", V4 | {"gate.bias": np.zeros(E, np.float32)})
    return tiny.save(folder, tensors, V4_CONFIG | changes)


@pytest.mark.parametrize("shards", [None, pytest.param((2, 2), marks=pytest.mark.slow)])
def test_a_hash_routed_layer(tmp_path, shards):
    def clamped(gate, up):
        return np.minimum(gate, 2) / (1 + np.exp(-np.minimum(gate, 2))) * up.clip(-2, 2)

    token_ids = np.array([0, 3, 3, 10, 7, 1, -1, VOCABULARY])
    ids = TABLE[token_ids.clip(0, 10)]
    scores = np.take_along_axis(np.sqrt(np.logaddexp(0, X @ V4["gate.weight"].T)), ids, 1)
    weights = 1.5 * scores / scores.sum(-1, keepdims=True) * (np.arange(8) < 6)[:, None]
    y = mixture(V4, X, ids, weights, clamped) + apply(V4, "shared_experts", X, clamped)

    block = tpu_moe.load_moe_block(save_v4(tmp_path), 0, parallel=shards and on_mesh(*shards))
    assert relative_error(jax.jit(lambda block: block(X, token_ids=token_ids))(block), y) < 1e-5
    with pytest.raises(ValueError, match="token_ids is None"):
        block(X)
    with pytest.raises(ValueError, match=r"token_ids has shape \(2,\)"):
        block(X, token_ids=token_ids[:2])
    if shards is None:
        picked = jax.tree.map(lambda a: jnp.stack([a, a]), block).layer(1)
        np.testing.assert_array_equal(picked.expert_table, TABLE)


V4_FAULTS = [
    ({"table": TABLE + 1}, "tid2eid holds ids from 1 to 4"),
    ({"vocab_size": 12}, "tid2eid has shape"),
    ({"num_hash_layers": 0}, "tid2eid has no place"),
    ({"mlp_layer_types": ["sparse"]}, "mlp_layer_types"),
    ({"norm_topk_prob": False}, "norm_topk_prob is False"),
    ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
    ({"model_type": "deepseek_ref"}, "unknown family"),
]


@pytest.mark.parametrize(("changes", "message"), V4_FAULTS)
def test_deepseek_v4_faults(tmp_path, changes, message):
    refused(save_v4(tmp_path, **changes), ValueError, message)


def test_deepseek_v4_says_beside_its_quantisation_that_its_experts_are_fp4(tmp_path):
    tensors = {"gate.weight": V4["gate.weight"], "gate.tid2eid": TABLE}
    for name, array in V4.items():
        (outputs, inputs), module = array.shape, name.removesuffix("weight")
        if name.startswith("experts"):
            codes, grid = np.zeros((outputs, inputs // 2), np.int8), (outputs, inputs // 32)
        else:
            codes, grid = array.astype(jnp.float8_e4m3fn), (1, 1)
        tensors = {name: codes, f"{module}scale": np.ones(grid, jnp.float8_e8m0fnu)} | tensors
    del tensors["gate.scale"]
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    tensors, config = under("layers.0.ffn.", tensors), V4_CONFIG | {"quantization_config": settings}
    block = tpu_moe.load_moe_block(tiny.save(tmp_path, tensors, config | {"expert_dtype": "fp4"}), 0)
    assert (block.experts.up.codes, block.shared.up.codes) == (jnp.float4_e2m1fn, jnp.float8_e4m3fn)
    refused(tiny.save(tmp_path, tensors, config), ValueError, "w1.weight has dtype I8")


def test_draft_layers_follow_the_last(tmp_path):
    assert tpu_moe.load_moe_block(save_v4(tmp_path), 1).expert_table is None

    draft, config = tiny.layer(5), tiny.with_shared(0) | {"num_hidden_layers": 2}
    tensors = tiny.layer(1) | tiny.renamed(draft, ("model.layers.5", "mtp.layers.0"))
    block = tpu_moe.load_moe_block(tiny.save(tmp_path, tensors, config), 2)
    np.testing.assert_array_equal(block.router.T, draft["model.layers.5.mlp.gate.weight"])
    refused(tmp_path, ValueError, "layer 3 .* does not exist; pass one of 1, 2", layer=3)
    refused(tiny.save(tmp_path, tensors | tiny.layer(2), config), ValueError, "two prefixes", layer=2)
    refused(tiny.save(tmp_path, tiny.layer(2), config), ValueError, "num_hidden_layers is 2", layer=2)


STEP = {
    "moe.gate.weight": normal(E, H),
    "moe.router_bias": normal(E),
    "moe.gate_proj.weight": normal(E, I, H),
    "moe.up_proj.weight": normal(E, I, H),
    "moe.down_proj.weight": normal(E, H, I),
} | mlp("share_expert", I, projections=tiny.PROJECTIONS)
STEP_FAULTS = [
    ({"moe_layers_enum": "1,10"}, "moe_layers_enum .* dense"),
    ({"moe_layer_freq": [0, 1]}, "moe_layer_freq .* dense"),
    ({"swiglu_limits": [-1]}, r"swiglu_limits\[0\] is -1"),
    ({"swiglu_limits_shared": 7}, "swiglu_limits_shared is 7"),
    ({"norm_expert_weight": False}, "norm_expert_weight is False"),
    ({"share_expert_dim": 0}, "share_expert.down_proj.weight has no place"),
]


@pytest.mark.parametrize(("changes", "message"), STEP_FAULTS)
def test_step_faults(tmp_path, changes, message):
    config = tiny.CONFIG | {"model_type": "step3p5", "share_expert_dim": I} | changes
    refused(tiny.save(tmp_path, under("model.layers.0.", STEP), config), ValueError, message)


@pytest.mark.versions
@pytest.mark.parametrize(("hidden", "width"), [(1040, 24), (24, 1040), (40, 12), (24, 7)])
def test_4_bit_matrices_in_many_tiles_or_in_no_whole_words(tmp_path, monkeypatch, hidden, width):
    codes = []

    def linear(rng, outputs, inputs):
        codes.append(rng.integers(0, 16, (outputs, inputs)))
        fields = np.pad(codes[-1], [(0, 0), (0, -inputs % 8)]).reshape(outputs, -1, 8)
        words = (fields << 4 * np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)
        return {"weight_packed": words, "weight_scale": np.ones((outputs, 1), np.float32)}

    monkeypatch.setattr(nibbles, "TILE_BYTES", 2**12)
    settings = tiny.compressed({"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}})
    config = tiny.CONFIG | {"hidden_size": hidden, "moe_intermediate_size": width}
    tensors = tiny.layer(0, linear, hidden=hidden, intermediate=width)
    experts = tpu_moe.load_moe_block(
        tiny.save(tmp_path, tensors, config | {"quantization_config": settings}), 0
    ).experts
    for first, matrix in enumerate((experts.gate, experts.up, experts.down)):
        np.testing.assert_array_equal(np.asarray(matrix.values).astype(int).mT, np.stack(codes[first::3]) - 8)
