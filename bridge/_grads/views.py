"""Views that let any layout of gradient be read in flat pieces, and written in place."""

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
    whole = tensor.is_contiguous() and tensor.data_ptr() % tensor.itemsize == 0
    return tensor.view(-1) if whole and not (tensor.is_neg() or tensor.is_conj()) else None


def split_to_fit(tensor: Tensor, limit: int) -> list[Tensor]:
    """Views of one to `limit` values each."""
    if tensor.numel() <= limit:
        return [tensor] if tensor.numel() else []
    if len(tensor) == 1:
        return split_to_fit(tensor[0], limit)
    parts = tensor.split(max(1, limit // tensor[0].numel()))
    return [piece for part in parts for piece in split_to_fit(part, limit)]
