"""Run the GPU's tests and benchmarks offline, each stage in under three minutes, into a folder.

It needs torch, jax and optax for CUDA, cloudpickle, pytest, pytest-xdist and hypothesis.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
BRIDGE = "tests/torch_bridge"
SECONDS = 170  # after which a stage is stopped, and fails


def stages(device: str) -> dict[str, str]:
    """Each one's arguments for Python. On the CPU, a few tests stand for the rest."""
    tables = f"benchmarks/run.py --device {device}"
    tests = "-m pytest -q --tb=short -p no:cacheprovider"
    core = " ".join(f"tests/core/test_{x}.py" for x in ("norm", "clippers", "layers", "guard"))

    def pytest(on_gpu: str, rehearsal: str) -> str:
        return f"{tests} -n 12 --dist load {on_gpu}" if device == "cuda" else f"{tests} {rehearsal}"

    def route(name: str) -> str:
        return pytest(f"{BRIDGE} -k cuda-{name}", f"{BRIDGE}/test_routes.py -k 'sgd and {name}'")

    return {
        "gpu-tests": pytest(f"{BRIDGE}/test_gpu.py", f"{BRIDGE}/test_waits.py -k drop-in"),
        "plain-jax-tests": route("HOST"),
        "cuda-jax-tests": route("DEVICE"),
        "core-tests": pytest(core, f"{core} -k float64_accumulation"),
        "plain-jax-tables": f"{tables} --decide-on host --only bridge stabilize wrapper",
        "cuda-jax-tables": f"{tables} --decide-on device --only bridge stabilize wrapper",
        "optax-tables": f"{tables} --only optax guard",
    }


def passes(name: str, arguments: str, folder: Path, environment: dict[str, str]) -> bool:
    # `timeout` stops the whole process group, so no worker keeps the GPU.
    command = ["timeout", "--kill-after=2", str(SECONDS), sys.executable, *shlex.split(arguments)]
    start = time.perf_counter()
    with (folder / f"{name}.txt").open("w") as file:
        code = subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    outcome = {0: "passed", 124: "RAN OUT OF TIME"}.get(code, "FAILED")
    print(f"{name}: {outcome} in {time.perf_counter() - start:.0f} s", flush=True)
    return code == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=stages("cuda"), default=list(stages("cuda")))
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
    commands = stages(arguments.device)
    results = [passes(x, commands[x], arguments.folder, environment) for x in arguments.only]
    sys.exit(not all(results))
