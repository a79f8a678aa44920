"""A load needs at most twice the layer's size. On a CPU that includes the loaded block itself."""

import functools
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from tests.checkpoints import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

PROGRAM = """
import gc, pathlib, re, sys
small, large, *sys.path[:0] = sys.argv[1:]
import jax, tpu_moe

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

jax.config.update("jax_platforms", "cpu")
# This starts the runtime and the compiler. It is kept, so that the next load cannot reuse its memory.
first = tpu_moe.load_moe_block(small, 0)
gc.collect()
before = resident("VmRSS")
jax.block_until_ready(tpu_moe.load_moe_block(large, 0))
print(resident("VmHWM") - before)
"""


def bfloat16(rng, outputs, inputs):
    return {"weight": np.ones((outputs, inputs), jnp.bfloat16)}


FORMS = {
    "bfloat16": (bfloat16, None, 32),
    "int4": (functools.partial(tiny.gptq, group=128), tiny.GPTQ | {"group_size": 128}, 128),
    "act-order": (
        functools.partial(tiny.gptq, group=128, act_order=True),
        tiny.GPTQ | {"group_size": 128, "desc_act": True},
        128,
    ),
}


@pytest.mark.parametrize(
    "form", ["bfloat16", *(pytest.param(form, marks=pytest.mark.slow) for form in ("int4", "act-order"))]
)
def test_peak_memory(tmp_path, form):
    linear, settings, count = FORMS[form]
    for folder, experts in ("small", 7), ("large", count):
        tensors = tiny.layer(linear=linear, hidden=1024, intermediate=640, experts=experts)
        sizes = {"hidden_size": 1024, "moe_intermediate_size": 640, "num_experts": experts}
        tiny.save(tmp_path / folder, tensors, tiny.CONFIG | sizes | {"quantization_config": settings})
    command = [sys.executable, "-c", PROGRAM, tmp_path / "small", tmp_path / "large", *sys.path]
    peak = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    ratio = peak / sum(array.nbytes for array in tensors.values())
    print(f"{form}: {ratio:.2f} times the layer's size")
    assert 0.9 < ratio <= 2
