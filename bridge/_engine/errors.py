"""Errors that name the parameters to blame."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from funclip._base.order import Order
from funclip._incidents.layers import blame
from funclip.bridge._distributed.gradients import DistributedGradients
from funclip.bridge._engine.decision import Verdict
from funclip.bridge._grads.gradients import Gradients, plain


def check_finite(
    verdict: Verdict, gradients: Gradients, order: Order, names: Sequence[str]
) -> None:
    if not math.isfinite(verdict.grad_norm):
        raise RuntimeError(
            f"The total norm of order {order.p} for gradients from `parameters` is non-finite, so "
            f"it cannot be clipped. {blame_own(gradients, order, names)} To clip anyway, set "
            "`error_if_nonfinite=False`."
        )


def blame_own(gradients: Gradients, order: Order, names: Sequence[str]) -> str:
    """Name this rank's parts. To ask the other ranks would hang, if one goes on without us."""
    sentence = blame_parts(names, gradients.own_part_norms(order))
    return f"On this rank: {sentence}" if isinstance(gradients, DistributedGradients) else sentence


def blame_parts(names: Sequence[str], norms: Tensor) -> str:
    names = names or list(map(str, range(len(norms))))
    return blame(names, np.array(norms.clamp(min=0).tolist()[: len(names)])).sentence


def not_finite(named: Mapping[str, Tensor]) -> list[str]:
    """Of this rank's shards."""
    return [name for name, p in named.items() if not (p.is_meta or plain(p).isfinite().all())]
