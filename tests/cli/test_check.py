import contextlib
import re

import pytest

import tpu_moe
from tpu_moe import cli
from tpu_moe.cli import cases, check
from tpu_moe_kernels.interface.backend import Backend


def run(capsys, *arguments):
    return cli.main(["check", *arguments]), capsys.readouterr().out


@pytest.mark.parametrize(
    ("versions", "only", "labels", "expected"),
    [
        ((None, None), "ragged_gather", ["v1", "v2", "one_hot"], ["ragged_gather_v1", "ragged_gather_v2"]),
        (("v1", "v2"), "layer", ["v1+v2"], ["ragged_gather_v1", "ragged_gather_reduce_v2"]),
        (("v1", None), "ragged_gather", ["v1"], ["ragged_gather_v1"]),
        ((None, None), "moe_sum_reduce", ["v1"], []),
    ],
)
def test_each_version_really_runs_once(capsys, monkeypatch, set_versions, versions, only, labels, expected):
    set_versions(*versions)
    simulate, kernels = tpu_moe.simulate, []

    @contextlib.contextmanager
    def recorded(chip):
        with simulate(chip) as simulation:
            yield
        kernels.extend(kernel.name for kernel in simulation.kernels)

    monkeypatch.setattr(tpu_moe, "simulate", recorded)
    status, out = run(capsys, "--only", f"{only} bfloat16")
    assert (status, kernels) == (0, expected)
    assert re.findall(r"simulated v7x (\S+)", out) == labels
    assert out.endswith(f"{1 + len(labels)} passed, 0 failed\n")


def test_an_unknown_version_is_an_error(refusal, set_versions):
    set_versions(None, "v3")
    assert "RAGGED_GATHER_REDUCE_VERSION is 'v3'" in refusal("check")


def test_a_dtype_with_no_kernel_is_not_a_pass(capsys):
    status, out = run(capsys, "--only", "moe_sum_reduce float16")
    assert status == 0 and "no kernel: " in out and out.endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda y: y.at[7].multiply(1.00005), "WRONG"),  # the whole is still within 1e-5
        (lambda y: y.at[0, 0].set(float("nan")), "WRONG"),
        (lambda y: y.reshape(7, 7), "FAILED with TypeError"),
    ],
)
def test_a_fault_fails_the_command(capsys, monkeypatch, fault, verdict):
    right = tpu_moe.moe_sum_reduce
    monkeypatch.setattr(tpu_moe, "moe_sum_reduce", lambda *args, **options: fault(right(*args, **options)))
    status, out = run(capsys, "--only", "moe_sum_reduce float32", "--simulate")
    assert status == 1 and verdict in out and out.endswith("0 passed, 1 failed\n")


def test_a_filter_that_matches_nothing_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        run(capsys, "--only", "matmul")
    assert "matches no kernel" in capsys.readouterr().err


def test_accelerators_get_their_own_kernels(set_versions):
    set_versions(None, None)
    assert list(map(str, check._kernel_sets("tpu", []))) == ["xla", "tpu v1", "tpu v2", "tpu one_hot"]
    set_versions(None, "v2")
    assert list(map(str, check._kernel_sets("tpu", []))) == ["xla", "tpu v1+v2", "tpu v2", "tpu one_hot+v2"]
    assert list(map(str, check._kernel_sets("hopper", []))) == ["xla", "hopper"]
    assert {case.method for case in cases.all_cases(long_batch=True)} <= set(vars(Backend))


@pytest.mark.parametrize(
    "device", [pytest.param(m, marks=getattr(pytest.mark, m)) for m in ("slow", "gpu", "tpu")]
)
def test_everything_passes(capsys, device):
    status, out = run(capsys)
    assert status == 0, out
    assert {"slow": "simulated v7x ", "gpu": "\nhopper ", "tpu": "\ntpu "}[device] in out
