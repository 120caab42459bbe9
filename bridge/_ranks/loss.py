"""The loss that a step is judged by. Each rank has its own, and all need one verdict."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._ranks.collectives import all_gather


def mean_loss(value: Any, device: torch.device, is_pipelined: bool) -> Tensor:
    """The mean over all ranks, as a vector of one. In a pipeline, only the last stage has one."""
    loss = torch.as_tensor(
        0.0 if value is None else value.full_tensor() if is_dtensor(value) else value
    )
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(
            f"value must be the loss, a real scalar, but has shape {tuple(loss.shape)}."
        )
    loss, is_given = loss.detach().reshape(1), value is not None
    loss = loss.to(device, torch.promote_types(loss.dtype, torch.float32))
    if dist.is_available() and dist.is_initialized() and (world := dist.group.WORLD) is not None:
        rows = all_gather(torch.cat([loss, loss.new_full((1,), is_given)]).double(), world)
        count = int(rows[:, 1].sum())  # waits, so that all ranks raise together or none
        is_given = count == len(rows) or (is_pipelined and count > 0)
        loss = (rows[:, :1] / max(count, 1)).sum(0)
    if not is_given:
        raise ValueError(
            "skip_loss_above needs the loss, on every rank. Call step(value=loss), or pass a "
            "closure that returns it."
        )
    return loss
