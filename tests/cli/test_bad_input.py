"""Bad or absurd input gets one line and exit code 2, before any work."""

import dataclasses
import os
from pathlib import Path

import jax
import pytest

from tests.docs.pages import ROOT
from tpu_moe import benchmarking, cli
from tpu_moe.cli import workload


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("bench --tokens 1000000000", "over the limit of 16777216"),
        ("explain --tokens 1000000000", "over the limit of 16777216"),
        ("bench --tokens 1 16777216", "pass fewer --tokens"),
        ("bench --tokens -1", "is not a count"),
        pytest.param(f"bench --shards {'9' * 4000}", "pass a divisor", id="4000 digits"),
        ("bench --colour", "unrecognized arguments"),
        ("demo --chip v9", "invalid choice"),
    ],
)
def test_arguments(refusal, command, message):
    assert message in refusal(command)


@pytest.mark.parametrize("command", ["explain", "bench"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts": 2**31}, "num_experts is 2147483648, over the limit"),
        ({"hidden_size": 2**34}, "over the limit"),
        ({"intermediate_size": 10**400}, "over the limit"),
        ({"num_experts": 2**20, "num_experts_per_tok": 2**20}, "over the limit"),
        ({"num_experts_per_tok": 5}, "5 of 4 experts"),
        ({"hidden_size": 1e300}, "write an integer"),
        ({"hidden_size": list(range(10**5))}, "write an integer"),
    ],
)
def test_config_values(config, refusal, command, fields, message):
    config(**fields)
    assert message in refusal(f"{command} config.json")


def test_files_that_are_no_config(refusal):
    Path("deep.json").write_text("[" * 10**6)
    assert "deep.json" in refusal("explain deep.json")
    os.mkfifo("endless")
    assert "no regular file" in refusal("explain endless")
    os.truncate("config.json", 2**32)  # sparse, and of the size of a model's weights
    assert "at most 64 MiB" in refusal("explain config.json")


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"hidden_size": 2**16, "intermediate_size": 2**16, "num_experts": 2**10}, 1),
        (
            {"hidden_size": 1, "intermediate_size": 1, "num_experts": 2**20},
            2**20,
        ),  # only the logits are large
    ],
)
def test_a_layer_that_is_larger_than_the_memory(config, refusal, fields, tokens):
    config(**fields)
    assert "--shards or --quantize" in refusal(f"bench config.json --tokens {tokens}")


def test_explain_says_when_a_layer_does_not_fit(capsys):
    assert cli.main(["explain", str(ROOT / "configs" / "DeepSeek-V3.json"), "--chip", "v5e"]) == 0
    assert "so it does not fit" in capsys.readouterr().out


@pytest.mark.parametrize("error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 1 GB")])
def test_memory_that_runs_out_during_the_run(bench, capsys, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(benchmarking.Workload, "random_inputs", fail)
    with pytest.raises(SystemExit, match="2"):
        bench()
    assert "memory ran out; pass fewer --tokens" in capsys.readouterr().err.splitlines()[-1]


def test_the_compilers_figure_is_checked_before_the_program_runs(bench, capsys, monkeypatch):
    monkeypatch.setattr(benchmarking.Chain, "workspace_bytes", 10**15)
    with pytest.raises(SystemExit, match="2"):
        bench()
    assert "timing 20 tokens takes 1000000.0 GB" in capsys.readouterr().err


def test_the_page_states_the_limits():
    page = (ROOT / "docs" / "cli.md").read_text("utf-8")
    for limit in (workload.MAX_TOKENS, *dataclasses.astuple(workload.MAX_SHAPE)):
        assert f"| {limit:,} |" in page
