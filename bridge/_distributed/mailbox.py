"""Pass notes between ranks through their store. Unlike a collective, this can't hang a run."""

import itertools
import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from funclip.bridge._distributed.collectives import is_distributed

_PATIENCE = 0.5  # seconds
_numbers = itertools.count()  # all ranks make their mailboxes in one order


class Mailbox:
    """Each rank has one note in it at a time."""

    def __init__(self) -> None:
        self._prefix = f"funclip/{next(_numbers)}/"

    def is_open(self) -> bool:
        return is_distributed() and dist.get_world_size() > 1

    def post(self, text: str) -> None:
        _store().set(f"{self._prefix}{dist.get_rank()}", text)

    def read(self, until: Callable[[Any], bool] | None = None) -> list[Any]:
        """The other ranks' JSON. It waits a little for all of them to be as `until` wants."""
        if not self.is_open():
            return []
        others = [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]
        keys, store = [f"{self._prefix}{rank}" for rank in others], _store()
        deadline = time.monotonic() + _PATIENCE
        while True:
            # To get a key that isn't there would block.
            present = keys if store.check(keys) else [key for key in keys if store.check([key])]
            notes = list(map(json.loads, store.multi_get(present))) if present else []
            is_whole = until is None or (len(notes) == len(keys) and all(map(until, notes)))
            if is_whole or time.monotonic() > deadline:
                return notes
            time.sleep(0.005)


def _store() -> "dist.Store":
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()
