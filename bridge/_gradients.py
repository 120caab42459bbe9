"""One call's view of the gradients: checked first, then measured and changed."""

from collections.abc import Sequence
from functools import partial
from types import NoneType

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._combine import Norms, summarize
from funclip._order import Order
from funclip.bridge._apply import clamp_, scale_
from funclip.bridge._combine import Layout
from funclip.bridge._dlpack import jax_device, running_on, to_jax, to_torch
from funclip.bridge._dtensor import local_part
from funclip.bridge._groups import Groups
from funclip.bridge._measure import measure, sort_by_kind

_WIDE = {torch.float64, torch.complex128}
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.complex64, *_WIDE}


class Gradients:
    """Making this checks everything and changes nothing. It must not outlive the call.

    Attributes:
        local: this rank's part of each gradient, as a plain tensor.
        device: where the decision is made: the first gradient's device.
        dtype: that of the norm.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        groups: Groups,
        *,
        grads: Sequence[Tensor | None] | None = None,
        stages: Sequence[int] | None = None,
        float64: bool = False,
    ) -> None:
        grads = [p.grad for p in parameters] if grads is None else grads
        self.parameters, self.groups = parameters, groups
        self.layout = Layout(parameters, grads, groups, stages)
        self.local = list(grads)
        if set(map(type, grads)) - {Tensor, NoneType}:
            self.local = [None if g is None else _plain(g) for g in grads]
        self.kinds = sort_by_kind(self.local)
        self.dtypes = {dtype for _, dtype, _ in self.kinds}
        if unknown := self.dtypes - _DTYPES:
            raise TypeError(f"Can't measure {unknown.pop()}: gradients must be floating point.")
        devices = [device for device, _, _ in self.kinds] or [home_device(parameters)]
        for device in devices:
            jax_device(device)
        self.device = devices[0]
        self.dtype = np.dtype(float if float64 or self.dtypes & _WIDE else np.float32)
        if not self.layout.is_local and is_wide(parameters):  # as on the ranks that have gradients
            self.dtype = np.dtype(float)
        self._whole: list[Tensor | None] | None = None

    def whole(self) -> list[Tensor | None]:
        """As `local`, but with Partial gradients added up. All ranks must ask together."""
        if self._whole is None:
            self._whole = list(self.local)
            self.layout.settle(self._whole, self.device)
        return self._whole

    def norms(
        self, order: Order, of: Sequence[Tensor | None] | None = None, unscale: Tensor | None = None
    ) -> Norms:
        """The norms over all ranks of the gradients, or `of` tensors spread like them."""
        self.layout.check_complete()
        whole, layout = self.whole(), self.layout
        factor = None if unscale is None else to_jax(unscale.double())
        same = of is None and not layout.meshes
        kinds = self.kinds if same else sort_by_kind(whole if of is None else of)
        local = measure(kinds, layout.columns, layout.size, order, self.dtype, self.device)
        with running_on(self.device):
            if factor is not None:  # before the ranks meet, since their scales may differ
                local = _rescale(local, factor, order)
            return _summarize(*layout.combine(local, order), order, self.dtype)

    def unscale_(self, unscale: Tensor) -> None:
        sums = [w for w, term in zip(self.whole(), self.local, strict=True) if w is not term]
        scale_(sort_by_kind(self.local + sums), torch.stack([unscale, torch.ones_like(unscale)]))

    def check_real(self) -> None:
        if any(dtype.is_complex for dtype in self.dtypes):
            raise TypeError("A gradient is complex, and can't be clipped by value.")

    def clamp_(self, limit: Tensor | float) -> None:
        for term, whole in zip(self.local, self.whole(), strict=True):
            if whole is None:
                continue
            if term is whole:
                clamp_(whole, limit)
                continue
            before = whole.clone()  # a Partial term shrinks in the proportion that the sum does
            clamp_(whole, limit)
            if term is not None:
                term.mul_(torch.where(before == whole, 1, whole / before))


def home_device(parameters: Sequence[Tensor]) -> torch.device:
    return next((p.device for p in parameters if not p.is_meta), torch.device("cpu"))


def is_wide(parameters: Sequence[Tensor]) -> bool:
    return any(p.dtype in _WIDE for p in parameters)


def owned(array: Array) -> Tensor:
    """A tensor that the caller may keep and change."""
    return to_torch(array).clone()


def _plain(grad: Tensor) -> Tensor:
    grad = local_part(grad)
    if type(grad).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"Can't read the memory of a {type(grad).__name__} gradient.")
    return grad


@partial(jax.jit, static_argnames=("order", "dtype"))
def _summarize(norms: Array, is_sharded: Array, order: Order, dtype: np.dtype) -> Norms:
    return Norms(*(norm.astype(dtype) for norm in summarize(norms, is_sharded, order)))


@partial(jax.jit, static_argnames="order")
def _rescale(norms: Array, factor: Array, order: Order) -> Array:
    return order.rescale(norms, factor)
