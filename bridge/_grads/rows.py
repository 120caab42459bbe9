"""Sums of squares, row by row: the quick way to a 2-norm.

A row is too short for its float32 sum to drift, and the rows are added in float64. A sum may
overflow or underflow, which the caller must check.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._compat.torch_tensors import flatten_together
from funclip.bridge._grads.devices import is_host
from funclip.bridge._grads.views import flat_view, split_to_fit

_TINY = 2**12  # values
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


def total_of_squares(tensors: list[Tensor], sizes: list[int]) -> float:
    """The sum of those. To copy tiny tensors into shared rows is quicker than to read each."""
    if not is_host(tensors[0].device) or min(sizes) > _TINY:
        return sum(sums_of_squares(tensors, sizes))
    tiny = [x for x, size in zip(tensors, sizes, strict=True) if size <= _TINY]
    count = _SMALL // _TINY
    packs = (flatten_together(tiny[i : i + count]) for i in range(0, len(tiny), count))
    total = sum(_by_numpy(packs))
    if others := [x for x, size in zip(tensors, sizes, strict=True) if size > _TINY]:
        total += sum(sums_of_squares(others, [size for size in sizes if size > _TINY]))
    return total


def _by_numpy(tensors: Iterable[Tensor]) -> list[float]:
    # NumPy can't view bfloat16, or a tensor whose sign is lazy.
    readable = (x.float() if x.itemsize == 2 else x.resolve_neg() for x in tensors)
    with np.errstate(all="ignore"):
        return [_dot(x.numpy().ravel("K")) for x in readable]


def _dot(values: np.ndarray) -> float:
    if len(values) <= _NUMPY_ROW:
        return float(values.dot(values))
    total, rest = 0.0, len(values) % _NUMPY_ROW
    if rest:
        values, last_row = values[:-rest], values[-rest:]
        total = float(last_row.dot(last_row))
    if len(values) == _NUMPY_ROW:  # twice as quick as a call on rows
        return total + float(values.dot(values))
    rows = values.reshape(-1, _NUMPY_ROW)
    return sum(np.vecdot(rows, rows).tolist(), total)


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
