"""Two facts of an accelerator set a step's route: whether XLA runs on it, and has it float64."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from funclip.bridge._compat.jax import leave_gpu_memory_to_torch, start_jax

HOST = torch.device("cpu")
leave_gpu_memory_to_torch()

# A few numbers. They are NumPy's where the host has them, and torch's where it would have to wait.
Vector = np.ndarray | Tensor


class Accelerator(NamedTuple):
    runs_xla: bool  # if so, XLA decides there, and the host doesn't wait. If not, on the host.
    has_float64: bool  # if not, the host adds up the norms of short rows


ACCELERATORS: dict[torch.device, Accelerator | None] = {HOST: None}  # filled as devices are met


def accelerator_of(device: torch.device) -> Accelerator | None:
    """None for the CPU."""
    if device not in ACCELERATORS:
        ACCELERATORS[device] = _examine(device)
    return ACCELERATORS[device]


def is_host(device: torch.device) -> bool:
    return accelerator_of(device) is None


def decides_on(device: torch.device) -> bool:
    """Whether this is an accelerator that XLA runs on."""
    accelerator = accelerator_of(device)
    return accelerator is not None and accelerator.runs_xla


def can_decide_in_torch(device: torch.device) -> bool:
    """Whether this is an accelerator whose norms stay on it."""
    return not is_host(device) and has_float64(device)


def has_float64(device: torch.device) -> bool:
    accelerator = accelerator_of(device)
    return accelerator is None or accelerator.has_float64


def float64_home(device: torch.device) -> torch.device:
    """Where to keep norms for `device`."""
    return device if has_float64(device) else HOST


def upload(values: Vector, device: torch.device) -> Tensor:
    """A copy that doesn't wait, as one from pageable memory to a GPU would."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def jax_device(device: torch.device) -> "jax.Device":
    """Raises a RuntimeError if JAX has no such device."""
    with same_cuda_device():
        start_jax(only_gpu=_gpu_of_this_rank(device))
    for candidate in jax.local_devices(backend=device.type):
        if device.index in (None, candidate.local_hardware_id):
            return candidate
    raise RuntimeError(f"JAX has not opened {device}.")


def same_cuda_device() -> AbstractContextManager[object]:
    """XLA changes the thread's current CUDA device, and this changes it back."""
    has_started = torch.cuda.is_initialized()
    return torch.cuda.device(torch.cuda.current_device()) if has_started else nullcontext()


def _examine(device: torch.device) -> Accelerator:
    if device.type in ("xla", "lazy"):
        raise ValueError(
            f"Tensors on {device.type!r} have no memory to clip in place. Use torch's own clipping."
        )
    if device.type != "cuda":
        return Accelerator(runs_xla=False, has_float64=False)
    try:
        jax_device(device)
    except RuntimeError:
        return Accelerator(runs_xla=False, has_float64=True)
    return Accelerator(runs_xla=True, has_float64=True)


def _gpu_of_this_rank(device: torch.device) -> int | None:
    """None for a process that has the machine to itself. The model may not be on its GPU yet."""
    local_rank = os.environ.get("LOCAL_RANK")
    is_rank = local_rank is not None or (dist.is_available() and dist.is_initialized())
    if not (is_rank and torch.cuda.is_available()):
        return None
    if device.type == "cuda":
        return device.index
    if local_rank is not None:
        return int(local_rank) % torch.cuda.device_count()
    return torch.cuda.current_device()
