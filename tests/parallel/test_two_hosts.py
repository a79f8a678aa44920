"""Two processes, joined by `jax.distributed` on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_two_processes_give_the_reference_and_read_only_their_own_shards(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}",
        "no_grpc_proxy": "127.0.0.1",  # or gRPC would send even loopback through a proxy
    }

    logs, processes = [tmp_path / f"{index}.log" for index in range(2)], []
    try:
        for index, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.parallel.two_hosts", str(index), str(port)]
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        codes = [process.wait(timeout=180) for process in processes]
    finally:
        for process in processes:
            process.kill()
    first, second = (log.read_text() for log in logs)
    assert codes == [0, 0], first + second
    assert "rows [0, 4]" in first and "rows [8, 12]" in second
