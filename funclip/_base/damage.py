"""Values that no run could have left in a state, and that would silently stop it clipping."""

from collections.abc import Iterator

import jax
import numpy as np

from funclip._base.states import (
    AdaGCState,
    ClipState,
    NormWindow,
    ScheduleState,
    SkipState,
    ZClipState,
    states_of,
)
from funclip._base.trees import PyTree, is_float, leaf_name

_HISTORIES = AdaGCState, NormWindow, ScheduleState, ZClipState


def find_damage(state: PyTree, like: PyTree) -> str:
    """What is wrong with a loaded state, or "". `like` is a sound state of the same form."""
    return "; ".join(_faults(state, like))


def _faults(state: PyTree, like: PyTree) -> Iterator[str]:
    for history in states_of(_HISTORIES, state).values():
        for name, x in jax.device_get(history)._asdict().items():
            if not np.all(np.isfinite(x) & (x >= 0)):
                yield f"{name} holds a negative or non-finite value"
        if isinstance(history, NormWindow) and history.cursor >= 2 * len(history.recent_norms):
            yield "cursor is beyond its window"
    sound = states_of((ClipState, SkipState), like)
    for path, node in states_of((ClipState, SkipState), state).items():
        for name, x in node._asdict().items():
            if name.startswith("skipped") or name.endswith("_count"):
                yield from [f"{name} is negative"] * int(x < 0)
            elif name.endswith("rule_state"):  # a user's rule may start from NaN
                olds = jax.tree.leaves(getattr(sound[path], name))
                for (key, new), old in zip(jax.tree.leaves_with_path(x), olds, strict=True):
                    if is_float(new) and np.isnan(new).any() and not np.isnan(old).any():
                        yield f"{name}/{leaf_name(key)} holds a NaN"
