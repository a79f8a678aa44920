import re

from tpu_moe import cli, reference


def test_the_demo_prints_kernels_error_and_time(capsys, set_versions):
    set_versions(None, None)
    assert cli.main(["demo"]) == 0
    on_device, simulated = capsys.readouterr().out.split("On a simulated TPU v7x")
    assert "Back end: " in on_device
    assert "ragged_gather_v2 read" in simulated and "ragged_gather_reduce_v2 read" in simulated
    for part in (on_device, simulated):
        assert re.search(r"Error: \S+ against float64, within", part) and "Time: " in part


def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    right = reference.fused_moe_gmm
    monkeypatch.setattr(reference, "fused_moe_gmm", lambda *arguments: 1.1 * right(*arguments))
    assert cli.main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out
