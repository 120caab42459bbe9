"""Step 1, measure: one read of the gradients gives one norm for each.

| Gradients | Read by |
| --- | --- |
| on an accelerator with float64 | torch's multi-tensor kernel, whose result nobody looks at |
| elsewhere, for a 2-norm | `rows` |
| on the CPU, where `rows` would be slow or wrong | XLA, over DLPack |
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.order import ABSENT, Order
from funclip._steps.measure import array_norms, batches
from funclip.bridge._compat.torch_tensors import foreach_norm
from funclip.bridge._grads.devices import HOST, float64_home, has_float64, is_host, upload
from funclip.bridge._grads.dlpack import ALIGNMENT, running_on, to_jax
from funclip.bridge._grads.rows import sums_of_squares, total_of_squares
from funclip.bridge._grads.views import counted_values, flat_view, split_to_fit

FLOAT64 = {torch.float64, torch.complex128}
BLOCK = 2**16  # values; XLA reads multiples of this
_LARGE_HALF = 2**18  # values; torch copies half precision to widen it, and XLA doesn't
_HOST_PIECE = 2**15  # a longer copy would wake torch's threads, which then spin beside XLA's
_DEVICE_PIECE = 2**24  # values that a slow kernel may copy at once

Pieces = list[tuple[int, Tensor]]  # views, each with the position of the norm that it counts in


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
    if keys and keys.count(keys[0]) == len(keys):  # the usual case, without a loop in Python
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

    The result is float64. `float64` asks for that accuracy too.
    """
    in_total = count is None
    owners: list[int] = []
    norms = []
    for kind in kinds:
        slots, tensors, sizes = _with_values(kind)
        if tensors:
            norms.append(_norms(tensors, sizes, order, float64, in_total))
            owners += [0] if in_total else slots
    return _join(norms, owners, count or 1, order, device)  # a state always has one slot


def kernel_norms(tensors: list[Tensor], order: Order, float64: bool, rows: bool = False) -> Tensor:
    """By torch's kernels: the float64 norm of each tensor, or of each of their `rows`."""
    dtype, device = tensors[0].dtype, tensors[0].device
    sums = torch.float64 if float64 or has_float64(device) else torch.float32
    sums = torch.promote_types(dtype, sums)
    powers_fit = has_float64(device) and dtype not in FLOAT64 and order.fits_float64
    if not powers_fit:
        columns = (x.T if rows else x.reshape(-1, 1) for x in tensors)
        summed_on = float64_home(device) if float64 else device
        norms = [order.norm(x.to(summed_on).to(sums).abs(), 0, torch) for x in columns]
        return torch.cat(norms).to(float64_home(device)).double()
    if rows:
        return torch.cat([torch.linalg.vector_norm(x, order.p, 1, dtype=sums) for x in tensors])
    if dtype.is_complex or any(map(Tensor.is_neg, tensors)):  # foreach refuses lazy signs
        tensors = [x.resolve_conj().resolve_neg() for x in tensors]
    return torch.stack(foreach_norm(tensors, order.p, dtype=sums))


def _with_values(kind: Kind) -> tuple[list[int], list[Tensor], list[int]]:
    """The slots, strided values and sizes of those that aren't empty."""
    slots, tensors = kind.slots, kind.tensors
    if kind.layout != torch.strided:
        pairs = [(i, x) for i, t in zip(slots, tensors, strict=True) for x in counted_values(t)]
        slots, tensors = [slot for slot, _ in pairs], [values for _, values in pairs]
    sizes = list(map(Tensor.numel, tensors))
    if all(sizes):
        return slots, tensors, sizes
    return list(compress(slots, sizes)), list(compress(tensors, sizes)), list(filter(None, sizes))


def _norms(
    tensors: list[Tensor], sizes: list[int], order: Order, float64: bool, in_total: bool
) -> Tensor:
    """Of each tensor, or one `in_total`."""
    dtype, device = tensors[0].dtype, tensors[0].device
    is_wide_enough = dtype == torch.float64 if float64 else not dtype.is_complex
    may_look = is_host(device) or not has_float64(device)  # the host has the norms anyway
    if not (order.is_euclidean and is_wide_enough and may_look):
        return _careful_norms(tensors, order, float64, in_total)

    if is_host(device) and dtype.itemsize == 2 and max(sizes) >= _LARGE_HALF:
        squares = _squares_of_halves(tensors, order, in_total)
    elif in_total:
        squares = [total_of_squares(tensors, sizes)]
    else:
        squares = sums_of_squares(tensors, sizes)
    least = 2.0**-512 if float64 else 2.0**-64  # above it, what underflowed is too small to matter
    norms = np.sqrt(squares)
    if doubtful := [i for i, total in enumerate(squares) if total < least or total == math.inf]:
        again = tensors if in_total else [tensors[i] for i in doubtful]
        norms[doubtful] = _careful_norms(again, order, float64, in_total).tolist()
    return torch.from_numpy(norms)


def _squares_of_halves(tensors: list[Tensor], order: Order, in_total: bool) -> list[float]:
    """XLA reads the large tensors, while `rows` reads the rest."""
    blocks, rest = _cut_into_blocks(list(enumerate(tensors)), _LARGE_HALF)
    owners, launched = _launch(blocks, order, float64=False)
    rest = [(i, part) for i, piece in rest for part in split_to_fit(piece, _HOST_PIECE)]
    parts = [part for _, part in rest]
    sizes = list(map(Tensor.numel, parts))
    if in_total:
        by_rows = total_of_squares(parts, sizes) if parts else 0.0
        return [by_rows + float(np.sum(_read(launched) ** 2))]
    squares = np.zeros(len(tensors))
    if parts:
        np.add.at(squares, [i for i, _ in rest], sums_of_squares(parts, sizes))
    np.add.at(squares, np.array(owners, int), _read(launched) ** 2)
    return squares.tolist()


def _careful_norms(tensors: list[Tensor], order: Order, float64: bool, in_total: bool) -> Tensor:
    """Any order and dtype, with no power that overflows, and no look at a value."""
    dtype, device = tensors[0].dtype, tensors[0].device
    pieces = [(0 if in_total else i, tensor) for i, tensor in enumerate(tensors)]
    blocks: Pieces = []
    if is_host(device):
        blocks, pieces = _cut_into_blocks(pieces, BLOCK)
    # CUDA's multi-tensor kernel widens each value as it reads it. The others copy.
    has_kernel = has_float64(device) and order.p in (1, 2, math.inf) and dtype.itemsize <= 4
    if is_host(device) or not has_kernel:
        limit = _HOST_PIECE if is_host(device) else _DEVICE_PIECE
        pieces = [(i, part) for i, piece in pieces for part in split_to_fit(piece, limit)]

    block_owners, launched = _launch(blocks, order, float64)
    norms = [kernel_norms([piece for _, piece in pieces], order, float64)] if pieces else []
    if launched:
        norms.append(torch.from_numpy(_read(launched)))
    owners = [i for i, _ in pieces] + block_owners
    return _join(norms, owners, 1 if in_total else len(tensors), order, float64_home(device))


def _cut_into_blocks(pieces: Pieces, least: int) -> tuple[Pieces, Pieces]:
    """The aligned blocks of the tensors of at `least` so many values, and all that is left."""
    blocks: Pieces = []
    rest: Pieces = []
    for owner, tensor in pieces:
        flat = flat_view(tensor) if tensor.numel() >= least else None
        if flat is None:
            rest.append((owner, tensor))
            continue
        head = -flat.data_ptr() % ALIGNMENT // flat.itemsize
        lengths = list(_block_lengths(len(flat) - head, least))
        first, *middle, last = flat.split([head, *lengths, len(flat) - head - sum(lengths)])
        blocks += [(owner, block) for block in middle]
        rest += [(owner, end) for end in (first, last) if len(end)]
    return blocks, rest


def _block_lengths(size: int, least: int) -> Iterator[int]:
    """Of five significant bits. There are 112 such lengths, which bounds the number of programs."""
    while size >= least:
        step = max(BLOCK, 1 << (size.bit_length() - 5))
        length = min(size // step * step, 2**26)
        yield length
        size -= length


def _launch(blocks: Pieces, order: Order, float64: bool) -> tuple[list[int], list[Array]]:
    """Start XLA on the blocks, where they lie. Returns the owners, in the order of the norms."""
    if not blocks:
        return [], []
    by_length = defaultdict(list)
    for owner, block in blocks:
        by_length[len(block)].append((owner, block))
    runs = [run for alike in by_length.values() for run in batches(alike)]
    dtype, launched = np.dtype(np.float64 if float64 else np.float32), []
    with running_on(HOST, float64=True):
        for run in runs:
            arrays = [to_jax(block, HOST) for _, block in run]
            launched.append(array_norms(arrays, order, dtype, may_slice=True, sole_reader=True))
    return [owner for run in runs for owner, _ in run], launched


def _read(launched: list[Array]) -> np.ndarray:
    with running_on(HOST, float64=True):
        jax.block_until_ready(launched[-1:])  # the last first, so that this thread wakes only once
        return np.concatenate([np.zeros(0), *launched])


def _join(
    norms: list[Tensor], owners: list[int], count: int, order: Order, device: torch.device
) -> Tensor:
    """From the norms of pieces to those of their `count` owners."""
    if len(norms) == 1 and owners == list(range(count)):
        return norms[0].to(device)
    absent = torch.full((1,), ABSENT, dtype=torch.float64, device=device)
    every = torch.cat([*(upload(x, device) for x in norms), absent])
    if count == 1:
        return order.combine(every, 0, torch)[None]
    # A table with a column for each owner. Its gaps point to the ABSENT at the end.
    ranked = np.argsort(owners, kind="stable")
    columns = np.array(owners, int)[ranked]
    rows = np.arange(len(owners)) - columns.searchsorted(columns)
    index = np.full((rows.max(initial=0) + 1, count), len(owners))
    index[rows, columns] = ranked
    table = every[upload(index, device)]
    return table[0] if len(table) == 1 else order.combine(table, 0, torch)
