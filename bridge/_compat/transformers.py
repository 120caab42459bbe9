"""A Trainer's callbacks aren't given each loss, or a say in what it logs and saves."""

from collections.abc import Callable
from functools import partial
from typing import Any

GRAD_NORM = "_get_grad_norm"  # the method in which the Trainer measures the gradients itself


class _Patch(partial):
    """A method of one object, replaced by `function(original, *arguments)`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.args[0],)  # a copy of the object is not patched


def patch(owner: object, name: str, function: Callable[..., Any]) -> None:
    method = getattr(owner, name)  # a run that was interrupted has left its patch
    setattr(owner, name, _Patch(function, method.args[0] if isinstance(method, _Patch) else method))


def unpatch(owner: object) -> None:
    for name, method in list(vars(owner).items()):
        if isinstance(method, _Patch):
            delattr(owner, name)
            if getattr(owner, name, None) != method.args[0]:  # someone else had patched it first
                setattr(owner, name, method.args[0])
