"""For each family, a tiny random model saved by transformers gives the output of transformers' own block."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import tpu_moe
from tpu_moe.checkpoints.config import block_config
from tpu_moe.checkpoints.families import FAMILIES, MULTIMODAL, TEXT_MODELS
from tpu_moe.reference import relative_error

pytestmark = pytest.mark.models

# Square matrices, as in Granite and gpt-oss, would hide a missing transpose from the checks of shapes.
BASE = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 16, "intermediate_size": 24}
DEEPSEEK = {"n_routed_experts": 16, "moe_intermediate_size": 16, "intermediate_size": 24}
DEEPSEEK |= {"first_k_dense_replace": 1}
LATENTS = {"kv_lora_rank": 8, "q_lora_rank": 8}
LLAMA4 = {"num_local_experts": 8, "intermediate_size_mlp": 24, "interleave_moe_layer_step": 2}
LINEAR_ATTENTION = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
QWEN_SHARED = QWEN | LINEAR_ATTENTION | {"shared_expert_intermediate_size": 16}
MIXTRAL = {"num_local_experts": 8}
GRANITE_SHARED = MIXTRAL | {"shared_intermediate_size": 24}
V4 = LATENTS | {"n_routed_experts": 8, "moe_intermediate_size": 16, "head_dim": 16, "o_groups": 1}
V4 |= {"o_lora_rank": 8, "index_n_heads": 2, "swiglu_limit": 3.0}
MAMBA = {"mamba_num_heads": 2, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4}
NEMOTRON = DEEPSEEK | MAMBA | {"hybrid_override_pattern": "*E", "moe_shared_expert_intermediate_size": 24}
STEP = {"moe_num_experts": 8, "moe_intermediate_size": 16, "share_expert_dim": 16, "moe_layers_enum": "1"}
STEP |= {"swiglu_limits": [0, 3], "swiglu_limits_shared": [0.0, 5.0], "moe_router_scaling_factor": 3.0}
GEMMA = QWEN | {"enable_moe_block": True, "top_k_experts": 3, "rms_norm_eps": 0.01}
GEMMA |= {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 0}
MODELS = {
    "qwen2": ("qwen2_moe", QWEN_SHARED),
    "qwen3": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", QWEN_SHARED | {"shared_expert_intermediate_size": 24}),
    "qwen3.5": ("qwen3_5_moe_text", QWEN_SHARED),
    "mellum": ("mellum", QWEN),
    "deepseek-v3.2": ("deepseek_v32", DEEPSEEK | LATENTS | {"n_group": 4, "topk_group": 2}),
    "deepseek-v4": ("deepseek_v4", V4 | {"num_hash_layers": 1}),
    "deepseek-v4-hashed": ("deepseek_v4", V4 | {"num_hash_layers": 2}),
    "glm-4.7-flash": ("glm4_moe_lite", DEEPSEEK | LATENTS),
    "glm-5": ("glm_moe_dsa", DEEPSEEK | LATENTS),
    "dots1": ("dots1", DEEPSEEK | {"n_shared_experts": 2}),
    "solar-open": ("solar_open", DEEPSEEK),
    "mimo-v2": ("mimo_v2_flash", DEEPSEEK | {"num_attention_heads": 4}),
    "kimi-linear": ("kimi_linear", QWEN | LATENTS | {"moe_renormalize": False, "num_shared_experts": 2}),
    "nemotron": ("nemotron_h", NEMOTRON | {"moe_shared_expert_intermediate_size": 16}),
    "nemotron-latent": ("nemotron_h", NEMOTRON | {"moe_latent_size": 16, "routed_scaling_factor": 5.0}),
    "minimax": ("minimax", MIXTRAL),
    "minimax-m2": ("minimax_m2", MIXTRAL),
    "gemma-4": ("gemma4_text", GEMMA),
    "flex-olmo": ("flex_olmo", {"num_experts": 8}),
    "granite-shared": ("granitemoeshared", GRANITE_SHARED),
    "granite-swa": ("granitemoe_swa", GRANITE_SHARED | {"shared_intermediate_size": 16}),
    "granite-hybrid": ("granitemoehybrid", GRANITE_SHARED | {"mamba_n_heads": 2, "mamba_d_state": 4}),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK | LATENTS | {"n_group": 4, "topk_group": 2}),
    "kimi-k2": (
        "deepseek_v3",
        DEEPSEEK | LATENTS | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827},
    ),
    "glm-4.5": ("glm4_moe", DEEPSEEK | {"n_shared_experts": 2, "norm_topk_prob": False}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 8, "intermediate_size": 32}),
    "gpt-oss-limit": ("gpt_oss", {"num_local_experts": 8, "swiglu_limit": 3.0}),
    "mixtral": ("mixtral", {"num_local_experts": 8}),
    "llama-4": ("llama4_text", LLAMA4 | {"num_experts_per_tok": 1}),
    "olmoe": ("olmoe", {"num_experts": 8, "hidden_act": "gelu"}),
    "granite": ("granitemoe", {"num_local_experts": 8}),
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_VISION = VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
PROJECTOR = {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
WITH_VISION = {
    "qwen3_vl_moe": (QWEN, QWEN_VISION),
    "qwen3_5_moe": (QWEN_SHARED, QWEN_VISION),
    "qwen4_moe": (QWEN_SHARED, QWEN_VISION),
    "qwen4_exp": (QWEN_SHARED | {"norm_topk_prob": False}, QWEN_VISION),
    "glm4v_moe": (DEEPSEEK, QWEN_VISION),
    "kimi_k25": (MODELS["kimi-k2"][1], VISION),
    "minimax_m3_vl": (MIXTRAL | {"shared_intermediate_size": 16, "swiglu_limit": 3.0}, VISION),
    "step3p7": (STEP, VISION),
    "gemma4": (GEMMA, VISION | {"num_key_value_heads": 2}),
    "llama4": (MODELS["llama-4"][1], VISION | PROJECTOR),
}
TOKEN_IDS = np.random.default_rng(0).integers(0, BASE["vocab_size"], (2, 20))


def block_of(layer, x):
    """What the layer's own forward pass does between the norm and the residual."""
    import torch

    if hasattr(layer, "pre_feedforward_layernorm_2"):  # Gemma 4
        rows = x.flatten(0, 1)
        _, weights, ids = layer.router(rows)
        return layer.experts(layer.pre_feedforward_layernorm_2(rows), ids, weights)
    (block,) = (
        m for n, m in layer.named_children() if n in ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    )
    y = block(x, input_ids=torch.from_numpy(TOKEN_IDS)) if hasattr(block, "is_hash") else block(x)
    y = y[0] if isinstance(y, tuple) else y
    return y + layer.shared_mlp(x) if hasattr(layer, "shared_mlp") else y


def randomised(model):
    """Inputs, and the output of layer 1's block once all of its tensors are random: biases start at zero."""
    import torch

    (layer,) = (m for name, m in model.named_modules() if name.endswith("layers.1") and "vis" not in name)
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in layer.state_dict().values():
            tensor.normal_(std=0.25) if tensor.is_floating_point() else tensor.random_(8)
        x = torch.randn(2, 20, 32) * torch.logspace(-1, 1, 20)[:, None]  # the largest pass every clamp
        return x.numpy(), block_of(layer.eval(), x).reshape(x.shape).numpy()


@jax.jit
def run(block, x):
    return block(x, token_ids=TOKEN_IDS)


def assert_gives(folder, x, expected):
    with tpu_moe.simulate("v7x"):  # for a TPU, a shared expert may be appended to the routed ones
        for_tpu = tpu_moe.load_moe_block(folder, 1)
    for block in [tpu_moe.load_moe_block(folder, 1)] + [for_tpu] * for_tpu.shared_is_appended:
        actual = np.asarray(run(block, x))
        for size in range(20):
            assert relative_error(actual[:, size], expected[:, size]) < 1e-5


def check(model, folder, *, relabel=None):
    x, expected = randomised(model)
    model.save_pretrained(folder / "as-released", max_shard_size="20KB")
    model.save_pretrained(folder / "stacked", save_original_format=False)
    for saved in folder / "as-released", folder / "stacked":
        if relabel:
            config = json.loads((saved / "config.json").read_text())
            (saved / "config.json").write_text(json.dumps(config | {"model_type": relabel}))
        assert_gives(saved, x, expected)


@pytest.mark.parametrize("name", MODELS)
def test_family(tmp_path, name):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, fields = MODELS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **BASE | fields))
    check(model, tmp_path, relabel="kimi_k2" if name == "kimi-k2" else None)


@pytest.mark.parametrize("model_type", WITH_VISION)
def test_family_with_a_vision_tower(tmp_path, model_type):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, vision = WITH_VISION[model_type]
    config = AutoConfig.for_model(model_type, text_config=BASE | text, vision_config=vision)
    check(AutoModelForImageTextToText.from_config(config), tmp_path)


@pytest.mark.parametrize("model_type", sorted(TEXT_MODELS.keys() - {"kimi_k2"}))
def test_a_key_that_is_left_out_has_transformers_default(model_type):
    from transformers import AutoConfig

    family = FAMILIES[model_type]
    sizes = {"hidden_size": 64, "vocab_size": 200_000, "num_experts_per_tok": 2, "top_k_experts": 2}
    sizes |= {family.keys["intermediate"][-1]: 32, family.keys["num_experts"][-1]: 16}
    written = AutoConfig.for_model(model_type, **sizes).to_dict()
    for layer in 2, 3:  # the last hash-routed layer, and the next
        short, full = (block_config(c | {"model_type": model_type}, layer) for c in (sizes, written))
        assert dataclasses.replace(short, fields=full.fields, quantization=full.quantization) == full


def test_every_family_is_tested_and_documented():
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text("utf-8")
    named = {model_type for model_type in FAMILIES if f"`{model_type}`" in page}
    assert named | set(MULTIMODAL.values()) == set(FAMILIES)
    tested = {model_type for model_type, _ in MODELS.values()} | WITH_VISION.keys()
    tested |= {MULTIMODAL[model_type] for model_type in WITH_VISION}
    assert tested | {"kimi_k2", "kimi_k3"} == set(FAMILIES)  # transformers has no Kimi-K3; see test_layouts
