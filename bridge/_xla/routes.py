"""A device's route says who measures its gradients, and where XLA decides."""

from contextlib import nullcontext, suppress
from enum import Enum, auto
from functools import cache
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from funclip.bridge._compat.jax import leave_gpu_memory_to_torch

HOST = torch.device("cpu")
leave_gpu_memory_to_torch()


class Route(Enum):
    CPU = auto()  # XLA and NumPy measure the gradients where they lie
    DEVICE = auto()  # torch measures, XLA decides on the same device, and the host doesn't wait
    HOST = auto()  # JAX can't reach the device, so torch's norms come to the host
    HOST_FLOAT32 = auto()  # the same, for a device that may lack float64


ROUTES = {HOST: Route.CPU}  # filled as devices are met; tests set entries


def route_of(device: torch.device) -> Route:
    return ROUTES.get(device) or ROUTES.setdefault(device, _find_route(device))


def _find_route(device: torch.device) -> Route:
    if device.type in ("xla", "lazy"):
        raise ValueError(
            f"Tensors on {device.type!r} have no memory to clip in place. Use torch's own clipping."
        )
    if device.type != "cuda":
        return Route.HOST_FLOAT32
    with same_cuda_device(), suppress(RuntimeError, StopIteration):  # JAX has no such device
        jax_device(device)
        return Route.DEVICE
    return Route.HOST


def float64_home(device: torch.device) -> torch.device:
    """Where to keep norms for `device`."""
    return HOST if route_of(device) is Route.HOST_FLOAT32 else device


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))
    if device.type == "cuda" and tensor.is_cpu:  # a copy from pageable memory waits for the stream
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def jax_device(device: torch.device) -> Any:
    devices = jax.local_devices(backend=device.type)
    return next(d for d in devices if device.index in (None, d.local_hardware_id))


def same_cuda_device() -> Any:
    """XLA changes the thread's current CUDA device, and this changes it back."""
    started = torch.cuda.is_initialized()
    return torch.cuda.device(torch.cuda.current_device()) if started else nullcontext()
