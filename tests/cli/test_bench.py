import json

import pytest

from tpu_moe import benchmarking
from tpu_moe.cli import chips


def test_table_progress_and_files(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(chips, "by_device_kind", lambda kind: chips.by_name("h100"))
    status, out, progress = bench("--tokens", "40", "20", "--json", "out.json", "--plot", "out.svg")
    assert status == 0 and "[2/2]" in progress
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["tokens"] for result in results] == [20, 40]
    for result, line in zip(results, out.splitlines()[-2:], strict=True):
        assert 0 < result["error"] < 6e-3
        assert line.split()[-3:-1] == [f"{result[key]:.1f}" for key in ("microseconds", "floor_microseconds")]
    picture = (tmp_path / "out.svg").read_text("utf-8")
    assert results[0]["kernels"] in picture and "floor" in picture


def test_a_wrong_result_fails_the_command(bench, monkeypatch):
    right = benchmarking.fused_moe_gmm
    monkeypatch.setattr(benchmarking, "fused_moe_gmm", lambda *args, **options: 2 * right(*args, **options))
    status, out, _ = bench("--json")
    assert status == 1 and json.loads(out)["results"][0]["error"] == pytest.approx(1, abs=0.02)
