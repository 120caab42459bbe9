"""Gradients that stack several layers or experts, each of which is a part of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funclip._base.layers import Layers
from funclip._steps.layout import part_ranges


class Stacks:
    """The `layers` of each parameter. A rank may hold only some of them, as under FSDP2."""

    def __init__(self, layers: Sequence[Layers]) -> None:
        self.layers, self.ranges = layers, part_ranges(layers)
        self._held: dict[tuple[int, object], np.ndarray] = {}

    def split(
        self, tensors: Sequence[Tensor | None], parameters: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """A view of each part, or None where this rank has no values of it."""
        parts: list[Tensor | None] = [None] * self.ranges[-1].stop
        for slot, (tensor, layers) in enumerate(zip(tensors, self.layers, strict=True)):
            if not layers.dims:
                parts[self.ranges[slot].start] = tensor
            elif tensor is not None and tensor.numel() and parameters[slot].grad is not None:
                if tensor.layout != torch.strided:
                    raise ValueError("A sparse gradient can't be cut along layer_axes.")
                leading = tensor.movedim(layers.dims, tuple(range(len(layers.dims))))
                held = self.held(slot, parameters[slot].grad).squeeze(layers.within(tensor.ndim))
                for index, part in np.ndenumerate(held):
                    parts[part] = leading[index]
        return parts

    def held(self, slot: int, grad: Any) -> np.ndarray:
        """The numbers of the parts on this rank, shaped to broadcast against the gradient."""
        layers, placements = self.layers[slot], getattr(grad, "placements", None)
        key = slot, placements
        if key not in self._held:
            parts = np.array(self.ranges[slot]).reshape(layers.shape)
            parts = np.expand_dims(parts, layers.within(grad.ndim))
            if placements is not None:
                parts = _shard_like(grad, parts, layers.dims)
            self._held[key] = parts
        return self._held[key]


def _shard_like(grad: Any, parts: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
    from torch.distributed.tensor import Replicate, distribute_tensor

    along = [
        p if hasattr(p, "dim") and p.dim % grad.ndim in dims else Replicate()
        for p in grad.placements
    ]
    # Without a source rank, each cuts out its own share, and nothing is sent.
    shard = distribute_tensor(torch.from_numpy(parts), grad.device_mesh, along, src_data_rank=None)
    return shard.to_local().numpy(force=True)
