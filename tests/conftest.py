import atexit
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings
from peers import MISSING

QUICK = {
    "core": ["clippers", "metrics", "observing", "embedding"],
    "torch_bridge": ["functional", "optimizer", "stabilize", "saved_states"],
}

os.environ["MPLBACKEND"] = "agg"
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker's threads would spin on the others' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# XLA splits a program to compile it on many cores. For small ones that only costs time.
flags = ["--xla_cpu_parallel_codegen_split_count=1"]
if "FUNCLIP_TEST_OPTIMIZED" not in os.environ:  # most of the tests' time is in making machine code
    flags += ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    if jax.__version_info__ < (0, 11):  # a flag that XLA doesn't know is fatal
        flags += ["--xla_cpu_use_fusion_emitters=false"]
os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])

# XLA is given the whole call stack of each operation, and pytest's is deep.
jax.config.update("jax_traceback_in_locations_limit", 0)

# Many tests compile the same small programs. JAX locks no file, so processes don't share.
jax.config.update("jax_compilation_cache_dir", cache := tempfile.mkdtemp())
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
atexit.register(shutil.rmtree, cache)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

collect_ignore = [] if importlib.util.find_spec("torch") else ["torch_bridge"]
if "FUNCLIP_TEST_TARGETS" not in os.environ:
    collect_ignore.append("targets")  # benchmarks/targets/run.sh runs these
if jax.device_count() < 4:
    collect_ignore.append("core/sharded")  # test_sharded.py runs these on four devices


def pytest_addoption(parser):
    parser.addoption("--all-routes", action="store_true", help="every bridge test on every route")
    parser.addoption("--slow", action="store_true", help="the tests marked slow too")
    parser.addoption("--list-missing", type=Path, help="a file for the tests that lacked a package")


def pytest_terminal_summary(terminalreporter, config):
    """`pytest @file` then runs those tests."""
    if path := config.option.list_missing:
        skipped = terminalreporter.stats.get("skipped", [])
        path.write_text("".join(f"{x.nodeid}\n" for x in skipped if MISSING in x.longrepr[2]))


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the few longest tests last


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in QUICK.get(item.path.parent.name, []):
        item.add_marker("quick")
    if item.get_closest_marker("slow") and not item.config.option.slow:
        item.add_marker(pytest.mark.skip(reason="slow: .ci/release runs it, with --slow"))


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate's state is global. A Trainer's loader stays in it until the collector runs."""
    yield
    for name in [x for x in os.environ if x.startswith("ACCELERATE_")]:  # a Trainer sets some
        del os.environ[name]
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compiles():
    """A list that grows by one each time XLA compiles a program."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x + 1)(0.0)
    assert seen, "JAX no longer reports compiles by this event"
    seen.clear()
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
