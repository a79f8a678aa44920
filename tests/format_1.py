"""Small experts in each form that stored format 1 has. Version 0.1.0 wrote `format_1.npz` from them:

python -m tests.format_1      # in a checkout of that version, with this file and Orbax
"""

import contextlib
import json
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import tpu_moe
from tests.inputs import random_experts
from tpu_moe import Experts, Quantized


def floats(hidden=24, intermediate=16, **options):
    return random_experts(
        np.random.default_rng(0), 2, hidden, intermediate, "bfloat16", biases=True, **options
    )


def fused(hidden=24, intermediate=16):
    experts = floats(hidden, intermediate)
    w1, bias = (
        jnp.concatenate([experts.gate, experts.up], -1),
        jnp.hstack([experts.gate_bias, experts.up_bias]),
    )
    return Experts.from_fused(w1, experts.down, w1_bias=bias)


def fused_int8():
    experts = floats(24, 128, gated=False).quantize("int8", (8, 1))
    scale = experts.up.scale.astype(jnp.float16)
    w1 = Quantized(
        jnp.concatenate([experts.up.values, -experts.up.values], -1), jnp.tile(scale, 2), block_shape=(8, 1)
    )
    return Experts.from_fused(w1, experts.down)


def act_order():
    def shuffled(matrix):
        groups = np.random.default_rng(1).permutation(matrix.shape[1]) // 8
        return Quantized(matrix.values, matrix.scale, block_shape=(8, 1), group_index=groups)

    experts = floats().quantize("int4", (8, 1))
    return Experts(*map(shuffled, (experts.gate, experts.up, experts.down)))


def packed_for(backend, experts):
    with ON_THE_DEVICE[backend]():
        return experts.pack(backend)


def placed(experts):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:6], (2, 3)), ("e", "t"))
    return tpu_moe.place(experts, tpu_moe.Parallel(mesh, expert_axis="e", tensor_axis="t"))


ON_THE_DEVICE = {"hopper": contextlib.nullcontext, "tpu": lambda: tpu_moe.simulate("v7x")}
CASES = {
    "floats": floats,
    "fused": fused,
    "ungated stack": lambda: jax.tree.map(lambda a: jnp.stack([a, -a]), floats(gated=False)),
    "fp8": lambda: floats().quantize("fp8", (16, 8)),
    "act-order": lambda: act_order().pack(),
    "placed int8": lambda: placed(floats().quantize("int8", (8, 1))),
    "hopper int4": lambda: packed_for("hopper", floats(136).quantize("int4")),
    "hopper int4 zero points": lambda: packed_for(
        "hopper", floats().quantize("int4", (8, 1), zero_point=True)
    ),
    "hopper fp8": lambda: packed_for("hopper", floats(136).quantize("fp8")),
    "hopper nvfp4": lambda: packed_for("hopper", floats().quantize("nvfp4")),
    "hopper fused floats": lambda: packed_for("hopper", fused(20)),
    "tpu mxfp4": lambda: packed_for("tpu", floats(40).quantize("mxfp4")),
    "tpu split blocks": lambda: packed_for("tpu", floats().quantize("int8", (12, 4))),
    "tpu fused int8": lambda: packed_for("tpu", fused_int8()),
}


def main():
    import orbax.checkpoint as ocp

    from tpu_moe_kernels import hopper

    ON_THE_DEVICE["hopper"] = hopper.interpret  # that version packs only where the kernels can run
    jax.config.update("jax_num_cpu_devices", 8)
    entries = {}

    def entry(array):
        key, array = str(len(entries)), np.asarray(array)
        entries[key] = array.view(f"u{array.itemsize}")
        return {"array": key, "dtype": array.dtype.name}

    for name, build in CASES.items():
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/saved", {"step": jnp.int32(7), "layers": [build()]})
            checkpointer.wait_until_finished()
            entries[name] = json.dumps(checkpointer.restore(f"{folder}/saved"), default=entry)
    np.savez_compressed("tests/format_1.npz", **entries)


if __name__ == "__main__":
    main()
