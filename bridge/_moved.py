"""Pickle stores the module of each class, so the names that releases wrote must still import."""

import sys
from types import ModuleType

from funclip.bridge._compat.torch_optim import StepMethod
from funclip.bridge._optim import carrier, several, stand_in
from funclip.bridge._step import binding, fused, settings

_MOVED = {
    "_binding": {"Binding": binding.Binding},
    "_carrier": {"KeyedEntry": carrier.KeyedEntry},
    "_fused": {"Fused": fused.Fused},
    "_inner": {"Several": several.Several, "Step": StepMethod},
    "_settings": {"Settings": settings.Settings},
    "_wrapper": {"_blank": stand_in._blank},
}

for _name, _members in _MOVED.items():
    _module = ModuleType(f"funclip.bridge.{_name}")
    vars(_module).update(_members)  # type: ignore[call-overload]
    sys.modules[_module.__name__] = _module
