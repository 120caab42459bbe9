"""Sums of squares in the gradients' own precision: the quick way to a 2-norm.

No sum is long enough to drift. One may overflow or underflow, which the caller must check.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.trees import norm_dtype
from funclip._steps.measure import batches
from funclip.bridge._grads.views import flat_view, split_to_fit
from funclip.bridge._xla.calls import ALIGNMENT, running_on, to_jax
from funclip.bridge._xla.routes import HOST

BLOCK = 2**16  # values; XLA reads multiples of this
COPY = 2**15  # a longer copy would wake torch's threads, which then spin beside XLA's
_LARGE = 2**20  # NumPy is quicker than XLA's threads below this, or below 16 such in all
_ROW = 2**11  # NumPy's dot gives the norm of this many equal values within 5e-7
_TORCH_ROW = 2**8  # and torch's norm on this many

Pieces = list[tuple[int, Tensor]]  # views, each with the position of the tensor that it is of


def cpu_squares(tensors: list[Tensor], sizes: list[int], together: bool) -> list[float]:
    """The sum for each tensor, or any sums that add up to theirs if they may be taken `together`.

    XLA reads the large ones while NumPy reads the rest.
    """
    is_half = tensors[0].itemsize == 2
    least = BLOCK if is_half else _LARGE if sum(sizes) > 16 * _LARGE else math.inf
    if max(sizes) < least and not is_half and all(map(Tensor.is_contiguous, tensors)):
        with suppress(RuntimeError):  # NumPy can't view a lazily negated tensor
            arrays = list(map(Tensor.numpy, tensors))
            return list(map(_dot, _packed(arrays) if together else arrays))
    owners, launched, pieces = launch_blocks(tensors, sizes, least, _xla_squares)
    squares = [0.0] * len(tensors)
    for i, piece in pieces:
        copied = is_half or not piece.is_contiguous()
        for part in split_to_fit(piece, COPY) if copied else [piece]:
            squares[i] += _dot((part.float() if is_half else part.resolve_neg()).numpy())
    for i, block in zip(owners, read_blocks(launched), strict=True):
        squares[i] += block
    return squares


def device_squares(tensors: list[Tensor], sizes: list[int], _: bool) -> list[float]:
    """The same in torch's float32 kernels. The norms of short rows come to the host in one read."""
    rows = []
    for tensor, size in zip(tensors, sizes, strict=True):
        body, rest = tensor.reshape(-1).tensor_split([size - size % _TORCH_ROW])
        for x in (body.reshape(-1, _TORCH_ROW), rest[None]):
            rows.append(torch.linalg.vector_norm(x, dim=1, dtype=torch.float32))
    squares = np.square(torch.cat(rows).numpy(force=True), dtype=float)
    starts = np.cumsum([0] + [size // _TORCH_ROW + 1 for size in sizes[:-1]])
    return np.add.reduceat(squares, starts).tolist()


def launch_blocks(
    tensors: list[Tensor], sizes: list[int], least: float, program: Callable[[list[Array]], Array]
) -> tuple[list[int], list[Array], Pieces]:
    """Start XLA on the aligned blocks of the large tensors, where they lie.

    Returns the tensor that each result is of, the results, and the pieces that are left. Blocks
    come in 112 lengths (five significant bits), which bounds the number of programs.
    """
    if max(sizes) < least:
        return [], [], list(enumerate(tensors))
    blocks, left = defaultdict(list), []
    for i, size in enumerate(sizes):
        if size < least or (flat := flat_view(tensors[i])) is None:
            left.append((i, tensors[i]))
            continue
        start, values = -flat.data_ptr() % ALIGNMENT // flat.itemsize, to_jax(flat, HOST)
        left += [(i, flat[:start])] if start else []
        while size - start >= least:
            step = max(BLOCK, 1 << ((size - start).bit_length() - 5))
            length = min((size - start) // step * step, 2**26)
            blocks[length].append((i, values[start : start + length]))
            start += length
        left += [(i, flat[start:])] if start < size else []
    runs = [run for alike in blocks.values() for run in batches(alike)]
    with running_on(HOST, float64=True):
        launched = [program([block for _, block in run]) for run in runs]
    return [i for run in runs for i, _ in run], launched, left


def read_blocks(launched: list[Array]) -> list[float]:
    if not launched:
        return []
    launched[-1].block_until_ready()  # the last first, so that this thread wakes only once
    with jax.transfer_guard_device_to_host("allow"):
        return np.concatenate(launched).tolist()


@jax.jit
def _xla_squares(blocks: list[Array]) -> Array:
    dtype = norm_dtype(blocks)
    return jnp.stack([jnp.sum(jnp.square(x.astype(dtype))) for x in blocks])


def _packed(arrays: list[np.ndarray]) -> Iterator[np.ndarray]:
    """To copy a small array is quicker than to call `_dot` on it."""
    small = [x for x in arrays if x.size <= 2 * _ROW]
    yield from (x for x in arrays if x.size > 2 * _ROW)
    yield from (np.concatenate(small[i : i + 32], axis=None) for i in range(0, len(small), 32))


def _dot(values: np.ndarray) -> float:
    if (size := values.size) <= _ROW:
        return float(np.vdot(values, values))
    values, total = values.ravel(), 0.0
    if rest := size % _ROW:
        values, tail = values[:-rest], values[-rest:]
        total = float(tail.dot(tail))
    if size < 2 * _ROW:
        return total + float(values.dot(values))
    rows = values.reshape(-1, _ROW)
    return sum(np.vecdot(rows, rows).tolist(), total)
