"""Times `load_moe_block` from the page cache for bfloat16 and each 4-bit form, and measures its peak memory.

python -m benchmarks.load_time [--shapes 8,4096,2048 512,1024,512] [--forms gptq awq] [--stacked]

A shape is the experts, H and I. Linux only, for the peak.
"""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import tpu_moe

Tensors = dict[str, tuple[str, np.ndarray]]  # safetensors' dtype, and an array of as many bytes an element
RNG = np.random.default_rng(0)


def filled(dtype: str, *shape: int) -> tuple[str, np.ndarray]:
    """Speed does not depend on the values. These bytes are ordinary numbers in every float type."""
    size = {"I32": 4, "F32": 4, "BF16": 2, "F16": 2}.get(dtype, 1)
    return dtype, np.full((*shape, size), 0x38, np.uint8).view(f"u{size}")[..., 0]


def gptq(outputs: int, inputs: int, order: Callable[[Any], Any] = np.asarray) -> Tensors:
    return {
        "qweight": filled("I32", inputs // 8, outputs),
        "qzeros": ("I32", np.full((inputs // 128, outputs // 8), 0x77777777, np.int32)),
        "scales": filled("F16", inputs // 128, outputs),
        "g_idx": ("I32", order(np.arange(inputs, dtype=np.int32) // 128)),
    }


def awq(outputs: int, inputs: int) -> Tensors:
    return {
        "qweight": filled("I32", inputs, outputs // 8),
        "qzeros": filled("I32", inputs // 128, outputs // 8),
        "scales": filled("F16", inputs // 128, outputs),
    }


def packed_int4(outputs: int, inputs: int) -> Tensors:
    return {
        "weight_packed": filled("I32", outputs, inputs // 8),
        "weight_scale": filled("BF16", outputs, inputs // 32),
        "weight_shape": ("I32", np.array([outputs, inputs], np.int32)),
    }


def int4_in_bytes(outputs: int, inputs: int) -> Tensors:
    return {
        "weight": ("I8", np.ones((outputs, inputs), np.int8)),
        "weight_scale": filled("BF16", outputs, inputs // 128),
    }


def fp4(codes: str, dtype: str, group: int, global_scale: str | None = None) -> Callable[[int, int], Tensors]:
    return lambda outputs, inputs: {
        codes: filled(dtype, outputs, inputs // 2),
        "weight_scale": filled("U8" if global_scale is None else "F8_E4M3", outputs, inputs // group),
        **({} if global_scale is None else {global_scale: filled("F32", 1)}),
    }


def mxfp4_blocks(outputs: int, inputs: int) -> Tensors:
    return {"blocks": filled("U8", outputs, inputs // 32, 16), "scales": filled("U8", outputs, inputs // 32)}


def compressed(format: str, **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group"} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


class Form(NamedTuple):
    tensors: Callable[[int, int], Tensors]
    settings: dict[str, Any] | None


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FORMS = {
    "bfloat16": Form(lambda *shape: {"weight": filled("BF16", *shape)}, None),
    "gptq": Form(gptq, GPTQ),
    "gptq-act-order": Form(lambda o, i: gptq(o, i, RNG.permutation), GPTQ | {"desc_act": True, "sym": False}),
    "awq": Form(awq, GPTQ | {"quant_method": "awq"}),
    "ct-int4": Form(packed_int4, compressed("pack-quantized", group_size=32)),
    "ct-int4-bytes": Form(int4_in_bytes, compressed("int-quantized", group_size=128)),
    "ct-mxfp4": Form(
        fp4("weight_packed", "U8", 32), compressed("mxfp4-pack-quantized", type="float", group_size=32)
    ),
    "ct-nvfp4": Form(
        fp4("weight_packed", "U8", 16, "weight_global_scale"),
        compressed("nvfp4-pack-quantized", type="float", group_size=16, strategy="tensor_group"),
    ),
    "modelopt-nvfp4": Form(
        fp4("weight", "U8", 16, "weight_scale_2"), {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    ),
    "deepseek-fp4": Form(fp4("weight", "I8", 32), {"quant_method": "fp8", "expert_dtype": "fp4"}),
    "gpt-oss-mxfp4": Form(mxfp4_blocks, {"quant_method": "mxfp4"}),
}


def write_layer(folder: Path, form: Form, experts: int, hidden: int, width: int, is_stacked: bool) -> int:
    """A Qwen3 layer. Returns the size of its tensors."""
    modules = {"gate": {"weight": filled("BF16", experts, hidden)}}
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    if is_stacked:
        shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
    for projection, shape in shapes.items():
        parts = form.tensors(*shape)
        if is_stacked:
            stacks = {part: (t, np.broadcast_to(a, (experts, *a.shape))) for part, (t, a) in parts.items()}
            modules[f"experts.{projection}"] = stacks
        else:
            modules |= {f"experts.{expert}.{projection}": parts for expert in range(experts)}

    header, arrays, end = {}, [], 0
    for module, parts in modules.items():
        for part, (dtype, array) in parts.items():
            span = [end, end := end + array.nbytes]
            entry = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
            header[f"model.layers.0.mlp.{module}.{part}"] = entry
            arrays.append(array)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.tobytes() for array in arrays)
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": experts}
    config = {"model_type": "qwen3_moe", "num_experts_per_tok": 2, "quantization_config": form.settings}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return end


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def measure(small: Path, large: Path, repeats: int) -> tuple[float, float, float, int]:
    """The first load's seconds, the least seconds and CPU seconds, and the first load's peak in bytes."""
    tpu_moe.load_moe_block(small, 0)  # starts the runtime and the compiler
    before, peak, wall, cpu = resident("VmRSS"), 0, [], []
    for _ in range(repeats):
        start = time.perf_counter(), time.process_time()
        block = jax.block_until_ready(tpu_moe.load_moe_block(large, 0))
        wall.append(time.perf_counter() - start[0])
        cpu.append(time.process_time() - start[1])
        peak = peak or resident("VmHWM") - before
        del block
    return wall[0], min(wall), min(cpu), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["8,4096,2048", "512,1024,512"])
    parser.add_argument("--forms", nargs="+", choices=list(FORMS)[1:], default=list(FORMS)[1:])
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument(
        "--stacked", action="store_true", help="all experts in one tensor, gate and up joined"
    )
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    print(f"JAX {jax.__version__}. Rates are in MB of the file a second; shares are of bfloat16's rate.")
    titles = "experts", "MB", "first", "best", "share", "by CPU time", "share", "peak / MB"
    print(f"{'form':<16}" + "".join(f"{title:>12}" for title in titles))
    for experts, hidden, width in (map(int, shape.split(",")) for shape in args.shapes):
        baseline = None
        for name in "bfloat16", *args.forms:
            # A process for each, since a peak cannot be taken back.
            with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, get_context("spawn")) as pool:
                (small := Path(root, "small")).mkdir()
                write_layer(small, FORMS[name], 2, 128, 128, args.stacked)
                size = write_layer(Path(root), FORMS[name], experts, hidden, width, args.stacked)
                *seconds, peak = pool.submit(measure, small, Path(root), args.repeats).result()
            first, best, by_cpu = (size / 1e6 / each for each in seconds)
            baseline = baseline or (best, by_cpu)
            print(
                f"{name:<16}{experts:>12}{size / 1e6:>12.0f}{first:>12.0f}{best:>12.0f}"
                f"{best / baseline[0]:>12.2f}{by_cpu:>12.0f}{by_cpu / baseline[1]:>12.2f}"
                f"{peak / size:>12.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
