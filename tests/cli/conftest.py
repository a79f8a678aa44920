import json
from pathlib import Path

import pytest

from tpu_moe import cli

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Works in a folder that holds a small `config.json`. Calling it changes that file's fields."""
    monkeypatch.chdir(tmp_path)

    def write(**fields):
        Path("config.json").write_text(json.dumps(SIZES | fields))

    write()
    return write


@pytest.fixture
def bench(config, capsys):
    """Gives the exit code, the output and the progress."""
    return lambda *options: (
        cli.main(["bench", "config.json", "--tokens", "20", *options]),
        *capsys.readouterr(),
    )


@pytest.fixture
def refusal(config, capsys):
    """Gives the message of a command that must exit with 2, having printed one line and nothing else."""

    def run(command):
        with pytest.raises(SystemExit) as stop:
            cli.main(command.split())
        out, message = capsys.readouterr()
        assert (stop.value.code, out, message.count("\n")) == (2, "", 1), message
        assert len(message) < 700
        return message

    return run
