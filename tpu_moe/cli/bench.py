"""Times a model's layer on this device, from router logits to output, and checks each result."""

import argparse
import dataclasses
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax

from tpu_moe import backends, reference
from tpu_moe.cli import chips, workload
from tpu_moe.cli.benchmarking import Chain, Workload
from tpu_moe.cli.kernel_sets import KernelSet, kernel_sets_of

STANDARD_OUTPUT = Path("-")
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Result:
    kernels: str
    tokens: int
    microseconds: float
    floor_microseconds: float | None
    error: float  # of one token, against the reference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser)
    parser.add_argument(
        "--tokens", type=workload.positive, nargs="+", default=[1, 16, 128, 1024], help="default: %(default)s"
    )
    parser.add_argument("--backend", nargs="+", choices=backends.BACKENDS[1:], help="default: this device's")
    parser.add_argument(
        "--json", type=Path, nargs="?", const=STANDARD_OUTPUT, metavar="FILE", help="with no FILE, print it"
    )
    parser.add_argument(
        "--plot", type=Path, nargs="?", const=Path("bench.png"), metavar="FILE", help="default: %(const)s"
    )


def run(args: argparse.Namespace) -> int:
    layer, device = workload.from_arguments(args), jax.local_devices()[0]
    _check_outputs(args.json, args.plot)
    _check_fit(layer, device)
    names = [backends.choose(name, ("gmm",), layer.dtype, ()).backend.name for name in args.backend or [None]]
    kernel_sets = [kernels for name in dict.fromkeys(names) for kernels in kernel_sets_of(name)]
    results = list(
        _measure(layer, kernel_sets, sorted(set(args.tokens)), chips.by_device_kind(device.device_kind))
    )

    title = f"{workload.describe(layer)}\n{device.device_kind}, JAX {jax.__version__}"
    header = {"layer": workload.describe(layer), "device": device.device_kind, "jax": jax.__version__}
    report = json.dumps(header | {"results": [dataclasses.asdict(result) for result in results]}, indent=2)
    print(report if args.json == STANDARD_OUTPUT else f"{title}\n{_table(results, layer.tolerance)}")
    if args.json not in (None, STANDARD_OUTPUT):
        args.json.write_text(report + "\n")
    if args.plot is not None:
        _plot(results, title, args.plot)
    return int(any(result.error > layer.tolerance for result in results))


def _check_outputs(report: Path | None, plot: Path | None) -> None:
    """Before the measurements, which may take minutes."""
    for path in filter(None, (report, plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written; pass a file in a folder that exists")
    if plot is not None and plot.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"--plot is {plot}; end it in {' or '.join(PICTURE_SUFFIXES)}")
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("--plot needs matplotlib; install the extra tpu-moe[plot]")


def _check_fit(layer: Workload, device: jax.Device) -> None:
    needed = jax.eval_shape(layer.random_experts).nbytes
    present = (device.memory_stats() or {}).get("bytes_limit")
    present = present or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise ValueError(
            f"the experts take {workload.size(needed)}, and the device has {workload.size(present)}; "
            "pass --shards or --quantize"
        )


def _measure(
    layer: Workload, kernel_sets: list[KernelSet], counts: list[int], chip: chips.Chip | None
) -> Iterator[Result]:
    print("Making the weights", file=sys.stderr, flush=True)
    experts = jax.jit(layer.random_experts)()
    expected, done = layer.last_row_reference(experts)(), 0
    for kernels in kernel_sets:
        with kernels.active():
            experts = experts.pack(kernels.backend)
            for tokens in counts:
                done += 1
                print(
                    f"[{done}/{len(kernel_sets) * len(counts)}] {kernels}, {tokens} tokens",
                    file=sys.stderr,
                    flush=True,
                )
                x, logits = layer.random_inputs(tokens)
                call = functools.partial(layer.layer, backend=kernels.backend)
                seconds, y = Chain(call, (x, experts), logits).measure((x, experts), logits)
                floor = 1e6 * layer.floor_seconds(tokens, experts.nbytes, chip.ceilings) if chip else None
                yield Result(
                    str(kernels), tokens, 1e6 * seconds, floor, reference.relative_error(y[-1], expected)
                )


def _table(results: list[Result], tolerance: float) -> str:
    lines = [f"{'kernels':8}{'tokens':>8}{'time, us':>12}{'floor, us':>12}{'error':>10}"]
    for result in results:
        floor = "-" if result.floor_microseconds is None else f"{result.floor_microseconds:.1f}"
        verdict = "" if result.error <= tolerance else f"  WRONG, over {tolerance:.0e}"
        lines.append(
            f"{result.kernels:8}{result.tokens:8}{result.microseconds:12.1f}{floor:>12}{result.error:10.1e}{verdict}"
        )
    return "\n".join(lines)


def _plot(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for kernels in dict.fromkeys(result.kernels for result in results):
        own = [result for result in results if result.kernels == kernels]
        axes.loglog([r.tokens for r in own], [r.microseconds for r in own], "o-", label=kernels)
    if floors := {r.tokens: r.floor_microseconds for r in results if r.floor_microseconds is not None}:
        axes.loglog(list(floors), list(floors.values()), "k--", label="floor")
    axes.set(xlabel="tokens", ylabel="microseconds a call")
    axes.set_title(title, fontsize="medium")
    axes.legend()
    figure.savefig(path)
