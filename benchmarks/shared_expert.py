"""Times a shared expert in matmuls of its own, and appended to the routed experts.

python -m benchmarks.shared_expert configs/Qwen3.5-35B-A3B.json [--tokens 1 64 512]
"""

import argparse

import jax
from jax import Array

import tpu_moe
from tpu_moe import Experts
from tpu_moe.benchmarking import Chain
from tpu_moe.cli import workload
from tpu_moe.reference import relative_error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    workload.add_arguments(parser)
    parser.add_argument("--tokens", type=workload.token_count, nargs="+", default=[1, 64, 512])
    args = parser.parse_args()
    layer = workload.from_arguments(args)
    options = {"activation_dtype": layer.activation_dtype}

    def separate(x: Array, routed: Experts, shared: Experts, logits: Array) -> Array:
        routing = tpu_moe.route(logits, layer.shape.top_k)
        return tpu_moe.fused_moe_gmm(x, routed, routing, shared=shared, **options)

    def appended(x: Array, experts: Experts, logits: Array) -> Array:
        routing = tpu_moe.route(logits, layer.shape.top_k).with_shared(layer.local_experts)
        return tpu_moe.fused_moe_gmm(x, experts, routing, **options)

    routed = jax.jit(layer.random_experts)()
    shared = jax.tree.map(lambda a: a[:1], routed)
    programs = (separate, (routed, shared)), (appended, (routed.append(shared),))
    print(f"{workload.describe(layer)}; {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"{'tokens':>6}{'separate, us':>15}{'appended, us':>15}")
    for tokens in args.tokens:
        x, logits = layer.random_inputs(tokens)
        (apart, expected), (together, y) = (
            Chain(function, (x, *weights), logits).measure((x, *weights), logits)
            for function, weights in programs
        )
        if not relative_error(y, expected) <= 2 * layer.tolerance:
            raise SystemExit(f"at {tokens} tokens the two results differ")
        print(f"{tokens:6}{1e6 * apart:15.1f}{1e6 * together:15.1f}", flush=True)


if __name__ == "__main__":
    main()
