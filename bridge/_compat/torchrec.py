"""torchrec's optimizers and sharded modules. Whoever has one has imported its module."""

import sys
from collections.abc import Iterator
from typing import Any


def keyed_class() -> Any:
    return getattr(sys.modules.get("torchrec.optim.keyed"), "KeyedOptimizer", ())


def is_keyed(optimizer: object) -> bool:
    return isinstance(optimizer, keyed_class())


def is_fused_table(optimizer: object) -> bool:
    fused = getattr(sys.modules.get("torchrec.optim.fused"), "FusedOptimizer", ())
    return isinstance(optimizer, fused)


def fused_tables(optimizer: object) -> list[Any]:
    """The parameters that a keyed optimizer updates during the backward pass."""
    return [p for x in keyed_parts(optimizer) if is_fused_table(x) for p in x.params.values()]


def keyed_parts(optimizer: Any) -> Iterator[Any]:
    """The innermost of its optimizers, through its containers and wrappers."""
    if not is_keyed(optimizer):
        return
    inside = [part for _, part in vars(optimizer).get("_optims", ())]
    inside += filter(is_keyed, [vars(optimizer).get("_optimizer")])
    yield from (x for part in inside for x in keyed_parts(part)) if inside else [optimizer]


def lookups(module: object) -> list[Any] | None:
    """The modules that a sharded one keeps out of `named_modules`, or None for any other."""
    is_theirs = any(cls.__module__.startswith("torchrec") for cls in type(module).__mro__)
    return getattr(module, "_lookups", None) if is_theirs else None
