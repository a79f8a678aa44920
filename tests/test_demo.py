"""The demo, and the README's example."""

import re
from pathlib import Path

from tpu_moe import cli, reference


def test_the_demo_prints_kernels_error_and_time(capsys):
    assert cli.main(["demo"]) == 0
    on_device, simulated = capsys.readouterr().out.split("On a simulated TPU v7x")
    assert "Back end: " in on_device and "ragged_gather_reduce_v2 read" in simulated
    for part in (on_device, simulated):
        assert re.search(r"Error: \S+ against float64, within", part) and "Time: " in part


def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    right = reference.fused_moe_gmm
    monkeypatch.setattr(reference, "fused_moe_gmm", lambda *arguments: 1.1 * right(*arguments))
    assert cli.main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_the_readmes_example(capsys):
    readme, names = (Path(__file__).parents[1] / "README.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    expected = reference.fused_moe_gmm(names["x"], names["experts"], names["routing"])
    assert reference.relative_error(names["y"], expected) < reference.TOLERANCES["bfloat16"]
    assert "Back end: " in capsys.readouterr().out
