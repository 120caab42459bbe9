"""The collectives that the bridge uses, on whichever device the group can reach."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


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


def gather_objects(value: object, group: "dist.ProcessGroup") -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _reachable(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """The backends are listed as in "cpu:gloo,cuda:nccl"."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return (tensor if tensor.device.type in kinds else tensor.to(kinds[0])).contiguous()
