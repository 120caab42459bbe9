"""Log lines and errors that say what the gradients were."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from funclip._base.order import Order
from funclip._base.states import LossState
from funclip._observe.blame import culprits, streak_error
from funclip._observe.log_lines import log_line
from funclip.bridge._memory.crossing import HOST, as_tensor
from funclip.bridge._memory.gradients import Gradients


def log_step(step: int, metrics: Mapping[str, Any]) -> None:
    log_line(dist.get_rank() if dist.is_available() and dist.is_initialized() else 0, step, metrics)


def nonfinite_error(gradients: Gradients, order: Order, names: Sequence[str] | None) -> Exception:
    return RuntimeError(
        f"The total norm of order {order.p} for gradients from `parameters` is non-finite, so "
        f"it cannot be clipped. {_blame(gradients, order, names)} To clip anyway, set "
        "`error_if_nonfinite=False`."
    )


def skips_error(
    streak: int,
    norm: float,
    losses: LossState | None,
    gradients: Gradients,
    order: Order,
    names: Sequence[str] | None,
) -> Exception:
    return streak_error(streak, norm, losses, _blame(gradients, order, names))


def _blame(gradients: Gradients, order: Order, names: Sequence[str] | None) -> str:
    """Name the leaves, from whichever rank has the fault, unless some rank goes on without us."""
    found = Gradients.norms(gradients, order, True, gradients.summed())
    norms = as_tensor(found, HOST).clamp(min=0).tolist()
    mine = dict(zip(names or map(str, range(len(norms))), norms, strict=False))
    if not gradients.stops_agree:
        return f"On this rank: {culprits(mine)}"
    pairs = [pair for theirs in gradients.exchange(mine).values() for pair in theirs.items()]
    return culprits(dict(sorted(pairs, key=lambda x: math.inf if math.isnan(x[1]) else x[1])))
