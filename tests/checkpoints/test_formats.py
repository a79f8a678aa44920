"""Each quantised form against its unpacking by transformers, compressed-tensors, AutoRound or ModelOpt.

A writer returns one projection's tensors, and the `[outputs, inputs]` floats that the library makes of them.
"""

import functools
import json
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.checkpoints import tiny
from tpu_moe.reference import dequantize, relative_error

pytestmark = pytest.mark.models

H, I = 256, 128  # noqa: E741
CONFIG = tiny.with_shared(I) | {"hidden_size": H, "moe_intermediate_size": I}


def to_numpy(tensor):
    import torch

    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return (
        tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
    )


def random_words(*shape, high=2**31):
    import torch

    return torch.randint(-high, high, shape, dtype=torch.int32)


def transformers_fp8(
    weight, block=(64, 128), scale_dtype="float32", scale_name="weight_scale_inv", fp4=False
):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values = (100 * weight / weight.std()).clamp(-448, 448).to(torch.float8_e4m3fn)
    if fp4:
        values = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), dtype=torch.int8)
    grid = () if block is None else (weight.shape[0] // block[0], weight.shape[1] // block[1])
    scale = (torch.rand(grid) + 0.5) / 1000
    if scale_dtype != "float32":
        scale = torch.randint(116, 119, grid, dtype=torch.uint8).view(getattr(torch, scale_dtype))
    floats = Fp8Dequantize(None)._dequantize_one(values, scale, torch.float32)
    return {"weight": values, scale_name: scale}, floats


def transformers_mxfp4(weight):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (len(weight), weight.shape[1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    floats = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
    return {"blocks": blocks, "scales": scales}, floats[0].T


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    import torch
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    outputs, inputs = weight.shape
    library = qlinear_torch_zp if checkpoint_format == "gptq" else qlinear_torch
    order, pieces, floats = torch.randperm(inputs), [], []
    for _ in range(outputs // I):  # with g_idx, AutoRound drops the outputs past the inputs' count
        module = library.QuantLinear(bits, group_size, inputs, I, bias=False, g_idx=True)
        module.qweight = random_words(*module.qweight.shape)
        module.scales = ((torch.rand(module.scales.shape) + 0.5) / 2 ** (bits + 2)).half().float()
        if sym:
            module.qzeros.fill_({4: 0x77777777, 8: 0x7F7F7F7F}[bits])
        else:
            module.qzeros = random_words(*module.qzeros.shape) & ~0x22222222  # no field is all ones
        if desc_act:
            module.g_idx = module.g_idx[order]
        pieces.append(module.state_dict() | {"scales": module.scales.half()})
        floats.append(module(torch.eye(inputs)).T)
    parts = {
        part: torch.cat([piece[part] for piece in pieces], 1) for part in ("qweight", "qzeros", "scales")
    }
    return parts | {"g_idx": module.g_idx}, torch.cat(floats)


def awq(weight):
    import torch
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    outputs, inputs = weight.shape
    parts = {
        "qweight": random_words(inputs, outputs // 8),
        "qzeros": random_words(inputs // 64, outputs // 8),
        "scales": ((torch.rand(inputs // 64, outputs) + 0.5) / 64).half(),
    }
    return parts, dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 64).T


def model_optimizer_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, global_scale = NVFP4QTensor.quantize(weight, 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": global_scale}
    floats = packed.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})
    return parts | {"input_scale": global_scale}, floats


def model_optimizer_fp8(weight, axis=None):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(weight, axis=axis)
    return {"weight": packed._quantized_data, "weight_scale": scale.squeeze()}, packed.dequantize(scale=scale)


def model_optimizer_mxfp8(weight):
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    packed, scale = MXFP8QTensor.quantize(weight)
    return {"weight": packed._quantized_data, "weight_scale": scale}, packed.dequantize(scale=scale)


def compressed(weight, format, scheme):
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    outputs, inputs = weight.shape
    group = scheme.get("group_size") or inputs
    rows, columns = scheme.get("block_structure") or (outputs if scheme["strategy"] == "tensor" else 1, group)
    grid = (1,) if scheme["strategy"] == "tensor" else (-(-outputs // rows), -(-inputs // columns))
    # Powers of two keep the library's bfloat16 unpacking of fp4 exact.
    scale = 2.0 ** -torch.randint(scheme["num_bits"], scheme["num_bits"] + 4, grid)
    state = {"weight": weight, "weight_scale": scale}
    if scheme["strategy"] == "tensor_group":
        global_scale = 2.0 ** torch.randint(3, 8, (1,))
        state |= {"weight_scale": scale * global_scale, "weight_global_scale": global_scale}
    if not scheme.get("symmetric", True):
        state["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(format)
    scheme = QuantizationScheme(targets=["Linear"], weights=scheme)
    parts = compressor.compress(state, scheme)
    return parts, compressor.decompress(parts, scheme)["weight"].float()


def compressed_form(format, dtype, **scheme):
    scheme = {"num_bits": 4, "type": "int", "strategy": "group"} | scheme
    # The first group is the attention's.
    groups = {
        "0": {"targets": ["re:.*attn"], "weights": {"num_bits": 8, "strategy": "group", "group_size": 8}},
        "1": {"targets": ["Linear"], "weights": scheme},
    }
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return functools.partial(compressed, format=format, scheme=scheme), settings, dtype


def gptq_form(dtype, **options):
    return functools.partial(gptq, **options), tiny.GPTQ | {"group_size": 32} | options, dtype


def fp8_form(settings, dtype="float8_e4m3fn", **options):
    return functools.partial(transformers_fp8, **options), {"quant_method": "fp8"} | settings, dtype


def model_optimizer_form(write, algorithm, dtype):
    return write, {"quant_method": "modelopt", "quant_algo": algorithm}, dtype


def auto_round_form(form, packing):
    write, own, dtype = FORMS[form]
    settings = {name: own[name] for name in ("bits", "group_size", "sym") if name in own}
    return write, settings | {"quant_method": "auto-round", "packing_format": packing}, dtype


FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
FLOAT8 = {"num_bits": 8, "type": "float"}
FORMS = {
    "fp8-blocks": fp8_form({"weight_block_size": [64, 128]}),
    "fp8-default-blocks": fp8_form({}, block=(128, 128)),
    "fp8-tensor": fp8_form({}, block=None),
    "fp8-e8m0": fp8_form({"scale_fmt": "ue8m0"}, block=(128, 128), scale_dtype="float8_e8m0fnu"),
    "fp8-exponent-bytes": fp8_form({"scale_fmt": "ue8m0"}, block=(128, 128), scale_dtype="uint8"),
    "mxfp8": fp8_form({"quant_method": "mxfp8"}, block=(1, 32), scale_dtype="uint8"),
    "deepseek-fp4": fp8_form(
        {"expert_dtype": "fp4"},
        FP4,
        block=(1, 32),
        scale_dtype="float8_e8m0fnu",
        scale_name="scale",
        fp4=True,
    ),
    "mxfp4": (transformers_mxfp4, {"quant_method": "mxfp4"}, FP4),
    "gptq-4": gptq_form("int4"),
    "gptq-8": gptq_form("int8", bits=8),
    "gptq-channel": gptq_form("int4", group_size=-1, desc_act=True),
    "gptq-act-order": gptq_form("int4", desc_act=True),
    "gptq-asymmetric": gptq_form("uint4", sym=False, desc_act=True),
    "gptq-v2": gptq_form("uint4", sym=False, checkpoint_format="gptq_v2"),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, "uint4"),
    "ct-int4": compressed_form("pack-quantized", "int4", group_size=32),
    "ct-int4-asymmetric": compressed_form("pack-quantized", "uint4", group_size=64, symmetric=False),
    "ct-int4-bytes": compressed_form("int-quantized", "int4", group_size=32),
    "ct-int4-bytes-asymmetric": compressed_form("naive-quantized", "uint4", group_size=32, symmetric=False),
    "ct-int8-packed": compressed_form("pack-quantized", "int8", num_bits=8, strategy="channel"),
    "ct-int8": compressed_form("int-quantized", "int8", num_bits=8, strategy="channel"),
    "ct-int8-asymmetric": compressed_form(
        "int-quantized", "uint8", num_bits=8, strategy="channel", symmetric=False
    ),
    "ct-fp8-channel": compressed_form("float-quantized", FP8, **FLOAT8, strategy="channel"),
    "ct-fp8-tensor": compressed_form("float-quantized", FP8, **FLOAT8, strategy="tensor"),
    "ct-fp8-ragged-blocks": compressed_form(
        "float-quantized", FP8, **FLOAT8, strategy="block", block_structure=[96, 48]
    ),
    "ct-nvfp4": compressed_form(
        "nvfp4-pack-quantized", FP4, type="float", strategy="tensor_group", group_size=16
    ),
    "ct-mxfp4": compressed_form(
        "mxfp4-pack-quantized", FP4, type="float", group_size=32, scale_dtype="torch.uint8"
    ),
    "ct-mxfp8": compressed_form("mxfp8-quantized", FP8, **FLOAT8, group_size=32, scale_dtype="torch.uint8"),
    "modelopt-nvfp4": model_optimizer_form(model_optimizer_nvfp4, "NVFP4", FP4),
    "modelopt-w4a16": model_optimizer_form(model_optimizer_nvfp4, "W4A16_NVFP4", FP4),
    "modelopt-fp8": model_optimizer_form(model_optimizer_fp8, "FP8", FP8),
    "modelopt-fp8-channel": model_optimizer_form(
        functools.partial(model_optimizer_fp8, axis=0), "FP8_PER_CHANNEL_PER_TOKEN", FP8
    ),
    "modelopt-mxfp8": model_optimizer_form(model_optimizer_mxfp8, "MXFP8", FP8),
}
FORMS |= {
    "fbgemm-fp8": (FORMS["ct-fp8-channel"][0], {"quant_method": "fbgemm_fp8"}, FP8),
    "auto-round-gptq": auto_round_form("gptq-4", "auto_round:auto_gptq"),
    "auto-round-gptqmodel": auto_round_form("gptq-v2", "auto_round:gptqmodel"),
    "auto-round-awq": auto_round_form("awq", "auto_round:auto_awq"),
}
ONLY_ROUTED = ("deepseek-fp4", "mxfp4")


def both_layers(write, write_shared=None, write_down=None):
    """A layer's tensors, and the same layer as the library unpacks it."""
    import torch

    torch.manual_seed(0)
    unpacked = []

    def linear(write, write_down, rng, outputs, inputs):
        parts, floats = (write_down if inputs == I else write)(torch.randn(outputs, inputs) / inputs**0.5)
        unpacked.append({"weight": to_numpy(floats)})
        return {part: to_numpy(tensor) for part, tensor in parts.items()}

    layer = functools.partial(tiny.layer, hidden=H, intermediate=I, shared=I)
    shared = write_shared and functools.partial(linear, write_shared, write_shared)
    stored = layer(0, functools.partial(linear, write, write_down or write), shared_linear=shared)
    return stored, layer(0, lambda *_: unpacked.pop(0))


def assert_same_block(block, floats, dtype):
    for name in "gate", "up", "down":
        weight = getattr(block.experts, name)
        assert weight.values.dtype == jnp.dtype(dtype)
        np.testing.assert_allclose(weight.dequantize(), getattr(floats.experts, name), rtol=2e-7)
    x = tiny.tokens(hidden=len(block.router))
    assert relative_error(block(x), floats(x)) < 1e-5


def load(folder, tensors, config, settings=None):
    return tpu_moe.load_moe_block(tiny.save(folder, tensors, config | {"quantization_config": settings}), 0)


@pytest.mark.parametrize("form", [form for form in FORMS if form not in ONLY_ROUTED])
def test_form(tmp_path, form):
    write, settings, dtype = FORMS[form]
    stored, unpacked = both_layers(write)
    block = load(tmp_path / "stored", stored, CONFIG, settings)
    assert_same_block(block, load(tmp_path / "unpacked", unpacked, CONFIG), dtype)
    x = tiny.tokens(hidden=H)
    assert relative_error(block(x), tiny.expected_output(unpacked, x)) < 1e-5


EXPERTS, SHARED = "model.layers.0.mlp.experts", "model.layers.0.mlp.shared_expert"
NVFP4_EXPERTS = {EXPERTS: {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": NVFP4_EXPERTS}
MXFP8_SHARED = {f"{SHARED}.{projection}": {"quant_algo": "MXFP8"} for projection in tiny.PROJECTIONS}
MIXTURES = {  # the forms of the routed experts, the shared one and the routed down; and their settings
    "DeepSeek-V4": (("deepseek-fp4", "fp8-e8m0"), FORMS["deepseek-fp4"][1]),
    "DeepSeek-V4 in NVFP4": (("modelopt-nvfp4", "fp8-e8m0"), FORMS["deepseek-fp4"][1] | MIXED),
    "Model Optimizer": (
        ("modelopt-nvfp4", "modelopt-mxfp8"),
        MIXED | {"quantized_layers": NVFP4_EXPERTS | MXFP8_SHARED},
    ),
    "GPTQ": (
        ("gptq-4", "gptq-4", "gptq-8"),
        tiny.GPTQ
        | {
            "group_size": 128,
            "dynamic": {r".*experts\..*down": {"bits": 8, "group_size": 32}, ".*expert": {"group_size": 32}},
        },
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_forms_that_share_a_block(tmp_path, name):
    forms, settings = MIXTURES[name]
    stored, unpacked = both_layers(*(FORMS[form][0] for form in forms))
    x = tiny.tokens(hidden=H)
    assert (
        relative_error(load(tmp_path, stored, CONFIG, settings)(x), tiny.expected_output(unpacked, x)) < 1e-5
    )


class Layout(NamedTuple):
    model_type: str
    block: str
    names: tuple  # gate, up and down; one with {} is an expert's, and one that is repeated holds both
    others: dict  # the shapes of the block's other tensors
    is_transposed: bool = False


def mlp(parent, *projections):
    return tuple(projection and f"{parent}{projection}" for projection in projections or tiny.PROJECTIONS)


def shared(parent, *projections):
    shapes = zip(mlp(parent, *projections), [(I, H), (I, H), (H, I)], strict=True)
    return {f"{name}.weight": shape for name, shape in shapes if name}


E = 3
APART, NUMBERED = mlp("experts.{}."), mlp("experts.{}.", "w1", "w3", "w2")
JOINED = mlp("experts.", "gate_up_proj", "gate_up_proj", "down_proj")
UNGATED = None, "up_proj", "down_proj"
GATE = {"gate.weight": (E, H)}
LLAMA = {"router.weight": (E, H)} | shared("shared_expert.")
GPT_OSS = {"router.weight": (E, H), "router.bias": (E,)}
GPT_OSS |= {"experts.gate_up_proj_bias": (E, 2 * I), "experts.down_proj_bias": (E, H)}
NEMOTRON = GATE | {"gate.e_score_correction_bias": (E,)}
NO_SHARED = {"moe_shared_expert_intermediate_size": 0, "share_expert_dim": 0}
GEMMA = {"router.proj.weight": (E, H), "router.scale": (H,), "router.per_expert_scale": (E,)}
GEMMA["pre_feedforward_layernorm_2.weight"] = (H,)
LAYOUTS = {
    "one by one": Layout("qwen3_moe", "mlp.", APART, GATE),
    "stacked": Layout("qwen3_moe", "mlp.", JOINED, GATE),
    "Qwen3-VL": Layout("qwen3_vl_moe_text", "mlp.", JOINED, GATE),
    "Qwen3-VL, inputs first": Layout("qwen3_vl_moe_text", "mlp.", JOINED, GATE, True),
    "Mixtral": Layout("mixtral", "block_sparse_moe.", NUMBERED, GATE),
    "Mixtral, with the usual names": Layout("mixtral", "mlp.", APART, GATE),
    "DeepSeek-V4": Layout(
        "deepseek_v4",
        "ffn.",
        NUMBERED,
        GATE | {"gate.bias": (E,)} | shared("shared_experts.", "w1", "w3", "w2"),
    ),
    "Granite": Layout(
        "granitemoe",
        "block_sparse_moe.",
        ("input_linear", "input_linear", "output_linear"),
        {"router.layer.weight": (E, H)},
    ),
    "Llama 4, one by one": Layout("llama4_text", "feed_forward.", APART, LLAMA),
    "Llama 4": Layout("llama4_text", "feed_forward.", JOINED, LLAMA),
    "Llama 4, inputs first": Layout("llama4_text", "feed_forward.", JOINED, LLAMA, True),
    "gpt-oss": Layout("gpt_oss", "mlp.", JOINED, GPT_OSS),
    "gpt-oss, inputs first": Layout("gpt_oss", "mlp.", JOINED, GPT_OSS, True),
    "Nemotron, one by one": Layout("nemotron_h", "mixer.", mlp("experts.{}.", *UNGATED), NEMOTRON),
    "Nemotron": Layout("nemotron_h", "mixer.", mlp("experts.", *UNGATED), NEMOTRON),
    "Step": Layout("step3p5", "moe.", mlp(""), GATE | {"router_bias": (E,)}),
    "Gemma 4, one by one": Layout("gemma4_text", "", APART, GEMMA),
    "Gemma 4": Layout("gemma4_text", "", JOINED, GEMMA),
}
GRID_CONFIG = {"hidden_size": H, "intermediate_size": I, "num_experts": E, "num_experts_per_tok": 2}
GRID_CONFIG |= NO_SHARED | {"top_k_experts": 2, "enable_moe_block": True, "num_hash_layers": 0}


def in_layout(layout, written):
    """The block's tensors, and the `[E, inputs, outputs]` floats of each projection."""
    tensors = {name: np.ones(shape, np.float32) for name, shape in layout.others.items()}
    floats, is_joined = {}, layout.names[0] == layout.names[1]
    for projection, name in zip(("gate", "up", "down"), layout.names, strict=True):
        if name is None:
            continue
        parts, floats[projection] = written["joined" if is_joined and projection != "down" else projection]
        for part, stack in parts.items():
            if "{}" in name:
                tensors |= {f"{name.format(e)}.{part}": stack[e, ...] for e in range(E)}
            else:
                suffix = f"_{part}".removesuffix("_weight") if name.startswith("experts.") else f".{part}"
                tensors[name + suffix] = np.moveaxis(stack.T, -1, 0) if layout.is_transposed else stack
    if is_joined:
        halves = (np.s_[0::2], np.s_[1::2]) if layout.model_type == "gpt_oss" else (np.s_[:I], np.s_[I:])
        floats["gate"], floats["up"] = (floats["up"][..., half] for half in halves)
    return tensors, floats


@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_layout(tmp_path, form):
    import torch

    write, settings, dtype = FORMS[form]
    torch.manual_seed(0)
    written = {}
    for projection, shape in {"gate": (I, H), "up": (I, H), "joined": (2 * I, H), "down": (H, I)}.items():
        parts, floats = zip(*(write(torch.randn(shape) / 16) for _ in range(E)), strict=True)
        stacks = {part: np.stack([to_numpy(each[part]) for each in parts]) for part in parts[0]}
        written[projection] = stacks, np.stack([to_numpy(each).T for each in floats])
    settings = settings | {
        "ignore": ["re:.*shared_expert", "shared_expert*"],
        "modules_to_not_convert": [".*shared_experts?"],
    }

    for name, layout in LAYOUTS.items():
        tensors, floats = in_layout(layout, written)
        tensors = {f"model.layers.0.{layout.block}{name}": array for name, array in tensors.items()}
        experts = load(tmp_path, tensors, GRID_CONFIG | {"model_type": layout.model_type}, settings).experts
        assert experts.gated == ("gate" in floats), name
        for projection, expected in floats.items():
            weight = getattr(experts, projection)
            assert weight.codes == jnp.dtype(dtype), name
            actual = np.stack([dequantize(weight, expert) for expert in range(E)])
            np.testing.assert_allclose(actual, expected, rtol=2e-7, err_msg=name)


def test_model_optimizer_settings_in_their_own_file(tmp_path):
    stored, unpacked = both_layers(model_optimizer_nvfp4)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_same_block(load(tmp_path, stored, CONFIG), load(tmp_path / "unpacked", unpacked, CONFIG), FP4)


def test_gpt_oss_mxfp4(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    size = 96  # H = I, as in the real model
    stored = {"router.weight": torch.randn(4, size), "router.bias": torch.randn(4)}
    unpacked = dict(stored)
    for name, outputs in ("experts.gate_up_proj", 2 * size), ("experts.down_proj", size):
        blocks = torch.randint(0, 256, (4, outputs, size // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 127, blocks.shape[:-1], dtype=torch.uint8)
        bias = {f"{name}_bias": torch.randn(4, outputs)}
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales} | bias
        unpacked |= {name: convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)} | bias
    stored, unpacked = (
        {f"model.layers.0.mlp.{name}": to_numpy(tensor) for name, tensor in tensors.items()}
        for tensors in (stored, unpacked)
    )
    config = tiny.CONFIG | {"model_type": "gpt_oss", "hidden_size": size, "moe_intermediate_size": size}
    block = load(tmp_path / "stored", stored, config, {"quant_method": "mxfp4"})
    assert_same_block(block, load(tmp_path / "unpacked", unpacked, config), FP4)
