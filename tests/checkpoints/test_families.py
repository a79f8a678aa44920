"""For each family, a tiny random model saved by transformers gives the output of transformers' own block."""

import json

import numpy as np
import pytest

import tpu_moe
from tpu_moe.checkpoints.families import FAMILIES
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
MODELS = {
    "qwen3": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", QWEN | {"shared_expert_intermediate_size": 24}),
    "qwen3.5": ("qwen3_5_moe_text", QWEN | {"shared_expert_intermediate_size": 16}),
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
VISION = {"hidden_size": 16, "intermediate_size": 16}
WITH_VISION = {
    "qwen3.5": ("qwen3_5_moe", VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}),
    "llama-4": (
        "llama4",
        VISION
        | {
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
            "vision_output_dim": 16,
        },
    ),
}


def check(model, folder, *, relabel=None, **saving):
    import torch

    names = tuple(f"layers.1.{block}" for block in ("mlp", "block_sparse_moe", "feed_forward"))
    (theirs,) = (m for name, m in model.named_modules() if name.endswith(names) and "vision" not in name)
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in (*theirs.parameters(), *theirs.buffers()):  # biases start at zero
            tensor.normal_(std=0.25)
        x = torch.randn(2, 20, 32) * torch.logspace(-1, 1, 20)[:, None]  # the largest pass every clamp
        expected = theirs.eval()(x)
    expected = (expected[0] if isinstance(expected, tuple) else expected).reshape(x.shape).numpy()

    model.save_pretrained(folder, **saving)
    if relabel:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_type": relabel}))
    with tpu_moe.simulate("v7x"):  # for a TPU, a shared expert may be appended to the routed ones
        for_tpu = tpu_moe.load_moe_block(folder, 1)
    for block in tpu_moe.load_moe_block(folder, 1), for_tpu:
        actual = np.asarray(block(x.numpy()))
        for size in range(20):
            assert relative_error(actual[:, size], expected[:, size]) < 1e-5


@pytest.mark.parametrize(
    "saving", [{"max_shard_size": "20KB"}, {"save_original_format": False}], ids=["as-released", "stacked"]
)
@pytest.mark.parametrize("name", MODELS)
def test_family(tmp_path, name, saving):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, fields = MODELS[name]
    if name.startswith(("qwen3-next", "qwen3.5")):
        fields = fields | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **BASE | fields))
    check(model, tmp_path, relabel="kimi_k2" if name == "kimi-k2" else None, **saving)


@pytest.mark.parametrize("name", WITH_VISION)
def test_family_with_a_vision_tower(tmp_path, name):
    from transformers import AutoConfig, AutoModelForImageTextToText

    model_type, vision = WITH_VISION[name]
    config = AutoConfig.for_model(model_type, text_config=BASE | MODELS[name][1], vision_config=vision)
    check(AutoModelForImageTextToText.from_config(config), tmp_path)


def test_every_family_is_tested():
    tested = {model_type for model_type, _ in (*MODELS.values(), *WITH_VISION.values())}
    assert tested | {"kimi_k2"} == set(FAMILIES)
