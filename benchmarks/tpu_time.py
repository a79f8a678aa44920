"""Times the SparseCore kernels and the whole layer against XLA, on one TPU device.

    python -m benchmarks.tpu_time [--model Qwen3.5-397B-A17B] [--shards 8] [--profile FOLDER]

Every variant's result is first checked against XLA's. With `--simulate v7x` the same code runs at a tiny
size on the CPU, and prints no times, since they would say nothing about a TPU.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import tpu_moe
from tpu_moe.layer.forward import forward
from tpu_moe.reference import TOLERANCES
from tpu_moe.shapes import LayerShape
from tpu_moe_kernels import simulator
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.tpu import TpuBackend, sparse_core
from tpu_moe_kernels.xla import XlaBackend

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
DTYPE = jnp.bfloat16
TINY = LayerShape(hidden=256, intermediate=128, num_experts=4, top_k=2)
BASELINE = "xla gathers"


@dataclass(frozen=True, kw_only=True)
class XlaGathers(TpuBackend):
    """The TensorCore matmuls between XLA's gathers: what SparseCore has to beat."""

    @property
    def has_sparse_core(self) -> bool:
        return False


@dataclass(frozen=True)
class Operation:
    """`run(backend, index, *arrays)`. `index` is a small int32 array, on which the whole call depends."""

    run: Callable[..., Array]
    index: Array
    arrays: tuple[Any, ...]
    specified_rows: int | None = None
    has_matmuls: bool = False


def operations(shape: LayerShape, tokens: int, shards: int) -> dict[str, Operation]:
    """The gather, the gather-reduce and the layer of the first expert shard, on random data."""
    keys = iter(jax.random.split(jax.random.key(0), 6))
    experts, hidden, inner = shape.num_experts // shards, shape.hidden, shape.intermediate

    def normal(*size: int) -> Array:
        return jax.random.normal(next(keys), size, DTYPE)

    def weight(depth: int, width: int) -> Array:
        return normal(experts, depth, width) * depth**-0.5

    x, rows = normal(tokens, hidden), normal(tokens * shape.top_k, hidden)
    routing = tpu_moe.route(normal(tokens, shape.num_experts), shape.top_k)
    routes = XlaBackend().sort_routes(routing.ids, experts, None)
    filled = routes.group_sizes.sum()
    weights = tpu_moe.Experts(weight(hidden, inner), weight(hidden, inner), weight(inner, hidden))
    return {
        "gather": Operation(_gather, routes.token_of_row, (x, filled), specified_rows=int(filled)),
        "gather-reduce": Operation(_gather_reduce, routes.row_of_route, (rows, routing.weights)),
        "layer": Operation(_layer, routing.ids, (x, routing.weights, weights), has_matmuls=True),
    }


def _gather(backend: Backend, tokens: Array, x: Array, filled: Array) -> Array:
    return backend.gather(x, tokens, jnp.int32(0), filled)


def _gather_reduce(backend: Backend, rows: Array, x: Array, weights: Array) -> Array:
    return backend.gather_reduce(x, rows, weights, DTYPE)


def _layer(backend: Backend, ids: Array, x: Array, weights: Array, experts: tpu_moe.Experts) -> Array:
    arrays = x, experts, tpu_moe.Routing(ids, weights), None, None, None
    return forward(backend, *arrays, fp8_block=None, dtype=x.dtype, out_dtype=x.dtype)[0]


def variants(device_kind: str, operation: Operation) -> Iterator[tuple[str, Backend, str]]:
    """Each variant's name, back end and SparseCore lowering. The baseline comes first."""
    yield BASELINE, XlaGathers(device_kind=device_kind), sparse_core.LOWERINGS[0]
    if operation.has_matmuls:
        yield "xla throughout", XlaBackend(), sparse_core.LOWERINGS[0]
    for version in ("v1", "v2"):
        backend = TpuBackend(device_kind=device_kind, gather_version=version, gather_reduce_version=version)
        for lowering in sparse_core.LOWERINGS:
            yield f"{version} {lowering}", backend, lowering


@functools.partial(jax.jit, static_argnums=(0, 1))
def _repeat(run: Callable[..., Array], backend: Backend, calls: int, index: Array, *arrays: Any) -> Array:
    """The last result of `calls` calls in one program, so that the host's dispatch is not in the time."""

    def call(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # The barrier needs the whole of the last result, and stops XLA from hoisting or dropping a call.
        index, _ = lax.optimization_barrier(state)
        return lax.optimization_barrier((index, run(backend, index, *arrays)))

    return lax.fori_loop(1, calls, call, (index, run(backend, index, *arrays)))[1]


def measure(name: str, operation: Operation, device_kind: str, calls: int, trials: int) -> dict[str, float]:
    """Each variant's median microseconds a call."""
    times, expected = {}, None
    for variant, backend, lowering in variants(device_kind, operation):
        program = functools.partial(
            _repeat, operation.run, backend, calls, operation.index, *operation.arrays
        )
        with sparse_core.use_lowering(lowering):
            result = program()[: operation.specified_rows].astype(jnp.float32)
            expected = result if expected is None else expected
            if not jnp.linalg.norm(result - expected) <= TOLERANCES["bfloat16"] * jnp.linalg.norm(expected):
                raise SystemExit(f"{name}: the result of {variant} differs from that of {BASELINE}")
            seconds = []
            with jax.profiler.TraceAnnotation(f"{name}, {variant}"):
                for _ in range(trials):
                    start = time.perf_counter()
                    program().block_until_ready()
                    seconds.append(time.perf_counter() - start)
        times[variant] = statistics.median(seconds) / calls * 1e6
    return times


def wins_from(times: Mapping[int, Mapping[str, float]], variant: str) -> int | None:
    """The least token count from which `variant` beats the baseline at every count measured."""
    least = None
    for tokens in sorted(times, reverse=True):
        if times[tokens][variant] >= times[tokens][BASELINE]:
            break
        least = tokens
    return least


def table(name: str, times: Mapping[int, Mapping[str, float]], *, simulated: bool) -> str:
    columns = list(next(iter(times.values())))
    lines = ["", name if simulated else f"{name}, microseconds a call"]
    lines.append("tokens" + "".join(f"{column:>16}" for column in columns))
    for tokens, row in times.items():
        cells = ("right" if simulated else f"{row[column]:.1f}" for column in columns)
        lines.append(f"{tokens:6}" + "".join(f"{cell:>16}" for cell in cells))
    for column in () if simulated else columns:
        if not column.startswith("xla"):
            least = wins_from(times, column)
            verdict = "loses at the largest size" if least is None else f"wins from {least} tokens"
            lines.append(f"{column} {verdict}")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="Qwen3.5-397B-A17B", choices=[p.stem for p in CONFIGS.iterdir()])
    parser.add_argument("--shards", type=int, default=8, help="expert shards, of which one is timed")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 64, 256, 1024, 4096, 8192, 16384])
    parser.add_argument("--profile", metavar="FOLDER", help="write a profile of the last token count")
    parser.add_argument("--simulate", choices=["v5p", "v6e", "v7x"], help="check this script on a CPU")
    options = parser.parse_args(arguments)

    with contextlib.ExitStack() as stack:
        if options.simulate:
            device_kind = stack.enter_context(simulator.simulate(options.simulate)).chip.device_kind
            shape, shards, token_counts, calls, trials = TINY, 2, [8], 2, 1
            print(f"A simulated {device_kind} at a tiny size: results are checked, and there are no times.")
        else:
            device_kind = jax.devices()[0].device_kind
            if jax.default_backend() != "tpu" or not TpuBackend(device_kind=device_kind).has_sparse_core:
                parser.error(f"the device is {device_kind}; use a TPU with SparseCores, or --simulate v7x")
            shape = LayerShape.from_file(CONFIGS / f"{options.model}.json")
            shards, token_counts, calls, trials = options.shards, options.tokens, 50, 5
            print(f"{options.model}, 1 of {shards} shards, bfloat16, {device_kind}, JAX {jax.__version__}")
        if len(sparse_core.LOWERINGS) == 1:
            print("This JAX lowers core_map as pl.kernel; install JAX 0.10 to compare the two.")

        times: dict[str, dict[int, dict[str, float]]] = {}
        for tokens in token_counts:
            print(f"{tokens} tokens...", flush=True)
            for name, operation in operations(shape, tokens, shards).items():
                times.setdefault(name, {})[tokens] = measure(name, operation, device_kind, calls, trials)
        for name, rows in times.items():
            print(table(name, rows, simulated=bool(options.simulate)))

        if options.profile:  # a run of its own, compiled already, so that tracing slows none of the times
            last = operations(shape, token_counts[-1], shards)
            with jax.profiler.trace(options.profile):
                for name, operation in last.items():
                    measure(name, operation, device_kind, calls, trials=1)


if __name__ == "__main__":
    main()
