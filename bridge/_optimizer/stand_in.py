"""An optimizer that stands in for another."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, Self

import torch

from funclip.bridge._compat.torch_amp import SCALER_ATTRIBUTES
from funclip.bridge._compat.torch_optim import run_hooks
from funclip.bridge._compat.torchrec import is_keyed, keyed_class
from funclip.bridge._compat.trainers import check_not_hiding


def check_wrappable(optimizer: Any) -> None:
    if not (callable(getattr(optimizer, "step", None)) and hasattr(optimizer, "param_groups")):
        raise TypeError(
            "optimizer must be a torch Optimizer, or have its `step` and `param_groups`, or be a "
            f"list of such; got {type(optimizer).__name__}."
        )
    check_not_hiding(optimizer)


def _is_other_step(name: str) -> bool:
    """Whether a method is such as `first_step` of a sharpness-aware optimizer."""
    is_accessor = name.startswith(("_", "get_", "set_"))
    return name.endswith("_step") and not (is_accessor or hasattr(torch.optim.Optimizer, name))


def _shared(name: str) -> Any:
    # Looked up each time, since load_state_dict replaces these objects.
    return property(
        lambda self: getattr(self._optimizer, name),
        lambda self, value: setattr(self._optimizer, name, value),
    )


def _if_it_has(name: str) -> Any:
    return property(lambda self: getattr(self._optimizer, name, lambda *_, **__: None))


@cache
def _keyed(cls: type) -> Any:
    """torchrec's containers take only a KeyedOptimizer, so the wrapper of one must be one."""
    keyed = keyed_class()
    members = {name: _shared(name) for name in ("post_load_state_dict", "save_param_groups")}
    members |= {
        name: _if_it_has(name) for name in ("set_optimizer_step", "update_hyper_parameters")
    }
    members = {name: x for name, x in members.items() if not hasattr(cls, name)}
    return (
        cls
        if issubclass(cls, keyed)
        else type(cls.__name__, (cls, keyed), {**members, "_plain": cls})
    )


def _blank(cls: Any, keyed: bool) -> Any:
    return object.__new__(_keyed(cls) if keyed else cls)


def _refuse(name: str, *_: object, **__: object) -> None:
    raise RuntimeError(
        f"{name} would step without clipping. Call step(closure) on the wrapper, or wrap the "
        "optimizer that this one calls."
    )


class OptimizerWrapper(torch.optim.Optimizer):
    """Shares the inner optimizer's groups, state and attributes, and has hooks of its own."""

    _optimizer: Any
    param_groups, state = _shared("param_groups"), _shared("state")
    defaults: Any = property(
        lambda self: getattr(self._optimizer, "defaults", {}), _shared("defaults").fset
    )

    def __new__(cls, optimizer: object = None, *args: Any, **kwargs: Any) -> Self:
        return _blank(cls, is_keyed(optimizer))

    def __init__(self, optimizer: Any) -> None:
        # Unlike __init__, this sets up the hooks without making groups and state anew.
        self.__setstate__({"_optimizer": optimizer})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._optimizer, name)
        return partial(_refuse, name) if callable(attribute) and _is_other_step(name) else attribute

    def __setattr__(self, name: str, value: Any) -> None:
        # Schedulers set `step` on us, and a scaler the other two.
        is_own = name.startswith("_") or name in SCALER_ATTRIBUTES or hasattr(type(self), name)
        if is_own or not hasattr(vars(self).get("_optimizer"), name):
            super().__setattr__(name, value)
        else:
            setattr(self._optimizer, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """As with torch's optimizers, hooks and a scheduler's patch of `step` are left behind."""
        state = {k: v for k, v in vars(self).items() if k != "step" and not k.endswith("_hooks")}
        return _blank, (getattr(type(self), "_plain", type(self)), is_keyed(self)), state

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._optimizer!r})"

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer.zero_grad(*args, **kwargs)  # torch and torchrec have different defaults

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        run_hooks(self, "state_dict_pre")
        return run_hooks(self, "state_dict_post", self._save())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._load(run_hooks(self, "load_state_dict_pre", dict(state_dict)))
        run_hooks(self, "load_state_dict_post")

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        raise NotImplementedError
