"""Values that no run could have left in a state, and that would silently stop it clipping."""

from collections.abc import Iterator

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from funclip._base.states import (
    HISTORIES,
    AdaGCState,
    ClipState,
    LossState,
    NormWindow,
    SkipState,
    groups_of,
    states_of,
)
from funclip._base.trees import PyTree, is_float, leaf_name

_JUDGES = ClipState, LossState, SkipState


def find_damage(state: PyTree, like: PyTree) -> str:
    """What is wrong with a loaded state, or "". `like` is a sound state of the same form."""
    return "; ".join(_faults(state, like))


def _faults(state: PyTree, like: PyTree) -> Iterator[str]:
    for path, history in states_of(HISTORIES, state).items():
        of_losses = GetAttrKey("loss_rule_state") in path and isinstance(history, NormWindow)
        for name, x in jax.device_get(history)._asdict().items():
            if not np.all(np.isfinite(x) & ((x >= 0) | (of_losses and name != "cursor"))):
                yield f"{name} holds a negative or non-finite value"
        if isinstance(history, AdaGCState):
            references, counts = jax.device_get(history)
            if np.any((references == 0) & (counts > 0)):
                yield "reference_norms holds a zero, which would erase that gradient for good"
        if isinstance(history, NormWindow) and history.cursor >= 2 * len(history.recent_norms):
            yield "cursor is beyond its window"
    sound = states_of(_JUDGES, like)
    for path, node in states_of(_JUDGES, state).items():
        for name, x in node._asdict().items():
            if name.startswith("skipped") or name.endswith("_count"):
                yield from [f"{name} is negative"] * int(x < 0)
            elif name == "rule_state" and groups_of(node):  # these may report a NaN norm
                yield from _faults(x, sound[path].rule_state)
            elif name.endswith("rule_state"):  # a user's rule may start from NaN
                olds = jax.tree.leaves(getattr(sound[path], name))
                for (key, new), old in zip(jax.tree.leaves_with_path(x), olds, strict=True):
                    if is_float(new) and np.isnan(new).any() and not np.isnan(old).any():
                        yield f"{name}/{leaf_name(key)} holds a NaN"
