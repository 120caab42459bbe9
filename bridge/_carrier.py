"""Carry the clipper's state through checkpointers that keep only an optimizer's own entries.

`torch.distributed.checkpoint` keeps `param_groups`, and torchrec's `CombinedOptimizer` keeps
`state`. In both it travels as bytes, so that nothing shards it or insists on its shapes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from funclip.bridge._checkpoint import from_bytes, to_bytes
from funclip.bridge._inner import is_fused_table, keyed_parts

KEY = "funclip"


def attach(saved: Mapping[str, Any], ours: dict[str, Any] | None, keyed: bool) -> dict[str, Any]:
    """An optimizer's state_dict with `ours` in it, and none that it once loaded."""
    saved, _ = detach(saved)
    if ours is not None and not keyed and saved.get("param_groups"):
        saved["param_groups"][0][KEY] = to_bytes(ours)
    return saved if ours is None else {**saved, KEY: ours}


def detach(saved: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The bare optimizer's state_dict, and ours or None."""
    bare, packed = dict(saved), None
    if "param_groups" in bare:
        bare["param_groups"] = groups = [dict(group) for group in bare["param_groups"]]
        packed = next(filter(None, [group.pop(KEY, None) for group in groups]), None)
    ours = bare.pop(KEY, None)
    return bare, from_bytes(packed) if ours is None and packed else ours


class KeyedEntry:
    """Our entry in a torchrec optimizer's state, under a parameter of no values."""

    def __init__(self, binding: Any, optimizer: Any) -> None:
        self.binding = binding  # a function, since the wrapper replaces it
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
        return to_bytes(self.binding().state_dict())

    def load_state_dict(self, packed: bytes) -> None:
        self.binding().stage(from_bytes(packed))()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For the wrapper's own state_dict, which has a key for us."""
        entry = self.host.state.pop(self.parameter)
        try:
            yield
        finally:
            self.host.state[self.parameter] = entry
