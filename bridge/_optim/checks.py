"""Optimizers whose steps would get past the clipping."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from funclip.bridge._compat.engines import check_not_hiding


def check_wrappable(optimizer: Any) -> None:
    if not (callable(getattr(optimizer, "step", None)) and hasattr(optimizer, "param_groups")):
        raise TypeError(
            "optimizer must be a torch Optimizer, or have its `step` and `param_groups`, or be a "
            f"list of such; got {type(optimizer).__name__}."
        )
    check_not_hiding(optimizer)


def is_from_torch(optimizer: object) -> bool:
    """A subclass is not: it may step in another way."""
    return type(optimizer).__module__.startswith("torch.optim.")


def is_other_step(name: str) -> bool:
    """Whether a method is such as `first_step` of a sharpness-aware optimizer."""
    is_accessor = name.startswith(("_", "get_", "set_"))
    return name.endswith("_step") and not (is_accessor or hasattr(Optimizer, name))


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


def _replaces(parameter: Tensor, grad: Tensor | None) -> bool:
    """To clear a gradient, or to fill in zeros for a missing one, is harmless."""
    return grad is not None and grad is not parameter.grad and bool(grad.any())
