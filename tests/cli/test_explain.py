import re
from pathlib import Path

import jax
import pytest

from tpu_moe import cli
from tpu_moe.cli import chips

CONFIGS = Path(__file__).parents[2] / "configs"
QWEN = CONFIGS / "Qwen3.5-397B-A17B.json"


def explain(capsys, *arguments):
    assert cli.main(["explain", *map(str, arguments)]) == 0
    return re.sub(" +", " ", capsys.readouterr().out)


@pytest.mark.versions
def test_a_tpu_that_is_not_here(capsys):
    out = explain(capsys, QWEN, "--chip", "v7x", "--tokens", 8192, "--shards", 8)
    assert "ragged_gather_v2" in out and "tensor_core_gmm tiles of" in out and "weight_copy" not in out
    assert f"weights {64 * 3 * 4096 * 1024 * 2 / 1e9:.1f} GB" in out
    assert f"gathered rows {81920 * 4096 * 2 / 1e6:.1f} MB" in out
    moved = 64 * 3 * 4096 * 1024 * 2 + 8192 * (2 * 4096 * 2 + 512 * 4)
    assert f"Floor: {moved / 3.7e6:.1f} us, set by memory" in out  # a device has half of a chip's 7.4 TB/s


def test_rows_that_the_matmuls_move_take_no_memory(capsys, set_versions):
    set_versions("one_hot", "one_hot")
    few, many = (explain(capsys, QWEN, "--chip", "v7x", "--tokens", n, "--shards", 8) for n in (16, 1024))
    for array in ("gathered rows", "rows before the sum"):
        assert array not in few and array in many


@pytest.mark.versions
def test_an_h100_that_is_not_here(capsys):
    out = explain(capsys, QWEN, "--chip", "H100", "--tokens", 32768, "--quantize", "int4")
    assert f"Floor: {6 * 4096 * 1024 * 32768 * 10 / 794e6:.1f} us, set by arithmetic" in out
    if jax.__version_info__ >= (0, 11, 2):
        assert "hopper_gmm" in out and "gathered rows" not in out and "weight_copy" not in out
    else:
        assert "need JAX 0.11.2" in out


def test_a_folder_on_this_device(capsys, tmp_path):
    (tmp_path / "config.json").write_bytes((CONFIGS / "Granite-3.1-1B-A400M.json").read_bytes())
    out = explain(capsys, tmp_path)
    assert "Back end: " in out and out == explain(capsys)


def test_devices_find_their_chip():
    assert chips.by_device_kind("TPU v6 lite") == chips.by_name("v6e")
    assert chips.by_device_kind("NVIDIA H100 80GB HBM3") == chips.by_name("h100")
    assert chips.by_device_kind("cpu") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.json"], "No such file or directory: 'absent.json'"),
        ([__file__], "is not JSON"),
        ([QWEN, "--shards", 3], "pass a divisor of the 512 experts"),
        (["--tokens", 0], "'0' is not a count"),
        (["--chip", "v9"], "invalid choice: 'v9'"),
        (["--tokens", 2**40], "split the batch"),
    ],
)
def test_bad_input_gets_a_message(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        explain(capsys, *arguments)
    assert message in capsys.readouterr().err
