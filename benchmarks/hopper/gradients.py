"""Times the layer's forward and backward passes together on a Hopper GPU, in bfloat16.

    python -m benchmarks.hopper.gradients [--tokamax] [--json FILE]

The gradients are those of x, the three weights and the router logits. The rate counts 18·T·K·H·I operations.
Memory is the compiled program's workspace, beyond its arguments and results.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import tpu_moe
from benchmarks.hopper.cases import CONFIGS, for_each_series, gpu_to_itself, results_file, save
from tpu_moe.benchmarking import Chain, Workload
from tpu_moe.shapes import LayerShape

CASES = {
    "Qwen3-30B-A3B": (LayerShape.from_file(CONFIGS / "Qwen3-30B-A3B.json"), 8192),
    "H 4096, I 1024, E 64, K 4": (LayerShape(4096, 1024, 64, 4), 32768),
    "Mixtral-8x7B": (LayerShape.from_file(CONFIGS / "Mixtral-8x7B.json"), 8192),
    "OLMoE-1B-7B": (LayerShape.from_file(CONFIGS / "OLMoE-1B-7B.json"), 16384),
}


def tokamax_layer(top_k: int) -> Callable[..., Array]:
    """tokamax's grouped matmul between XLA's sort and gathers."""
    import tokamax

    def layer(x: Array, experts: tpu_moe.Experts, logits: Array) -> Array:
        routing = tpu_moe.route(logits, top_k, backend="xla")
        order = jnp.argsort(routing.ids.ravel())
        sizes = jnp.bincount(routing.ids.ravel(), length=experts.num_experts)
        rows = x[order // top_k]
        hidden = jax.nn.silu(tokamax.ragged_dot(rows, experts.gate, sizes)) * tokamax.ragged_dot(
            rows, experts.up, sizes
        )
        out = tokamax.ragged_dot(hidden, experts.down, sizes)[jnp.argsort(order)]
        return (out.reshape(len(x), top_k, -1) * routing.weights[:, :, None]).sum(axis=1).astype(x.dtype)

    return layer


def measure(case: tuple[str, str]) -> list[dict[str, Any]]:
    name, library = case
    shape, tokens = CASES[name]
    workload = Workload(shape)
    layer = workload.layer if library == "tpu_moe" else tokamax_layer(shape.top_k)

    def step(x: Array, experts: tpu_moe.Experts, logits: Array) -> Any:
        y, backward = jax.vjp(layer, x, experts, logits)
        return y, backward(y)

    make_experts = jax.jit(workload.random_experts).lower().compile()
    x, logits = workload.random_inputs(tokens)
    chain = Chain(step, (x, make_experts.out_info), logits[:1])
    with gpu_to_itself():
        seconds, (_, gradients) = chain.measure((x, make_experts()), logits[:1])
        norms = [float(jnp.linalg.norm(g.astype(jnp.float32))) for g in jax.tree.leaves(gradients)]
    work = 18 * tokens * shape.top_k * shape.hidden * shape.intermediate
    figures = {
        "ms": round(1e3 * seconds, 2),
        "tflops": round(work / seconds / 1e12),
        "mib": chain.workspace_bytes >> 20,
    }
    return [
        {"case": name, "tokens": tokens, "library": library, "norms": [float(f"{n:.4g}") for n in norms]}
        | figures
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokamax", action="store_true", help="time tokamax too")
    parser.add_argument("--json", type=results_file, help="also write the results here")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    results, libraries = [], ["tpu_moe", "tokamax"] if args.tokamax else ["tpu_moe"]
    for result in for_each_series(measure, [(name, library) for name in CASES for library in libraries]):
        print(
            "{case:28}{tokens:6} {library:8}{ms:8} ms{tflops:5} TFLOP/s{mib:7} MiB, norms {norms}".format(
                **result
            ),
            flush=True,
        )
        results.append(result)
    save(args.json, results, ["jax", *libraries[1:]])


if __name__ == "__main__":
    main()
