"""Times SGLang's kernels on the cases of `layer.py` and `ops.py`, with the same routings and chains.

    python -m benchmarks.hopper.sglang layer|ops [--weights bf16 ...] [--json FILE]

It needs SGLang and PyTorch. The layer is its Triton one for bf16 and fp8, with the best of its own choice of
tiles and a few others, and `fused_marlin_moe` for int4.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.hopper.cases import (
    MAIN,
    Series,
    calls_in_chain,
    for_each_series,
    gpu_to_itself,
    results_file,
    save,
)
from tpu_moe.benchmarking import RUNS

TILE_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
TILES = {  # for up to so many rows an expert
    12: [(16, 32, 128, 1, 4, 5), (16, 64, 128, 1, 4, 4), (16, 128, 128, 1, 4, 4)],
    40: [(32, 128, 128, 1, 4, 4), (64, 128, 128, 1, 4, 3)],
    "bf16": [(64, 256, 64, 8, 8, 4), (128, 128, 64, 8, 8, 3), (128, 256, 64, 8, 8, 4)],
    "fp8": [(64, 128, 128, 16, 4, 3), (128, 128, 128, 16, 8, 3)],
}


def time_chain(calls: Sequence[Callable[[], Any]]) -> tuple[float, int]:
    """Microseconds for one call of a CUDA graph of them all, and one call's peak memory in bytes."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    calls[0]()
    peak = torch.cuda.max_memory_allocated() - before
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    time.sleep(0.1)
    replay()
    return round(1e3 * statistics.median(replay() for _ in range(RUNS)) / len(calls), 2), peak


def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=std)


def random_experts(weights: str, count: int, hidden: int, inner: int, is_shard: bool) -> Callable[..., Any]:
    """A function of x, the logits, and the routes' weights and ids."""
    sizes = (2 * inner, hidden), (hidden, inner)
    if weights == "int4":
        from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe

        codes = [torch.randint(-(2**31), 2**31, (count, k // 16, 2 * n), dtype=torch.int32) for n, k in sizes]
        scales = [normal(count, k // 128, n, std=k**-0.5 / 4) for n, k in sizes]
        locks = torch.zeros(4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)
        return lambda x, *routing: fused_marlin_moe(x, *codes, *scales, *routing, num_bits=4, workspace=locks)

    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl

    options: dict[str, Any] = {"filter_expert": is_shard}
    if weights == "fp8":
        matrices = [normal(count, n, k, std=100).to(torch.float8_e4m3fn) for n, k in sizes]
        first, second = (torch.full((count, n // 128, k // 128), k**-0.5 / 100) for n, k in sizes)
        options |= {"use_fp8_w8a8": True, "block_shape": [128, 128], "w1_scale": first, "w2_scale": second}
    else:
        matrices = [normal(count, n, k, std=k**-0.5) for n, k in sizes]
    return lambda x, _, *routes: fused_experts_impl(x, *matrices, *routes, **options)


def measure_layer(series: Series) -> list[dict[str, Any]]:
    from sglang.kernels.ops.moe.moe_topk_softmax import topk_softmax
    from sglang.srt.layers.moe.moe_runner.triton_utils import override_config

    torch.set_default_device("cuda")
    workload = series.workload
    shape, local = workload.shape, workload.local_experts
    local_ids = torch.arange(shape.num_experts, dtype=torch.int32)
    local_ids[local:] = -1

    def layer(experts: Callable[..., Any], x: torch.Tensor, logits: torch.Tensor) -> Any:
        weights, ids = (
            torch.empty(len(x), shape.top_k, dtype=dtype) for dtype in (torch.float32, torch.int32)
        )
        topk_softmax(weights, ids, logits, True)
        return experts(x, logits, weights, ids if series.shards == 1 else local_ids[ids])

    results = []
    with gpu_to_itself():
        experts = random_experts(series.weights, local, shape.hidden, shape.intermediate, series.shards > 1)
        for tokens in series.tokens:
            x, rows = normal(tokens, shape.hidden), tokens * shape.top_k / shape.num_experts
            calls = [
                partial(layer, experts, x, torch.tensor(logits)) for logits in workload.random_logits(tokens)
            ]
            others = (
                []
                if series.weights == "int4"
                else TILES[12 if rows <= 12 else 40 if rows <= 40 else series.weights]
            )
            timings = []
            for tiles in [None, *(dict(zip(TILE_FIELDS, tiles, strict=True)) for tiles in others)]:
                with override_config(tiles):
                    timings.append(time_chain(calls))
            us, peak = min(timings)
            results.append(
                series.result(tokens, us=us, shipped_us=timings[0][0], workspace_mib=(peak - x.nbytes) >> 20)
            )
        del experts, calls
        torch.cuda.empty_cache()
    return results


def measure_ops(tokens: int) -> list[dict[str, Any]]:
    from sglang.kernels.ops.layernorm.norm import fused_add_rmsnorm
    from sglang.kernels.ops.moe.fused_moe_triton_kernels import moe_sum_reduce_triton

    torch.set_default_device("cuda")
    count, gain = calls_in_chain(tokens), normal(4096)
    chains = {
        "fused_add_rmsnorm": [
            partial(fused_add_rmsnorm, normal(tokens, 4096), normal(tokens, 4096), gain) for _ in range(count)
        ],
        "moe_sum_reduce": [
            partial(moe_sum_reduce_triton, normal(tokens, 8, 4096), normal(tokens, 4096), 2.5)
            for _ in range(count)
        ],
    }
    for calls in chains.values():
        calls[0]()  # compiles
    with gpu_to_itself():
        return [
            {"operation": name, "tokens": tokens, "us": time_chain(calls)[0]}
            for name, calls in chains.items()
        ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["layer", "ops"])
    parser.add_argument(
        "--weights", nargs="+", choices=["bf16", "fp8", "int4"], default=["bf16", "fp8", "int4"]
    )
    parser.add_argument("--json", type=results_file, help="also write the results here")
    args = parser.parse_args()

    series = [s for s in MAIN if s.weights in args.weights]
    results = []
    for result in for_each_series(
        *((measure_layer, series) if args.what == "layer" else (measure_ops, [16, 1024, 8192]))
    ):
        print(result, flush=True)
        results.append(result)
    save(args.json, results, ["sglang", "torch"])


if __name__ == "__main__":
    main()
