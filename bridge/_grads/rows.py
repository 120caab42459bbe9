"""Sums of squares, row by row: the quick way to a 2-norm.

A row is too short for its float32 sum to drift, and the rows are added in float64. A sum may
overflow or underflow, which the caller must check.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._grads.devices import is_host
from funclip.bridge._grads.views import flat_view, split_to_fit

_SMALL = 2**16  # values; up to here NumPy is done before torch's threads would wake
_NUMPY_ROW, _TORCH_ROW = 2**11, 2**9  # each gives the norm of so many equal values within 5e-7
_COPY = 2**18  # values that are copied at a time, from a tensor with gaps in its memory


def sums_of_squares(tensors: list[Tensor], sizes: list[int]) -> list[float]:
    """For real, strided tensors of one dtype and device, which have `sizes` values."""
    if not is_host(tensors[0].device):
        return _by_torch(tensors)
    if max(sizes) <= _SMALL:
        return _by_numpy(tensors)
    small = iter(_by_numpy([x for x, n in zip(tensors, sizes, strict=True) if n <= _SMALL]))
    large = iter(_by_torch([x for x, n in zip(tensors, sizes, strict=True) if n > _SMALL]))
    return [next(small if size <= _SMALL else large) for size in sizes]


def _by_numpy(tensors: list[Tensor]) -> list[float]:
    is_half = bool(tensors) and tensors[0].itemsize == 2
    readable = map(Tensor.float if is_half else Tensor.resolve_neg, tensors)
    with np.errstate(all="ignore"):
        return list(map(_dot, map(Tensor.numpy, readable)))


def _dot(values: np.ndarray) -> float:
    values = values.ravel("K")
    if len(values) <= _NUMPY_ROW:
        return float(values.dot(values))
    if len(values) <= 2 * _NUMPY_ROW:  # two calls are quicker than one on rows
        first, second = values[:_NUMPY_ROW], values[_NUMPY_ROW:]
        return float(first.dot(first)) + float(second.dot(second))
    end = len(values) // _NUMPY_ROW * _NUMPY_ROW
    rows, rest = values[:end].reshape(-1, _NUMPY_ROW), values[end:]
    return sum(np.vecdot(rows, rows).tolist(), float(rest.dot(rest)))


def _by_torch(tensors: list[Tensor]) -> list[float]:
    """The norms of all rows come to the host in one read."""
    norms: list[Tensor] = []
    starts, count = [], 0
    for tensor in tensors:
        starts.append(count)
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        for rows in _rows(tensor):
            norms.append(torch.linalg.vector_norm(rows, dim=1, dtype=dtype))
            count += rows.shape[0]
    with np.errstate(all="ignore"):
        squares = np.square(torch.cat(norms).numpy(force=True), dtype=np.float64)
        return np.add.reduceat(squares, starts).tolist()


def _rows(tensor: Tensor) -> Iterator[Tensor]:
    """Matrices that together hold each value once."""
    flat = flat_view(tensor)
    for piece in split_to_fit(tensor, _COPY) if flat is None else [flat]:
        size = piece.numel()
        end = size // _TORCH_ROW * _TORCH_ROW
        if end == size:
            yield piece.reshape(-1, _TORCH_ROW)
        else:
            values = piece.reshape(-1)
            yield values[:end].view(-1, _TORCH_ROW)
            yield values[None, end:]
