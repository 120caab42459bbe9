"""A skipped batch has still been through the forward pass, and so into BatchNorm's statistics."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from funclip.bridge._compat.torch_tensors import foreach_copy_, is_persistent, version

_SMALL = 2**14  # values. BatchNorm changes its own with no sign, so small ones are always copied
Place = tuple[nn.Module, str]


class Buffers:
    """A copy of a model's floating-point buffers, as the last step that was taken left them."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._is_sorted = model, False
        self._copies = {place: x.detach().clone() for place, x in self._find().items()}
        self._constants: dict[Place, tuple[int, int]] = {}  # large ones, with their `version`
        owners = dict.fromkeys(module for module, _ in self._copies)
        # Through the class, since a scripted module hides the method.
        hooks = [nn.Module.register_load_state_dict_post_hook(x, _OnLoad(self)) for x in owners]
        weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, (self.model,)

    @torch.no_grad()
    def settle(self, skipped: Any) -> None:
        """Put them back if the step is `skipped`, which may be unread, or else copy them anew."""
        skipped = skipped if self._is_sorted else bool(skipped)  # sorting needs a step that counts
        for place, copy in self._copies.items() if skipped is not False else ():
            if _is_like(buffer := _at(place), copy):
                old = copy.to(buffer)
                buffer.copy_(old if skipped is True else old.where(skipped.to(old.device), buffer))
        if skipped is not True:
            self._sort()
            self.save(list(self._copies))

    @torch.no_grad()
    def save(self, places: list[Place]) -> None:
        copies, buffers = [], []
        for place in places:
            buffer, copy = _at(place), self._copies[place]
            if _is_like(buffer, copy) and (buffer.device, buffer.dtype) == (
                copy.device,
                copy.dtype,
            ):
                copies.append(copy)
                buffers.append(buffer)
            elif _is_plain(buffer):
                self._copies[place] = buffer.clone()
        if copies:
            foreach_copy_(copies, buffers)

    def _sort(self) -> None:
        """Stop copying the large buffers that the first step left alone, until they change."""
        if not self._is_sorted:
            self._is_sorted, copies, self._copies = True, self._copies, {}
            for place, buffer in self._find().items():
                copy = copies.get(place, buffer.new_empty(0))
                if buffer.numel() > _SMALL and torch.equal(buffer, copy.to(buffer)):
                    self._constants[place] = version(buffer)
                else:
                    self._copies[place] = copy
        for place, seen in list(self._constants.items()):
            if _is_plain(buffer := _at(place)) and version(buffer) != seen:
                del self._constants[place]
                self._copies[place] = buffer.new_empty(0)

    def _find(self) -> dict[Place, Tensor]:
        return {
            (module, name): buffer
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if _is_plain(buffer) and is_persistent(module, name)  # the others are caches
        }


class _OnLoad:
    """What a model loads is good. The model doesn't keep us alive, nor take us into its copies."""

    def __init__(self, buffers: Buffers | None = None) -> None:
        self.buffers = buffers and weakref.ref(buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return _OnLoad, ()

    def __call__(self, module: nn.Module, _: object) -> None:
        if buffers := self.buffers and self.buffers():
            buffers.save([place for place in buffers._copies if place[0] is module])


def _at(place: Place) -> Any:
    return getattr(*place, None)


def _is_plain(x: Any) -> bool:
    is_dense = type(x) is Tensor and x.layout == torch.strided
    return is_dense and x.is_floating_point() and not (x.is_meta or x.is_inference())


def _is_like(buffer: Any, copy: Tensor) -> bool:
    return _is_plain(buffer) and buffer.shape == copy.shape
