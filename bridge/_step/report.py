"""Log lines, and the parts to name in an error."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from funclip._base.order import Order
from funclip._observe.blame import culprits
from funclip._observe.log_lines import log_line
from funclip.bridge._grads.gradients import Gradients, plain


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def log_step(step: int, metrics: Mapping[str, Any]) -> None:
    log_line(rank(), step, metrics)


def holding_nan(named: Mapping[str, Tensor]) -> list[str]:
    return [name for name, p in named.items() if not p.is_meta and plain(p).isnan().any()]


def blame(gradients: Gradients, order: Order, names: Sequence[str] | None) -> str:
    """Name the leaves, from whichever rank has the fault, unless some rank goes on without us."""
    norms = Gradients.norms(gradients, order, True, gradients.summed())[0].clamp(min=0).tolist()
    mine = dict(zip(names or map(str, range(len(norms))), norms, strict=False))
    if not gradients.all_ranks_raise:
        return f"On this rank: {culprits(mine)}"
    pairs = [pair for theirs in gradients.exchange(mine).values() for pair in theirs.items()]
    return culprits(dict(sorted(pairs, key=lambda x: math.inf if math.isnan(x[1]) else x[1])))
