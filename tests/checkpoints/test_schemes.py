"""The config decides each module's scheme, and its tensors are then checked against that."""

import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.checkpoints import tiny
from tests.checkpoints.tiny import compressed, int4_group
from tpu_moe.reference import relative_error

X = tiny.tokens()
BLOCK = "model.layers.0.mlp"
WIDTH = 192  # two groups of 128 or of 96, so down's scales have one shape under both
DOWNS = [f"{BLOCK}.experts.{e}.down_proj" for e in range(tiny.E)]


def load(folder, tensors, settings, config=tiny.CONFIG):
    return tpu_moe.load_moe_block(tiny.save(folder, tensors, config | {"quantization_config": settings}), 0)


def down_in_groups_of_96():
    """A layer whose gate and up are in groups of 128, and the floats that it stands for."""
    unpacked = []

    def linear(rng, outputs, inputs):
        parts, floats = tiny.packed_int4(rng, outputs, inputs, 96 if inputs == WIDTH else 128)
        unpacked.append({"weight": floats})
        return parts

    layer = functools.partial(tiny.layer, intermediate=WIDTH)
    return layer(0, linear), layer(0, lambda *_: unpacked.pop(0))


WIDE = tiny.CONFIG | {"moe_intermediate_size": WIDTH}
TARGETS = {
    "a regex each": [int4_group(128, "re:.*(gate|up)_proj"), int4_group(96, "re:.*down_proj")],
    "a regex before a class": [int4_group(128, "Linear"), int4_group(96, "re:.*down")],
    "a name before a regex": [int4_group(128, "re:.*experts"), int4_group(96, *DOWNS)],
    "regexes in alphabetical order": [int4_group(128, "re:.*experts"), int4_group(96, "re:.*down")],
    "a regex from the start": [int4_group(128, "Linear", "re:down"), int4_group(96, "re:m.*down")],
    "no part of a name": [int4_group(128, "Linear", "down_proj"), int4_group(96, "re:.*down")],
    "another module's zero points": [
        int4_group(96, "re:.*attn", symmetric=False, num_bits=3),
        int4_group(128, "Linear"),
        int4_group(96, "re:.*down"),
    ],
}
GROUPS = TARGETS | {f"{name}, reversed": groups[::-1] for name, groups in TARGETS.items()}
GROUPS["the later of two"] = [int4_group(128, "Linear", "re:.*down"), int4_group(96, "re:.*down")]


@pytest.mark.parametrize("name", GROUPS)
def test_each_module_takes_the_group_that_targets_it(tmp_path, name):
    stored, unpacked = down_in_groups_of_96()
    block = load(tmp_path, stored, compressed(*GROUPS[name]), WIDE)
    assert relative_error(block(X), tiny.expected_output(unpacked, X)) < 1e-5


@pytest.mark.models
@pytest.mark.parametrize("name", GROUPS)
def test_compressed_tensors_agrees_on_the_targets(name):
    import torch
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = parent = torch.nn.Module()
    for component in f"{BLOCK}.experts.0".split("."):
        parent.add_module(component, child := torch.nn.Module())
        parent = child
    for projection in tiny.PROJECTIONS:
        parent.add_module(projection, torch.nn.Linear(384, 8))
    apply_quantization_config(model, QuantizationConfig.model_validate(compressed(*GROUPS[name])))
    assert [m.quantization_scheme.weights.group_size for m in parent.children()] == [128, 128, 96]


def test_targets_may_use_the_names_in_transformers_memory(tmp_path):
    stored, unpacked = down_in_groups_of_96()
    names = ("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
    stored = tiny.renamed(stored, *names)
    config = WIDE | {"model_type": "mixtral", "intermediate_size": WIDTH}
    block = load(tmp_path, stored, compressed(int4_group(128, "Linear"), int4_group(96, *DOWNS)), config)
    assert relative_error(block(X), tiny.expected_output(unpacked, X)) < 1e-5
    with pytest.raises(ValueError, match="names of one module"):
        load(tmp_path, stored, compressed(*TARGETS["regexes in alphabetical order"]), config)


ALL = int4_group(128, "Linear")
COMPRESSED_FAULTS = [
    (compressed(ALL, ignore=["re:.*down_proj"]), "down_proj has .* quantization_config.ignore excludes it"),
    (compressed(int4_group(128, "re:.*attn")), "none of the config's .*config_groups targets it"),
    (compressed(ALL, {"targets": DOWNS}), "group_1 targets it and quantises no weights"),
    (compressed(ALL, int4_group(96, DOWNS[2])), "experts.2.down_proj another scheme"),
    (compressed(ALL, int4_group(64, *DOWNS)), "down_proj.weight_scale has shape"),
    (compressed({"weights": ALL["weights"]}), "group_0.targets is missing"),
    (compressed(["Linear"]), r"config_groups.group_0 is \['Linear'\]; write an object"),
    (compressed(int4_group(128, "re:*")), "targets .* regular expression"),
    (compressed(ALL | {"format": "marlin-24"}), "group_0 has format 'marlin-24'"),
    (compressed(ALL, format="marlin-24"), "has format 'marlin-24'"),
    (compressed(ALL, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config has format"),
    (compressed(ALL, moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
    (compressed(int4_group(128, "Linear", actorder="group")), "lacks the weight_g_idx"),
    (compressed(int4_group(128, "Linear", symmetric=False)), "lacks the weight_zero_point"),
    (compressed(int4_group(128, "Linear", strategy="channel")), "group_size is 128"),
]


@pytest.mark.parametrize(("settings", "message"), COMPRESSED_FAULTS)
def test_compressed_tensors_faults(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, down_in_groups_of_96()[0], settings, WIDE)


def test_a_width_that_only_the_padding_of_words_would_fit(tmp_path):
    stored = down_in_groups_of_96()[0] | {f"{DOWNS[1]}.weight_shape": np.array([64, 190])}
    with pytest.raises(ValueError, match=r"weight_shape is \[64, 190\]"):
        load(tmp_path, stored, compressed(*TARGETS["a regex each"]), WIDE)


def gptq_96(rng, outputs, inputs):
    """Down is in groups of 96, with no g_idx that would tell."""
    parts = tiny.gptq(rng, outputs, inputs, group=min(inputs, 96))
    del parts["g_idx"]
    return parts


@pytest.mark.parametrize(
    "dynamic",
    [
        {"+:.*down_proj": {"group_size": 96}},
        {".*down": {"group_size": 96}, ".*experts": {"group_size": 128}},
        {"down": {"bits": 8}, "-:.*attn": {}, r"model\.layers\.0\.": {"group_size": 96}},
    ],
)
def test_gptq_takes_the_first_override_that_matches(tmp_path, dynamic):
    tensors = tiny.layer(0, gptq_96, intermediate=WIDTH)
    expected = load(tmp_path / "uniform", tensors, tiny.GPTQ | {"group_size": 96}, WIDE)
    block = load(tmp_path, tensors, tiny.GPTQ | {"group_size": 128, "dynamic": dynamic}, WIDE)
    assert relative_error(block(X), expected(X)) < 1e-5


def test_gptq_in_act_order_needs_its_index(tmp_path):
    settings = tiny.GPTQ | {"group_size": 96, "desc_act": True}
    with pytest.raises(ValueError, match="lacks the g_idx"):
        load(tmp_path, tiny.layer(0, gptq_96, intermediate=WIDTH), settings, WIDE)


def test_gptq_settings_in_two_files(tmp_path):
    tensors, settings = tiny.layer(0, tiny.gptq), tiny.GPTQ | {"sym": False}
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "checkpoint_format": "gptq_v2"}))
    assert (np.asarray(load(tmp_path, tensors, settings).experts.up.zero_point).astype(int) == 7).all()
    with pytest.raises(ValueError, match=r"quantize_config\.json\.checkpoint_format is 'gptq_v2'"):
        load(tmp_path, tensors, settings | {"format": "gptq"})


def awq(rng, outputs, inputs):
    words = functools.partial(rng.integers, -(2**31), 2**31, dtype=np.int32)
    scales = np.full((inputs // 16, outputs), 0.01, np.float16)
    return {
        "qweight": words((inputs, outputs // 8)),
        "qzeros": words((inputs // 16, outputs // 8)),
        "scales": scales,
    }


def fp8_tensor(rng, outputs, inputs):
    return {
        "weight": tiny.fp8_blocks(rng, outputs, inputs)["weight"],
        "weight_scale": np.array(0.1, np.float32),
    }


SHARED = f"{BLOCK}.shared_expert"
AWQ = {"quant_method": "awq", "group_size": 16}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
EXCLUSIONS = [
    (tiny.fp8_blocks, tiny.FP8, "modules_to_not_convert", [SHARED]),
    (tiny.fp8_blocks, tiny.FP8, "ignored_layers", ["model.layers.*.mlp.shared_expert"]),
    (tiny.fp8_blocks, tiny.FP8, "modules_to_not_convert", [*tiny.PROJECTIONS]),
    (awq, AWQ, "modules_to_not_convert", [SHARED, "gate"]),
    (tiny.gptq, tiny.GPTQ, "dynamic", {"+:.*": {}, "-:.*shared_expert": {}}),
    (
        tiny.gptq,
        tiny.GPTQ,
        "modules_in_block_to_quantize",
        [[f"{e}.{p}" for e in range(tiny.E)] for p in tiny.PROJECTIONS],
    ),
    (tiny.mxfp4, tiny.MXFP4, "ignore", ["re:.*shared_expert"]),
    (fp8_tensor, MODELOPT, "ignore", [f"{SHARED}*", "mlp.gate"]),
    (fp8_tensor, MODELOPT, "exclude_modules", ["shared_expert"]),
]


@pytest.mark.parametrize(("linear", "settings", "key", "value"), EXCLUSIONS)
def test_an_excluded_module_is_floats(tmp_path, linear, settings, key, value):
    config, settings = tiny.with_shared(48), settings | {key: value}
    tensors = tiny.layer(0, linear, shared=48, shared_linear=tiny.floats)
    block = load(tmp_path, tensors, settings, config)
    assert isinstance(block.experts.up, tpu_moe.Quantized)
    np.testing.assert_array_equal(block.shared.up[0].T, tensors[f"{SHARED}.up_proj.weight"])
    with pytest.raises(ValueError, match=rf"{SHARED}.* no float weight, but .*\.{key} (excludes|omits) it"):
        load(tmp_path, tiny.layer(0, linear, shared=48), settings, config)


@pytest.mark.models
@pytest.mark.parametrize(
    "entry",
    [
        "gate",
        "up_proj",
        "mlp",
        "experts",
        "model.layers.0",
        "model.layers.0.",
        "model.lay",
        ".*shared_expert",
        ".*shared",
    ],
)
def test_transformers_agrees_on_the_modules_to_not_convert(tmp_path, entry):
    from transformers.quantizers.quantizers_utils import should_convert_module

    floats, codes = (tiny.layer(0, linear, shared=48) for linear in (tiny.floats, tiny.fp8_blocks))

    def is_converted(name):
        module = name.rpartition(".")[0] if SHARED in name else f"{BLOCK}.experts"
        return "_proj" in name and should_convert_module(module, [entry])

    tensors = {name: a for name, a in floats.items() if not is_converted(name)}
    tensors |= {name: a for name, a in codes.items() if is_converted(name)}
    block = load(tmp_path, tensors, tiny.FP8 | {"modules_to_not_convert": [entry]}, tiny.with_shared(48))
    assert isinstance(block.experts.up, tpu_moe.Quantized) == is_converted(f"{DOWNS[0]}.weight")
    assert isinstance(block.shared.up, tpu_moe.Quantized) == is_converted(f"{SHARED}.up_proj.weight")


@pytest.mark.parametrize("settings", [tiny.FP8, tiny.MXFP4, MODELOPT])
def test_floats_where_the_config_calls_for_codes(tmp_path, settings):
    with pytest.raises(ValueError, match="gate_proj holds floats and should be quantised"):
        load(tmp_path, tiny.layer(), settings)


def test_a_stack_is_no_linear_to_compressed_tensors(tmp_path):
    block = load(tmp_path, tiny.stacked(tiny.layer()), tiny.MXFP4)
    assert relative_error(block(X), tiny.expected_output(tiny.layer(), X)) < 1e-5


def test_the_top_level_quantization_config_wins(tmp_path):
    text = tiny.with_shared(0) | {"model_type": "qwen3_5_moe_text", "quantization_config": tiny.GPTQ}
    config = {"model_type": "qwen3_5_moe", "text_config": text}
    for linear, settings, dtype in (
        (tiny.fp8_blocks, tiny.FP8, jnp.float8_e4m3fn),
        (tiny.gptq, None, jnp.int4),
    ):
        assert load(tmp_path, tiny.layer(0, linear), settings, config).experts.up.values.dtype == dtype


def test_quantised_stacks_lie_the_same_way_round(tmp_path):
    """Llama 4's come in both orders. With 2I = H, gate-and-up fits either, and down settles it."""
    tensors = tiny.stacked(tiny.layer(0, tiny.fp8_blocks, shared=tiny.I))
    del tensors[f"{BLOCK}.shared_expert_gate.weight"]
    config = tiny.CONFIG | {"model_type": "llama4_text", "intermediate_size": tiny.I}

    def experts(*transposed, **replaced):
        stored = {n: a.mT if n.endswith(transposed) else a for n, a in (tensors | replaced).items()}
        stored = tiny.renamed(stored, ("mlp.gate", "mlp.router"), ("mlp", "feed_forward"))
        return load(tmp_path, stored, tiny.FP8, config).experts

    jax.tree.map(np.testing.assert_array_equal, experts("_proj", "_proj_scale_inv"), experts())
    with pytest.raises(
        ValueError, match=r"down_proj has shape .* the other way round, .*scale_inv has shape"
    ):
        experts("_proj")


def test_a_square_quantised_stack_beside_floats_is_in_doubt(tmp_path):
    """Model Optimizer may leave a stack as floats, whose order then says nothing about the other's."""
    tensors = tiny.stacked(tiny.layer(shared=tiny.I))
    del tensors[f"{BLOCK}.shared_expert_gate.weight"]
    gate_up, down = (f"{BLOCK}.experts.{name}_proj" for name in ("gate_up", "down"))
    tensors |= {gate_up: tensors[gate_up].astype(jnp.float8_e4m3fn), down: tensors[down].mT}
    tensors[f"{gate_up}_weight_scale"] = np.ones((), np.float32)
    tensors = tiny.renamed(tensors, ("mlp.gate", "mlp.router"), ("mlp", "feed_forward"))
    config = tiny.CONFIG | {"model_type": "llama4_text", "intermediate_size": tiny.I}
    with pytest.raises(ValueError, match="with their axes in either order"):
        load(tmp_path, tensors, MODELOPT | {"ignore": ["shared_expert"]}, config)


def test_a_stack_with_one_scale_or_one_for_each_half(tmp_path):
    tensors = tiny.stacked(tiny.layer(0, tiny.fp8_blocks))
    halves = np.arange(1, 9, dtype=np.float32).reshape(tiny.E, 2, 1)
    tensors[f"{BLOCK}.experts.gate_up_proj_scale_inv"] = halves
    tensors[f"{BLOCK}.experts.down_proj_scale_inv"] = np.array(0.5, np.float32)
    experts = load(tmp_path, tensors, tiny.FP8 | {"weight_block_size": None}).experts
    scales = [np.ravel(matrix.scale).tolist() for matrix in (experts.gate, experts.up, experts.down)]
    assert scales == [[1, 3, 5, 7], [2, 4, 6, 8], [0.5] * 4]


def test_int4_in_bytes_must_fit_in_4_bits(tmp_path):
    def linear(rng, outputs, inputs):
        return {
            "weight": np.full((outputs, inputs), -8, np.int8),
            "weight_scale": np.ones((outputs, 1), "f4"),
        }

    tensors = tiny.layer(0, linear)
    tensors[f"{DOWNS[2]}.weight"][3, 3] = 8
    with pytest.raises(ValueError, match=r"experts\.2\.down_proj\.weight holds values beyond 4 bits"):
        load(tmp_path, tensors, compressed(int4_group(64, "Linear"), format="int-quantized"))


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}


@pytest.mark.parametrize(
    "extra",
    [{"down": {"group_size": 96}}, {"proj": {"bits": 4}} | {name: {"group_size": 96} for name in DOWNS}],
)
def test_auto_round_takes_a_name_and_then_a_regex(tmp_path, extra):
    tensors = tiny.layer(0, gptq_96, intermediate=WIDTH)
    assert load(tmp_path, tensors, AUTO_ROUND | {"extra_config": extra}, WIDE).experts.down.block_shape == (
        96,
        1,
    )


def mixed(layers):
    entries = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": entries}


METHOD_FAULTS = [
    (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format 'auto_round:llm_comp"),
    (AUTO_ROUND | {"extra_config": {"up": {"data_type": "mx_fp"}}}, "data_type 'mx_fp'"),
    (AUTO_ROUND | {"extra_config": {"gate_proj": {"bits": 16}}}, "gate_proj.bits excludes it"),
    (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
    ({"quant_method": "mxfp8", "weight_block_size": [128, 128]}, "weight_block_size"),
    (mixed({f"{BLOCK}.experts": "W4A8_AWQ"}), "quant_algo 'W4A8_AWQ'"),
    (mixed({SHARED: "FP8"}), "quantized_layers omits it"),
    (mixed({f"{BLOCK}.experts": "FP8", DOWNS[1]: "NVFP4"}), "experts.1.down_proj another scheme"),
    (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
]


@pytest.mark.parametrize(("settings", "message"), METHOD_FAULTS)
def test_method_faults(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, tiny.layer(0, tiny.gptq), settings)


def test_joined_halves_whose_blocks_are_in_doubt(tmp_path):
    """Two blocks of 48 cover gate and up together, and also each on its own."""
    tensors = tiny.stacked(tiny.layer(0, functools.partial(tiny.fp8_blocks, block=48)))
    with pytest.raises(ValueError, match="blocks of 48 start again"):
        load(tmp_path, tensors, tiny.FP8 | {"weight_block_size": [48, 48]})


def test_a_block_far_larger_than_the_matrix_is_one_scale(tmp_path):
    tensors = tiny.layer(0, fp8_tensor)
    block = load(tmp_path, tensors, tiny.FP8 | {"weight_block_size": [10**30, 10**30]})
    assert relative_error(block(X), load(tmp_path, tensors, MODELOPT)(X)) < 1e-5


def nvfp4(rng, outputs, inputs, names=("weight_packed", "weight_global_scale")):
    return {
        names[0]: rng.integers(0, 256, (outputs, inputs // 2), np.uint8),
        "weight_scale": np.ones((outputs, inputs // 16), jnp.float8_e4m3fn),
        names[1]: np.ones(1, np.float32),
    }


NVFP4 = compressed(int4_group(16, "Linear", type="float", strategy="tensor_group"))
MODELOPT_NVFP4 = (
    functools.partial(nvfp4, names=("weight", "weight_scale_2")),
    MODELOPT | {"quant_algo": "NVFP4"},
)
FLOAT_PARTS = [
    (tiny.floats, None, "weight"),
    (tiny.fp8_blocks, tiny.FP8, "weight_scale_inv"),
    (tiny.gptq, tiny.GPTQ, "scales"),
    (awq, AWQ, "scales"),
    (*MODELOPT_NVFP4, "weight_scale_2"),
]
BROKEN = [(*part, value) for part, value in itertools.product(FLOAT_PARTS, [np.nan, np.inf])]
BROKEN += [(tiny.fp8_blocks, tiny.FP8, "weight", np.nan), (nvfp4, NVFP4, "weight_scale", np.nan)]
BROKEN += [(tiny.mxfp4, tiny.MXFP4, "weight_scale", 255)]  # the NaN of e8m0


@pytest.mark.parametrize(("linear", "settings", "part", "value"), BROKEN)
def test_a_broken_value_reaches_the_output(tmp_path, linear, settings, part, value):
    tensors = tiny.layer(0, linear)
    tensors[f"{DOWNS[1]}.{part}"].flat[0] = value
    block = load(tmp_path, tensors, settings)
    uses_it = (np.asarray(block.route(X).ids) == 1).any(-1)
    assert uses_it.any()
    np.testing.assert_array_equal(~np.isfinite(block(X)).all(-1), uses_it)


@pytest.mark.parametrize("value", [np.inf, np.nan, 0, 3e38, 1e-40])
def test_a_global_scale_that_cannot_be_inverted(tmp_path, value):
    tensors = tiny.layer(0, nvfp4)
    tensors[f"{DOWNS[1]}.weight_global_scale"][0] = value
    with pytest.raises(ValueError, match=r"experts\.1\.down_proj\.weight_global_scale is .* reciprocal"):
        load(tmp_path, tensors, NVFP4)
