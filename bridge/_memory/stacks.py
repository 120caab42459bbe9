"""Gradients that stack several layers or experts, each of which is a part of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funclip._base.layers import Layers
from funclip._steps.layout import part_ranges
from funclip.bridge._memory.crossing import upload


class Stacks:
    """The `layers` of each parameter. A rank may hold only some of them, as under FSDP2."""

    def __init__(self, layers: Sequence[Layers], parameters: Sequence[Tensor]) -> None:
        self.layers, self.parameters, self.ranges = layers, parameters, part_ranges(layers)
        self.stacked = [slot for slot, x in enumerate(layers) if x.dims]
        self._held: dict[Any, np.ndarray] = {}

    def only(self, slots: Sequence[int]) -> "Stacks":
        return Stacks([self.layers[i] for i in slots], [self.parameters[i] for i in slots])

    def split(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A view of each part, or None where this rank has no values of it."""
        parts: list[Tensor | None] = [None] * self.ranges[-1].stop
        for slot, (tensor, layers) in enumerate(zip(tensors, self.layers, strict=True)):
            if not layers.dims:
                parts[self.ranges[slot].start] = tensor
            elif tensor is not None and tensor.numel() and self.parameters[slot].grad is not None:
                if tensor.layout != torch.strided:
                    raise ValueError("A sparse gradient can't be cut along layer_axes.")
                leading = tensor.movedim(layers.dims, tuple(range(len(layers.dims))))
                for index, part in np.ndenumerate(
                    self.held(slot).squeeze(layers.within(tensor.ndim))
                ):
                    parts[part] = leading[index]
        return parts

    def multiply_(self, tensors: Sequence[Tensor | None], by_part: Tensor) -> Tensor:
        """Multiply the stacked tensors, and return what remains to multiply each tensor by."""
        for slot in self.stacked:
            if (tensor := tensors[slot]) is not None and tensor.numel():
                factors = by_part[upload(self.held(slot), by_part.device)]
                if not factors.is_cpu or (factors != 1).any():
                    wide = torch.promote_types(tensor.real.dtype, torch.float32)
                    tensor.mul_(factors.to(wide).to(tensor.device))
        firsts = [-1 if x.dims else r.start for x, r in zip(self.layers, self.ranges, strict=True)]
        return torch.cat([by_part, by_part.new_ones(1)])[upload(np.array(firsts), by_part.device)]

    def held(self, slot: int) -> np.ndarray:
        """The numbers of the parts on this rank, shaped to broadcast against the gradient."""
        grad: Any = self.parameters[slot].grad
        key, layers = (slot, getattr(grad, "placements", None)), self.layers[slot]
        if key not in self._held:
            parts = np.array(self.ranges[slot]).reshape(layers.shape)
            parts = np.expand_dims(parts, layers.within(grad.ndim))
            self._held[key] = parts if key[1] is None else _shard_like(grad, parts, layers.dims)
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
