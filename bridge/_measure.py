"""Step 1, measure: hand torch's memory to XLA, in few programs and few crossings.

A large tensor is read where it lies, by a program keyed on its size, which layers share. All else
is packed. No program is keyed on which gradients are present, or on a sparse one's size.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._measure import array_norms, batches
from funclip._order import Order, Segments
from funclip.bridge._dlpack import running_on, to_jax, to_torch
from funclip.bridge._pack import SIZES, packed_norms
from funclip.bridge._views import counted_values, flat_view, join_views, split_aligned, split_to_fit

# Tensors with the same device, dtype and layout, and their positions in the caller's list.
Kinds = dict[tuple[torch.device, torch.dtype, torch.layout], tuple[list[int], list[Tensor]]]


def sort_by_kind(tensors: Sequence[Tensor | None]) -> Kinds:
    kinds: dict[Any, Any] = defaultdict(lambda: ([], []))
    slots = [slot for slot, tensor in enumerate(tensors) if tensor is not None]
    present, start = [tensors[slot] for slot in slots], 0
    for kind, run in groupby(present, attrgetter("device", "dtype", "layout")):
        members = list(run)
        kinds[kind][0].extend(slots[start : start + len(members)])
        kinds[kind][1].extend(members)
        start += len(members)
    return kinds


def measure(
    kinds: Kinds,
    columns: np.ndarray,
    size: int,
    order: Order,
    dtype: np.dtype,
    device: torch.device,
) -> Array:
    """A float64 vector on `device` with the norm of the tensors in each column, or ABSENT."""
    owners, parts = [], []
    for (place, _, layout), (slots, tensors) in kinds.items():
        read = _dense_norms if layout == torch.strided else _sparse_norms
        their_columns = columns[slots]
        if layout == torch.strided:
            tensors, their_columns = join_views(tensors, their_columns)
        with running_on(place):
            for indices, norms in read(tensors, order, dtype):
                owners.append(their_columns[indices])
                parts.append(norms if place == device else norms.to(device))
    count = sum(map(len, owners))
    padding = bucket(count, 1024) - count
    ids = np.concatenate([*owners, np.full(padding, size)], dtype=np.int32)
    norms = torch.cat([*parts, torch.zeros(padding, dtype=torch.float64, device=device)])
    with running_on(device):
        return combine_segments(to_jax(norms), ids, size, order)


def bucket(count: int, least: int) -> int:
    """A length to pad to. They are few, so that few programs get compiled."""
    return least if count <= least else bucket(count, least * 4)


@partial(jax.jit, static_argnames=("size", "order"))
def combine_segments(norms: Array, ids: Array, size: int, order: Order) -> Array:
    return order.combine(norms, Segments(ids, size))


Pieces = Iterator[tuple[np.ndarray, Tensor]]  # the tensor that each piece is of, and its norm


def _dense_norms(tensors: list[Tensor], order: Order, dtype: np.dtype) -> Pieces:
    small = SIZES[tensors[0].device.type].small
    sizes = np.fromiter(map(Tensor.numel, tensors), int)
    is_small = (sizes > 0) & (sizes <= small)
    if is_small.all():
        yield from packed_norms(tensors, order)
        return
    loose_owners = np.flatnonzero(is_small).tolist()
    loose = [tensors[i] for i in loose_owners]
    bodies = defaultdict(list)
    for i in np.flatnonzero(sizes > small).tolist():
        if (flat := flat_view(tensors[i])) is None:
            rest = split_to_fit(tensors[i], small)
        else:
            body, rest = split_aligned(flat)
            bodies[body.numel()].append((i, body))
        loose_owners += [i] * len(rest)
        loose += rest
    # XLA starts on the large tensors, and reads them while torch packs the others.
    runs = [run for alike in bodies.values() for run in batches(alike)]
    launch = partial(array_norms, order=order, dtype=dtype, whole=True, alone=True)
    norms = [launch([to_jax(body) for _, body in run]) for run in runs]
    yield from _loose_norms(loose_owners, loose, order)
    if runs:
        yield np.array([i for run in runs for i, _ in run]), torch.cat(list(map(to_torch, norms)))


def _sparse_norms(tensors: list[Tensor], order: Order, dtype: np.dtype) -> Pieces:
    small = SIZES[tensors[0].device.type].small
    for i, tensor in enumerate(tensors):
        pieces = [p for values in counted_values(tensor) for p in split_to_fit(values, small)]
        yield from _loose_norms([i] * len(pieces), pieces, order)


def _loose_norms(owners: list[int], pieces: list[Tensor], order: Order) -> Pieces:
    owner_of = np.array(owners)
    for indices, norms in packed_norms(pieces, order) if pieces else ():
        yield owner_of[indices], norms
