"""What torch's optimizers promise in no interface: how `step` is called, and their hooks."""

import dis
import inspect
from collections.abc import Callable
from typing import Any


class StepMethod:
    """Calls an optimizer's `step` in the way that its signature asks for.

    Some take a closure and never call it. Afterwards would be too late to learn that, since they
    would have stepped on gradients that weren't clipped. So their bytecode is read.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, step = optimizer, optimizer.step
        if hasattr(step, "_wrapped_by_lr_sched"):  # a scheduler's patch shows an unbound signature
            step = step.__wrapped__.__get__(optimizer)
        parameters = inspect.signature(step).parameters
        closure = parameters.get("closure")
        self.required = closure is not None and closure.default is closure.empty
        self.by_keyword = closure is not None and closure.kind is closure.KEYWORD_ONLY
        self.ignores_closure = inspect.ismethod(step) and (
            not parameters or (closure is not None and not _may_read(step.__func__, "closure"))
        )

    def __call__(self, closure: Callable[[], Any] | None, *args: Any, **kwargs: Any) -> Any:
        if closure is None and not (self.required or args):
            return self.optimizer.step(**kwargs)
        if self.by_keyword:
            return self.optimizer.step(*args, closure=closure, **kwargs)
        return self.optimizer.step(closure, *args, **kwargs)


def run_hooks(optimizer: Any, event: str, state_dict: Any = None) -> Any:
    """For an `event` such as "load_state_dict_pre". Returns the `state_dict` as they leave it."""
    for hook in getattr(optimizer, f"_optimizer_{event}_hooks").values():
        if state_dict is None:
            hook(optimizer)
        elif (changed := hook(optimizer, state_dict)) is not None:
            state_dict = changed
    return state_dict


def has_step_pre_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def is_updated_in_backward(parameter: object) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def post_accumulate_hooks(parameter: Any) -> list[Callable[..., None]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def _may_read(function: Any, name: str) -> bool:
    operands = (x.argval for x in dis.get_instructions(inspect.unwrap(function)))
    return any(name in x if isinstance(x, tuple) else x in (name, "locals") for x in operands)
