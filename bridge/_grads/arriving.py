"""Read a device's numbers some steps late, when to do so is no wait."""

from typing import Generic

import jax
import torch
from torch import Tensor

from funclip.bridge._grads.dlpack import record_event
from funclip.bridge._grads.gradients import T

LAG = 4  # steps; by then the device has long sent what we read


class Arriving(Generic[T]):
    """Copies of a tree's tensors, on their way to the host."""

    def __init__(self, tree: T, device: torch.device) -> None:
        self._copies = jax.tree.map(lambda tensor: send(device, tensor), tree)
        self._arrival = record_event(device)

    def wait(self) -> T:
        self._arrival.synchronize()
        return self._copies


def send(device: torch.device, tensor: Tensor) -> Tensor:
    """It goes by way of `device`, so that an event on that stream says when it has arrived."""
    tensor = tensor.detach() if tensor.is_cpu else tensor.detach().to(device)
    return tensor.to("cpu", non_blocking=True, copy=True)
