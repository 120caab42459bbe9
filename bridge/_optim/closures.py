"""Clip before the optimizers step, and again each time that a closure makes new gradients."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from funclip.bridge._compat.torch_optim import StepMethod


class _Skipped(Exception):
    """Leaves the inner optimizer's step from within its closure, with the loss."""


def clipped_step(
    steps: list[StepMethod],
    clip: Callable[[Any], bool],
    watched: Iterable[Tensor],
    closure: Callable[[], Any] | None,
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
) -> tuple[Any, bool]:
    """What `step` should return, and whether it was taken.

    Args:
        clip: is given the closure's loss, and says whether to step.
        watched: parameters whose gradients the optimizer must not replace.
    """
    (first, *others), (args, kwargs) = steps, arguments
    # torchrec's tables make a new view each time that they are asked.
    watched = [p for p in watched if type(p).grad is Tensor.grad]
    clipped: list[list[Tensor | None]] = []

    def clipping_closure() -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        if not clip(loss):
            raise _Skipped(loss)
        clipped[:] = [[p.grad for p in watched]]
        return loss

    try:
        if closure is None or others or first.ignores_closure:
            loss = clipping_closure()
            results = [step(None, *args, **kwargs) for step in steps]
            result = results[0] if closure is None else loss
        else:
            result = first(clipping_closure, *args, **kwargs)
    except _Skipped as skipped:
        return skipped.args[0], False
    if not clipped:
        raise RuntimeError(
            "The optimizer never called its closure, so it stepped on gradients that were not "
            "clipped. Run the backward pass yourself, and call step() without a closure."
        )
    pairs = zip(watched, clipped[0], strict=True)
    if any(p.grad is not None and p.grad is not then for p, then in pairs):
        warnings.warn(
            "The optimizer replaced gradients inside its `step`, after they were clipped. If "
            "it makes them there, wrap the optimizer that it calls instead.",
            stacklevel=4,
        )
    return result, True
