"""Times a stack of MoE layers under `lax.scan`, and reads from the compiled program whether it copies them.

python -m benchmarks.scan_layers [--model Granite-3.1-1B-A400M] [--layers 8] [--tokens 1 64] [--quantize int4]
"""

import argparse
import functools
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax

import tpu_moe
from tpu_moe import Experts, Routing
from tpu_moe.benchmarking import Workload
from tpu_moe.reference import TOLERANCES, relative_error
from tpu_moe.shapes import LayerShape
from tpu_moe.weights.formats import FORMATS

CONFIGS = Path(__file__).resolve().parents[1] / "configs"


def _step(x: Array, experts: Experts, routing: Routing) -> tuple[Array, None]:
    return x + 0.25 * tpu_moe.fused_moe_gmm(x, experts, routing), None


def unrolled(x: Array, routings: Routing, layers: list[Experts]) -> Array:
    for index, experts in enumerate(layers):
        x, _ = _step(x, experts, Routing(routings.ids[index], routings.weights[index]))
    return x


def scan_in_place(x: Array, routings: Routing, stack: Experts) -> Array:
    steps = jnp.arange(len(routings.ids)), routings
    return lax.scan(lambda x, step: _step(x, stack.layer(step[0]), step[1]), x, steps)[0]


def scan_over_slices(x: Array, routings: Routing, stack: Experts) -> Array:
    return lax.scan(lambda x, step: _step(x, *step), x, (stack, routings))[0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="Granite-3.1-1B-A400M", choices=[p.stem for p in CONFIGS.iterdir()]
    )
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--quantize", choices=list(FORMATS))
    parser.add_argument("--trials", type=int, default=10)
    args = parser.parse_args(argv)

    form = args.quantize or args.dtype
    shape = LayerShape.from_file(CONFIGS / f"{args.model}.json")
    first = jax.jit(Workload(shape, jnp.dtype(args.dtype), args.quantize).random_experts)()
    # Each layer has the same experts in another order, so reading the wrong layer shows.
    layers = [jax.tree.map(functools.partial(jnp.roll, shift=i, axis=0), first) for i in range(args.layers)]
    stack = jax.tree.map(lambda *a: jnp.stack(a), *layers)
    print(f"{args.model}, {args.layers} layers of {layers[0].nbytes / 1e6:.0f} MB, {form}")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, the best of {args.trials} runs")
    print(f"{'tokens':>6}  {'program':18}{'µs a layer':>12}{'workspace, MB':>16}")
    for tokens in args.tokens:
        x = jax.random.normal(jax.random.key(0), (tokens, shape.hidden), args.dtype)
        logits = jax.random.normal(jax.random.key(1), (args.layers, tokens, shape.num_experts))
        routings, expected = tpu_moe.route(logits, shape.top_k), None
        for program, weights in (unrolled, layers), (scan_in_place, stack), (scan_over_slices, stack):
            compiled = jax.jit(program).lower(x, routings, weights).compile()
            run = functools.partial(compiled, x, routings, weights)
            expected = run() if expected is None else expected
            if not relative_error(run(), expected) <= args.layers * TOLERANCES[args.dtype]:
                raise SystemExit(f"{program.__name__} and unrolled give different results")
            seconds = []
            for _ in range(args.trials):
                start = time.perf_counter()
                run().block_until_ready()
                seconds.append(time.perf_counter() - start)
            microseconds = min(seconds) / args.layers * 1e6
            workspace = compiled.memory_analysis().temp_size_in_bytes / 1e6  # type: ignore[union-attr]
            print(f"{tokens:6}  {program.__name__:18}{microseconds:12.1f}{workspace:16.1f}", flush=True)


if __name__ == "__main__":
    main()
