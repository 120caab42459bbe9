"""A bad batch goes through the forward pass, and so into BatchNorm's statistics, skipped or not.

Nothing tells the forward pass's writes from the user's own, so only the values that have stopped
being finite are put back.
"""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from funclip.bridge._compat.torch_tensors import foreach_copy_, foreach_norm, persistent_buffers
from funclip.bridge._grads.views import stored_values

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Buffers:
    """Keeps a model's floating-point buffers finite."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._has_stepped = model, False
        self._modules = _keepers(model)

    def repair(self) -> None:
        if not self._has_stepped:  # until now, trainers may have replaced modules
            self._modules, self._has_stepped = _keepers(self._model), True
        alike = defaultdict(list)
        for module in self._modules:
            for buffer in module.buffers():
                alike[buffer.values.device, buffer.values.dtype, buffer.is_statistic].append(buffer)
        for buffers in alike.values():
            _repair(buffers)


class _Buffer(NamedTuple):
    values: Tensor  # a write to these is unseen by autograd, which may have saved the buffer
    last_finite: Tensor
    is_statistic: bool  # otherwise it may be a mask, in which -inf is meant


def _repair(buffers: list[_Buffer]) -> None:
    values, copies = [x.values for x in buffers], [x.last_finite for x in buffers]
    # To look would be to wait for a device.
    if not (values[0].is_cpu and torch.stack(foreach_norm(values, 2)).isfinite().all()):
        now, before = (torch.cat([x.reshape(-1) for x in xs]) for xs in (values, copies))
        is_sound = now.isfinite() if buffers[0].is_statistic else now < torch.inf
        mended = now.where(is_sound, before).split([x.numel() for x in values])
        foreach_copy_(values, [new.view_as(x) for new, x in zip(mended, values, strict=True)])
    foreach_copy_(copies, values)


class _Keeper:
    """The copies of one module's own buffers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.start_anew()
        # Through the class, since a scripted module hides the method.
        hook = nn.Module.register_load_state_dict_post_hook(module, _OnLoad(self))
        weakref.finalize(self, hook.remove)

    def start_anew(self) -> None:
        self.copies = {name: x.clone() for name, x in self._values().items()}

    def buffers(self) -> list[_Buffer]:
        buffers = []
        for name, values in self._values().items():
            copy = self.copies.get(name)
            is_new = copy is None or copy.shape != values.shape
            self.copies[name] = values.clone() if is_new else self.copies[name].to(values)
            buffers.append(_Buffer(values, self.copies[name], name.startswith("running_")))
        return buffers

    def _values(self) -> dict[str, Tensor]:
        buffers = persistent_buffers(self.module).items()  # the others are caches
        return {name: stored_values(x.data) for name, x in buffers if _is_plain(x)}


# All optimizers of a model share its copies, so that one that seldom steps has recent ones too.
_KEEPERS = weakref.WeakValueDictionary[int, _Keeper]()


def _keepers(model: nn.Module) -> list[_Keeper]:
    owners = (module for module in model.modules() if persistent_buffers(module))
    return [_KEEPERS.get(id(x)) or _KEEPERS.setdefault(id(x), _Keeper(x)) for x in owners]


class _OnLoad:
    """What a model loads is good. The model doesn't keep us alive, nor take us into its copies."""

    def __init__(self, keeper: _Keeper | None = None) -> None:
        self.keeper = keeper and weakref.ref(keeper)

    def __reduce__(self) -> tuple[Any, ...]:
        return _OnLoad, ()

    def __call__(self, module: nn.Module, _: object) -> None:
        if keeper := self.keeper and self.keeper():
            keeper.start_anew()


def _is_plain(x: Tensor | None) -> TypeGuard[Tensor]:
    if x is None or type(x) is not Tensor or x.layout != torch.strided:
        return False
    return x.dtype in _DTYPES and x.numel() > 0 and not (x.is_meta or x.is_inference())
