"""Be told of what is done to some modules, with no hook or attribute in them.

A module's own hooks go wherever it is pickled, copied or scripted. torch's global hooks see no
keyword arguments ahead of a call, and make every compiled module warn. So for as long as any module
is watched, three methods of torch's base classes are wrapped. Other modules pass straight through.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from funclip.bridge._compat.torch_autograd import is_compiled


class Call(NamedTuple):
    module: nn.Module  # without torch.compile's wrapper
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_compiled: bool  # if so, the calls within it may go unseen


class Watcher:
    """Is not told of calls within a compiled graph, nor of a `forward` that is called directly."""

    def before(self, call: Call) -> None:
        pass

    def after(self, call: Call, output: Any) -> None:
        """The output is None if the call has raised."""

    def overwritten(self, module: nn.Module) -> None:
        """It has loaded a `state_dict`, or has reset its running statistics."""


def watch(modules: Iterable[nn.Module], watcher: Watcher) -> Callable[[], object]:
    """Until the result is called, or the watcher is dropped."""
    by_id = {id(module): module for module in modules}
    reference = weakref.ref(watcher)
    for key in by_id:
        _WATCHERS[key] = (*_WATCHERS.get(key, ()), reference)
    for cls, name, original, wrapper in _METHODS:
        if _WATCHERS and getattr(cls, name) is original:
            setattr(cls, name, wrapper)
    return weakref.finalize(watcher, _unwatch, by_id, reference)


def is_torchs_norm(module: nn.Module) -> bool:
    """BatchNorm or InstanceNorm, of any kind."""
    if isinstance(module, torch.jit.ScriptModule):
        return issubclass(getattr(nn, str(module.original_name), object), _NormBase)
    return isinstance(module, _NormBase)


def is_inside_ddp() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


def version(tensor: Tensor) -> int:
    """It grows with each write in place, but for those through `.data` and BatchNorm's kernel's."""
    return tensor._version


def _unwatch(modules: dict[int, nn.Module], reference: weakref.ref[Watcher]) -> None:
    """The modules were held until now, so that no other could get one of their ids."""
    for key in modules:
        _WATCHERS[key] = tuple(x for x in _WATCHERS[key] if x is not reference)
        if not _WATCHERS[key]:
            del _WATCHERS[key]
    for cls, name, original, wrapper in _METHODS:
        if not _WATCHERS and getattr(cls, name) is wrapper:
            setattr(cls, name, original)


def _watchers_of(module: nn.Module) -> list[Watcher]:
    watchers = (reference() for reference in _WATCHERS.get(id(module), ()))
    return [watcher for watcher in watchers if watcher is not None]


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _TORCHS_CALL(self, *args, **kwargs)
    module = self._orig_mod if isinstance(self, OptimizedModule) else self
    if id(module) not in _WATCHERS:
        return _TORCHS_CALL(self, *args, **kwargs)
    is_at_a_graph_break = bool(get_eval_frame_callback())
    call = _tell_before(self, module, args, kwargs, is_at_a_graph_break)
    output = None
    try:
        output = _TORCHS_CALL(self, *args, **kwargs)
        return output
    finally:
        _tell_after(call, output)


# As a frame of its own, all models would share it, and with it one limit on recompiles.
skip_code(_call.__code__)


@torch.compiler.disable
def _tell_before(
    called: nn.Module, module: nn.Module, args: Any, kwargs: Any, is_at_a_graph_break: bool
) -> Call:
    call = Call(module, args, kwargs, is_at_a_graph_break or is_compiled(called))
    for watcher in _watchers_of(module):
        watcher.before(call)
    return call


@torch.compiler.disable
def _tell_after(call: Call, output: Any) -> None:
    for watcher in _watchers_of(call.module):
        watcher.after(call, output)


def _telling_of_writes(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapper(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        method(module, *args, **kwargs)
        for watcher in _watchers_of(module):
            watcher.overwritten(module)

    return wrapper


_WATCHERS: dict[int, tuple[weakref.ref[Watcher], ...]] = {}  # by a module's id
_TORCHS_CALL = nn.Module.__call__
_TORCHS_LOAD = nn.Module._load_from_state_dict
_TORCHS_RESET = _NormBase.reset_running_stats
_METHODS = [
    (nn.Module, "__call__", _TORCHS_CALL, _call),
    (nn.Module, "_load_from_state_dict", _TORCHS_LOAD, _telling_of_writes(_TORCHS_LOAD)),
    (_NormBase, "reset_running_stats", _TORCHS_RESET, _telling_of_writes(_TORCHS_RESET)),
]
