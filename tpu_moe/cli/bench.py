"""Times a model's layer on this device, from router logits to output, and checks each result."""

import argparse
import functools
import importlib.util
import io
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax

from tpu_moe import backends, reference
from tpu_moe.benchmarking import Chain, Workload
from tpu_moe.cli import chips, memory, outputs, workload
from tpu_moe.cli.kernel_sets import KernelSet, kernel_sets_of

STANDARD_OUTPUT = Path("-")
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
PICTURE_CREATOR = "Drawn by the --plot option of tpu-moe bench"  # in its metadata, to know it again
REPORT_FIELDS = ("layer", "device", "jax", "results")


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
        "--tokens",
        type=workload.token_count,
        nargs="+",
        default=[1, 16, 128, 1024],
        help="default: %(default)s",
    )
    parser.add_argument("--backend", nargs="+", choices=backends.BACKENDS[1:], help="default: this device's")
    parser.add_argument(
        "--json", type=Path, nargs="?", const=STANDARD_OUTPUT, metavar="FILE", help="with no FILE, print it"
    )
    parser.add_argument(
        "--plot", type=Path, nargs="?", const=Path("bench.png"), metavar="FILE", help="default: %(const)s"
    )


def run(args: argparse.Namespace) -> int:
    report_file = None if args.json == STANDARD_OUTPUT else args.json
    _check_outputs(report_file, args.plot, workload.local_config(args.model))
    layer, device = workload.from_arguments(args), jax.local_devices()[0]
    counts = sorted(set(args.tokens))
    for tokens in counts:
        memory.check_fit(layer, tokens, device)
    names = [backends.choose(name, layer.problem).name for name in args.backend or [None]]
    kernel_sets = [kernels for name in dict.fromkeys(names) for kernels in kernel_sets_of(name)]
    with memory.naming_exhaustion():
        results = list(_measure(layer, kernel_sets, counts, device))
    is_wrong = any(result.error > layer.tolerance for result in results)

    title = f"{workload.describe(layer)}\n{device.device_kind}, JAX {jax.__version__}"
    values = workload.describe(layer), device.device_kind, jax.__version__, [vars(r) for r in results]
    report = json.dumps(dict(zip(REPORT_FIELDS, values, strict=True)), indent=2)
    try:
        if report_file is not None:
            _save(report_file, f"{report}\n".encode(), is_wrong)
        if args.plot is not None:
            _save(args.plot, _plot(results, title, args.plot.suffix), is_wrong)
    finally:  # last, so that a closed pipe costs no file, and always, so that a full disk costs no figure
        print(report if args.json == STANDARD_OUTPUT else f"{title}\n{_table(results, layer.tolerance)}")
    return int(is_wrong)


def _check_outputs(report: Path | None, plot: Path | None, config: Path | None) -> None:
    """Before the measurements, which may take minutes."""
    files = {"the model's config": config, "--json": report, "--plot": plot}
    for (first_role, first), (role, path) in itertools.combinations(files.items(), 2):
        if first and path and outputs.is_same_file(first, path):
            raise ValueError(f"{role} is {path}, the same file as {first_role}; pass another file to write")
    if report is not None:
        outputs.check("--json", report, functools.partial(outputs.is_report, REPORT_FIELDS))
    if plot is None:
        return
    outputs.check("--plot", plot, lambda contents: PICTURE_CREATOR.encode() in contents)
    if plot.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"--plot is {plot}; end it in {' or '.join(PICTURE_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("--plot needs matplotlib; install the extra tpu-moe[plot]")


def _save(path: Path, contents: bytes, is_wrong: bool) -> None:
    if is_wrong and outputs.holds_data(path):
        print(f"{path} keeps its earlier result, since this one is wrong", file=sys.stderr)
    else:
        outputs.write(path, contents)


def _measure(
    layer: Workload, kernel_sets: list[KernelSet], counts: list[int], device: jax.Device
) -> Iterator[Result]:
    chip = chips.by_device_kind(device.device_kind)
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
                chain = Chain(call, (x, experts), logits)
                memory.check_fit(layer, tokens, device, chain.workspace_bytes)
                seconds, y = chain.measure((x, experts), logits)
                floor = 1e6 * layer.floor_seconds(tokens, experts.nbytes, chip.ceilings) if chip else None
                yield Result(
                    str(kernels), tokens, 1e6 * seconds, floor, reference.relative_error(y[-1], expected)
                )


def _table(results: list[Result], tolerance: float) -> str:
    width = max(8, *(len(result.kernels) for result in results))
    lines = [f"{'kernels':{width}}{'tokens':>8}{'time, us':>12}{'floor, us':>12}{'error':>10}"]
    for result in results:
        floor = "-" if result.floor_microseconds is None else f"{result.floor_microseconds:.1f}"
        verdict = "" if result.error <= tolerance else f"  WRONG, over {tolerance:.0e}"
        lines.append(
            f"{result.kernels:{width}}{result.tokens:8}{result.microseconds:12.1f}{floor:>12}{result.error:10.1e}{verdict}"
        )
    return "\n".join(lines)


def _plot(results: list[Result], title: str, suffix: str) -> bytes:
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
    picture = io.BytesIO()
    figure.savefig(picture, format=suffix[1:].lower(), metadata={"Creator": PICTURE_CREATOR})
    return picture.getvalue()
