"""Each fault in a checkpoint gives an error that names its cause."""

import functools
import json

import numpy as np
import pytest

import tpu_moe
from tests.checkpoints import tiny

UP = "model.layers.0.mlp.experts.2.up_proj"


def refused(folder, error, message, layer=0):
    with pytest.raises(error, match=message):
        tpu_moe.load_moe_block(folder, layer)


def quantised(settings, **changes):
    return {"quantization_config": settings | changes}


def test_layers_without_experts(tmp_path):
    dense = {"model.layers.0.mlp.gate_proj.weight": np.ones((96, tiny.H), np.float32)}
    tiny.save(tmp_path, dense | tiny.layer(1) | tiny.layer(2) | tiny.layer(3))
    refused(tmp_path, ValueError, "layer 0 .* is a dense layer.*pass one of 1 to 3")
    refused(tmp_path, ValueError, "layer 4 .* does not exist; pass one of 1 to 3", layer=4)
    refused(tmp_path, ValueError, "layer is -1", layer=-1)
    refused(tmp_path, TypeError, "layer is '1'", layer="1")
    refused(tiny.save(tmp_path, dense), ValueError, "no tensor named like model.layers.N.mlp.gate.weight")


ROTATED = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}
CONFIG_FAULTS = [
    ({"model_type": "llama"}, "model_type is 'llama', an unknown family; load one of qwen3_moe"),
    ({"model_type": None}, "unknown family"),
    ({"hidden_size": "64"}, "hidden_size is '64'; write an integer"),
    ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
    ({"norm_topk_prob": "false"}, "norm_topk_prob is 'false'"),
    ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func is 'softmax'"),
    ({"num_experts": 3}, "holds 4 experts, but config.json calls for 3"),
    ({"num_experts": 10**12}, "num_experts is 1000000000000, over the limit of 2147483647"),
    ({"num_experts": 10**9}, "holds 4 experts"),
    ({"moe_intermediate_size": 48}, r"experts.0.gate_proj.weight has shape \(32, 64\).* \(48, 64\)"),
    (tiny.with_shared(48), "lacks the weight of model.layers.0.mlp.shared_expert"),
    (quantised({"quant_method": "bitsandbytes"}), "quant_method is 'bitsandbytes', an unknown quantisation"),
    (quantised(tiny.GPTQ, bits=3), "bits 3, an unknown quantisation"),
    (quantised(tiny.GPTQ, checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
    (quantised({"quant_method": "awq", "version": "GEMV"}), "version 'GEMV'"),
    (quantised({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "quant_algo 'W4A8_AWQ'"),
    (quantised({"quant_method": "compressed-tensors", "transform_config": ROTATED}), "rotates activations"),
]


@pytest.mark.parametrize(("changes", "message"), CONFIG_FAULTS)
def test_config_faults(tmp_path, changes, message):
    refused(tiny.save(tmp_path, tiny.layer(), tiny.CONFIG | changes), ValueError, message)


TENSOR_FAULTS = [
    (f"{UP}.weight", np.ones((tiny.H, tiny.I), np.float32), rf"{UP}.weight has shape \(64, 32\)"),
    (f"{UP}.weight", None, f"lacks the weight of {UP}"),
    (f"{UP}.weight", np.ones((tiny.I, tiny.H), np.float16), f"{UP} differs from .* in dtype"),
    (f"{UP}.weight", np.ones((tiny.I, tiny.H), np.int8), "config.json has no quantization_config"),
    (f"{UP}.pre_quant_scale", np.ones(tiny.H, np.float32), "pre_quant_scale belongs to an unknown quant"),
    ("model.layers.0.mlp.gate.weight", None, "lacks the weight of model.layers.0.mlp.gate"),
    ("model.layers.0.mlp.shared_expert.up_proj.weight", np.ones(1, np.float32), "shared_expert.* no place"),
]


@pytest.mark.parametrize(("name", "array", "message"), TENSOR_FAULTS)
def test_tensor_faults(tmp_path, name, array, message):
    tensors = {key: value for key, value in (tiny.layer() | {name: array}).items() if value is not None}
    refused(tiny.save(tmp_path, tensors), ValueError, message)


QUANTISATION_FAULTS = [
    (tiny.fp8_blocks, quantised(tiny.FP8, weight_block_size=[32, 32]), "weight_scale_inv has shape"),
    (tiny.fp8_blocks, quantised(tiny.GPTQ), "lacks the qweight .* it has weight, weight_scale_inv"),
    (functools.partial(tiny.gptq, act_order=True), quantised(tiny.GPTQ), "set desc_act to true"),
    (tiny.gptq, quantised(tiny.GPTQ, checkpoint_format="gptq_v2"), "qzeros is not symmetric"),
    (tiny.gptq, quantised(tiny.GPTQ, bits=8), "qweight has shape"),
]


@pytest.mark.parametrize(("linear", "changes", "message"), QUANTISATION_FAULTS)
def test_weights_that_belie_their_quantisation(tmp_path, linear, changes, message):
    refused(tiny.save(tmp_path, tiny.layer(linear=linear), tiny.CONFIG | changes), ValueError, message)


@pytest.fixture
def sharded(tmp_path):
    return tiny.save(tmp_path / "model", tiny.layer(), shard_of=lambda name: "b" if UP in name else "a")


def point_index(folder, file):
    index = json.loads((folder / tiny.INDEX).read_text())
    index["weight_map"][f"{UP}.weight"] = file
    (folder / tiny.INDEX).write_text(json.dumps(index))


def test_a_missing_shard(sharded):
    (sharded / "b.safetensors").unlink()
    refused(sharded, FileNotFoundError, "has no b.safetensors; .* lists it")


@pytest.mark.parametrize("length", [0, 5, 40, -1])
def test_a_cut_off_shard(sharded, length):
    shard = sharded / "b.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    refused(sharded, ValueError, "b.safetensors is cut off")


def test_an_index_that_is_wrong(sharded):
    point_index(sharded, "a.safetensors")
    refused(sharded, ValueError, f"puts {UP}.weight in a.safetensors, which lacks it")
    (sharded / tiny.INDEX).write_text("{")
    refused(sharded, ValueError, "holds no weight_map")


@pytest.mark.parametrize(
    "file", ["../b.safetensors", "x/../../b.safetensors", r"..\b.safetensors", "absolute"]
)
def test_an_index_that_points_outside_its_folder(sharded, file):
    outside = (sharded / "b.safetensors").rename(sharded.parent / "b.safetensors")
    point_index(sharded, str(outside) if file == "absolute" else file)
    refused(sharded, ValueError, "outside its folder")


def test_pickled_weights_are_never_opened(sharded):
    (sharded / "pytorch_model.bin").touch()
    point_index(sharded, "pytorch_model.bin")
    refused(sharded, ValueError, "only .safetensors files are opened")
    (sharded / tiny.INDEX).unlink()
    refused(sharded, FileNotFoundError, "Pickled weights .* are never opened")


def test_sources_that_are_no_model(tmp_path):
    refused(tmp_path, FileNotFoundError, "has no config.json")
    refused(tmp_path / "absent", FileNotFoundError, "absent is not a folder")
    refused(None, TypeError, "folder_or_repo_id is None")
    (tmp_path / "config.json").write_text("{")
    refused(str(tmp_path / "config.json"), FileNotFoundError, "pass the one that holds config.json")
    refused(tmp_path, ValueError, "config.json is not JSON")
