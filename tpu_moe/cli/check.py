"""Runs every kernel and version that this machine can run, and compares each with the reference."""

import argparse
from typing import Any

import jax
import numpy as np

from tpu_moe import backends, reference
from tpu_moe.cli.cases import Case, Inputs, all_cases
from tpu_moe.cli.kernel_sets import KernelSet, kernel_sets_of
from tpu_moe_kernels.interface.backend import Problem

SIMULATED_CHIPS = ("v5p", "v6e", "v7x")
ROW_ALLOWANCE = 4  # one row may be this many times worse than the whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulate",
        nargs="*",
        choices=SIMULATED_CHIPS,
        default=["v7x"],
        help="on a CPU, the TPUs to simulate; name none to skip them (default: v7x)",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="run the lines that contain this text")


def run(args: argparse.Namespace) -> int:
    native = backends.choose(None, Problem((), "bfloat16"))
    print(f"JAX {jax.__version__}. Back end: {native.name}, since {native.reason}")
    passed = failed = 0
    kernel_sets, done = _kernel_sets(native.name, args.simulate), set()
    width = max(len(str(kernels)) for kernels in kernel_sets)
    for kernels in kernel_sets:
        for case in all_cases(long_batch=kernels.simulated_chip is None):
            label = f"{kernels!s:{width}}  {case.name:29} {case.dtype:9}"
            work = kernels.place, case.name, case.dtype, *(getattr(kernels, name) for name in case.versioned)
            if work in done or " ".join(args.only.split()) not in " ".join(label.split()):
                continue
            done.add(work)
            print(label, end=" ", flush=True)  # first, so that a kernel that hangs is named
            is_right, verdict = _judge(kernels, case)
            print(verdict)
            passed, failed = passed + (is_right is True), failed + (is_right is False)
    if not passed + failed:
        raise ValueError(
            f"--only is {args.only!r}, which matches no kernel; pass part of a line, such as gmm"
        )
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


def _kernel_sets(native: str, simulated_chips: list[str]) -> list[KernelSet]:
    kernel_sets = [
        kernels for backend in dict.fromkeys(["xla", native]) for kernels in kernel_sets_of(backend)
    ]
    if jax.default_backend() == "cpu":
        kernel_sets += [kernels for chip in simulated_chips for kernels in kernel_sets_of("tpu", chip)]
    return kernel_sets


def _judge(kernels: KernelSet, case: Case) -> tuple[bool | None, str]:
    """Whether the result is right, or None if the back end has no such kernel, and what to print."""
    try:
        with kernels.active():
            backend = backends.choose(kernels.backend, Problem((), "bfloat16"))
            if refusal := backend.refusal(Problem((case.method,), case.dtype)):
                return None, f"no kernel: {refusal}"
            error = _error(*case.run(Inputs(kernels.backend, case.dtype, np.random.default_rng(0))))
    except Exception as failure:  # the other kernels still deserve their verdict
        return False, f"FAILED with {type(failure).__name__}: {failure}"
    limit = reference.TOLERANCES[case.dtype] if case.tolerance is None else case.tolerance
    return error <= limit, f"{'ok' if error <= limit else 'WRONG'}  error {error:.1e}, limit {limit:.0e}"


def _error(actual: Any, expected: np.ndarray) -> float:
    actual = np.asarray(actual)
    worst_row = max(reference.relative_error(*rows) for rows in zip(actual, expected, strict=True))
    return max(reference.relative_error(actual, expected), worst_row / ROW_ALLOWANCE)
