"""One call's view of the gradients: checked first, then measured and changed."""

import sys
from collections.abc import Sequence
from types import NoneType
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor

from funclip._base.order import Order
from funclip._steps.limits import Factor
from funclip.bridge._compat.torch_tensors import PLAIN_TYPES, has_values
from funclip.bridge._grads.devices import HOST, Vector, float64_home, upload
from funclip.bridge._grads.measure import FLOAT64, measure, sort_by_kind
from funclip.bridge._grads.scale import broadcast_multiply_, clamp_, multiply_, passes
from funclip.bridge._grads.stacks import Stacks
from funclip.bridge._grads.views import overlapping, stored_values

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.complex64, *FLOAT64}


T = TypeVar("T")
Grads = Sequence[Tensor | None]


class PartNorms(NamedTuple):
    """Norms that together make up the whole. One of no values is ABSENT."""

    values: Tensor
    is_sharded: Tensor | None = None  # across ranks, whether each is of values that they split


class Gradients:
    """The gradients of one process. Making this changes nothing, and it must not outlive the call.

    Attributes:
        local: each gradient as a plain tensor, or None if it has no values.
        stacks: the layers in each gradient, if any has several. Each layer is then a part.
        device: that of the first gradient. The norm goes to it.
        float64: whether the norm is float64.
        shape_only: if all gradients are meta or fake, a norm like them.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        grads: Grads,
        float64: bool = False,
        stacks: Stacks | None = None,
    ) -> None:
        self.parameters, self.stacks = parameters, stacks
        self.local = list(grads)
        if not set(map(type, grads)) <= {Tensor, NoneType}:
            self.local = [None if grad is None else plain(grad) for grad in grads]
        kinds = sort_by_kind(self.local)
        self.dtypes = {kind.dtype for kind in kinds}
        if unknown := self.dtypes - _DTYPES:
            raise TypeError(f"Can't measure {unknown.pop()}: gradients must be floating point.")
        self.float64 = float64 or not self.dtypes.isdisjoint(FLOAT64)
        self.kinds = [kind for kind in kinds if has_values(kind.tensors[0])]
        self.shape_only = None
        if len(self.kinds) < len(kinds):
            self.local = [x if x is not None and has_values(x) else None for x in self.local]
            if not self.kinds:
                self.shape_only = kinds[0].tensors[0].new_empty((), dtype=self.dtype)
        self.device = self.kinds[0].device if self.kinds else home_device(parameters)
        self.norms_device = float64_home(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.float64 else torch.float32

    def norms(
        self,
        order: Order,
        by_part: bool = False,
        *,
        of: Grads | None = None,
        loss_scale: Tensor | None = None,
        stage_sizes: Sequence[int] = (),
    ) -> PartNorms:
        """The norm of each part, or else as few norms as make up the whole.

        Args:
            of: other tensors to measure, each laid out like its gradient.
            loss_scale: is divided out.
            stage_sizes: in a pipeline, the number of parts in each stage.
        """
        if by_part:
            of = self.as_parts(of)
        return PartNorms(self._measure(order, of, loss_scale, each=by_part))

    def as_parts(self, tensors: Grads | None) -> Grads | None:
        """Stacked ones cut into their layers. None stands for the gradients."""
        if self.stacks is None:
            return tensors
        return self.stacks.split(self.local if tensors is None else tensors, self.parameters)

    def own_part_norms(self, order: Order) -> Tensor:
        """Of this process's values alone."""
        return self._measure(order, self.as_parts(self.summed()), None, each=True)

    def _measure(
        self, order: Order, of: Grads | None, loss_scale: Tensor | None, each: bool
    ) -> Tensor:
        kinds = self.kinds if of is None else sort_by_kind(of)
        count = len(self.local if of is None else of) if each else None
        norms = measure(kinds, count, order, self.float64, self.norms_device)
        if loss_scale is None:
            return norms
        return order.rescale(norms, 1 / loss_scale.to(norms.device).double())

    def summed(self) -> list[Tensor | None]:
        """The gradients whose norms count. Across ranks, `local` may hold only terms of them."""
        return self.local

    def exchange(self, value: T) -> dict[int, T]:
        """The value of each rank that shares these parameters."""
        return {0: value}

    def largest(self, value: Tensor) -> Tensor:
        """The largest of those ranks' values. Unlike `exchange`, this doesn't wait for a device."""
        return value

    def scale_(self, factor: Factor[Vector], foreach: bool | None = None) -> None:
        """Multiply by a factor, which has one entry, or one for each part."""
        for by in passes(factor):
            is_by_part = len(by) > 1
            stored, shared = self._stored()
            if shared and is_by_part and (self.stacks or _may_differ(by, shared)):
                self.separate_()
                stored, shared = self._stored()
            if self.stacks and is_by_part:
                by = self._scale_layers_(self.stacks, by)
            # Values that several gradients share are multiplied in copies, and written back.
            originals = {
                slot: stored_values(x) for slot in shared if (x := self.local[slot]) is not None
            }
            copies = {slot: values.clone() for slot, values in originals.items()}
            for slots, tensors in stored:
                if copies:
                    tensors = [copies.get(i, x) for i, x in zip(slots, tensors, strict=True)]
                multiply_(tensors, by if len(by) in (1, len(slots)) else _pick(by, slots), foreach)
            for slot, copy in copies.items():
                originals[slot].copy_(copy)

    def _scale_layers_(self, stacks: Stacks, by_part: Vector) -> Vector:
        """Multiply the stacked tensors, and return what remains to multiply each tensor by."""
        is_stacked = np.array([bool(layers.dims) for layers in stacks.layers])
        for slot in np.flatnonzero(is_stacked).tolist():
            if (tensor := self.local[slot]) is not None and tensor.numel():
                held = stacks.held(slot, self.parameters[slot].grad)
                broadcast_multiply_(tensor, _pick(by_part, held))
        rest = _pick(by_part, [parts.start if parts else 0 for parts in stacks.ranges])
        if isinstance(rest, Tensor):
            return rest.masked_fill(upload(is_stacked, rest.device), 1)
        return np.where(is_stacked, 1, rest)

    def unscale_(self, factor: Factor[Vector]) -> None:
        """As `scale_`, for gradients that will be measured again."""
        self.scale_(factor)

    def clamp_(self, limit: float | Vector) -> None:
        clamp_([grad for grad in self.summed() if grad is not None], limit)

    def check_real(self) -> None:
        if any(dtype.is_complex for dtype in self.dtypes):
            raise TypeError("A gradient is complex, and can't be clipped by value.")

    def shared_slots(self) -> set[int]:
        return self._stored()[1]

    def separate_(self) -> None:
        """Give gradients that share memory their own, so that they can change in different ways."""
        for slot in self.shared_slots():
            parameter = self.parameters[slot]
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
                self.local[slot] = plain(parameter.grad)
        self.kinds = sort_by_kind(self.local)

    def _stored(self) -> tuple[list[tuple[list[int], list[Tensor]]], set[int]]:
        """The slots and strided values of each kind, and the slots whose values overlap."""
        stored, slots, values, contiguous = [], [], [], True
        for kind in self.kinds:
            tensors = kind.tensors
            if kind.layout != torch.strided or not all(map(Tensor.is_contiguous, tensors)):
                tensors, contiguous = list(map(stored_values, tensors)), False
            stored.append((kind.slots, tensors))
            slots += kind.slots
            values += tensors
        return stored, {slots[i] for i in overlapping(values, contiguous)}


def _pick(by: Vector, slots: list[int] | np.ndarray) -> Vector:
    return by[upload(np.array(slots), by.device) if isinstance(by, Tensor) else slots]


def _may_differ(by: Vector, slots: set[int]) -> bool:
    return isinstance(by, Tensor) or len({by[i] for i in slots}) > 1


def home_device(parameters: Sequence[Tensor]) -> torch.device:
    return next((p.device for p in parameters if not p.is_meta), HOST)


def any_float64(parameters: Sequence[Tensor]) -> bool:
    return any(p.dtype in FLOAT64 for p in parameters)


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    # The module is slow to import, and nobody has a DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def plain(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, without its subclass."""
    if is_dtensor(tensor):
        tensor = tensor.to_local()
    tensor = tensor.wait() if hasattr(tensor, "wait") else tensor  # a collective may be in flight
    if type(tensor) in PLAIN_TYPES:
        return tensor
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"Can't read the memory of a {type(tensor).__name__} gradient.")
    return tensor.as_subclass(Tensor) if tensor.layout == torch.strided else tensor
