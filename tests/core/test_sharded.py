"""Sharding needs several devices, and JAX fixes their number when it starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TWO_PROCESSES = """
import sys
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
import funclip

rank, address = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh, specs = jax.make_mesh((2,), ("x",)), [P("x"), P()]
local = np.float32([3 + rank]), np.float32([12])
shardings = [NamedSharding(mesh, spec) for spec in specs]
grads = list(map(jax.make_array_from_process_local_data, shardings, local))
clipper = funclip.clip_by_global_norm(6.5, shard_specs=specs)
step = lambda grads: clipper.update(grads, clipper.init(grads))
with jax.set_mesh(mesh):
    for run in (step, jax.shard_map(step, in_specs=(specs,), out_specs=(specs, P()))):
        updates, state = jax.jit(run)(grads)
        np.testing.assert_allclose(state.grad_norm.addressable_data(0), 13, rtol=1e-6)
        np.testing.assert_allclose(updates[0].addressable_data(0), local[0] / 2, rtol=1e-6)
"""


def on_cpus(count):
    return {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def test_on_a_mesh_of_four_devices():
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent / "sharded"
    # These test XLA's partitioning, which comes before LLVM, so LLVM may do less.
    env = on_cpus(4) | {"XLA_FLAGS": "--xla_backend_optimization_level=1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_on_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = ([sys.executable, "-c", TWO_PROCESSES, str(rank), address] for rank in range(2))
    ranks = [subprocess.Popen(command, env=on_cpus(1)) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
