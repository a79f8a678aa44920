"""Tiny checkpoints, written with no help from the loader."""

import functools
import json

import jax.numpy as jnp
import numpy as np

import tpu_moe

H, I, E, K = 64, 32, 4, 2  # noqa: E741
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": H,
    "intermediate_size": 96,
    "moe_intermediate_size": I,
    "num_experts": E,
    "num_experts_per_tok": K,
    "norm_topk_prob": True,
}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
DTYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
DTYPE_NAMES |= {"int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8", "float8_e8m0fnu": "F8_E8M0"}
INDEX = "model.safetensors.index.json"


def write_tensors(path, tensors):
    header, offset = {}, 0
    for name, array in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.tobytes() for array in tensors.values())


def save(folder, tensors, config=CONFIG, *, shard_of=None):
    """One file, or with `shard_of(name)` the shards that it names and their index."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    file_of = {name: f"{shard_of(name) if shard_of else 'model'}.safetensors" for name in tensors}
    for file in set(file_of.values()):
        write_tensors(folder / file, {name: a for name, a in tensors.items() if file_of[name] == file})
    if shard_of:
        (folder / INDEX).write_text(json.dumps({"weight_map": file_of}))
    return folder


def floats(rng, outputs, inputs):
    return {"weight": (rng.standard_normal((outputs, inputs)) / inputs**0.5).astype(np.float32)}


def layer(number=0, linear=floats, *, hidden=H, intermediate=I, experts=E, shared=None, shared_linear=None):
    """The tensors of a Qwen-like block. `linear(rng, outputs, inputs)` gives those of one projection."""
    rng = np.random.default_rng(number)
    modules = {"gate": floats(rng, experts, hidden)}
    mlps = [(f"experts.{e}", intermediate, linear) for e in range(experts)]
    if shared:
        mlps.append(("shared_expert", shared, shared_linear or linear))
        modules["shared_expert_gate"] = floats(rng, 1, hidden)
    for name, width, make in mlps:
        for projection, shape in zip(PROJECTIONS, [(width, hidden)] * 2 + [(hidden, width)], strict=True):
            modules[f"{name}.{projection}"] = make(rng, *shape)
    return {
        f"model.layers.{number}.mlp.{module}.{part}": array
        for module, parts in modules.items()
        for part, array in parts.items()
    }


def with_shared(width, config=CONFIG):
    return config | {"model_type": "qwen3_next", "shared_expert_intermediate_size": width}


def fp8_blocks(rng, outputs, inputs, block=16):
    return {
        "weight": rng.standard_normal((outputs, inputs), np.float32).astype(jnp.float8_e4m3fn),
        "weight_scale_inv": rng.uniform(0.05, 0.2, (-(-outputs // block), -(-inputs // block))).astype("f4"),
    }


def gptq(rng, outputs, inputs, group=16, act_order=False):
    """Symmetric, in 4 bits."""
    groups = np.arange(inputs, dtype=np.int32) // group
    return {
        "qweight": rng.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32),
        "qzeros": np.full((inputs // group, outputs // 8), 0x77777777, np.int32),
        "scales": rng.uniform(0.01, 0.05, (inputs // group, outputs)).astype(np.float16),
        "g_idx": rng.permutation(groups) if act_order else groups,
    }


def mxfp4(rng, outputs, inputs):
    return {
        "weight_packed": rng.integers(0, 256, (outputs, inputs // 2), np.uint8),
        "weight_scale": rng.integers(121, 125, (outputs, -(-inputs // 32)), np.uint8),
    }


def packed_int4(rng, outputs, inputs, group=16):
    """compressed-tensors' symmetric form, and the floats that it stands for."""
    values = rng.integers(-8, 8, (outputs, inputs))
    scale = rng.uniform(0.01, 0.05, (outputs, -(-inputs // group))).astype(np.float32)
    words = ((values + 8).reshape(outputs, -1, 8) << 4 * np.arange(8)).sum(-1).astype(np.uint32)
    parts = {
        "weight_packed": words.view(np.int32),
        "weight_scale": scale,
        "weight_shape": np.array(values.shape),
    }
    return parts, values.astype(np.float32) * scale[:, np.arange(inputs) // group]


def int4_group(size, *targets, **weights):
    return {"targets": targets, "weights": {"num_bits": 4, "strategy": "group", "group_size": size} | weights}


def compressed(*groups, **settings):
    groups = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


def stacked(tensors, number=0):
    """The same layer, with gate and up in one tensor for all experts, and down in another."""
    experts = f"model.layers.{number}.mlp.experts"
    result = {name: array for name, array in tensors.items() if not name.startswith(experts)}
    for part, suffix in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
        if f"{experts}.0.up_proj.{part}" in tensors:
            gate, up, down = (
                np.stack([tensors[f"{experts}.{e}.{projection}.{part}"] for e in range(E)])
                for projection in PROJECTIONS
            )
            result[f"{experts}.gate_up_proj{suffix}"] = np.concatenate([gate, up], axis=1)
            result[f"{experts}.down_proj{suffix}"] = down
    return result


def renamed(tensors, *replacements):
    for old, new in replacements:
        tensors = {name.replace(old, new): array for name, array in tensors.items()}
    return tensors


FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True, "desc_act": False}
MXFP4_SCHEME = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
MXFP4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"0": {"targets": ["Linear"], "weights": MXFP4_SCHEME}},
}
FORMS = {
    "floats": (floats, None),
    "fp8": (fp8_blocks, FP8),
    "act-order": (functools.partial(gptq, act_order=True), GPTQ | {"desc_act": True}),
    "mxfp4": (mxfp4, MXFP4),
}


def tokens(count=9, hidden=H):
    return np.random.default_rng(7).standard_normal((count, hidden)).astype(np.float32)


def expected_output(tensors, x, number=0, top_k=K):
    """The float64 output of a float `layer`."""

    def weight(name):
        return tensors[f"model.layers.{number}.mlp.{name}.weight"].T

    def experts(*names):
        return tpu_moe.Experts(*(np.stack([weight(f"{n}.{p}") for n in names]) for p in PROJECTIONS))

    shared = None
    if any("shared_expert" in name for name in tensors):
        shared = experts("shared_expert"), 1 / (1 + np.exp(-x @ weight("shared_expert_gate")))
    routing = tpu_moe.Routing(*tpu_moe.reference.route(x.astype(np.float64) @ weight("gate"), top_k))
    routed = experts(*(f"experts.{e}" for e in range(E)))
    return tpu_moe.reference.fused_moe_gmm(x, routed, routing, shared=shared)
