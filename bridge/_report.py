"""Log lines and errors that say what the gradients were."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from funclip._base.order import Order
from funclip._observe.blame import bad_update_cause, culprits, streak_error
from funclip._observe.log_lines import log_line
from funclip.bridge._memory.crossing import HOST, as_tensor
from funclip.bridge._memory.gradients import Gradients, plain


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
    state: Any,
    gradients: Gradients,
    order: Order,
    names: Sequence[str] | None,
    weights: Mapping[str, Tensor],
) -> Exception:
    return streak_error(streak, state, _blame(gradients, order, names), _holding_nan(weights))


def warn_of_bad_update(streak: int, weights: Mapping[str, Tensor]) -> None:
    cause = bad_update_cause(_holding_nan(weights))
    logging.getLogger("funclip").warning("Steps skipped in a row: %d. %s", streak, cause)


def _holding_nan(weights: Mapping[str, Tensor]) -> list[str]:
    return [name for name, p in weights.items() if not p.is_meta and plain(p).isnan().any()]


def _blame(gradients: Gradients, order: Order, names: Sequence[str] | None) -> str:
    """Name the leaves, from whichever rank has the fault, unless some rank goes on without us."""
    found = Gradients.norms(gradients, order, True, gradients.summed())
    norms = as_tensor(found, HOST).clamp(min=0).tolist()
    mine = dict(zip(names or map(str, range(len(norms))), norms, strict=False))
    if not gradients.stops_agree:
        return f"On this rank: {culprits(mine)}"
    pairs = [pair for theirs in gradients.exchange(mine).values() for pair in theirs.items()]
    return culprits(dict(sorted(pairs, key=lambda x: math.inf if math.isnan(x[1]) else x[1])))
