"""Sharding needs several devices, and JAX fixes their number when it starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from peers import need

HERE = Path(__file__).parent


def on_cpus(count):
    return {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def test_on_a_mesh_of_four_devices():
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / "sharded"
    result = subprocess.run(command, env=on_cpus(4), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_on_two_processes(tmp_path):
    need("orbax.checkpoint")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = ([sys.executable, HERE / "two_hosts.py", str(n), address, tmp_path] for n in (0, 1))
    env = on_cpus(2) | {"PYTHONPATH": str(HERE.parent)}
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert (tmp_path / "report-0").read_text() == (tmp_path / "report-1").read_text()
    first, second = ((tmp_path / f"log-{n}").read_text().splitlines() for n in (0, 1))
    # Inside jit the first process logs for all. Outside, each logs for itself.
    assert [line.split()[2] for line in first] == ["step=4", "step=8", "step=8"] * 2
    assert second == [first[n].replace("rank=0", "rank=1") for n in (0, 3)]
