"""The program as a process: its signals, and its environment."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import ROOT


def start(command, stdout=subprocess.PIPE, **variables):
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "kernels")))
    return subprocess.Popen(
        [sys.executable, "-m", "tpu_moe", *command.split()],
        env=os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"} | variables,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_ctrl_c_is_quiet_and_keeps_the_earlier_result(config):
    Path("out.json").write_text(earlier := '{"layer": "", "device": "", "jax": "", "results": []}')
    with start(f"bench config.json --json out.json --tokens {' '.join(map(str, range(1, 100)))}") as process:
        next(line for line in process.stderr if line.startswith("[1/"))
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read().splitlines()
    assert process.returncode == -signal.SIGINT and all(line.endswith(" tokens") for line in rest)
    assert Path("out.json").read_text() == earlier and set(os.listdir()) == {"config.json", "out.json"}


def test_a_closed_pipe_is_quiet_and_costs_no_file(config):
    reader, writer = os.pipe()
    os.close(reader)
    with start("bench config.json --tokens 20 --json out.json", stdout=writer) as process:
        os.close(writer)
        progress = process.stderr.read()
    assert process.returncode == -signal.SIGPIPE and progress.endswith("20 tokens\n")
    assert "microseconds" in Path("out.json").read_text()


def test_a_platform_that_does_not_exist():
    process = start("explain", JAX_PLATFORMS="abacus")
    [message] = process.communicate()[1].splitlines()
    assert process.returncode == 2 and "abacus" in message
