"""Calls into XLA. Tensors go in over DLPack or as NumPy's views, and come back over DLPack."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.fork import check_not_forked
from funclip.bridge._xla.routes import HOST, Route, jax_device, route_of, same_cuda_device, upload

ALIGNMENT = 64  # bytes; XLA copies a buffer that starts anywhere else

# A few numbers. They are NumPy's where the host has them, and torch's where it would have to wait.
Vector = np.ndarray | Tensor

_TRANSFER_GUARDS: Any = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_host,
    jax.transfer_guard_device_to_device,
)
_in_flight: list[tuple[Any, object]] = []  # an event on torch's stream, and what must outlive it
_in_flight_lock = threading.Lock()


def call_on_vectors(
    program: Callable[[dict[str, Any], Any], tuple[Array, Any]],
    vectors: Mapping[str, Vector],
    state: Any,
    device: torch.device,
    float64: bool,
) -> tuple[Vector, Any]:
    """`program(vectors, state)` gives one vector and a new state. Only a host route waits."""
    with running_on(device, float64), np.errstate(over="ignore"):
        if route_of(device) is Route.DEVICE:
            dtype = torch.float64 if float64 else torch.float32
            arrays = {k: to_jax(upload(x, device).to(dtype), device) for k, x in vectors.items()}
            result, state = program(arrays, state)
            return to_torch([result], device, inputs=arrays)[0], state
        arrays = {k: _to_numpy(x).astype("d" if float64 else "f") for k, x in vectors.items()}
        result, state = program(arrays, state)
        return np.array(result), state


class running_on:
    """Run JAX where `device`'s decisions are made, whatever the caller has set for their own JAX.

    Without `float64` JAX would narrow in silence. A generator would double the cost.
    """

    def __init__(self, device: torch.device, float64: bool) -> None:
        check_not_forked()
        self.place = jax_device(device if route_of(device) is Route.DEVICE else HOST)
        self.float64 = float64

    def __enter__(self) -> Any:
        wanted: list[tuple[Any, Any]] = [
            (jax.default_device, self.place),
            (jax.enable_x64, self.float64),
            (jax.debug_nans, False),
            (jax.debug_infs, False),
        ]
        self.settings = [setting(value) for setting, value in wanted if setting.value != value]
        self.settings += [guard("allow") for guard in _TRANSFER_GUARDS if guard.value is not None]
        if not jax.sharding.get_abstract_mesh().empty:
            self.settings.append(jax.set_mesh(None))
        self.settings.append(same_cuda_device())
        for setting in self.settings:
            setting.__enter__()
        return self.place

    def __exit__(self, *_: object) -> None:
        for setting in self.settings:
            setting.__exit__(None, None, None)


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


def _to_numpy(vector: Vector) -> np.ndarray:
    return vector.numpy(force=True) if isinstance(vector, Tensor) else vector
