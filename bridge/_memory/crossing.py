"""The crossing between torch and XLA, over DLPack, and the route that each device takes."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from enum import Enum, auto
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.fork import check_not_forked

ALIGNMENT = 64  # bytes; XLA copies a buffer that starts anywhere else
HOST = torch.device("cpu")

# Norms or an answer. On the host they are plain floats, which cost far less than tensors.
Vector = list[float] | Tensor

# JAX would take most of the GPU's memory at its first use. That memory is torch's.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Route(Enum):
    CPU = auto()  # XLA and NumPy measure the gradients where they lie
    DEVICE = auto()  # torch measures, XLA decides on the same device, and the host doesn't wait
    HOST = auto()  # JAX can't reach the device, so torch's norms come to the host
    HOST_FLOAT32 = auto()  # the same, for a device that may lack float64


ROUTES = {HOST: Route.CPU}  # filled as devices are met; tests set entries
_in_flight: list[tuple[Any, object]] = []  # an event on torch's stream, and what must outlive it
_in_flight_lock = threading.Lock()


def route_of(device: torch.device) -> Route:
    if device not in ROUTES and device.type != "cuda":
        ROUTES[device] = Route.HOST_FLOAT32
    elif device not in ROUTES:
        ROUTES[device] = Route.HOST
        with _same_cuda_device(), suppress(RuntimeError, StopIteration):  # JAX has no such device
            _jax_device(device)
            ROUTES[device] = Route.DEVICE
    return ROUTES[device]


def cross(
    program: Callable[..., tuple[list[Array], Any]],
    tensors: Sequence[Tensor],
    *arguments: Any,
    device: torch.device,
    x64: bool,
    into: Sequence[Tensor | None] | None = None,
) -> tuple[list[Tensor], Any]:
    """Launch `program(arrays, *arguments)`, which returns arrays for torch and a state to keep."""
    with running_on(device, x64):
        arrays = [to_jax(tensor, device) for tensor in tensors]
        results, state = program(arrays, *arguments)
        return to_torch(results, device, into, inputs=arrays), state


def ask(
    program: Callable[..., tuple[list[Array], Any]],
    vectors: list[Vector],
    state: Any,
    device: torch.device,
    wide: bool,
) -> tuple[Vector, Any]:
    """`cross` for a few numbers, in float64 only if `wide`, as a rule would meet them in JAX."""
    if route_of(device) is Route.DEVICE:
        tensors = [
            as_tensor(x, device).to(torch.float64 if wide else torch.float32) for x in vectors
        ]
        (answer,), state = cross(program, tensors, state, device=device, x64=wide)
        return answer, state
    numbers = [x if isinstance(x, list) else x.numpy(force=True) for x in vectors]
    with running_on(device, wide), np.errstate(over="ignore"):
        (array,), state = program([np.array(x, "d" if wide else "f") for x in numbers], state)
        return np.asarray(array).tolist(), state


class running_on:
    """Run JAX where `device`'s decisions are made, whatever the caller has set for their own JAX.

    Without `x64` JAX would narrow float64 in silence. A generator would double the cost.
    """

    def __init__(self, device: torch.device, x64: bool) -> None:
        check_not_forked()
        self.place = _jax_device(device if route_of(device) is Route.DEVICE else HOST)
        self.x64 = x64

    def __enter__(self) -> Any:
        self.settings: list[Any] = [
            jax.set_mesh(None),
            jax.default_device(self.place),
            jax.enable_x64(self.x64),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard_host_to_device("allow"),
            jax.transfer_guard_device_to_host("allow"),
        ]
        if torch.cuda.is_initialized():
            self.settings += [_same_cuda_device(), jax.transfer_guard_device_to_device("allow")]
        for setting in self.settings:
            setting.__enter__()
        return self.place

    def __exit__(self, *_: object) -> None:
        for setting in self.settings:
            setting.__exit__(None, None, None)


def as_tensor(vector: Vector, device: torch.device) -> Tensor:
    return (
        upload(np.array(vector, float), device) if isinstance(vector, list) else vector.to(device)
    )


def to_jax(tensor: Tensor, device: torch.device) -> Any:
    """An argument for a jitted function. Shares memory with a contiguous, aligned tensor."""
    if route_of(device) is Route.DEVICE:
        tensor = tensor.detach().to(device).resolve_conj().resolve_neg().contiguous()
        with torch.accelerator.device_index(device.index):  # torch exports only from the current
            return jax.dlpack.from_dlpack(
                tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor
            )
    # NumPy's view is several times cheaper than JAX's import, but lacks bfloat16.
    if tensor.dtype == torch.bfloat16:
        return tensor.resolve_neg().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
    return tensor.numpy(force=True)


def to_torch(
    arrays: Sequence[Array],
    device: torch.device,
    into: Sequence[Tensor | None] | None = None,
    inputs: object = None,
) -> list[Tensor]:
    """Copies that torch owns, or none if they go `into` tensors. On a host route this waits."""
    views = [torch.from_dlpack(x) for x in arrays]  # makes torch's stream wait for XLA's
    for target, view in zip(into or (), views, strict=False):
        if target is not None:
            target.copy_(view)
    copies = [view.clone() for view in views] if into is None else []
    if route_of(device) is Route.DEVICE:
        # Each side's allocator knows only its own streams, and would reuse memory that the other
        # still reads. This event comes after both XLA's program and our copies.
        streams = torch.get_device_module(device)
        event = streams.Event()
        event.record(streams.current_stream(device))
        with _in_flight_lock:
            _in_flight.append((event, (inputs, views)))
            _in_flight[:] = [entry for entry in _in_flight if not entry[0].query()]
    return copies


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Host values on `device`. A copy from pageable memory would wait for a CUDA stream."""
    tensor = torch.from_numpy(values)
    is_cuda = device.type == "cuda"
    return (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)


def check_not_capturing(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A CUDA graph can't capture funclip's decision, which runs in XLA: replays would not "
            "clip. Capture the forward and backward passes, and clip outside the graph."
        )


@cache
def _jax_device(device: torch.device) -> Any:
    devices = jax.local_devices(backend=device.type)
    return next(d for d in devices if device.index in (None, d.local_hardware_id))


def _same_cuda_device() -> Any:
    """XLA changes the thread's current CUDA device, and this changes it back."""
    started = torch.cuda.is_initialized()
    return torch.cuda.device(torch.cuda.current_device()) if started else nullcontext()
