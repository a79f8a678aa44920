"""Runs every kernel and version that this machine can run, and compares each with the reference."""

import argparse
from typing import Any

import jax
import numpy as np

from tpu_moe import backends, reference
from tpu_moe.cli.cases import Case, Inputs, all_cases
from tpu_moe.cli.targets import Target, targets_of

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
    native = backends.choose(None, (), "bfloat16", ())
    print(f"JAX {jax.__version__}. Back end: {native.backend.name}, since {native.reason}")
    passed = failed = 0
    for target in _targets(native.backend.name, args.simulate):
        for case in all_cases(long_batch=target.simulated_chip is None):
            label = f"{target!s:17} {case.name:29} {case.dtype:9}"
            is_repeat = target.version == "v1" and not case.has_versions
            if is_repeat or " ".join(args.only.split()) not in " ".join(label.split()):
                continue
            print(label, end=" ", flush=True)  # first, so that a kernel that hangs is named
            is_right, verdict = _judge(target, case)
            print(verdict)
            passed, failed = passed + (is_right is True), failed + (is_right is False)
    if not passed + failed:
        raise ValueError(
            f"--only is {args.only!r}, which matches no kernel; pass part of a line, such as gmm"
        )
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


def _targets(native: str, simulated_chips: list[str]) -> list[Target]:
    targets = [target for backend in dict.fromkeys(["xla", native]) for target in targets_of(backend)]
    if jax.default_backend() == "cpu":
        targets += [target for chip in simulated_chips for target in targets_of("tpu", chip)]
    return targets


def _judge(target: Target, case: Case) -> tuple[bool | None, str]:
    """Whether the result is right, or None if the back end has no such kernel, and what to print."""
    try:
        with target.active():
            backend = backends.choose(target.backend, (), case.dtype, ()).backend
            if refusal := backend.refusal(case.method, case.dtype):
                return None, f"no kernel: {refusal}"
            error = _error(*case.run(Inputs(target.backend, case.dtype, np.random.default_rng(0))))
    except Exception as failure:  # the other kernels still deserve their verdict
        return False, f"FAILED with {type(failure).__name__}: {failure}"
    limit = reference.TOLERANCES[case.dtype] if case.tolerance is None else case.tolerance
    return error <= limit, f"{'ok' if error <= limit else 'WRONG'}  error {error:.1e}, limit {limit:.0e}"


def _error(actual: Any, expected: np.ndarray) -> float:
    actual = np.asarray(actual)
    worst_row = max(reference.relative_error(*rows) for rows in zip(actual, expected, strict=True))
    return max(reference.relative_error(actual, expected), worst_row / ROW_ALLOWANCE)
