"""Small tensors cross together: copied into a buffer of one fixed shape, and measured by rows."""

import threading
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from itertools import starmap
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._measure import row_norms
from funclip._order import ABSENT, Order
from funclip._trees import widen
from funclip.bridge._dlpack import to_jax, to_torch


class Sizes(NamedTuple):
    small: int  # up to this many values, a copy is cheaper than a crossing
    rows: int  # the buffer has this many rows
    width: int  # of this many values, and each row belongs to one tensor


SIZES = {"cpu": Sizes(2**15, 2**10, 2**8), "cuda": Sizes(2**22, 2**13, 2**10)}
_BUFFERS = 2  # torch fills one while XLA reads the other


class Pack(NamedTuple):
    """One filling of a buffer."""

    buffer: Tensor
    members: slice  # of the tensors
    views: list[Tensor]  # where each of them goes
    owners: np.ndarray  # the tensor in each row that is used
    filled: np.ndarray  # the number of values in each row


def packed_norms(tensors: list[Tensor], order: Order) -> Iterator[tuple[np.ndarray, Tensor]]:
    """For each pack, the tensor that each row belongs to, and the rows' norms.

    The tensors share a device and dtype, and none is empty or larger than the buffer.
    """
    device = tensors[0].device
    # Threads and CUDA streams run side by side, so each has its own buffer.
    lane = threading.get_ident(), torch.cuda.current_stream(device) if tensors[0].is_cuda else None
    key = device, torch.promote_types(tensors[0].dtype, torch.float32), SIZES[device.type], lane
    reading: list[tuple[np.ndarray, Array]] = []
    for pack in _plan(key, tuple([tensor.shape for tensor in tensors])):
        if len(reading) == _BUFFERS:
            yield _collect(*reading.pop(0))
        if pack.buffer.is_cpu:  # torch's zero_ would wake threads that then spin beside XLA's
            pack.buffer.numpy().fill(0)
        else:
            pack.buffer.zero_()
        torch._foreach_copy_(pack.views, tensors[pack.members])
        filled = None if order.ignores_zeros else pack.filled
        reading.append((pack.owners, _row_norms(to_jax(pack.buffer), filled, order)))
    yield from starmap(_collect, reading)


def _collect(owners: np.ndarray, norms: Array) -> tuple[np.ndarray, Tensor]:
    return owners, to_torch(norms)[: len(owners)]


@lru_cache(maxsize=8)
def _buffer(
    turn: int, device: torch.device, dtype: torch.dtype, sizes: Sizes, lane: Hashable
) -> Tensor:
    return torch.empty(sizes.rows, sizes.width, dtype=dtype, device=device)


@lru_cache(maxsize=16)  # making the views costs more than filling them
@torch.inference_mode(False)
def _plan(key: tuple[Hashable, ...], shapes: tuple[torch.Size, ...]) -> list[Pack]:
    rows, width = _buffer(0, *key).shape
    counts = np.array([shape.numel() for shape in shapes])
    spans = -(counts // -width)
    ends = spans.cumsum()
    packs: list[Pack] = []
    first = 0
    while first < len(shapes):
        used = ends[first] - spans[first]
        members = slice(first, int(np.searchsorted(ends, used + rows, side="right")))
        filled = np.full(rows, width, np.int32)
        filled[ends[members] - used - 1] -= -counts[members] % width
        starts = (ends[members] - spans[members] - used) * width
        buffer = _buffer(len(packs) % _BUFFERS, *key)
        flat = buffer.view(-1)
        views = [
            flat[start : start + shape.numel()].view(shape)
            for start, shape in zip(starts.tolist(), shapes[members], strict=True)
        ]
        owners = np.repeat(np.arange(first, members.stop), spans[members])
        packs.append(Pack(buffer, members, views, owners, filled))
        first = members.stop
    return packs


@partial(jax.jit, static_argnames="order")
def _row_norms(buffer: Array, filled: Array | None, order: Order) -> Array:
    dtype = np.dtype(np.float64)  # where no float32 square overflows, so one sum is enough
    if filled is None:
        return row_norms(buffer, order, dtype)
    used = jnp.arange(buffer.shape[1], dtype=filled.dtype)[None] < filled[:, None]
    return jax.vmap(order.norm)(jnp.where(used, jnp.abs(widen(buffer, dtype)), ABSENT))
