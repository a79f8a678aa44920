"""No output takes the place of an input or of another file, and no failed run costs an earlier result."""

import argparse
import errno
import json
import os
from pathlib import Path

import pytest

from benchmarks.hopper import cases
from tpu_moe import benchmarking

EARLIER = json.dumps({"layer": "", "device": "", "jax": "", "results": []})


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--json config.json", "would write over config.json"),
        ("--plot config.json", "would write over config.json"),
        ("--json model", "cannot be written"),
        ("--json absent/../config.json", "would write over"),
        ("config.json --json config.json", "the same file as the model's config"),
        ("config.json --json soft.png", "the same file as the model's config"),
        ("config.json --plot hard.png", "the same file as the model's config"),
        ("soft.png --json config.json", "the same file as the model's config"),
        ("model --json model/config.json", "the same file as the model's config"),
        ("model --json model/tokenizer.json", "not an earlier result"),
        ("--json new.svg --plot ./new.svg", "the same file as --json"),
        ("--json new.json --plot dangling.png", "the same file as --json"),
        ("--plot photo.png", "not an earlier result"),
        ("--json photo.png", "not an earlier result"),
        ("--json absent/out.json", "cannot be written"),
        ("--json config.json/out.json", "cannot be written"),
        ("--json loop.json", "cannot be written"),
        ("--plot out.txt", "end it in .png"),
    ],
)
def test_an_output_is_refused_before_the_run(refusal, options, message):
    Path("model").mkdir()
    Path("model/config.json").write_bytes(Path("config.json").read_bytes())
    Path("model/tokenizer.json").write_text('{"results": []}')
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("hard.png").hardlink_to("config.json")
    for link, file in [("soft.png", "config.json"), ("dangling.png", "new.json"), ("loop.json", "loop.json")]:
        Path(link).symlink_to(file)
    before = files()
    assert message in refusal(f"bench {options}")
    assert files() == before


@pytest.mark.parametrize("picture", ["out.png", "out.svg", "out.PDF"])
def test_an_earlier_result_is_replaced_and_keeps_its_link_and_mode(bench, picture):
    Path("kept.json").touch(0o600)
    Path("out.json").symlink_to("kept.json")
    assert bench("--json", "out.json", "--plot", picture)[0] == 0
    first_picture = Path(picture).read_bytes()
    assert bench("--json", "out.json", "--plot", picture, "--tokens", "21")[0] == 0
    assert json.loads(Path("kept.json").read_text())["results"][0]["tokens"] == 21
    assert Path(picture).read_bytes() != first_picture
    assert Path("out.json").is_symlink() and Path("kept.json").stat().st_mode & 0o777 == 0o600
    assert set(os.listdir()) == {"config.json", "kept.json", "out.json", picture}


def test_a_pipe_is_written_in_place(bench):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert bench("--json", "pipe")[0] == 0
        assert json.load(reader)["results"][0]["tokens"] == 20


def test_a_wrong_result_does_not_replace_an_earlier_one(bench, monkeypatch):
    Path("out.json").write_text(EARLIER)
    monkeypatch.setattr(benchmarking, "fused_moe_gmm", lambda x, *_, **__: x)
    status, out, progress = bench("--json", "out.json")
    assert status == 1 and "WRONG" in out and "keeps its earlier result" in progress
    assert Path("out.json").read_text() == EARLIER


def test_a_full_disk_costs_neither_the_earlier_result_nor_the_table(bench, monkeypatch, capsys):
    def write_part(path, contents):
        path.write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out.json").write_text(EARLIER)
    before = files()
    monkeypatch.setattr(Path, "write_bytes", write_part)
    with pytest.raises(SystemExit, match="2"):
        bench("--json", "out.json")
    out, message = capsys.readouterr()
    assert "time, us" in out and "No space left" in message and files() == before


def test_the_benchmark_scripts_replace_only_their_own_results(config):
    for earlier in cases.RESULTS.glob("*.json"):
        Path("earlier.json").write_bytes(earlier.read_bytes())
        assert cases.results_file("earlier.json") == Path("earlier.json")
    for path, message in [("config.json", "not an earlier result"), ("absent/out.json", "cannot be written")]:
        with pytest.raises(argparse.ArgumentTypeError, match=message):
            cases.results_file(path)
