"""Carry the clipper's state through checkpointers that keep only an optimizer's own entries.

`torch.distributed.checkpoint` keeps `param_groups`, and torchrec's `CombinedOptimizer` keeps
`state`. In both it travels as bytes, so that nothing shards it or insists on its shapes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from funclip.bridge._compat.torchrec import is_fused_table, keyed_parts
from funclip.bridge._engine.checkpoint import INCIDENTS, from_bytes, to_bytes
from funclip.bridge._watch.watch import Watch

KEY = "funclip"


def make_room(optimizer: Any) -> None:
    """A flattened distributed checkpoint restores only the keys that the live groups have."""
    for group in optimizer.param_groups[:1]:
        group.setdefault(KEY, None)


def attach(saved: Mapping[str, Any], history: dict[str, Any] | None, keyed: bool) -> dict[str, Any]:
    """An optimizer's state_dict with the clipper's `history`, and none that it once loaded."""
    saved = _bare(saved)
    if history is None:
        return saved
    if not keyed and saved.get("param_groups"):
        saved["param_groups"][0][KEY] = to_bytes(history)
    # The dict must have the same keys at every step, or a distributed checkpoint wouldn't load.
    return {**saved, KEY: {key: x for key, x in history.items() if key != INCIDENTS}}


class Detached(NamedTuple):
    bare: dict[str, Any]  # the inner optimizer's state_dict
    history: Any  # the clipper's, or None
    was_deleted: bool = False  # by the user, who wants it to start anew


def detach(saved: Mapping[str, Any]) -> Detached:
    bare, history = _bare(saved), saved.get(KEY)
    carriers = [group for group in saved.get("param_groups", ()) if group.get(KEY) is not None]
    if not carriers:
        return Detached(bare, history)
    if history is not None:
        incidents = {key: x for key, x in from_bytes(carriers[0][KEY]).items() if key == INCIDENTS}
        return Detached(bare, {**history, **incidents} if isinstance(history, Mapping) else history)
    # The checkpointers that drop the top-level key also put names in place of the positions.
    if any(isinstance(p, str) for group in bare["param_groups"] for p in group.get("params", ())):
        return Detached(bare, from_bytes(carriers[0][KEY]))
    return Detached(bare, None, was_deleted=True)


def _bare(saved: Mapping[str, Any]) -> dict[str, Any]:
    bare = {key: x for key, x in saved.items() if key != KEY}
    if "param_groups" in bare:
        groups = bare["param_groups"]
        if not (isinstance(groups, list | tuple) and all(isinstance(x, Mapping) for x in groups)):
            raise ValueError('The state is damaged: "param_groups" must be a list of dicts.')
        bare["param_groups"] = [{k: x for k, x in group.items() if k != KEY} for group in groups]
    return bare


class KeyedEntry:
    """Our entry in a torchrec optimizer's state, under a parameter of no values."""

    def __init__(self, watch: Watch, optimizer: Any) -> None:
        self.watch = watch
        parts = list(keyed_parts(optimizer))
        # Ranks have different tables, but the same dense parameters, and so the same name here.
        self.host = min(parts, key=lambda part: (is_fused_table(part), not part.params))
        self.parameter = torch.nn.Parameter(requires_grad=False)
        name = f"{next(iter(self.host.params), '')}.__{KEY}"
        if (earlier := self.host.params.get(name)) is not None:  # of a wrapper that came before
            self.host.state.pop(earlier)
        self.host.params[name] = self.parameter
        self.host.state[self.parameter] = {KEY: self}

    def state_dict(self) -> bytes:
        return to_bytes(self.watch.state_dict())

    def load_state_dict(self, packed: bytes) -> None:
        self.watch.restore(self.watch.load(from_bytes(packed)))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For the wrapper's own state_dict, which has a key for us."""
        entry = self.host.state.pop(self.parameter)
        try:
            yield
        finally:
            self.host.state[self.parameter] = entry
