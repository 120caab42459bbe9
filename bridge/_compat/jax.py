"""JAX reads its settings for GPUs once, when it starts, and takes all that it finds."""

import logging
import os

import jax


def leave_gpu_memory_to_torch() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def start_jax(only_gpu: int | None) -> None:
    """Unless it runs already. A choice of GPUs that the user has made stands."""
    if only_gpu is not None and jax.config.read("jax_cuda_visible_devices") == "all":
        jax.config.update("jax_cuda_visible_devices", str(only_gpu))
    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(_is_no_false_alarm)
    try:
        jax.local_devices()
    finally:
        logger.removeFilter(_is_no_false_alarm)


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """JAX for the CPU warns of "falling back" to it, but torch's work stays on the GPU."""
    return "An NVIDIA GPU may be present" not in record.getMessage()
