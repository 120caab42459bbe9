"""JAX reads its allocator's setting from the environment, once, when it first runs."""

import os


def leave_gpu_memory_to_torch() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
