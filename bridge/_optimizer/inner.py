"""Clip before the optimizers step, and again each time that a closure makes new gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from funclip.bridge._compat.torch_optim import StepMethod
from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._grads.parameters import parameters_by_id

Closure = Callable[[], Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Skipped(Exception):
    """Leaves the inner optimizer's step from within its closure, with the loss."""


class KeepsGradients(TorchFunctionMode):
    """Refuses a new `.grad` inside an optimizer's step, before that gets to the weights."""

    _is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        sets_gradient = function == Tensor.grad.__set__  # type: ignore[union-attr]
        if sets_gradient and not self._is_paused and _replaces(*args):
            raise RuntimeError(
                "The optimizer replaces gradients inside its `step`, after they were clipped. If "
                "it makes them there, wrap the optimizer that it calls instead."
            )
        return function(*args, **kwargs or {})


class Snapshot:
    """An optimizer's weights and state, to put back if a step fails halfway.

    `on_host` spares a device's memory, for a copy that is taken only once.
    """

    @torch.no_grad()
    def __init__(self, optimizer: Optimizer, on_host: bool) -> None:
        self._live_state = getattr(optimizer, "state", {})
        # New dicts and lists around the same tensors.
        self._state = {key: jax.tree.map(lambda x: x, x) for key, x in self._live_state.items()}
        weights = [p for p in parameters_by_id(optimizer).values() if p.requires_grad]
        moments = [x for x in jax.tree.leaves(list(self._state.values())) if isinstance(x, Tensor)]
        self._weights = [(x, _copy(_local(x), on_host)) for x in weights if not x.is_meta]
        self._moments = [(x, _copy(_local(x), on_host)) for x in moments]

    @torch.no_grad()
    def has_moved(self) -> bool:
        return not all(_local(x).to(copy.device).equal(copy) for x, copy in self._weights)

    @torch.no_grad()
    def restore(self) -> None:
        for x, copy in self._weights + self._moments:
            _local(x).copy_(copy)
        self._live_state.clear()
        self._live_state.update(self._state)


class InnerOptimizers:
    """Steps the inner optimizers. One that isn't torch's own is watched through its first step."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._steps = [StepMethod(optimizer) for optimizer in optimizers]
        self._is_known = all(map(is_from_torch, optimizers))
        # Whether it moves the weights before its last pass, so that a skip must put them back.
        self._moves_early = isinstance(optimizers[0], torch.optim.LBFGS)

    def step_if(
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


def is_from_torch(optimizer: object) -> bool:
    """A subclass is not: it may step in another way."""
    return type(optimizer).__module__.startswith("torch.optim.")


def _replaces(parameter: Tensor, grad: Tensor | None) -> bool:
    """To clear a gradient, or to fill in zeros for a missing one, is harmless."""
    return grad is not None and grad is not parameter.grad and bool(grad.any())


def _local(x: Tensor) -> Tensor:
    return x.to_local() if is_dtensor(x) else x


def _copy(x: Tensor, on_host: bool) -> Tensor:
    return x.to("cpu", copy=True) if on_host else x.clone()
