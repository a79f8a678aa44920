"""The benchmark for a real TPU, as far as it can be checked without one."""

import pytest

from benchmarks import tpu_time
from tpu_moe_kernels.tpu import sparse_core


@pytest.mark.slow
@pytest.mark.versions
def test_every_variant_runs_in_the_simulator_and_no_time_is_shown(capsys, tmp_path):
    tpu_time.main(["--simulate", "v7x", "--profile", str(tmp_path)])
    printed = capsys.readouterr().out
    assert printed.count(" right") == 3 * (1 + 2 * len(sparse_core.LOWERINGS)) + 1
    assert "microseconds" not in printed
    assert "wins" not in printed
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_with_no_tpu_it_says_what_to_do(capsys, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    with pytest.raises(SystemExit):
        tpu_time.main([])
    assert "--simulate v7x" in capsys.readouterr().err


def test_a_variant_wins_from_the_size_after_its_last_loss():
    v2 = {16: 1.0, 64: 3.0, 256: 1.0, 1024: 1.0}
    times = {tokens: {tpu_time.BASELINE: 2.0, "v1": 3.0, "v2": time} for tokens, time in v2.items()}
    assert tpu_time.table("gather", times, simulated=False).splitlines()[-2:] == [
        "v1 loses at the largest size",
        "v2 wins from 256 tokens",
    ]
