"""`nnx.state(optimizer)` turns optax's tuples into mappings. Their keys tell what they were."""

from collections.abc import Mapping
from typing import Any

import optax

from funclip._base import states

_MODULES = states, optax, optax.contrib
_KINDS = [x for module in _MODULES for x in vars(module).values() if hasattr(x, "_fields")]


def is_nnx_state(state: object) -> bool:
    return isinstance(state, Mapping) and type(state).__module__.startswith("flax.nnx")


def as_tuples(node: Any) -> Any:
    if not is_nnx_state(node):
        return node
    # Entries such as `mu` are shaped like the model, and stay as they are.
    inside = {k: as_tuples(x) if _holds_states(k) else x for k, x in node.items()}
    if all(isinstance(key, int) for key in node):
        return tuple(inside.values())
    if kinds := [kind for kind in _KINDS if set(kind._fields) >= set(node)]:
        kind = min(kinds, key=lambda kind: len(kind._fields))
        return kind(*map(inside.get, kind._fields))
    return inside if "opt_state" in node else {k: as_tuples(x) for k, x in node.items()}


def as_saved(value: Any, like: Any) -> Any:
    """The reverse."""
    if not is_nnx_state(like) or is_nnx_state(value):
        return value
    if type(value) is tuple:
        value = dict(zip(like, value, strict=True))
    fields = value if isinstance(value, dict) else value._asdict()
    return type(like)({key: as_saved(fields[key], x) for key, x in like.items()})


def _holds_states(key: int | str) -> bool:
    return isinstance(key, int) or key.endswith(("_state", "_states", "by_label", "update_norms"))
