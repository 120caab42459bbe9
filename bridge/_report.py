"""Log lines and errors that say what the gradients were."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from funclip._blame import culprits
from funclip._logging import log_line
from funclip._order import Order
from funclip.bridge._collectives import gather_objects
from funclip.bridge._dlpack import to_torch
from funclip.bridge._gradients import Gradients
from funclip.bridge._measure import bucket, measure, sort_by_kind


def log_step(step: int, metrics: Mapping[str, Any]) -> None:
    log_line(dist.get_rank() if dist.is_available() and dist.is_initialized() else 0, step, metrics)


def raise_if_nonfinite(
    norm: Tensor, gradients: Gradients, order: Order, names: Sequence[str] | None = None
) -> None:
    if not norm.isfinite():
        raise RuntimeError(
            f"The total norm of order {order.p} for gradients from `parameters` is non-finite, so "
            f"it cannot be clipped. {blame(gradients, order, names)} To clip anyway, set "
            "`error_if_nonfinite=False`."
        )


def blame(gradients: Gradients, order: Order, names: Sequence[str] | None) -> str:
    """Name the leaves, from whichever rank has the fault. All ranks must ask together."""
    slots, layout = np.arange(len(gradients.local)), gradients.layout
    kinds, size = sort_by_kind(gradients.whole()), bucket(len(slots) + 1, 256)
    norms = to_torch(measure(kinds, slots, size, order, gradients.dtype, gradients.device))
    found = {
        name: max(x, 0) for name, x in zip(names or map(str, slots), norms.tolist(), strict=False)
    }
    for group in [*(r.group for r in layout.rounds), *filter(None, [layout.pipeline])]:
        pairs = [pair for other in gather_objects(found, group) for pair in other.items()]
        found = dict(sorted(pairs, key=lambda pair: math.inf if math.isnan(pair[1]) else pair[1]))
    return culprits(found)
