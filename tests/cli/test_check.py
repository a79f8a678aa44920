import contextlib

import pytest

import tpu_moe
from tpu_moe import cli
from tpu_moe.cli import cases, check
from tpu_moe_kernels.interface.backend import Backend


def run(capsys, *arguments):
    return cli.main(["check", *arguments]), capsys.readouterr().out


def test_each_version_really_runs(capsys, monkeypatch):
    simulate, kernels = tpu_moe.simulate, []

    @contextlib.contextmanager
    def recorded(chip):
        with simulate(chip) as simulation:
            yield
        kernels.extend(kernel.name for kernel in simulation.kernels)

    monkeypatch.setattr(tpu_moe, "simulate", recorded)
    status, out = run(capsys, "--only", "ragged_gather bfloat16")
    assert (status, kernels) == (0, ["ragged_gather_v1", "ragged_gather_v2"])
    assert out.endswith("3 passed, 0 failed\n")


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


def test_accelerators_get_their_own_kernels():
    assert list(map(str, check._kernel_sets("tpu", []))) == ["xla", "tpu v1", "tpu v2"]
    assert list(map(str, check._kernel_sets("hopper", []))) == ["xla", "hopper"]
    assert {case.method for case in cases.all_cases(long_batch=True)} <= set(vars(Backend))


@pytest.mark.parametrize(
    "device", [pytest.param(m, marks=getattr(pytest.mark, m)) for m in ("slow", "gpu", "tpu")]
)
def test_everything_passes(capsys, device):
    status, out = run(capsys)
    assert status == 0, out
    assert {"slow": "simulated v7x v1", "gpu": "\nhopper ", "tpu": "\ntpu v1"}[device] in out
