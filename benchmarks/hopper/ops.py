"""Times the stand-alone operations on a Hopper GPU, beside XLA's.

    python -m benchmarks.hopper.ops [--tokens 16 1024 8192] [--json FILE]

H is 4096, K is 8 and the data is bfloat16. Calls rotate over separate inputs, so at 1024 tokens and more
they are not in L2. `sglang.py` times SGLang's kernels the same way.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import tpu_moe
from benchmarks.hopper.cases import calls_in_chain, gpu_to_itself, results_file, save
from tpu_moe import reference
from tpu_moe.benchmarking import H100, Chain

HIDDEN, TOP_K, EXPERTS = 4096, 8, 16
ROUNDS = 5
ROW_BYTES = 2 * HIDDEN


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]  # of (backend, *fixed, varying)
    fixed: tuple[Any, ...]
    rotating: list[Any]
    rows_moved: float  # the fewest rows that it must read and write
    rows_specified: int | None = None
    in_place: bool = False


@functools.partial(jax.jit, static_argnums=1)
def normal(seed: int, shape: tuple[int, ...]) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def cases(tokens: int) -> Iterator[Case]:
    rng, routes, seeds = np.random.default_rng(0), tokens * TOP_K, range(calls_in_chain(tokens))
    xs = [normal(seed, (tokens, HIDDEN)) for seed in seeds]
    permutation = jnp.asarray(rng.permutation(routes).astype(np.int32))
    weights = jnp.asarray(rng.random(routes, np.float32))

    def norm(backend: str, weight: Array, pair: tuple[Array, Array]) -> Any:
        return tpu_moe.fused_add_rmsnorm(*pair, weight, backend=backend)

    pairs = [(x, normal(100 + seed, x.shape)) for seed, x in enumerate(xs)]
    yield Case("fused_add_rmsnorm", norm, (xs[0][0],), pairs, 4 * tokens, in_place=True)

    def pre_reorder(backend: str, rows: Array, ids: Array, scales: Array, x: Array) -> Array:
        return tpu_moe.ep_moe_pre_reorder(x, rows, ids, scales, 0, EXPERTS - 1, backend=backend)

    # The routes in order of expert, as the operation is used.
    ids = rng.random((tokens, EXPERTS)).argsort()[:, :TOP_K].astype(np.int32)
    sorted_rows = jnp.asarray(ids.ravel().argsort(kind="stable").argsort().astype(np.int32))
    yield Case(
        "ep_moe_pre_reorder",
        pre_reorder,
        (sorted_rows, jnp.asarray(ids), 1 + weights[:EXPERTS]),
        xs,
        tokens + routes,
    )

    def gather(backend: str, indices: Array, end: Array, x: Array) -> Array:
        return tpu_moe.ragged_gather(x, indices, 0, end, backend=backend)

    for label, end in ("", routes), (", an eighth", routes // 8):
        read = len(np.unique(permutation[:end] // TOP_K))
        fixed = permutation // TOP_K, jnp.int32(end)
        yield Case(f"ragged_gather{label}", gather, fixed, xs, read + end, rows_specified=end)

    def sum_reduce(backend: str, x: Array) -> Array:
        return tpu_moe.moe_sum_reduce(x.reshape(tokens, TOP_K, HIDDEN), 2.5, backend=backend)

    rows = [normal(seed, (routes, HIDDEN)) for seed in seeds]
    yield Case("moe_sum_reduce", sum_reduce, (), rows, routes + tokens)

    def gather_reduce(backend: str, indices: Array, weights: Array, valid: Array, x: Array) -> Array:
        return tpu_moe.ragged_gather_reduce(x, indices, weights, valid, TOP_K, backend=backend)

    for label, end in ("", routes), (", an eighth", routes // 8):
        fixed = permutation, weights, permutation < end
        yield Case(f"ragged_gather_reduce{label}", gather_reduce, fixed, rows, end + tokens)


def part_cases(tokens: int) -> Iterator[Case]:
    """The router and one matmul, at Qwen3-30B-A3B's shape."""
    experts, depth, width, seeds = 128, 2048, 768, range(calls_in_chain(tokens))
    logits = [normal(seed, (tokens, experts)).astype(jnp.float32) for seed in seeds]

    def route(backend: str, logits: Array) -> Array:
        return tpu_moe.route(logits, TOP_K, backend=backend).weights

    yield Case("route", route, (), logits, tokens * 4 * (experts + 2 * TOP_K) / ROW_BYTES)

    def gmm(backend: str, rhs: Array, sizes: Array, lhs: Array) -> Array:
        return tpu_moe.gmm(lhs, rhs, sizes, backend=backend)

    sizes = tpu_moe.route(logits[0], TOP_K).token_counts(experts)
    elements = int((sizes > 0).sum()) * depth * width + tokens * TOP_K * (depth + width)
    fixed, rows = (
        (normal(0, (experts, depth, width)), sizes),
        [normal(seed, (tokens * TOP_K, depth)) for seed in seeds],
    )
    yield Case("gmm", gmm, fixed, rows, elements / HIDDEN)


def measure(case: Case) -> list[tuple[float, np.ndarray]]:
    """For our kernel and for XLA's: microseconds for one call, and the last rows of its result."""
    functions = [functools.partial(case.function, backend) for backend in ("hopper", "xla")]
    chains = [Chain(function, case.fixed, case.rotating, case.in_place) for function in functions]
    # They take turns, since a short call's time shifts by a tenth of a microsecond with where its arrays are.
    with gpu_to_itself():
        times, results = np.empty((ROUNDS, len(chains))), {}
        for turn, i in np.ndindex(times.shape):
            times[turn, i], results[i] = chains[i].measure(case.fixed, case.rotating)
        if case.in_place:  # the chain has applied it many times over
            results = {i: function(*case.fixed, case.rotating[0])[0] for i, function in enumerate(functions)}
        rows = [np.asarray(r[: case.rows_specified][-64:]).astype(np.float64) for r in results.values()]
    microseconds = (np.median(times, axis=0) * 1e6).round(2).tolist()
    return list(zip(microseconds, rows, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 1024, 8192])
    parser.add_argument("--json", type=results_file, help="also write the results here")
    args = parser.parse_args()

    results = []
    print(f"{'operation':32} {'tokens':>6} {'ours µs':>8} {'XLA µs':>8} {'of 3.2 TB/s':>12}")
    for tokens in args.tokens:
        for case in itertools.chain(cases(tokens), part_cases(tokens)):
            (ours, result), (xla, expected) = measure(case)
            if not reference.relative_error(result, expected) <= reference.TOLERANCES["bfloat16"]:
                raise SystemExit(f"{case.name} at {tokens} tokens differs from XLA's result")
            share = round(case.rows_moved * ROW_BYTES / H100.bytes_per_second / (ours * 1e-6), 3)
            print(f"{case.name:32} {tokens:6} {ours:8.2f} {xla:8.2f} {share:12.1%}", flush=True)
            results.append(
                {
                    "operation": case.name,
                    "tokens": tokens,
                    "us": ours,
                    "xla_us": xla,
                    "bandwidth_share": share,
                }
            )
    save(args.json, results)


if __name__ == "__main__":
    main()
