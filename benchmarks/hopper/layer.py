"""Times the layer on a Hopper GPU, from router logits to output, and checks each case against the reference.

    python -m benchmarks.hopper.layer [--wide] [--weights bf16 ...] [--json FILE]

`sglang.py` times SGLang on the card at hand.
"""

import argparse
import os
import time
from typing import Any

import jax
import numpy as np

from benchmarks.hopper.cases import (
    MAIN,
    WEIGHTS,
    WIDE,
    Series,
    for_each_series,
    gpu_to_itself,
    results_file,
    save,
)
from tpu_moe import reference
from tpu_moe.benchmarking import H100, Chain


def measure(series: Series) -> list[dict[str, Any]]:
    workload = series.workload
    make_experts = jax.jit(workload.random_experts).lower().compile()
    inputs = [workload.random_inputs(tokens) for tokens in series.tokens]

    def layer(*arguments: Any) -> jax.Array:
        return workload.layer(*arguments, backend="hopper")

    chains = [Chain(layer, (x, make_experts.out_info), logits) for x, logits in inputs]
    with gpu_to_itself():
        experts, timings = make_experts(), []
        for chain, (x, logits) in zip(chains, inputs, strict=True):
            time.sleep(0.1)  # lets the card's clock recover from the last burst
            seconds, y = chain.measure((x, experts), logits)
            timings.append((seconds, np.asarray(y[-1])))
        compute_expected, weight_bytes = workload.last_row_reference(experts), experts.nbytes
        del experts

    expected = compute_expected()
    return [
        series.result(
            tokens,
            us=round(1e6 * seconds, 1),
            floor_us=round(1e6 * workload.floor_seconds(tokens, weight_bytes, H100), 1),
            error=round(reference.relative_error(last_row, expected), 4),
            tolerance=workload.tolerance,
            workspace_mib=chain.workspace_bytes >> 20,
        )
        for tokens, chain, (seconds, last_row) in zip(series.tokens, chains, timings, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--wide", action="store_true", help="time the cases that were not tuned for")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--json", type=results_file, help="also write the results here")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    results = []
    print(f"{'case':56}{'tokens':>7}{'µs':>10}{'floor':>10}{'error':>8}")
    for result in for_each_series(
        measure, [s for s in (WIDE if args.wide else MAIN) if s.weights in args.weights]
    ):
        case = "{model}, {weights}, {routing}, 1/{shards}".format(**result)
        print(f"{case:56}" + "{tokens:7}{us:10}{floor_us:10}{error:8}".format(**result), flush=True)
        results.append(result)
    if wrong := [result for result in results if not result["error"] <= result["tolerance"]]:
        raise SystemExit(f"These differ from the reference: {wrong}")
    save(args.json, results)


if __name__ == "__main__":
    main()
