"""The crossing: torch tensors seen as JAX arrays and back, with no copy.

On CUDA, DLPack orders the streams. An import makes JAX's stream wait for torch's current one, and
an export makes torch's wait for the result. So once a result has come back through `to_torch`,
torch may write to, or free, all that it was computed from. On the CPU `to_torch` simply blocks.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from funclip._fork import check_not_forked

ALIGNMENT = 64  # bytes; XLA copies a buffer that starts anywhere else

# JAX would take most of the GPU's memory at its first use. That memory is torch's.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def on_host(device: torch.device) -> bool:
    """Whether values on `device` can be read without waiting for an accelerator."""
    return device.type == "cpu"


@functools.cache
def jax_device(device: torch.device) -> jax.Device:
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(
            f"JAX can't read tensors on {device.type!r}. Use CPU or CUDA gradients, or "
            "torch.nn.utils for this device."
        )
    try:
        devices = jax.local_devices(backend=device.type)
    except RuntimeError as error:
        raise RuntimeError(
            f"The gradients are on {device}, but JAX has no {device.type} backend. For CUDA, run "
            'pip install "jax[cuda13]" (or "jax[cuda12]", to match torch). If JAX_PLATFORMS is '
            f"set, it must include {device.type}."
        ) from error
    for candidate in devices:
        if device.type == "cpu" or candidate.local_hardware_id == device.index:
            return candidate
    raise RuntimeError(f"JAX can't see {device}. Add its index to JAX_CUDA_VISIBLE_DEVICES.")


@contextmanager
def running_on(device: torch.device, x64: bool = True) -> Iterator[None]:
    """Run JAX beside the tensors. Without `x64` it would narrow float64 in silence."""
    check_not_forked()
    with jax.default_device(jax_device(device)), jax.enable_x64(x64):
        yield


def to_jax(tensor: Tensor) -> jax.Array | np.ndarray:
    """An argument for a jitted function. Shares memory with a contiguous, aligned tensor."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.is_cpu:
        # NumPy's importer is several times cheaper than JAX's, but lacks bfloat16.
        if tensor.dtype == torch.bfloat16:
            return np.from_dlpack(tensor.view(torch.int16)).view(jnp.bfloat16)
        return np.from_dlpack(tensor)
    with torch.cuda.device(tensor.device):  # torch exports from the current device only
        return jax.dlpack.from_dlpack(tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor)


def to_torch(array: jax.Array) -> Tensor:
    """A view of `array`, which must not be written to."""
    # A bare capsule is quicker, but only the full protocol orders streams.
    (device,) = array.devices()
    return torch.from_dlpack(array.__dlpack__() if device.platform == "cpu" else array)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Host values on `device`. A copy from pageable memory would wait for the stream."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
