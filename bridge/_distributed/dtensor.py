"""DTensor gradients: agree on their placements, and add up those that are Partial."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from funclip.bridge._distributed.collectives import all_reduce
from funclip.bridge._grads.devices import upload
from funclip.bridge._grads.gradients import is_dtensor


class Held(IntEnum):
    """How a gradient lies along one mesh dimension. Where ranks differ, the highest holds."""

    LIKELY_COPY = 0  # no gradient here, so a guess from the parameter
    LIKELY_SHARD = 1
    COPY = 2
    SHARD = 3
    SUM = 4
    MEAN = 5


def sharded_dims(tensor: Tensor) -> set[int]:
    placements: Any = tensor.placements if is_dtensor(tensor) else ()
    return {p.dim % tensor.ndim for p in placements if _shards(p)}


class MeshGradients:
    """The gradients on one device mesh. Making this checks them; `settle` talks to other ranks."""

    def __init__(
        self, slots: list[int], parameters: Sequence[Any], grads: Sequence[Any], mesh: Any
    ) -> None:
        self.slots = slots
        self.groups = {dim: mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1}
        self.parameters = [parameters[i] for i in slots]
        self.held = np.array([_held(parameters[i], grads[i]) for i in slots], np.int64)
        self.lacks_a_gradient = any(grads[i] is None and parameters[i].requires_grad for i in slots)

    def settle(
        self, values: list[Tensor | None], device: torch.device
    ) -> Iterator[tuple["dist.ProcessGroup", Tensor]]:
        """Each dimension's group, and which gradients it shards. Completes Partial `values`."""
        for dim, group in self.groups.items():
            sizes = [0 if (v := values[i]) is None else v.numel() for i in self.slots]
            here = np.array([self.held[:, dim], sizes])
            agreed = all_reduce(upload(here.copy(), device), dist.ReduceOp.MAX, group)
            # Only a rank that lacks a gradient has anything to learn, and waits to read it.
            held, sizes = (agreed if self.lacks_a_gradient else here).tolist()
            self._add_partials(values, held, sizes, group, device)
            how_held, _ = agreed
            yield group, (how_held == Held.SHARD) | (how_held == Held.LIKELY_SHARD)

    def _add_partials(
        self,
        values: list[Tensor | None],
        held: list[int],
        sizes: list[int],
        group: "dist.ProcessGroup",
        device: torch.device,
    ) -> None:
        partial = [n for n, how in enumerate(held) if how >= Held.SUM]
        if not partial:
            return
        dtypes = (self.parameters[n].dtype for n in partial)
        dtype = reduce(torch.promote_types, dtypes, torch.float32)
        lengths = [sizes[n] for n in partial]
        flat = torch.zeros(sum(lengths), dtype=dtype, device=device)
        for n, part in zip(partial, flat.split(lengths), strict=True):
            if (term := values[self.slots[n]]) is not None:
                part.view(term.shape).copy_(term).div_(group.size() if held[n] == Held.MEAN else 1)
        sums = all_reduce(flat, dist.ReduceOp.SUM, group).split(lengths)
        for n, whole in zip(partial, sums, strict=True):
            term = values[self.slots[n]]
            values[self.slots[n]] = whole if term is None else whole.view(term.shape)


def _held(parameter: Any, grad: Any) -> list[Held]:
    from torch.distributed.tensor import Partial

    if grad is None:
        return [Held.LIKELY_SHARD if _shards(p) else Held.LIKELY_COPY for p in parameter.placements]
    if not is_dtensor(grad) or grad.device_mesh != parameter.device_mesh:
        raise ValueError("The gradient of a DTensor must be a DTensor on the same mesh.")
    sums = {Partial("sum"): Held.SUM, Partial("avg"): Held.MEAN}
    for p in grad.placements:
        if p.is_partial() and (type(p) is not Partial or p not in sums):
            raise ValueError(f"A gradient is placed as {p!r}. Redistribute it to Replicate first.")
    return [Held.SHARD if _shards(p) else sums.get(p, Held.COPY) for p in grad.placements]  # type: ignore[call-overload]


def _shards(placement: Any) -> bool:
    # is_shard() misses the strided shards of FSDP2 over tensor parallelism.
    return not (placement.is_replicate() or placement.is_partial())
