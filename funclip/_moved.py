"""Pickle stores the module of each class, so the names that releases wrote must still import."""

import importlib
import sys
from types import ModuleType
from typing import Any, NamedTuple

from funclip._recording.history import History  # noqa: F401

_HOMES = {
    "_state": "_base.states",
    "_decide": "_base.states",
    "_rules": "_base.states",
    "_window": "_base.states",
    "_loss_scale": "_steps.scaling",
    "_history": "_moved",
    "_observe.table": "_moved",
    "_observe.history": "_recording.history",
    "_observe.embedding": "_embedding",
}


class Block(NamedTuple):
    """With `Table`, what a History that was pickled up to 0.2 had its rows in."""

    row: int
    names: tuple[str, ...]
    values: Any


class Table:
    pass


class _Unread:
    """Any part of the detector that such a History had. Its rows give the incidents again."""

    def __new__(cls, *_: object) -> "_Unread":
        return super().__new__(cls)


class _OfUnread(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unread


_Block, _Table = Block, Table

for _released in ("recorded", "incidents", "past"):
    sys.modules[f"funclip._observe.{_released}"] = _OfUnread(f"funclip._observe.{_released}")
for _released, _home in _HOMES.items():
    sys.modules[f"funclip.{_released}"] = importlib.import_module(f"funclip.{_home}")
