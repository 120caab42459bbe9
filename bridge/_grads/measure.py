"""Step 1, measure: one read of the gradients gives one norm for each, on any route."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funclip._base.order import ABSENT, Order
from funclip._steps.measure import array_norms
from funclip.bridge._compat.torch_tensors import foreach_norm
from funclip.bridge._grads.squares import (
    BLOCK,
    COPY,
    cpu_squares,
    device_squares,
    launch_blocks,
    read_blocks,
)
from funclip.bridge._grads.views import counted_values, split_to_fit
from funclip.bridge._xla.routes import HOST, Route, route_of, upload

FLOAT64 = {torch.float64, torch.complex128}
_SQUARES = {Route.CPU: cpu_squares, Route.HOST_FLOAT32: device_squares}
_STREAMED = {torch.bfloat16, torch.float32, torch.float64}  # XLA would copy the others
_DEVICE_PIECE = 2**24  # values that a slow kernel may copy at once


class Kind(NamedTuple):
    """Tensors that one kernel can take together, and their positions in the caller's list."""

    device: torch.device
    dtype: torch.dtype
    layout: torch.layout
    slots: list[int]
    tensors: list[Tensor]


def sort_by_kind(tensors: Sequence[Tensor | None]) -> list[Kind]:
    present = [tensor for tensor in tensors if tensor is not None]
    slots = list(range(len(tensors)))
    if len(present) < len(tensors):
        slots = [slot for slot in slots if tensors[slot] is not None]
    keys = list(map(attrgetter("device", "dtype", "layout"), present))
    if keys and keys.count(keys[0]) == len(keys):
        return [Kind(*keys[0], slots, present)]
    kinds = {key: Kind._make((*key, [], [])) for key in dict.fromkeys(keys)}
    for key, slot, tensor in zip(keys, slots, present, strict=True):
        kinds[key].slots.append(slot)
        kinds[key].tensors.append(tensor)
    return list(kinds.values())


def measure(
    kinds: list[Kind], count: int | None, order: Order, float64: bool, device: torch.device
) -> Tensor:
    """The norm in each of `count` slots, or ABSENT; without a count, one norm for all.

    `float64` asks for float64's accuracy.
    """
    owners: list[int] = []
    found = []
    for _, _, layout, slots, tensors in kinds:
        if layout != torch.strided:
            pairs = [(i, x) for i, t in zip(slots, tensors, strict=True) for x in counted_values(t)]
            slots, tensors = [i for i, _ in pairs], [x for _, x in pairs]
        if 0 in (sizes := list(map(Tensor.numel, tensors))):
            slots, tensors = list(compress(slots, sizes)), list(compress(tensors, sizes))
            sizes = list(filter(None, sizes))
        if tensors:
            found.append(_norms(tensors, sizes, order, float64, count is None))
            owners += [0] if count is None else slots
    return _join(found, owners, count or 1, order, device)  # a state always has one slot


def _norms(
    tensors: list[Tensor], sizes: list[int], order: Order, float64: bool, together: bool
) -> Tensor:
    route, dtype = route_of(tensors[0].device), tensors[0].dtype
    quick = order.is_euclidean and dtype in _STREAMED and float64 == (dtype in FLOAT64)
    if not quick or route not in _SQUARES or (float64 and route is not Route.CPU):
        return _safe_norms(tensors, sizes, order, float64, together)
    with np.errstate(all="ignore"):
        squares = _SQUARES[route](tensors, sizes, together)
    squares = [sum(squares)] if together else squares
    least = 2.0**-512 if float64 else 2.0**-64  # above it, what underflowed is too small to matter
    norms = np.sqrt(squares)
    if doubtful := [i for i, x in enumerate(squares) if x < least or x == math.inf]:
        again = range(len(tensors)) if together else doubtful
        some = [tensors[i] for i in again], [sizes[i] for i in again]
        norms[doubtful] = _safe_norms(*some, order, float64, together).tolist()
    return torch.from_numpy(norms)


def _safe_norms(
    tensors: list[Tensor], sizes: list[int], order: Order, float64: bool, together: bool
) -> Tensor:
    """Any order and dtype, with no power that overflows, and no look at a value."""
    device, dtype = tensors[0].device, tensors[0].dtype
    route, pieces, limit = route_of(device), list(enumerate(tensors)), _DEVICE_PIECE
    owners: list[int] = []
    launched: list = []
    if route is Route.CPU:
        real = np.dtype(float if float64 else np.float32)
        program = partial(array_norms, order=order, dtype=real, may_slice=True, sole_reader=True)
        (owners, launched, pieces), limit = launch_blocks(tensors, sizes, BLOCK, program), COPY
    elif route is Route.HOST_FLOAT32:
        device = HOST
    elif order.p in (1, 2, math.inf) and dtype.itemsize <= 4:
        limit = max(sizes)  # CUDA's multi-tensor kernel widens each value as it reads it
    pieces = [(i, part) for i, piece in pieces for part in split_to_fit(piece, limit)]
    found: list[Tensor] = [kernel_norms([x for _, x in pieces], order, float64)] if pieces else []
    found += [torch.from_numpy(np.array(read_blocks(launched)))] if launched else []
    owners = [0] * (len(pieces) + len(owners)) if together else [i for i, _ in pieces] + owners
    return _join(found, owners, 1 if together else len(tensors), order, device)


def kernel_norms(tensors: list[Tensor], order: Order, float64: bool, rows: bool = False) -> Tensor:
    """By torch's kernels: the float64 norm of each tensor, or of each of their `rows`."""
    dtype, narrow = tensors[0].dtype, route_of(tensors[0].device) is Route.HOST_FLOAT32
    sums = torch.promote_types(dtype, torch.float32 if narrow and not float64 else torch.float64)
    if narrow or dtype in FLOAT64 or not order.fits_float64:
        columns = (x.T if rows else x.reshape(-1, 1) for x in tensors)
        norms = torch.cat(
            [
                order.norm((x.cpu() if narrow and float64 else x).to(sums).abs(), 0, torch)
                for x in columns
            ]
        )
        return norms.cpu().double() if narrow else norms
    if rows:
        return torch.cat([torch.linalg.vector_norm(x, order.p, 1, dtype=sums) for x in tensors])
    if dtype.is_complex or any(map(Tensor.is_neg, tensors)):  # foreach refuses lazy signs
        tensors = [x.resolve_conj().resolve_neg() for x in tensors]
    return torch.stack(foreach_norm(tensors, order.p, dtype=sums))


def _join(
    found: list[Tensor], owners: list[int], count: int, order: Order, device: torch.device
) -> Tensor:
    """From the norms of pieces to those of their owners."""
    if len(found) == 1 and owners == list(range(count)):
        return found[0].to(device)
    norms = torch.cat([*(upload(x, device) for x in found), upload(np.array([ABSENT]), device)])
    if count == 1:
        return order.combine(norms, 0, torch)[None]
    ranked = np.argsort(owners, kind="stable")
    columns = np.array(owners, int)[ranked]
    rows = np.arange(len(owners)) - columns.searchsorted(columns)
    index = np.full((rows.max(initial=0) + 1, count), len(owners))
    index[rows, columns] = ranked
    table = norms[upload(index, device)]
    return table[0] if len(table) == 1 else order.combine(table, 0, torch)
