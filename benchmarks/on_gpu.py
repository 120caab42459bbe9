"""Run the GPU's tests and benchmarks, offline and in under 8 minutes, and write what they print.

It needs torch, jax and optax for CUDA, cloudpickle, pytest, pytest-xdist and hypothesis.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Stage(NamedTuple):
    file: str
    seconds: int  # after which it is stopped, and fails
    command: str


def stages(device: str) -> list[Stage]:
    """The tables come first, since they are short and the tests can fill any time."""
    tables = f"benchmarks/run.py --device {device}"
    tests = "-m pytest -q --tb=short -p no:cacheprovider"
    if device == "cuda":
        tests += " -n 12 --dist load"
        bridge = "tests/torch_bridge -k 'cuda-DEVICE or cuda-HOST or test_gpu'"
        core = " ".join(f"tests/core/test_{x}.py" for x in ("norm", "clippers", "layers", "guard"))
    else:
        bridge = "tests/torch_bridge/test_streams.py -k 'DEVICE and general'"
        core = "tests/core/test_norm.py -k float64_accumulation"
    return [
        Stage("jax-on-device.md", 50, f"{tables} --decide-on device --only bridge wrapper"),
        Stage("jax-on-host.md", 50, f"{tables} --decide-on host --only bridge wrapper"),
        Stage("optax.md", 120, f"{tables} --only optax guard"),
        Stage("bridge-tests.txt", 140, f"{tests} {bridge}"),
        Stage("core-tests.txt", 100, f"{tests} {core}"),
    ]


def passes(stage: Stage, folder: Path, environment: dict[str, str]) -> bool:
    # `timeout` stops the whole process group, so no worker keeps the GPU.
    command = ["timeout", "--kill-after=2", str(stage.seconds), sys.executable]
    command += shlex.split(stage.command)
    start = time.perf_counter()
    with (folder / stage.file).open("w") as file:
        code = subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    outcome = {0: "passed", 124: "RAN OUT OF TIME"}.get(code, "FAILED")
    print(f"{stage.file}: {outcome} in {time.perf_counter() - start:.0f} s", flush=True)
    return code == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, on tiny work"
    )
    arguments = parser.parse_args()
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),  # so nothing need be installed
        "JAX_PLATFORMS": "cuda,cpu" if arguments.device == "cuda" else "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "BENCHMARK_REHEARSAL": "1" * (arguments.device == "cpu"),
        "FUNCLIP_TEST_DEVICE": arguments.device,
    }
    arguments.folder.mkdir(parents=True, exist_ok=True)
    results = [passes(x, arguments.folder, environment) for x in stages(arguments.device)]
    sys.exit(not all(results))
