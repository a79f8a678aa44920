"""Times each version of the layer and of its gathers on one TPU device, beside XLA and tpu-inference.

    python -m benchmarks.tpu_time [--model Qwen3.5-397B-A17B] [--shards 8] [--report FILE] [--profile FOLDER]

The layer is `route` and then `fused_moe_gmm`. RAGGED_GATHER_VERSION and RAGGED_GATHER_REDUCE_VERSION narrow
the versions. Every result is first checked against XLA's. With `--simulate v7x` the same code runs at a tiny
size on the CPU, and gives no times, since they would say nothing about a TPU.
"""

import argparse
import functools
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import tpu_moe
from benchmarks import tpu_inference_layer as peer
from benchmarks import tpu_report
from benchmarks.tpu_report import Result
from tpu_moe import backends
from tpu_moe.benchmarking import Workload
from tpu_moe.cli import outputs, workload
from tpu_moe.cli.kernel_sets import KernelSet, kernel_sets_of
from tpu_moe.reference import TOLERANCES
from tpu_moe.shapes import LayerShape
from tpu_moe_kernels.tpu import TpuBackend, sparse_core
from tpu_moe_kernels.xla import XlaBackend

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
DTYPE = jnp.bfloat16
TINY = LayerShape(hidden=256, intermediate=128, num_experts=4, top_k=2)
TOKENS = (16, 32, 64, 128, 256, 1024, 8192, 16384)
REPORT = Path("tpu_time.json")
CALLS, TRIALS = 50, 5
PACKAGES = ("jax", "jaxlib", "libtpu", "tpu-moe", "tpu-inference", "tokamax")
VARIABLES = (*backends.VERSION_VARIABLES.values(), "LIBTPU_INIT_ARGS")
PEER_TOLERANCE = 4 * TOLERANCES["bfloat16"]  # it promises no accuracy, so this only catches a wrong call


@dataclass(frozen=True)
class Variant:
    """One way to do an operation: `run(*arrays)`. The first array is small, since a loop carries it."""

    name: str
    run: Callable[..., Array]
    arrays: tuple[Any, ...]
    tolerance: float = TOLERANCES["bfloat16"]


@dataclass(frozen=True)
class Operation:
    name: str
    tokens: int
    variants: list[Variant]  # XLA's is first
    specified_rows: int | None = None


def operations(layer: Workload, tokens: int, *, with_peer: bool) -> list[Operation]:
    """The layer, the gather and the gather-reduce of the first expert shard, on random data."""
    keys = iter(jax.random.split(jax.random.key(0), 5))
    count, hidden, inner = layer.local_experts, layer.shape.hidden, layer.shape.intermediate
    top_k = layer.shape.top_k

    def normal(*size: int, dtype: Any = DTYPE) -> Array:
        return jax.random.normal(next(keys), size, dtype)

    x, rows = normal(tokens, hidden), normal(tokens * top_k, hidden)
    logits = normal(tokens, layer.shape.num_experts, dtype=jnp.float32)
    w1, w2 = normal(count, hidden, 2 * inner) * hidden**-0.5, normal(count, inner, hidden) * inner**-0.5
    routing = tpu_moe.route(logits, top_k, backend="xla")
    routes = XlaBackend().sort_routes(routing.ids, count, None)
    filled, row_of_route = routes.group_sizes.sum(), routes.row_of_route.ravel()

    def whole_layer(backend: str, logits: Array, x: Array, w1: Array, w2: Array) -> Array:
        return layer.layer(x, tpu_moe.Experts.from_fused(w1, w2), logits, backend)

    def gather(backend: str, indices: Array, x: Array, end: Array) -> Array:
        return tpu_moe.ragged_gather(x, indices, 0, end, backend=backend)

    def gather_reduce(backend: str, indices: Array, rows: Array, weights: Array) -> Array:
        return tpu_moe.ragged_gather_reduce(rows, indices, weights, indices >= 0, top_k, backend=backend)

    layers = list(_ours(whole_layer, (logits, x, w1, w2), kernel_sets_of("tpu")))
    if with_peer:
        layers += _peers((logits, x, w1, w2), top_k)
    gathers, reduces = (
        [KernelSet("tpu", version, version) for version in dict.fromkeys(versions)]
        for versions in zip(*backends.versions_to_cover(), strict=True)
    )
    gather_arrays = routes.token_of_row, x, filled
    reduce_arrays = row_of_route, rows, routing.weights.ravel()
    return [
        Operation("layer", tokens, layers),
        Operation("gather", tokens, list(_ours(gather, gather_arrays, gathers)), int(filled)),
        Operation("gather-reduce", tokens, list(_ours(gather_reduce, reduce_arrays, reduces))),
    ]


def _ours(run: Callable[..., Array], arrays: tuple[Any, ...], sets: list[KernelSet]) -> Iterator[Variant]:
    def with_kernels(kernels: KernelSet, lowering: str, *arrays: Any) -> Array:
        with kernels.active(), sparse_core.use_lowering(lowering):
            return run(kernels.backend, *arrays)

    yield Variant("xla", functools.partial(run, "xla"), arrays)
    for kernels in sets:
        lowerings = sparse_core.LOWERINGS[:1] if kernels.version == "one_hot" else sparse_core.LOWERINGS
        for lowering in lowerings:
            name = f"{kernels.version} {lowering}" if len(lowerings) > 1 else kernels.version
            yield Variant(name, functools.partial(with_kernels, kernels, lowering), arrays)


def _peers(arrays: tuple[Any, ...], top_k: int) -> Iterator[Variant]:
    routes = len(arrays[0]) * top_k
    for name, one_hot in (("tpu-inference", False), ("tpu-inference one-hot", True)):
        if routes % peer.ROUTE_MULTIPLE == 0 and not (one_hot and routes > peer.MOST_ONE_HOT_ROUTES):
            run = functools.partial(peer.layer, top_k=top_k, one_hot=one_hot)
            yield Variant(name, run, arrays, PEER_TOLERANCE)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _repeat(run: Callable[..., Array], calls: int, first: Array, *others: Any) -> Array:
    """The last result of `calls` calls in one program, so that the host's dispatch is not in the time."""

    def call(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # The barrier needs the whole of the last result, and stops XLA from hoisting or dropping a call.
        (first, _), rest = lax.optimization_barrier((state, others))
        return lax.optimization_barrier((first, run(first, *rest)))

    result = jax.eval_shape(run, first, *others)
    return lax.fori_loop(0, calls, call, (first, jnp.zeros(result.shape, result.dtype)))[1]


def measure(operation: Operation, *, timed: bool) -> Iterator[Result]:
    """Checks each variant, and times those that are right. One that fails does not stop the others."""
    expected = None
    for variant in operation.variants:
        label = operation.name, variant.name, operation.tokens
        program = functools.partial(_repeat, variant.run, CALLS if timed else 1, *variant.arrays)
        try:
            with jax.profiler.TraceAnnotation(f"{operation.name}, {variant.name}"):
                result = program()[: operation.specified_rows].astype(jnp.float32)
                if variant is operation.variants[0]:
                    expected = result
                error = _checked_error(result, expected, variant.tolerance)
                outcome = Result(*label, _microseconds(program) if timed else None, error)
        except Exception as failure:  # on a first run, the compiler's refusal is what we most need to see
            outcome = Result(*label, failure=f"{type(failure).__name__}: {failure}")
        yield outcome


def _checked_error(result: Array, expected: Array | None, tolerance: float) -> float:
    if expected is None:
        raise ValueError("XLA gave no result to check this one against")
    difference, size = float(jnp.linalg.norm(result - expected)), float(jnp.linalg.norm(expected))
    if not difference <= tolerance * size < math.inf:
        raise ValueError(f"the result is WRONG: it is {difference:.2g} from XLA's, whose norm is {size:.2g}")
    return difference / (size or 1.0)


def _microseconds(program: Callable[[], Array]) -> float:
    seconds = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        program().block_until_ready()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / CALLS * 1e6


def _why_no_peer(*, simulated: bool) -> str | None:
    if simulated:
        return "the simulator cannot run its matmul"
    try:
        peer.load()
    except Exception as error:  # it is absent, or needs another Python or JAX; ours can still be timed
        return f"{type(error).__name__}: {error}"
    return None


def run(layer: Workload, chip: str, token_counts: Sequence[int], options: argparse.Namespace) -> int:
    is_timed = not options.simulate
    why_no_peer = _why_no_peer(simulated=not is_timed)
    notes = [f"tpu-inference is left out: {why_no_peer}"] if why_no_peer else []
    if not is_timed:
        notes.append("The chip is simulated, at a tiny size: results are checked, and there are no times.")
    if len(sparse_core.LOWERINGS) == 1:
        notes.append("This JAX lowers core_map as pl.kernel; install JAX 0.10 to compare the two.")
    setting = {
        "chip": chip if is_timed else f"simulated {chip}",
        "packages": {"python": platform.python_version()} | {p: peer.version_of(p) for p in PACKAGES},
        "environment": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "layer": workload.describe(layer),
        "notes": notes,
    }
    print(f"{setting['layer']}; {setting['chip']}, JAX {jax.__version__}", *notes, sep="\n", flush=True)

    results: list[Result] = []
    last: list[Operation] = []
    for tokens in token_counts:
        print(f"{tokens} tokens...", file=sys.stderr, flush=True)
        last.clear()  # frees the weights before the next are made
        last += operations(layer, tokens, with_peer=why_no_peer is None)
        results += (result for operation in last for result in measure(operation, timed=is_timed))
    try:
        if options.report:
            outputs.write(options.report, tpu_report.as_json(setting, results))
            print(f"The report to send us is {options.report}")
    finally:  # a full disk costs no figure
        print(f"\n{tpu_report.as_text(results)}")

    if options.profile:  # a run of its own, compiled already, so that tracing slows none of the times
        with jax.profiler.trace(options.profile):
            for operation in last:
                list(measure(operation, timed=is_timed))
    return int(any(result.failure for result in results))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="Qwen3.5-397B-A17B", choices=[p.stem for p in CONFIGS.iterdir()])
    parser.add_argument("--shards", type=workload.positive, default=8, help="expert shards; one is timed")
    parser.add_argument("--tokens", type=workload.token_count, nargs="+", default=TOKENS)
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help=f"default: {REPORT}, or none if simulated"
    )
    parser.add_argument("--profile", metavar="FOLDER", help="write a profile of the largest token count")
    parser.add_argument("--simulate", choices=["v5p", "v6e", "v7x"], help="check this script on a CPU")
    options = parser.parse_args(arguments)
    if not options.simulate:
        options.report = options.report or REPORT

    shape = LayerShape.from_file(CONFIGS / f"{options.model}.json")
    try:  # before the measurements, which take minutes
        backends.versions_to_cover()
        if shape.num_experts % options.shards:
            raise ValueError(f"--shards is {options.shards}; pass a divisor of {shape.num_experts} experts")
        if options.report:
            outputs.check("--report", options.report, functools.partial(outputs.is_report, tpu_report.FIELDS))
    except ValueError as error:
        parser.error(str(error))

    if options.simulate:
        with tpu_moe.simulate(options.simulate) as simulation:
            return run(Workload(TINY, shards=2), simulation.chip.device_kind, [8], options)
    chip = jax.devices()[0].device_kind
    if jax.default_backend() != "tpu" or not TpuBackend(device_kind=chip).has_sparse_core:
        parser.error(f"the device is {chip}; use a TPU with SparseCores, or --simulate v7x")
    return run(Workload(shape, shards=options.shards), chip, sorted(set(options.tokens)), options)


if __name__ == "__main__":
    sys.exit(main())
