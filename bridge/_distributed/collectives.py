"""The collectives that the bridge uses, on whichever device the group can reach."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funclip.bridge._grads.gradients import T, is_dtensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def barrier() -> None:
    if is_distributed():
        dist.barrier()


def all_gather(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Every rank's tensor, stacked. Unlike a reduction it loses no NaN and can't overflow."""
    sent = _reachable(tensor, group)
    rows = sent.new_empty(group.size(), *sent.shape)
    dist.all_gather(list(rows), sent, group=group)
    return rows.to(tensor.device)


def all_reduce(tensor: Tensor, op: "dist.ReduceOp.RedOpType", group: "dist.ProcessGroup") -> Tensor:
    """The reduced tensor. The one passed in may be overwritten."""
    sent = _reachable(tensor, group)
    dist.all_reduce(sent, op, group=group)
    return sent.to(tensor.device)


def gather_objects(value: T, group: "dist.ProcessGroup") -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def mean_over_ranks(tensor: Tensor) -> Tensor:
    if not is_distributed() or (world := dist.group.WORLD) is None:
        return tensor
    return all_reduce(tensor / world.size(), dist.ReduceOp.SUM, world)


def mean_loss(value: Tensor | float | None, device: torch.device, is_pipelined: bool) -> Tensor:
    """The mean over all ranks, which need one verdict. In a pipeline, only some have a loss."""
    is_given = value is not None
    if is_dtensor(value):
        value = value.full_tensor()
    loss = torch.as_tensor(0.0 if value is None else value).detach()
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(
            f"value must be the loss, a real scalar, but has shape {tuple(loss.shape)}."
        )
    loss = loss.reshape(()).to(device, torch.promote_types(loss.dtype, torch.float32))
    if is_distributed() and (world := dist.group.WORLD) is not None:
        sent = torch.stack([loss, loss.new_full((), is_given)]).double()
        losses, are_given = all_gather(sent, world).T
        count = int(are_given.sum())  # waits, so that all ranks raise together or none
        is_given = count == world.size() or (is_pipelined and count > 0)
        loss = (losses / max(count, 1)).sum()
    if not is_given:
        raise ValueError(
            "skip_loss_above needs the loss, on every rank. Call step(value=loss), or pass a "
            "closure that returns it."
        )
    return loss


def _reachable(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """The backends are listed as in "cpu:gloo,cuda:nccl"."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return (tensor if tensor.device.type in kinds else tensor.to(kinds[0])).contiguous()
