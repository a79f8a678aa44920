"""Each config key that changes a block, and each choice among files, is honoured or refused by name."""

import copy
import json
import tracemalloc

import numpy as np
import pytest

import tpu_moe
from tests.checkpoints import tiny
from tests.checkpoints.test_errors import refused
from tpu_moe.reference import relative_error
from tpu_moe.shapes import LayerShape

X = tiny.tokens()
BLOCK = "model.layers.0.mlp"
MULTIMODAL = {"model_type": "qwen3_5_moe"}
TEXT = tiny.with_shared(0) | {"model_type": "qwen3_5_moe_text"}
TOP_3 = {"num_experts_per_tok": 3}


def assert_loads(folder, tensors, layer=0, top_k=tiny.K):
    y = tpu_moe.load_moe_block(folder, layer)(X)
    assert relative_error(y, tiny.expected_output(tensors, X, layer, top_k)) < 1e-5


@pytest.mark.parametrize("key", ["1", "01"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_layer_takes_its_own_overrides(tmp_path, key, is_nested):
    tensors = tiny.layer(0) | tiny.layer(1, intermediate=48)
    overrides = {"per_layer_config": {key: TOP_3 | {"moe_intermediate_size": 48}}}
    config = MULTIMODAL | {"text_config": TEXT | overrides} if is_nested else tiny.CONFIG | overrides
    tiny.save(tmp_path, tensors, config)
    assert_loads(tmp_path, tensors, 0)
    assert_loads(tmp_path, tensors, 1, top_k=3)
    with pytest.raises(ValueError, match=f"per_layer_config.{key}.moe_intermediate_size is 48"):
        LayerShape.from_config(config)


SAME_BLOCK = {
    "a multimodal model's top level": MULTIMODAL | TOP_3 | {"hidden_act": "gelu", "text_config": TEXT},
    "a text model's text_config": tiny.CONFIG | {"text_config": TOP_3 | {"hidden_act": "gelu"}},
    "another family's count": tiny.CONFIG | {"n_routed_experts": 9},
    "another family's width": tiny.CONFIG
    | {"model_type": "olmoe", "intermediate_size": tiny.I, "moe_intermediate_size": 8},
    "the name that an alias overrides": tiny.CONFIG | {"num_experts": 9, "num_local_experts": tiny.E},
    "an alias that a layer overrides": tiny.CONFIG
    | {"num_local_experts": 9, "per_layer_config": {"0": {"num_experts": tiny.E}}},
    "other layers that are dense": tiny.CONFIG | {"mlp_only_layers": [1], "num_hidden_layers": 2},
}


@pytest.mark.parametrize("name", SAME_BLOCK)
def test_keys_that_lose_in_transformers_change_nothing(tmp_path, name):
    assert_loads(tiny.save(tmp_path, tiny.layer(), SAME_BLOCK[name]), tiny.layer())


DEEPSEEK = {"model_type": "deepseek_v3", "n_group": 2, "topk_group": 1, "n_shared_experts": 0}
CHOICE_BIAS = {f"{BLOCK}.gate.e_score_correction_bias": np.zeros(tiny.E, np.float32)}
REFUSED_KEYS = [
    ({"configuration_files": ["config.4.0.json"]}, "configuration_files"),
    ({"per_layer_config": {"0": {"skip": ["mlp"]}}}, "per_layer_config.0.skip"),
    ({"per_layer_config": {"first": {}}}, "per_layer_config .* in place of 'first'"),
    ({"per_layer_config": {"0": {}, "00": {}}}, "lists layer 0 twice"),
    ({"per_layer_config": {"0": {"quantization_config": tiny.FP8}}}, "0.quantization_config"),
    (MULTIMODAL | {"text_config": TEXT, "per_layer_config": {"0": TOP_3}}, "move it under text_config"),
    (MULTIMODAL | {"text_config": tiny.CONFIG}, "text_config.model_type is 'qwen3_moe'"),
    ({"mlp_only_layers": [0]}, "mlp_only_layers .* dense"),
    ({"decoder_sparse_step": 2}, "decoder_sparse_step .* dense"),
    (DEEPSEEK | {"first_k_dense_replace": 1}, "first_k_dense_replace .* dense"),
    (DEEPSEEK | {"n_group": 3}, "n_group is 3"),
    (DEEPSEEK | {"topk_group": 3}, "topk_group is 3"),
    (DEEPSEEK | {"routed_scaling_factor": float("nan")}, "routed_scaling_factor is nan"),
    ({"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
    ({"swiglu_limit": 10, "quantization_config": tiny.FP8}, "swiglu_limit is 10"),
    ({"transformers_weights": "../model.safetensors"}, "transformers_weights .* outside its folder"),
    ({"transformers_weights": "adapter_model.bin"}, "transformers_weights .* only .safetensors"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED_KEYS)
def test_keys_that_are_refused(tmp_path, changes, message):
    refused(tiny.save(tmp_path, tiny.layer(), tiny.CONFIG | changes), ValueError, message)


def test_llama_4_lists_its_layers_with_experts(tmp_path):
    names = ("mlp.gate", "mlp.router"), ("mlp", "feed_forward")
    tensors = tiny.renamed(tiny.layer(shared=tiny.I), *names)
    del tensors["model.layers.0.feed_forward.shared_expert_gate.weight"]
    config = tiny.CONFIG | {"model_type": "llama4_text", "intermediate_size": tiny.I}
    config |= {"interleave_moe_layer_step": 2}
    refused(tiny.save(tmp_path, tensors, config), ValueError, "interleave_moe_layer_step .* dense")
    refused(tiny.save(tmp_path, tensors, config | {"moe_layers": [1]}), ValueError, "moe_layers .* dense")
    assert tpu_moe.load_moe_block(tiny.save(tmp_path, tensors, config | {"moe_layers": [0]}), 0).on_input


def test_only_a_draft_layer_may_follow_the_last(tmp_path):
    config = tiny.CONFIG | {"num_hidden_layers": 1}
    refused(tiny.save(tmp_path, tiny.layer(1), config), ValueError, "num_hidden_layers is 1", layer=1)
    tiny.save(tmp_path, tiny.layer(1) | tiny.renamed(CHOICE_BIAS, (".0.", ".1.")), config | DEEPSEEK)
    assert tpu_moe.load_moe_block(tmp_path, 1).options.groups == (2, 1)


def test_which_weights_win(tmp_path):
    sharded, single, tuned = ({name: a * k for name, a in tiny.layer().items()} for k in (1, 2, 3))
    tiny.save(tmp_path, sharded, shard_of=lambda _: "shard")
    tiny.write_tensors(tmp_path / "tuned.safetensors", tuned)
    assert_loads(tiny.save(tmp_path, single), single)
    for file, expected in ("tuned.safetensors", tuned), (tiny.INDEX, sharded):
        assert_loads(tiny.save(tmp_path, single, tiny.CONFIG | {"transformers_weights": file}), expected)
    tiny.save(tmp_path, single, tiny.CONFIG | {"transformers_weights": "absent.safetensors"})
    refused(tmp_path, FileNotFoundError, "has no absent.safetensors; the config's transformers_weights")


def test_an_adapter_beside_the_weights(tmp_path):
    (tiny.save(tmp_path, tiny.layer()) / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(tmp_path, ValueError, "has an adapter_config.json.* merge it")


def test_a_shard_with_a_tensor_that_the_index_puts_elsewhere(tmp_path):
    tensors = tiny.layer()
    tiny.save(tmp_path, tensors, shard_of=lambda name: "a" if "experts" in name else "b")
    tiny.write_tensors(tmp_path / "a.safetensors", tensors)
    refused(tmp_path, ValueError, f"a.safetensors holds {BLOCK}.gate.weight, but the index")


@pytest.mark.parametrize("count", [1, None], ids=["one tensor", "whole"])
@pytest.mark.parametrize(
    "change",
    [("model.", ""), ("model.", "model.language_model."), ("s.0.m", "s.00.m"), ("mlp", "block_sparse_moe")],
)
def test_one_layer_under_two_prefixes(tmp_path, change, count):
    tensors = tiny.layer()
    others = tiny.renamed({name: -a for name, a in list(tensors.items())[:count]}, change)
    config = tiny.CONFIG | {"model_type": "mixtral", "intermediate_size": tiny.I}
    refused(tiny.save(tmp_path, tensors | others, config), ValueError, "layer 0 under two prefixes")


def test_one_tensor_under_two_names(tmp_path):
    tensors = tiny.stacked(tiny.layer())
    tensors[f"{BLOCK}.experts.down_proj.weight"] = -tensors[f"{BLOCK}.experts.down_proj"]
    refused(tiny.save(tmp_path, tensors), ValueError, "two names for one tensor")


@pytest.mark.parametrize("module", ["gate", "shared_expert_gate", "shared_expert.up_proj"])
def test_a_bias_that_the_family_lacks_must_be_zero(tmp_path, module):
    tensors, name = tiny.layer(shared=tiny.I), f"{BLOCK}.{module}"
    zeros, config = np.zeros(len(tensors[f"{name}.weight"]), np.float32), tiny.with_shared(tiny.I)
    assert_loads(tiny.save(tmp_path, tensors | {f"{name}.bias": zeros}, config), tensors)
    tiny.save(tmp_path, tensors | {f"{name}.bias": zeros + 1}, config)
    refused(tmp_path, ValueError, f"{name}.bias has no place")


def test_a_bias_that_the_family_has_must_be_there(tmp_path):
    tensors = tiny.renamed(tiny.layer(), ("mlp.gate", "mlp.router"))
    config = tiny.CONFIG | {"model_type": "gpt_oss", "intermediate_size": tiny.I}
    refused(tiny.save(tmp_path, tensors, config), ValueError, f"lacks the bias of {BLOCK}.router")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["gate.weight", "gate.e_score_correction_bias"])
def test_a_broken_router(tmp_path, name, value):
    tensors = tiny.layer() | copy.deepcopy(CHOICE_BIAS)
    tensors[f"{BLOCK}.{name}"].flat[1] = value
    refused(tiny.save(tmp_path, tensors, tiny.CONFIG | DEEPSEEK), ValueError, "holds NaN or infinity")


@pytest.mark.parametrize("key", ["num_experts", "hidden_size", "moe_intermediate_size"])
@pytest.mark.parametrize("layout", [dict, tiny.stacked])
def test_an_absurd_size_costs_no_memory(tmp_path, layout, key):
    tiny.save(tmp_path, layout(tiny.layer()), tiny.CONFIG | {key: 200_000})
    refused(tmp_path, ValueError, "config.json calls for .*[24]00000")  # also imports the loader
    tracemalloc.start()
    try:
        refused(tmp_path, ValueError, "config.json calls for")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def int4(*arguments):
    return tiny.packed_int4(*arguments)[0]


def quantised(settings):
    return {"quantization_config": settings}


TRANSFORMS = {"config_groups": {"u": {"apply": [{"location": "weight_input"}]}}}
INT4 = tiny.int4_group(16, "Linear", type="int", symmetric=True, dynamic=False) | {"format": "pack-quantized"}
DYNAMIC = {"dynamic": {".*experts": {"bits": 4}}, "modules_in_block_to_quantize": [["_proj"]]}
TYPED = {
    "sizes": (tiny.floats, {"hidden_size": tiny.H, "num_experts": tiny.E, "hidden_act": "silu"}),
    "layers": (tiny.floats, {"num_hidden_layers": 1, "mlp_only_layers": [1], "decoder_sparse_step": 1}),
    "router": (tiny.floats, DEEPSEEK | {"routed_scaling_factor": 2.5, "norm_topk_prob": True}),
    "nesting": (tiny.floats, {"per_layer_config": {"0": {"skip": ["attention"]} | TOP_3}, "text_config": {}}),
    "file": (tiny.floats, {"transformers_weights": "model.safetensors"}),
    "fp8": (
        tiny.fp8_blocks,
        quantised({"quant_method": "fp8", "weight_block_size": [16, 16], "ignored_layers": ["a"]}),
    ),
    "gptq": (tiny.gptq, quantised(tiny.GPTQ | DYNAMIC | {"checkpoint_format": "gptq"})),
    "compressed": (
        int4,
        quantised(tiny.compressed(INT4, ignore=["a"], format="dense", transform_config=TRANSFORMS)),
    ),
}


def with_each_wrong_type(value, key=""):
    """Yields the nearest key, and `value` with one of its nodes replaced by another JSON type."""
    for other in True, 7, 0.5, "fp8", [[7]], {"a": 7}:
        if key and type(other) is not type(value) and (type(value), other) != (float, 7):
            yield key, other
    if isinstance(value, dict):
        for name, child in value.items():
            yield from ((inner, value | {name: new}) for inner, new in with_each_wrong_type(child, name))
    elif isinstance(value, list):
        yield from ((inner, [new, *value[1:]]) for inner, new in with_each_wrong_type(value[0], key))


@pytest.mark.parametrize("name", TYPED)
def test_a_wrong_json_type_names_its_key(tmp_path, name):
    linear, changes = TYPED[name]
    tiny.save(
        tmp_path, tiny.layer(0, linear) | (CHOICE_BIAS if name == "router" else {}), tiny.CONFIG | changes
    )
    assert tpu_moe.load_moe_block(tmp_path, 0).experts.num_experts == tiny.E
    for key, broken in with_each_wrong_type(json.loads(json.dumps(changes))):
        (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | broken))
        with pytest.raises(ValueError, match="the config's") as error:
            tpu_moe.load_moe_block(tmp_path, 0)
        assert key in str(error.value)


@pytest.mark.models
@pytest.mark.parametrize("name", SAME_BLOCK)
def test_transformers_agrees_on_the_keys_that_lose(tmp_path, name):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(tiny.save(tmp_path, {}, SAME_BLOCK[name]))
    layer = (config.text_config if config.sub_configs else config).per_layer_config[0]
    assert (layer.num_experts, layer.num_experts_per_tok, layer.hidden_act) == (tiny.E, tiny.K, "silu")
