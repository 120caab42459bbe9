"""The optimizers inside the wrapper: how to call one, what escapes it, and several as one."""

import dis
import inspect
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch


def check_wrappable(optimizer: Any) -> None:
    if not (callable(getattr(optimizer, "step", None)) and hasattr(optimizer, "param_groups")):
        raise TypeError(
            "optimizer must be a torch Optimizer, or have its `step` and `param_groups`, or be a "
            f"list of such; got {type(optimizer).__name__}."
        )
    if hasattr(optimizer, "original_optimizer") and hasattr(optimizer, "pre_step"):
        raise ValueError(
            "An Opacus optimizer makes its gradients inside `step`, after they would be clipped. "
            "Wrap the plain optimizer, and give the wrapper to Opacus."
        )


def warn_of_updates_in_backward(optimizer: Any, named: Mapping[str, Any]) -> None:
    """torchrec's fused tables are updated during the backward pass, and keep no gradient."""
    fused = {id(p) for x in keyed_parts(optimizer) if is_fused_table(x) for p in x.params.values()}
    names = [name for name, p in optimizer.params.items() if id(p) in fused] if fused else []
    names += [n for n, p in named.items() if hasattr(p, "_in_backward_optimizers")]
    if names := list(dict.fromkeys(names)):
        warnings.warn(
            f"The tables {names} are updated during the backward pass, by a fused optimizer, so "
            "they are not measured, clipped or skipped here. Set gradient_clipping in their "
            "fused_params, or shard them with the dense kernel.",
            stacklevel=3,
        )


def is_fused_table(optimizer: object) -> bool:
    fused = getattr(sys.modules.get("torchrec.optim.fused"), "FusedOptimizer", ())
    return isinstance(optimizer, fused)


def is_keyed(optimizer: object) -> bool:
    keyed = getattr(sys.modules.get("torchrec.optim.keyed"), "KeyedOptimizer", ())
    return isinstance(optimizer, keyed)


def keyed_parts(optimizer: Any) -> Iterator[Any]:
    """The innermost of torchrec's optimizers, through its containers and wrappers."""
    if not is_keyed(optimizer):
        return
    inside = [part for _, part in vars(optimizer).get("_optims", ())]
    inside += filter(is_keyed, [vars(optimizer).get("_optimizer")])
    yield from (x for part in inside for x in keyed_parts(part)) if inside else [optimizer]


class Step:
    """Calls an optimizer's `step` in the way that its signature asks for."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        parameters = list(inspect.signature(optimizer.step).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        closure = next((p for p in named if p.name == "closure"), None)
        self.required = closure is not None and closure.default is closure.empty
        self.by_keyword = closure is not None and closure.kind is closure.KEYWORD_ONLY
        code = getattr(inspect.unwrap(getattr(optimizer.step, "__func__", None)), "__code__", None)  # type: ignore[arg-type]
        self.ignores_closure = code is not None and (
            not parameters or (closure is not None and not _mentions(code, "closure"))
        )

    def __call__(self, closure: Callable[[], Any] | None, *args: Any, **kwargs: Any) -> Any:
        if closure is None and not (self.required or args):
            return self.optimizer.step(**kwargs)
        if self.by_keyword:
            return self.optimizer.step(*args, closure=closure, **kwargs)
        return self.optimizer.step(closure, *args, **kwargs)


class Several:
    """Optimizers that step together. They save as one whose groups are theirs in order."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = list(optimizers)
        for optimizer in self.optimizers:
            check_wrappable(optimizer)
            if is_keyed(optimizer):
                raise ValueError("Join torchrec's optimizers with its CombinedOptimizer.")
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ValueError("LBFGS takes many steps in one, and can't share a verdict.")
        ids = [{id(p) for g in o.param_groups for p in g["params"]} for o in self.optimizers]
        if not ids or len(set().union(*ids)) < sum(map(len, ids)):
            raise ValueError("List at least one optimizer, and each parameter in only one of them.")
        # Schedulers read these to learn what every group has.
        first, *others = (getattr(optimizer, "defaults", {}) for optimizer in self.optimizers)
        self.defaults = {k: v for k, v in first.items() if all(k in other for other in others)}

    def __repr__(self) -> str:
        return repr(self.optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Any, Any]:
        return defaultdict(dict, {p: x for o in self.optimizers for p, x in o.state.items()})

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("Add the group to one of the optimizers. The wrapper will find it there.")

    def state_dict(self) -> dict[str, Any]:
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        for n, optimizer in enumerate(self.optimizers):
            saved = dict(optimizer.state_dict())
            first = sum(len(group["params"]) for group in joined["param_groups"])
            joined["state"] |= {first + i: x for i, x in saved.pop("state").items()}
            for group in saved.pop("param_groups"):
                joined["param_groups"].append(
                    {**group, "params": [first + i for i in group["params"]]}
                )
            joined |= {f"optimizer_{n}": saved} if saved else {}
        return joined

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups = list(state_dict["param_groups"])
        sizes = [[len(group["params"]) for group in x] for x in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"The state has groups of {sizes[0]} parameters, not {sizes[1]}.")
        for n, optimizer in enumerate(self.optimizers):
            theirs = [groups.pop(0) for _ in optimizer.param_groups]
            keys = {key for group in theirs for key in group["params"]}
            state = {key: x for key, x in state_dict["state"].items() if key in keys}
            rest = state_dict.get(f"optimizer_{n}", {})
            optimizer.load_state_dict({**rest, "state": state, "param_groups": theirs})


def _mentions(code: Any, name: str) -> bool:
    found = (
        x.argval if isinstance(x.argval, tuple) else (x.argval,) for x in dis.get_instructions(code)
    )
    return any(name in names or "locals" in names for names in found)
