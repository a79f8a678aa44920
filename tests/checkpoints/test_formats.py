"""Each quantised form against its unpacking by transformers, compressed-tensors, AutoRound or ModelOpt.

A writer returns one projection's tensors, and the `[outputs, inputs]` floats that the library makes of them.
"""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.checkpoints import tiny
from tpu_moe.reference import relative_error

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


def transformers_fp8(weight, block=(64, 128)):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values = (100 * weight / weight.std()).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = () if block is None else (weight.shape[0] // block[0], weight.shape[1] // block[1])
    scale = (torch.rand(grid) + 0.5) / 1000
    floats = Fp8Dequantize(None)._dequantize_one(values, scale, torch.float32)
    return {"weight": values, "weight_scale_inv": scale}, floats


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    import torch
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    outputs, inputs = weight.shape
    library = qlinear_torch_zp if checkpoint_format == "gptq" else qlinear_torch
    module = library.QuantLinear(bits, group_size, inputs, outputs, bias=False, g_idx=True)
    module.qweight = random_words(*module.qweight.shape)
    module.scales = ((torch.rand(module.scales.shape) + 0.5) / 2 ** (bits + 2)).half().float()
    if sym:
        module.qzeros.fill_({4: 0x77777777, 8: 0x7F7F7F7F}[bits])
    else:
        module.qzeros = random_words(*module.qzeros.shape) & ~0x22222222  # no field is all ones
    if desc_act:
        module.g_idx = module.g_idx[torch.randperm(inputs)]
    return module.state_dict() | {"scales": module.scales.half()}, module(torch.eye(inputs)).T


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


def model_optimizer_fp8(weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(weight)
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


FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
FLOAT8 = {"num_bits": 8, "type": "float"}
FORMS = {
    "fp8-blocks": (transformers_fp8, tiny.FP8 | {"weight_block_size": [64, 128]}, FP8),
    "fp8-tensor": (functools.partial(transformers_fp8, block=None), {"quant_method": "fp8"}, FP8),
    "gptq-4": gptq_form("int4"),
    "gptq-8": gptq_form("int8", bits=8),
    "gptq-channel": gptq_form("int4", group_size=-1, desc_act=True),
    "gptq-act-order": gptq_form("int4", desc_act=True),
    "gptq-asymmetric": gptq_form("uint4", sym=False, desc_act=True),
    "gptq-v2": gptq_form("uint4", sym=False, checkpoint_format="gptq_v2"),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, "uint4"),
    "ct-int4": compressed_form("pack-quantized", "int4", group_size=32),
    "ct-int4-asymmetric": compressed_form("pack-quantized", "uint4", group_size=64, symmetric=False),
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
    "modelopt-nvfp4": (model_optimizer_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, FP4),
    "modelopt-fp8": (model_optimizer_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}, FP8),
}
FORMS["fbgemm-fp8"] = FORMS["ct-fp8-channel"][0], {"quant_method": "fbgemm_fp8"}, FP8


def both_layers(write, hidden=H):
    """A layer's tensors, and the same layer as the library unpacks it."""
    import torch

    torch.manual_seed(0)
    unpacked = []

    def linear(rng, outputs, inputs):
        parts, floats = write(torch.randn(outputs, inputs) / inputs**0.5)
        unpacked.append({"weight": to_numpy(floats)})
        return {part: to_numpy(tensor) for part, tensor in parts.items()}

    layer = functools.partial(tiny.layer, hidden=hidden, intermediate=I, shared=I)
    return layer(0, linear), layer(0, lambda *_: unpacked.pop(0))


def assert_same_block(block, floats, dtype):
    for name in "gate", "up", "down":
        weight = getattr(block.experts, name)
        assert weight.values.dtype == jnp.dtype(dtype)
        np.testing.assert_allclose(weight.dequantize(), getattr(floats.experts, name), rtol=2e-7)
    x = tiny.tokens(hidden=len(block.router))
    assert relative_error(block(x), floats(x)) < 1e-5


def load(folder, tensors, config, settings=None):
    return tpu_moe.load_moe_block(tiny.save(folder, tensors, config | {"quantization_config": settings}), 0)


@pytest.mark.parametrize("form", FORMS)
def test_form(tmp_path, form):
    write, settings, dtype = FORMS[form]
    hidden = I if form.startswith("gptq") else H  # with g_idx, AutoRound drops outputs past the inputs' count
    stored, unpacked = both_layers(write, hidden)
    config = CONFIG | {"hidden_size": hidden}
    block = load(tmp_path / "stored", stored, config, settings)
    assert_same_block(block, load(tmp_path / "unpacked", unpacked, config), dtype)
    x = tiny.tokens(hidden=hidden)
    assert relative_error(block(x), tiny.expected_output(unpacked, x)) < 1e-5


def test_model_optimizer_settings_in_their_own_file(tmp_path):
    stored, unpacked = both_layers(model_optimizer_nvfp4)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_same_block(load(tmp_path, stored, CONFIG), load(tmp_path / "unpacked", unpacked, CONFIG), FP4)


def test_stacked_fp8(tmp_path):
    stored, unpacked = both_layers(transformers_fp8)
    block = load(tmp_path / "stored", tiny.stacked(stored), CONFIG, FORMS["fp8-blocks"][1])
    assert_same_block(block, load(tmp_path / "unpacked", unpacked, CONFIG), FP8)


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
