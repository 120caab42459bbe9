"""How large a torch optimizer's gradients have been, from its moments. All ranks call together."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from funclip._base.order import EUCLIDEAN, Order
from funclip._transforms.moments import moment_scale
from funclip.bridge._grads.gradients import Gradients, is_dtensor, plain
from funclip.bridge._step.preview import is_like_sgd
from funclip.bridge._xla.routes import upload

_SQUARES = "exp_avg_sq", "square_avg", "variance", "sum"
_ROWS = "row_var", "exp_avg_sq_row"  # Adafactor's means along the last axis


def usual_norm(gradients: Gradients, optimizer: Any) -> float | None:
    """The norm of the gradients that it was given, or None if no moment tells."""
    state = getattr(optimizer, "state", {})
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    known = [(p, groups[id(p)], state.get(p) or {}) for p in gradients.parameters]

    def total(order: Order, tensors: list[Tensor | None], factors: Any = None) -> float:
        scale = factors and upload(1 / np.array(factors, float), gradients.norms_device)
        return float(gradients.norms(order, False, tensors, scale)[0].clamp(min=0).norm(order.p))

    squares, sums = (
        list(zip(*(read(*x) for x in known), strict=True)) for read in (_squares, _sum)
    )
    if size := total(Order(1), list(squares[0]), squares[1]) ** 0.5:
        # Beside Muon, Adam's moments are of some parameters only. This gradient tells their share.
        grads = gradients.summed()
        theirs = [None if x is None else g for x, g in zip(squares[0], grads, strict=True)]
        whole, covered = total(EUCLIDEAN, grads), total(EUCLIDEAN, theirs)
        return size * whole / covered if 0 < covered <= whole < np.inf else size
    return total(EUCLIDEAN, list(sums[0]), sums[1]) or None


def _squares(p: Tensor, group: Mapping[str, Any], state: Any) -> tuple[Tensor | None, float]:
    """A second moment, and the factor from its sum to a squared norm."""
    name = next((name for name in (*_SQUARES, *_ROWS) if _is_readable(state, name)), None)
    if name is None:
        return None, 1
    steps = float(state.get("step", group.get("step", np.inf)))
    decay = group["betas"][1] if "betas" in group else group.get("alpha", group.get("rho", 0))
    factor = 1 / max(steps, 1) if name == "sum" else moment_scale(2, float(decay), steps) ** 2
    return plain(state[name]), factor * (p.shape[-1] if name in _ROWS else 1)


def _sum(p: Tensor, group: Mapping[str, Any], state: Any) -> tuple[Tensor | None, float]:
    """SGD's momentum, and the factor from its norm to a gradient's."""
    if not (is_like_sgd(group) and _is_readable(state, "momentum_buffer")):
        return None, 1
    if not (group["momentum"] < 1 and group["dampening"] < 1):
        return None, 1
    factor = moment_scale(1, group["momentum"], None) / (1 - group["dampening"])
    return plain(state["momentum_buffer"]), factor


def _is_readable(state: Any, name: str) -> bool:
    """Quantized moments, and torchrec's sharded ones, are not."""
    x: Any = state.get(name) if isinstance(state, Mapping) else None
    return (type(x) is Tensor or is_dtensor(x)) and x.is_floating_point()
