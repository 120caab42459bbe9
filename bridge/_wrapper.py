"""An optimizer that stands in for another. All use of Optimizer's private hook tables is here."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import torch


def _shared(name: str) -> Any:
    # Looked up each time, since load_state_dict replaces these objects.
    return property(
        lambda self: getattr(self._optimizer, name),
        lambda self, value: setattr(self._optimizer, name, value),
    )


@cache
def _also(cls: type, keyed: Any) -> Any:
    forwarded = {name: _shared(name) for name in ("post_load_state_dict", "save_param_groups")}
    return cls if issubclass(cls, keyed) else type(cls.__name__, (cls, keyed), forwarded)


class OptimizerWrapper(torch.optim.Optimizer):
    """Shares the inner optimizer's groups and state, and has hooks of its own."""

    _optimizer: torch.optim.Optimizer
    param_groups, state, defaults = _shared("param_groups"), _shared("state"), _shared("defaults")

    def __new__(cls, optimizer: object = None, *args: Any, **kwargs: Any) -> Self:
        # torchrec's containers take only a KeyedOptimizer, so the wrapper of one must be one.
        keyed = getattr(sys.modules.get("torchrec.optim.keyed"), "KeyedOptimizer", ())
        kind: Any = cls
        return super().__new__(_also(kind, keyed) if isinstance(optimizer, keyed) else cls)

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch Optimizer, got {type(optimizer).__name__}.")
        # Unlike __init__, this sets up the hooks without making groups and state anew.
        self.__setstate__({"_optimizer": optimizer})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            f"A {type(self).__name__} can't be pickled or copied. Use its state_dict()."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._optimizer!r})"

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer.zero_grad(*args, **kwargs)  # torch and torchrec have different defaults

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        return self._through(self._optimizer_state_dict_post_hooks, self._save())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._load(self._through(self._optimizer_load_state_dict_pre_hooks, dict(state_dict)))
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _through(self, hooks: Mapping[int, Any], state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks.values():
            changed = hook(self, state_dict)
            state_dict = state_dict if changed is None else changed
        return state_dict

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        raise NotImplementedError
