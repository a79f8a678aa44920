"""The benchmark for a real TPU, as far as it can be checked without one."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tpu_moe
from benchmarks import tpu_inference_layer, tpu_report, tpu_time
from benchmarks.tpu_report import Result
from benchmarks.tpu_time import Operation, Variant
from tpu_moe.benchmarking import Workload
from tpu_moe_kernels.simulator import chip_mesh, lower_for_chip
from tpu_moe_kernels.tpu import sparse_core


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, set_versions):
    monkeypatch.chdir(tmp_path)
    set_versions(None, None)


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")

    def run(*arguments):
        with pytest.raises(SystemExit, match="2"):
            tpu_time.main(arguments)
        return capsys.readouterr().err

    return run


@pytest.mark.slow
@pytest.mark.versions
def test_every_variant_runs_in_the_simulator_and_no_time_is_shown(capsys, tmp_path):
    assert tpu_time.main(["--simulate", "v7x", "--profile", "trace", "--report", "report.json"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" right") == 3 * (2 + 2 * len(sparse_core.LOWERINGS))
    assert not any(word in printed for word in ("microseconds", "fastest", "overtakes"))
    assert list((tmp_path / "trace").rglob("*.xplane.pb"))

    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["chip"], report["packages"]["jax"]) == ("simulated TPU7x", jax.__version__)
    assert {result["microseconds"] for result in report["results"]} == {None}


def test_the_environment_picks_the_kernels_that_run(set_versions):
    set_versions("v1", "v2")
    with tpu_moe.simulate("v7x"):
        operations = tpu_time.operations(Workload(tpu_time.TINY, shards=2), 8, with_peer=False)
        names = [[variant.name.split()[0] for variant in operation.variants] for operation in operations]
        ours = operations[0].variants[1]
        program = str(jax.make_jaxpr(ours.run)(*ours.arrays))
    assert [list(dict.fromkeys(row)) for row in names] == [["xla", "v1+v2"], ["xla", "v1"], ["xla", "v2"]]
    assert "ragged_gather_v1" in program and "ragged_gather_reduce_v2" in program


def test_failures_are_reported_and_the_other_variants_still_run(capsys, monkeypatch, tmp_path):
    runs = {"xla": jnp.negative, "wrong": jnp.abs, "refused": lambda x: x.reshape(7), "fine": jnp.negative}
    variants = [Variant(name, run, (jnp.ones(4),)) for name, run in runs.items()]
    operation = Operation("layer", 8, variants)
    times = [result.microseconds for result in tpu_time.measure(operation, timed=True)]
    assert [time is not None for time in times] == [True, False, False, True]

    monkeypatch.setattr(tpu_time, "operations", lambda *_, **__: [operation])
    for _ in range(2):  # the second replaces the first's report
        assert tpu_time.main(["--simulate", "v7x", "--report", "report.json"]) == 1
    assert "layer, refused, 8 tokens: TypeError" in capsys.readouterr().out
    failures = [result["failure"] for result in json.loads((tmp_path / "report.json").read_text())["results"]]
    assert "WRONG" in failures[1] and (failures[0], failures[3]) == (None, None)


def test_with_no_tpu_it_says_what_to_do(refusal, tmp_path):
    assert "--simulate v7x" in refusal()
    assert not list(tmp_path.iterdir())


def test_bad_input_is_refused_before_anything_runs(refusal, tmp_path, set_versions):
    (foreign := tmp_path / "tpu_time.json").write_text('{"results": []}')
    assert "not an earlier result" in refusal() and foreign.read_text() == '{"results": []}'
    assert "cannot be written" in refusal("--report", "absent/report.json")
    assert "pass a divisor" in refusal("--shards", "3")
    set_versions("v3", None)
    assert "RAGGED_GATHER_VERSION is 'v3'" in refusal()


def test_each_crossover_is_named():
    times = {
        "one_hot": {16: 1.0, 64: 3.0, 256: 9.0, 1024: 30.0},
        "v2": {16: 2.0, 64: 3.0, 256: 4.0, 1024: 8.0},
        "peer": {16: 3.0, 256: 3.5, 1024: 9.0},
    }
    results = [Result("layer", name, *cell) for name, row in times.items() for cell in row.items()]
    assert list(tpu_report.crossovers([*results, Result("gather", "v1", 16, 0.1)])) == [
        "layer: v2 overtakes one_hot between 16 and 256 tokens",
        "layer: v2 overtakes peer between 256 and 1024 tokens",
        "layer: peer overtakes one_hot between 16 and 256 tokens",
        "layer: peer overtakes v2 between 16 and 256 tokens",
    ]
    assert [line.split() for line in tpu_report.as_text(results).splitlines()[3:5]] == [
        ["64", "3.0", "3.0", "-", "one_hot"],
        ["256", "9.0", "4.0", "3.5", "peer"],
    ]


@pytest.mark.peers
@pytest.mark.parametrize("shards", [1, 2])
def test_the_peer_computes_the_same_shard(monkeypatch, shards):
    def matmul(lhs, rhs, scale, bias, group_sizes, offset, fuse_act=None, **_):
        """In place of its kernel, whose DMAs of a traced size Pallas's interpreter cannot run."""
        out = lax.ragged_dot(lhs, rhs, group_sizes[: len(rhs)], preferred_element_type=jnp.float32)
        gate, up = jnp.split(out, 2, axis=1)
        return (out if fuse_act is None else jax.nn.silu(gate) * up).astype(lhs.dtype)

    monkeypatch.setattr(tpu_inference_layer.load(), "gmm_wrapper", matmul)
    with tpu_moe.simulate("v7x", allow_rewrites=True):
        variants = tpu_time.operations(Workload(tpu_time.TINY, shards=shards), 8, with_peer=True)[0].variants
        results = list(tpu_time.measure(Operation("layer", 8, [variants[0], *variants[-2:]]), timed=False))
    assert {result.variant: result.failure for result in results} == dict.fromkeys(
        ["xla", "tpu-inference", "tpu-inference one-hot"]
    )


@pytest.mark.peers
@pytest.mark.parametrize(("tokens", "one_hot", "kernels"), [(16, True, 2), (8192, False, 4)])
def test_the_peer_lowers_with_its_own_matmul(monkeypatch, tokens, one_hot, kernels):
    tpu_inference_layer.load()
    mesh = chip_mesh("v7x", {"data": 1, "model": 1})
    monkeypatch.setattr(jax.sharding, "Mesh", lambda *_: mesh)
    monkeypatch.setattr(type(mesh), "devices", np.zeros(1))  # the peer counts them
    shapes = (tokens, 512), (tokens, 4096), (64, 4096, 2048), (64, 1024, 4096)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    layer = functools.partial(tpu_inference_layer.layer, top_k=10, one_hot=one_hot)
    program = lower_for_chip(functools.partial(tpu_time._repeat, layer, 2), *arrays, chip=mesh).as_text()
    assert program.count("@tpu_custom_call") == kernels
