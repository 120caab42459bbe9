"""Pickle stores the module of each class, so the names that releases wrote must still import."""

import importlib
import sys

_HOMES = {
    "_state": "_base.states",
    "_decide": "_base.states",
    "_rules": "_base.states",
    "_window": "_base.states",
    "_loss_scale": "_steps.scaling",
    "_history": "_observe.history",
    "_embedding": "_observe.embedding",
    "_observe.incidents": "_incidents.detector",
    "_observe.past": "_incidents.past",
}

for _released, _home in _HOMES.items():
    sys.modules[f"funclip.{_released}"] = importlib.import_module(f"funclip.{_home}")
