"""Calls into XLA. Tensors go in and come back over DLPack, which copies nothing."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.fork import check_not_forked
from funclip._base.trees import PyTree
from funclip.bridge._grads.devices import (
    HOST,
    Vector,
    decides_on,
    jax_device,
    same_cuda_device,
    upload,
)

Carried = TypeVar("Carried")
ALIGNMENT = 64  # bytes; XLA copies a buffer that starts anywhere else

_TRANSFER_GUARDS: Any = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_host,
    jax.transfer_guard_device_to_device,
)
_in_flight: list[tuple[torch.Event, object]] = []  # on torch's stream, and what must outlive it
_in_flight_lock = threading.Lock()


def call_xla(
    program: Callable[[PyTree, Carried], tuple[Array, Carried]],
    vectors: PyTree,
    state: Carried,
    device: torch.device,
    float64: bool,
) -> tuple[Vector, Carried]:
    """`program(vectors, state)` gives one array and a new state, which stays with XLA.

    Where XLA runs on `device`, nothing waits. Otherwise the vectors come to the host.
    """

    def on_device(vector: Vector) -> Array:
        dtype = torch.float64 if float64 else torch.float32
        return to_jax(upload(vector, device).to(dtype), device)

    with running_on(device, float64), np.errstate(over="ignore"):
        if decides_on(device):
            arrays = jax.tree.map(on_device, vectors)
            result, state = program(arrays, state)
            return to_torch([result], device, inputs=arrays)[0], state
        result, state = program(jax.tree.map(partial(on_host, float64=float64), vectors), state)
        return np.array(result), state


def on_host(vector: Vector, float64: bool) -> np.ndarray:
    values = vector.numpy(force=True) if isinstance(vector, Tensor) else vector
    return values.astype(np.float64 if float64 else np.float32)


class running_on:
    """Run JAX where `device`'s decisions are made, whatever the caller has set for their own JAX.

    Without `float64` JAX would narrow in silence. Every step comes here, so only the settings that
    differ are entered, and it is a class: a generator would double the cost.
    """

    def __init__(self, device: torch.device, float64: bool) -> None:
        check_not_forked()
        self._device = jax_device(device if decides_on(device) else HOST)
        self._float64 = float64

    def __enter__(self) -> "jax.Device":
        settings: list[AbstractContextManager[object]] = [same_cuda_device()]
        if (jax.default_device.value or _first_jax_device()) != self._device:
            settings.append(jax.default_device(self._device))
        if jax.enable_x64.value != self._float64:
            settings.append(jax.enable_x64(self._float64))
        if jax.debug_nans.value or jax.debug_infs.value:
            settings += [jax.debug_nans(False), jax.debug_infs(False)]
        settings += [guard("allow") for guard in _TRANSFER_GUARDS if guard.value is not None]
        if not jax.sharding.get_abstract_mesh().empty:
            settings.append(jax.set_mesh(None))
        for setting in settings:
            setting.__enter__()
        self._settings = settings
        return self._device

    def __exit__(self, *_: object) -> None:
        for setting in self._settings:
            setting.__exit__(None, None, None)


def to_jax(tensor: Tensor, device: torch.device) -> Array:
    """For `running_on(device)`. It shares the memory of a contiguous, aligned tensor there."""
    tensor = tensor.detach().to(device if decides_on(device) else HOST)
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if tensor.data_ptr() % ALIGNMENT:
        tensor = tensor.clone()
    if tensor.is_cpu:
        return jax.dlpack.from_dlpack(_HostMemory(tensor))
    with torch.accelerator.device_index(device.index):  # torch exports only from the current one
        return jax.dlpack.from_dlpack(tensor)


def to_torch(
    arrays: Sequence[Array],
    device: torch.device,
    into: Sequence[Tensor | None] | None = None,
    inputs: object = None,
) -> list[Tensor]:
    """Copies that torch owns, or none if they go `into` tensors.

    Args:
        inputs: what XLA is reading to make the arrays. It is kept alive for that long.
    """
    views = [torch.from_dlpack(x) for x in arrays]  # makes torch's stream wait for XLA's
    for target, view in zip(into or (), views, strict=False):
        if target is not None:
            target.copy_(view)
    copies = [view.clone() for view in views] if into is None else []
    if decides_on(device):
        # Each side's allocator knows only its own streams, and would reuse memory that the other
        # still reads. This event comes after both XLA's program and our copies.
        event = record_event(device)
        with _in_flight_lock:
            _in_flight.append((event, (inputs, views)))
            _in_flight[:] = [(event, kept) for event, kept in _in_flight if not event.query()]
    return copies


def record_event(device: torch.device) -> torch.Event:
    streams = torch.get_device_module(device)
    event = streams.Event()
    event.record(streams.current_stream(device))
    return event


class _HostMemory:
    """torch offers pinned memory, as of offloaded gradients, as CUDA's. JAX would want a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: object) -> object:
        return torch.to_dlpack(self._tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return torch.utils.dlpack.DLDeviceType.kDLCPU, 0


@cache
def _first_jax_device() -> "jax.Device":
    return jax.local_devices()[0]
