"""Each format's size and error on layer 0 of Granite 3.1 1B. Needs torch and transformers.

python -m benchmarks.quantization_error
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

import tpu_moe
from benchmarks import granite_layer
from tpu_moe.reference import relative_error

FP8_ACTIVATIONS = {"activation_dtype": jnp.float8_e4m3fn}

# A label, the arguments of `quantize`, and those of the layer.
FORMATS: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("int8, per channel", {"format": "int8"}, {}),
    ("int8, groups of 128", {"format": "int8", "block_shape": (128, 1)}, {}),
    ("fp8, per tensor", {"format": "fp8", "block_shape": (None, None)}, {}),
    ("fp8, per channel", {"format": "fp8", "block_shape": (None, 1)}, {}),
    ("fp8, 128×128 blocks", {"format": "fp8"}, {}),
    ("fp8, 128×128 blocks, fp8 activations", {"format": "fp8"}, FP8_ACTIVATIONS),
    ("int4, per channel", {"format": "int4", "block_shape": (None, 1)}, {}),
    ("int4, groups of 128", {"format": "int4"}, {}),
    ("int4, groups of 128, zero points", {"format": "int4", "zero_point": True}, {}),
    ("int4, groups of 32", {"format": "int4", "block_shape": (32, 1)}, {}),
    ("int4, groups of 32, zero points", {"format": "int4", "block_shape": (32, 1), "zero_point": True}, {}),
    ("mxfp4", {"format": "mxfp4"}, {}),
    ("nvfp4", {"format": "nvfp4"}, {}),
]


def all_weights(experts: tpu_moe.Experts) -> np.ndarray:
    floats = experts.dequantize(jnp.float32)
    return np.concatenate([np.ravel(weight) for weight in (floats.gate, floats.up, floats.down)])


def main() -> None:
    layer = granite_layer.load()
    released = layer.experts.astype(jnp.bfloat16)
    weights = all_weights(released)
    x, routing = jnp.asarray(layer.x, jnp.bfloat16), tpu_moe.route(layer.x @ layer.router, layer.top_k)

    def report(label: str, experts: tpu_moe.Experts, options: dict[str, Any]) -> None:
        y = tpu_moe.fused_moe_gmm(x, experts, routing, **options)
        size = f"{experts.nbytes / 1e6:.1f} | {8 * experts.nbytes / weights.size:.2f}"
        errors = f"{relative_error(all_weights(experts), weights):.2%} | {relative_error(y, layer.y):.2%}"
        print(f"| {label} | {size} | {errors} |", flush=True)

    print(f"{len(x)} tokens\n")
    print("| Format | MB | Bits a weight | Weight error | Output error |\n|---|--:|--:|--:|--:|")
    report("bfloat16, as released", released, {})
    for label, format, options in FORMATS:
        report(label, released.quantize(**format), options)


if __name__ == "__main__":
    main()
