"""One call's view of the gradients: checked first, then measured and changed."""

import sys
from collections.abc import Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from funclip._base.order import Order
from funclip.bridge._compat.torch_tensors import PLAIN_TYPES, has_values
from funclip.bridge._grads.measure import FLOAT64, measure, sort_by_kind
from funclip.bridge._grads.multiply import broadcast_multiply_, clamp_, multiply_, passes
from funclip.bridge._grads.overlap import overlapping
from funclip.bridge._grads.stacks import Stacks
from funclip.bridge._grads.views import stored_values
from funclip.bridge._xla.calls import Vector
from funclip.bridge._xla.routes import HOST, float64_home, upload

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.complex64, *FLOAT64}


class Gradients:
    """The gradients of one process. Making this changes nothing, and it must not outlive the call.

    Attributes:
        local: each gradient as a plain tensor, or None if it has no values.
        device: that of the first gradient. Its route is the step's, and the norm goes to it.
        float64: whether the norm is float64.
        shape_only: if all gradients are meta or fake, a norm like them.
    """

    stages: Sequence[int] = ()  # for norms by leaf, the number of parts in each pipeline stage
    stacks: Stacks | None = None  # with these, norms and factors by leaf are by part
    all_ranks_raise = True  # whether all ranks raise on the same steps

    def __init__(self, parameters: Sequence[Tensor], grads: Sequence[Any], float64: bool) -> None:
        self.parameters, self.local, self.shape_only = parameters, list(grads), None
        if not set(map(type, grads)) <= {Tensor, NoneType}:
            self.local = [None if grad is None else plain(grad) for grad in grads]
        every = sort_by_kind(self.local)
        self.dtypes = {kind.dtype for kind in every}
        if unknown := self.dtypes - _DTYPES:
            raise TypeError(f"Can't measure {unknown.pop()}: gradients must be floating point.")
        self.float64 = float64 or not self.dtypes.isdisjoint(FLOAT64)
        self.kinds = [kind for kind in every if has_values(kind.tensors[0])]
        if len(self.kinds) < len(every):
            self.local = [x if x is not None and has_values(x) else None for x in self.local]
            if not self.kinds:
                self.shape_only = every[0].tensors[0].new_empty((), dtype=self.dtype)
        self.device = self.kinds[0].device if self.kinds else home_device(parameters)
        self.norms_device = float64_home(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.float64 else torch.float32

    def norms(
        self,
        order: Order,
        by_leaf: bool,
        of: Sequence[Tensor | None] | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        """A row with the norm of each gradient, or of all, without the loss `scale`.

        Without `by_leaf`, `scale` may have an entry for each. The norm then comes in pieces.

        Args:
            of: other tensors to measure, each laid out like its gradient.
        """
        if by_leaf and self.stacks:
            of = self.stacks.split(self.local if of is None else of, self.parameters)
        each = by_leaf or (scale is not None and scale.numel() > 1)
        return self._measure(order, each, of, scale)[None]

    def _measure(
        self, order: Order, each: bool, of: Sequence[Tensor | None] | None, scale: Tensor | None
    ) -> Tensor:
        kinds, count = (self.kinds, len(self.local)) if of is None else (sort_by_kind(of), len(of))
        norms = measure(kinds, count if each else None, order, self.float64, self.norms_device)
        return norms if scale is None else order.rescale(norms, 1 / scale.to(norms.device).double())

    def summed(self) -> list[Tensor | None]:
        """The gradients whose norms count. Across ranks, `local` may hold only terms of them."""
        return self.local

    def exchange(self, value: Any) -> dict[int, Any]:
        """The value of each rank that shares these parameters."""
        return {0: value}

    def scale_(self, factor: Vector, foreach: bool | None = None) -> None:
        """Multiply by a factor, which has one column or one for each part."""
        for by in passes(factor):
            stored, shared = self._stored()
            if shared and len(by) > 1 and (self.stacks or _may_differ(by, shared)):
                self.separate_()
                stored, shared = self._stored()
            if self.stacks and len(by) > 1:
                by = self._scale_layers_(self.stacks, by)
            # Values that several gradients share are multiplied in copies, and written back.
            copies = {slot: stored_values(self.local[slot]).clone() for slot in shared}
            for slots, tensors in stored:
                if copies:
                    tensors = [copies.get(i, x) for i, x in zip(slots, tensors, strict=True)]
                multiply_(tensors, by if len(by) in (1, len(slots)) else _pick(by, slots), foreach)
            for slot, copy in copies.items():
                stored_values(self.local[slot]).copy_(copy)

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

    def unscale_(self, factor: Vector) -> None:
        self.scale_(factor)

    def clamp_(self, limit: Any) -> None:
        clamp_([grad for grad in self.summed() if grad is not None], limit)

    def check_real(self) -> None:
        if any(dtype.is_complex for dtype in self.dtypes):
            raise TypeError("A gradient is complex, and can't be clipped by value.")

    def shared_slots(self) -> set[int]:
        return self._stored()[1]

    def separate_(self) -> None:
        """Give gradients that share memory their own, so that they can change in different ways."""
        for slot in self.shared_slots():
            parameter: Any = self.parameters[slot]
            parameter.grad = parameter.grad.clone()
            self.local[slot] = plain(parameter.grad)
        self.kinds = sort_by_kind(self.local)

    def _stored(self) -> tuple[list[tuple[list[int], list[Tensor]]], set[int]]:
        """The slots and strided values of each kind, and the slots whose values overlap."""
        stored, slots, values, contiguous = [], [], [], True
        for _, _, layout, their_slots, theirs in self.kinds:
            if layout != torch.strided or not all(map(Tensor.is_contiguous, theirs)):
                theirs, contiguous = list(map(stored_values, theirs)), False
            stored.append((their_slots, theirs))
            slots += their_slots
            values += theirs
        return stored, {slots[i] for i in overlapping(values, contiguous)}


def _pick(by: Vector, slots: Any) -> Vector:
    return by[upload(np.array(slots), by.device) if isinstance(by, Tensor) else slots]


def _may_differ(by: Vector, slots: set[int]) -> bool:
    return isinstance(by, Tensor) or len({by[i] for i in slots}) > 1


def home_device(parameters: Sequence[Tensor]) -> torch.device:
    return next((p.device for p in parameters if not p.is_meta), HOST)


def has_float64(parameters: Sequence[Tensor]) -> bool:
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
