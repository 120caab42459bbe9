"""Views that let any layout of gradient be read in flat pieces, and written in place."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._dlpack import ALIGNMENT


def counted_values(tensor: Tensor) -> list[Tensor]:
    """Strided tensors that together have the norm of a sparse one."""
    if tensor.is_sparse:  # repeated indices add up, and in half precision they could overflow
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).coalesce()
    values = tensor.values()
    # One zero stands for all the implicit ones, which decide a norm of negative order.
    return [values, values.new_zeros(1)] if values.numel() < tensor.numel() else [values]


def stored_values(tensor: Tensor) -> Tensor:
    """A strided view with each stored value once, for a change in place."""
    if tensor.layout != torch.strided:
        # values() refuses an uncoalesced tensor, and coalescing would make a new one.
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_contiguous() or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def flat_view(tensor: Tensor) -> Tensor | None:
    """The tensor's memory as a vector of the same magnitudes, if it is one unbroken run."""
    if tensor.is_conj():
        tensor = tensor.conj()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    whole = tensor.is_contiguous() and tensor.data_ptr() % tensor.itemsize == 0
    return tensor.view(-1) if whole and not tensor.is_neg() else None


def join_views(tensors: list[Tensor], columns: np.ndarray) -> tuple[list[Tensor], np.ndarray]:
    """Replace views that fill a buffer, such as a DDP bucket, by the buffer, which crosses once.

    Only whole buffers are joined. A part's size would change with the set of gradients.
    """
    if not any(map(Tensor.storage_offset, tensors)):
        return tensors, columns
    buffers = defaultdict(list)
    for i, (tensor, column) in enumerate(zip(tensors, columns.tolist(), strict=True)):
        buffers[tensor.untyped_storage().data_ptr(), column].append(i)
    joined: list[tuple[Tensor, int]] = []
    for (_, column), members in buffers.items():
        joined += [(tensor, column) for tensor in _as_one([tensors[i] for i in members])]
    return [tensor for tensor, _ in joined], np.array([column for _, column in joined])


def _as_one(views: list[Tensor]) -> list[Tensor]:
    if len(views) == 1 or not all(map(Tensor.is_contiguous, views)):
        return views
    starts, sizes = np.array(sorted((view.storage_offset(), view.numel()) for view in views)).T
    spare = views[0].untyped_storage().nbytes() - sizes.sum() * views[0].itemsize
    if spare > ALIGNMENT or (starts[1:] != (starts + sizes)[:-1]).any():
        return views
    return [views[0].as_strided((int(sizes.sum()),), (1,), int(starts[0]))]


def split_aligned(flat: Tensor) -> tuple[Tensor, list[Tensor]]:
    """A long vector's aligned body, and the few values around it."""
    start = -flat.data_ptr() % ALIGNMENT // flat.itemsize
    if start == 0:
        return flat, []
    # The body's length is the same at any offset, so that one program serves them all.
    stop = start + len(flat) - ALIGNMENT // flat.itemsize
    return flat[start:stop], [flat[:start], flat[stop:]]


def split_to_fit(tensor: Tensor, limit: int) -> list[Tensor]:
    """Views of one to `limit` values each."""
    if tensor.numel() <= limit:
        return [tensor] if tensor.numel() else []
    if len(tensor) == 1:
        return split_to_fit(tensor[0], limit)
    parts = tensor.split(max(1, limit // tensor[0].numel()))
    return [piece for part in parts for piece in split_to_fit(part, limit)]
