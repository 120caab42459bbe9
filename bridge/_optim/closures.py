"""Clip before the optimizers step, and again each time that a closure makes new gradients."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from funclip.bridge._compat.torch_optim import StepMethod
from funclip.bridge._optim.checks import KeepsGradients, is_from_torch
from funclip.bridge._optim.snapshot import Snapshot

Closure = Callable[[], Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Skipped(Exception):
    """Leaves the inner optimizer's step from within its closure, with the loss."""


class InnerStep:
    """Steps the inner optimizers. One that isn't torch's own is watched through its first step."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._steps = [StepMethod(optimizer) for optimizer in optimizers]
        self._is_known = all(map(is_from_torch, optimizers))
        # Whether it moves the weights before its last pass, so that a skip must put them back.
        self._moves_early = isinstance(optimizers[0], torch.optim.LBFGS)

    def __call__(
        self, clip: Callable[[Any], bool], closure: Closure | None, arguments: Arguments
    ) -> tuple[Any, bool]:
        """What `step` should return, and whether it was taken.

        Args:
            clip: is given the closure's loss, and says whether to step.
        """
        (first, *others), (args, kwargs) = self._steps, arguments
        if closure is not None and not others and not first.ignores_closure:
            return self._around_closure(clip, closure, arguments)
        loss = None if closure is None else torch.enable_grad()(closure)()
        if not clip(loss):
            return loss, False
        with self._watching() or nullcontext():
            results = [step(None, *args, **kwargs) for step in self._steps]
        self._is_known = True
        return results[0] if closure is None else loss, True

    def _around_closure(
        self, clip: Callable[[Any], bool], closure: Closure, arguments: Arguments
    ) -> tuple[Any, bool]:
        (step,), (args, kwargs), passes = self._steps, arguments, 0
        watching, before = self._watching(), None
        if self._moves_early or not self._is_known:
            before = Snapshot(step.optimizer, on_host=not self._moves_early)

        def clipping_closure() -> Any:
            nonlocal passes
            passes += 1
            if not self._moves_early:
                self._moves_early = passes > 1 or (before is not None and before.has_moved())
            with watching.paused() if watching else nullcontext():
                loss = torch.enable_grad()(closure)()
                if not clip(loss):
                    raise _Skipped(loss)
            return loss

        try:
            with watching or nullcontext():
                result = step(clipping_closure, *args, **kwargs)
        except _Skipped as skipped:
            self._undo(before)
            return skipped.args[0], False
        except BaseException:  # such as the error for too many skips
            if before is not None:
                before.restore()
            raise
        if not passes:
            self._undo(before)
            raise RuntimeError(
                "The optimizer never called its closure, so its gradients can't be clipped. Run "
                "the backward pass yourself, and call step() without a closure."
            )
        self._is_known = True
        return result, True

    def _watching(self) -> KeepsGradients | None:
        return None if self._is_known else KeepsGradients()

    def _undo(self, before: Snapshot | None) -> None:
        if before is not None:
            before.restore()
        elif self._moves_early:
            raise RuntimeError(
                "The step must be skipped, but the optimizer has moved the weights already. On no "
                "earlier step did it do so before its last pass, so there is no copy of them."
            )
