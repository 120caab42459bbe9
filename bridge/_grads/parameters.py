"""What callers may pass as parameters."""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

Tensors = Tensor | Iterable[Tensor]
Parameters = Tensors | nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
# What has parameters, which trainers may add to or swap. An optimizer may only look like torch's.
Owner = nn.Module | dict[str, Tensor] | torch.optim.Optimizer

# What DDP, torch.compile and the like put into the names of parameters.
_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_COMPILED = re.compile(r"(?<![^./])_orig_mod\.")


def uncompiled(name: str) -> str:
    return _COMPILED.sub("", name)


def by_own_names(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without what torch.compile puts into them, unless only that tells two apart."""
    own = {uncompiled(name): p for name, p in named.items()}
    return own if len(own) == len(named) else dict(named)


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def as_list(name: str, tensors: object, stacklevel: int) -> list:
    if isinstance(tensors, Tensor):
        return [tensors]
    if isinstance(tensors, str) or not isinstance(tensors, Iterable):
        raise _not_tensors(name, tensors)
    may_be_spent = isinstance(tensors, Iterator) and not _is_unread(tensors)
    items = list(tensors)
    if not items and may_be_spent:
        raise ValueError(
            f"`{name}` is an iterator with nothing left in it, so nothing would be clipped. Was it "
            "given to the optimizer first? Call model.parameters() again, or keep a list."
        )
    if not items and isinstance(tensors, Iterator):  # as torch does
        warnings.warn(
            f"`{name}` is an empty generator, no gradient clipping will occur.",
            stacklevel=stacklevel + 1,
        )
    return items


def _is_unread(iterator: Iterator[object]) -> bool:
    if torch.compiler.is_compiling() or not inspect.isgenerator(iterator):
        return False
    return inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED


def distinct(name: str, tensors: list) -> list[Tensor]:
    """Each tensor once, so that a tied weight is counted and scaled once."""
    for kind in set(map(type, tensors)):
        if not issubclass(kind, Tensor):
            raise _not_tensors(name, next(t for t in tensors if type(t) is kind))
    if len(set(map(id, tensors))) == len(tensors):
        return tensors
    return list({id(t): t for t in tensors}.values())


def parameter_list(parameters: list) -> list[Tensor]:
    parameters = distinct("parameters", parameters)
    if parameters and not any(map(_looks_like_a_parameter, parameters)):
        raise ValueError(
            "None of `parameters` has or requires a gradient, so nothing would be clipped. Pass "
            "the parameters, not their gradients."
        )
    return parameters


def _looks_like_a_parameter(tensor: Tensor) -> bool:
    return tensor.requires_grad or tensor.grad is not None or isinstance(tensor, nn.Parameter)


def named_parameters(source: Parameters, stacklevel: int) -> dict[str, Tensor]:
    """Parameters by their names, or by their positions if they come without."""
    pairs = source.items() if isinstance(source, Mapping) else source
    items = as_list("parameters", pairs, stacklevel + 1)
    if not all(isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str) for x in items):
        return {str(i): p for i, p in enumerate(distinct("parameters", items))}
    names = {id(p): name for name, p in reversed(items)}
    tensors = distinct("parameters", [p for _, p in items])
    named = {names[id(p)]: p for p in tensors}
    if len(named) < len(tensors):
        raise ValueError("Two different parameters have the same name. Give each its own.")
    return by_own_names(named)


def parameters_by_id(owner: Owner) -> dict[int, Tensor]:
    """Those that it has now."""
    if isinstance(owner, nn.Module | dict):
        parameters = owner.values() if isinstance(owner, dict) else owner.parameters()
        return {id(p): p for p in parameters}
    return {id(p): p for group in owner.param_groups for p in group["params"]}


def parameters_by_name(owner: Owner, model: nn.Module | None = None) -> dict[str, Tensor]:
    """An optimizer's are named by the `model`, by the names that it has, or by torchrec's keys."""
    if isinstance(owner, nn.Module | dict):
        return by_own_names(owner if isinstance(owner, dict) else dict(owner.named_parameters()))
    keys = getattr(owner, "params", None)
    names = {id(p): key for key, p in keys.items()} if isinstance(keys, Mapping) else {}
    for group in owner.param_groups:
        names.update(zip(map(id, group["params"]), group.get("param_names", ()), strict=False))
    names |= {id(p): name for name, p in model.named_parameters()} if model is not None else {}
    tensors = distinct("params", list(parameters_by_id(owner).values()))
    named = {names.get(id(p), str(i)): p for i, p in enumerate(tensors)}
    if len(named) < len(tensors):  # two models in one optimizer may repeat a name
        named = {f"{i}/{names.get(id(p), '')}": p for i, p in enumerate(tensors)}
    return by_own_names(named)


def _not_tensors(name: str, culprit: object) -> TypeError:
    if isinstance(culprit, nn.Module):
        return TypeError(f"`{name}` must be tensors, not modules. Pass model.parameters().")
    return TypeError(
        f"`{name}` must be a tensor or an iterable of tensors, not {type(culprit).__name__}."
    )
