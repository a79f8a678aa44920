"""The XLA layer against the same layer on `jax.lax.ragged_dot`, on the CPU, in float32.

python -m benchmarks.cpu_layer [--model Granite-3.1-1B-A400M] [--tokens 1 16 256]
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import tpu_moe
from tpu_moe.reference import TOLERANCES, relative_error
from tpu_moe.shapes import LayerShape

CONFIGS = Path(__file__).parents[1] / "configs"


def ragged_dot_layer(x: Array, experts: tpu_moe.Experts, routing: tpu_moe.Routing) -> Array:
    order = jnp.argsort(routing.ids.ravel())
    sizes = routing.token_counts(experts.num_experts)
    rows = x[order // routing.ids.shape[1]]
    hidden = jax.nn.silu(lax.ragged_dot(rows, experts.gate, sizes)) * lax.ragged_dot(rows, experts.up, sizes)
    out = lax.ragged_dot(hidden, experts.down, sizes)[jnp.argsort(order)]
    return jnp.einsum("tk,tkh->th", routing.weights, out.reshape(*routing.ids.shape, -1))


def fastest_run(function: Callable[..., Array], arguments: tuple[Any, ...], runs: int) -> tuple[Array, float]:
    """The result, and the shortest time in milliseconds."""
    compiled, times = jax.jit(function).lower(*arguments).compile(), []
    for _ in range(runs):
        start = time.perf_counter()
        result = compiled(*arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return result, 1e3 * min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="Granite-3.1-1B-A400M", choices=sorted(p.stem for p in CONFIGS.glob("*.json"))
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    shape, rng = LayerShape.from_file(CONFIGS / f"{args.model}.json"), np.random.default_rng(0)

    def normal(*size: int, scale: float = 1.0) -> Array:
        return jnp.asarray(scale * rng.standard_normal(size, np.float32))

    count, hidden, intermediate = shape.num_experts, shape.hidden, shape.intermediate
    gate, up = (normal(count, hidden, intermediate, scale=hidden**-0.5) for _ in range(2))
    experts = tpu_moe.Experts(gate, up, normal(count, intermediate, hidden, scale=intermediate**-0.5))

    print(f"{args.model}, {os.cpu_count()} cores, JAX {jax.__version__}, fastest of {args.runs} runs\n")
    print("| Tokens | tpu_moe, ms | ragged_dot, ms | Speed-up |\n|--:|--:|--:|--:|")
    for tokens in args.tokens:
        arguments = normal(tokens, hidden), experts, tpu_moe.route(normal(tokens, count), shape.top_k)
        y, ours = fastest_run(tpu_moe.fused_moe_gmm, arguments, args.runs)
        expected, theirs = fastest_run(ragged_dot_layer, arguments, args.runs)
        if (error := relative_error(y, expected)) > TOLERANCES["float32"]:
            raise SystemExit(f"The two layers differ by {error:.1e} at {tokens} tokens.")
        print(f"| {tokens} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
