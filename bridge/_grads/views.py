"""A gradient's memory: views to read it in flat pieces and to write it, and who else shares it."""

from itertools import takewhile
from operator import add, attrgetter, lt
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._compat.torch_tensors import uncoalesced_values


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def counted_values(tensor: Tensor) -> list[Tensor]:
    """Strided tensors that together have the norm of a sparse one."""
    if tensor.is_sparse:  # repeated indices add up, and in half precision they could overflow
        tensor = widen(tensor).coalesce()
    values = tensor.values()
    # One zero stands for all the implicit ones, which decide a norm of negative order.
    return [values, values.new_zeros(1)] if values.numel() < tensor.numel() else [values]


def stored_values(tensor: Tensor) -> Tensor:
    """A strided view with each stored value once, for a change in place."""
    if tensor.layout != torch.strided:
        tensor = uncoalesced_values(tensor) if tensor.is_sparse else tensor.values()
    if tensor.is_contiguous() or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def flat_view(tensor: Tensor) -> Tensor | None:
    """The tensor's memory as a vector, if it is one unbroken run."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    is_unbroken = tensor.is_contiguous() and tensor.data_ptr() % tensor.itemsize == 0
    has_lazy_sign = tensor.is_neg() or tensor.is_conj()
    return tensor.view(-1) if is_unbroken and not has_lazy_sign else None


def split_to_fit(tensor: Tensor, limit: int) -> list[Tensor]:
    """Views of one to `limit` values each."""
    if tensor.numel() <= limit:
        return [tensor] if tensor.numel() else []
    if len(tensor) == 1:
        return split_to_fit(tensor[0], limit)
    parts = tensor.split(max(1, limit // tensor[0].numel()))
    return [piece for part in parts for piece in split_to_fit(part, limit)]


def overlapping(tensors: list[Tensor], contiguous: bool) -> set[int]:
    """The positions of the tensors that share a value with another, or hold one twice.

    A change in place would reach those values twice.
    """
    if contiguous:  # the usual answer, at a fraction of the cost
        starts = list(map(Tensor.data_ptr, tensors))
        ends = sorted(map(add, starts, map(attrgetter("nbytes"), tensors)))
        if not any(map(lt, sorted(starts)[1:], ends)):
            return set()
    shared = {i for i, tensor in enumerate(tensors) if _may_repeat(tensor)}
    spans = sorted((t.data_ptr(), _end(t), i) for i, t in enumerate(tensors))
    for n, (_, end, i) in enumerate(spans):
        for _, _, j in takewhile(lambda span: span[0] < end, spans[n + 1 :]):  # noqa: B023
            # Views may interleave and share nothing, as the columns of a matrix do.
            if np.shares_memory(_addresses(tensors[i]), _addresses(tensors[j])):
                shared |= {i, j}
    return shared


def _may_repeat(tensor: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def _end(tensor: Tensor) -> int:
    last = sum(step * (size - 1) for step, size in zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array over the tensor's addresses. They may be a GPU's, so it must never be read."""
    layout = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
