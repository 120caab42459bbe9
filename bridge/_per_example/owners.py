"""Which example owns each value of a cotangent, that is, of a gradient on its way back.

**Owners** are a small integer array on the host that broadcasts to the tensor, such as one of shape
(batch, 1, 1). They are kept for its memory, so that every view has them with no rule of its own.
"""

import math
from collections.abc import Iterable
from functools import cached_property, reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from funclip.bridge._grads.devices import upload

Owners = np.ndarray
NOBODY = -1  # owns a value that is zero whatever the data


class Tangled(Exception):
    """An operator would put the values of several examples in one place."""


class Spoiled(NamedTuple):
    """In place of owners. It does no harm unless it reaches a parameter."""

    operator: str
    is_linear: bool  # if so, the whole node of the graph can be run again for each example


class _Label:
    """The byte at an offset belongs to `table[offset // unit % len(table)]`."""

    def __init__(self, unit: int, table: np.ndarray) -> None:
        run = np.gcd.reduce(np.flatnonzero(np.diff(table)) + 1, initial=len(table))
        self.unit, self.table = unit * int(run), table[::run].copy()


class Ledger:
    """Layers repeat their shapes, so most reads and writes are found in a dict.

    Attributes:
        looked_up: the memory of tables whose rows may have one owner only by luck of the indices.
    """

    def __init__(self) -> None:
        self.looked_up: WeakSet[Any] = WeakSet()
        self._labels: WeakKeyDictionary[Any, _Label | Spoiled] = WeakKeyDictionary()
        self._reads: dict[tuple[Any, ...], Owners] = {}
        self._writes: dict[tuple[Any, ...], _Label] = {}

    def has(self, x: Tensor) -> bool:
        return x.layout == torch.strided and x.untyped_storage() in self._labels

    def spoiled(self, x: Tensor) -> Spoiled | None:
        label = self._labels.get(x.untyped_storage())
        return label if isinstance(label, Spoiled) else None

    def spoil(self, x: Tensor, cause: Spoiled) -> None:
        self._labels[x.untyped_storage()] = cause

    def read(self, x: Tensor) -> Owners:
        """Raises `Tangled` if the two parts of a complex value are different examples'."""
        if x.is_complex():
            return collapsed(self.read(as_real(x)), [-1])[..., 0]
        label = self._labels[x.untyped_storage()]
        key = label, x.shape, x.stride(), x.storage_offset(), x.itemsize
        if key not in self._reads:
            assert isinstance(label, _Label)
            self._reads[key] = _read(label, x)
        return self._reads[key]

    def write(self, x: Tensor, owners: Owners) -> None:
        storage, owners = x.untyped_storage(), with_axes(owners, x.ndim)
        if x.is_complex():
            x = as_real(x)
            owners = owners[..., None]
        if x.nbytes == storage.nbytes():
            key = owners.shape, owners.tobytes(), x.shape, x.stride(), x.itemsize
            if key not in self._writes:
                self._writes[key] = _written(None, x, compact(owners))
            self._labels[storage] = self._writes[key]
            return
        old = self._labels.get(storage)
        if isinstance(old, Spoiled) or (old and np.array_equal(self.read(x), owners)):
            return
        self._labels[storage] = _written(old, x, compact(owners))

    def only(self, example: int, x: Tensor) -> Tensor:
        """A copy with zeros for all the others, even where those are NaN."""
        if not x.is_complex():
            return x.where(upload(self.read(x) == example, x.device), 0)
        share = torch.view_as_complex(self.only(example, as_real(x)).contiguous())
        return share.conj_physical() if x.is_conj() else share


def as_real(x: Tensor) -> Tensor:
    """Its memory, with a last axis for the two parts if it is complex."""
    if not x.is_complex():
        return x
    return torch.view_as_real(x.conj() if x.is_conj() else x)


def _axes(x: Tensor) -> list[tuple[int, int]]:
    """Each stride in bytes, the smallest first, with its axis."""
    pairs = enumerate(zip(x.stride(), x.shape, strict=True))
    return sorted((step * x.itemsize, axis) for axis, (step, size) in pairs if step and size > 1)


def _read(label: _Label, x: Tensor) -> Owners:
    if not x.numel() or len(label.table) == 1:
        return np.full([1] * x.ndim, label.table[0] if x.numel() else NOBODY)
    axes = [pair for pair in _axes(x) if pair[0] % (label.unit * len(label.table))]

    def offsets(skipped: int) -> np.ndarray:
        grids = (along(step * np.arange(x.shape[a]), a, x.ndim) for step, a in axes[skipped:])
        return reduce(np.add, grids, np.full([1] * x.ndim, x.storage_offset() * x.itemsize))

    # The innermost axes lie within one owner's run of bytes, and need no entries.
    reaches = np.cumsum([0, *(step * (x.shape[axis] - 1) for step, axis in axes)])
    inner = int(np.sum(reaches < label.unit)) - 1
    while inner and (offsets(inner) % label.unit + reaches[inner] >= label.unit).any():
        inner -= 1
    return compact(np.asarray(label.table[offsets(inner) // label.unit % len(label.table)]))


def _written(old: _Label | None, x: Tensor, owners: Owners) -> _Label:
    if not x.numel():
        return old or _Label(1, np.array([NOBODY]))
    axes, run = _axes(x), x.itemsize
    start, size = x.storage_offset() * x.itemsize, x.untyped_storage().nbytes()
    while axes and axes[0][0] == run and owners.shape[axes[0][1]] == 1:
        run *= x.shape[axes.pop(0)[1]]
    while x.nbytes == x.untyped_storage().nbytes() and axes and owners.shape[axes[-1][1]] == 1:
        size = axes.pop()[0]  # the table repeats along the outermost axes
    unit = math.gcd(run, start, size, old.unit if old else 0, *(step for step, _ in axes))
    table = np.full(size // unit, NOBODY)
    if old is not None:
        table = old.table[np.arange(0, size, unit) // old.unit % len(old.table)]
    steps = {axis: step // unit * table.itemsize for step, axis in axes}
    shape = [x.shape[axis] if axis in steps else 1 for axis in range(x.ndim)]
    strides = [steps.get(axis, 0) for axis in range(x.ndim)]
    view = as_strided(table[start // unit :], [*shape, run // unit], [*strides, table.itemsize])
    view[...] = owners[..., None]
    return _Label(unit, table)


def along(vector: np.ndarray, axis: int, ndim: int) -> Owners:
    return vector.reshape([-1 if a == axis % ndim else 1 for a in range(ndim)])


def with_axes(owners: Owners, ndim: int) -> Owners:
    """As broadcasting would add them."""
    return (
        owners
        if owners.ndim == ndim
        else owners.reshape([1] * (ndim - owners.ndim) + [*owners.shape])
    )


def compact(owners: Owners) -> Owners:
    for axis in reversed(range(owners.ndim)):
        if owners.shape[axis] > 1 and (owners == (first := owners.take([0], axis))).all():
            owners = first
    return owners


def collapsed(owners: Owners, axes: Iterable[int]) -> Owners:
    """Of a result in which the values along these axes have met."""
    if not (varying := tuple(axis for axis in axes if owners.ndim and owners.shape[axis] > 1)):
        return owners
    top = owners.max(varying, keepdims=True)
    if ((owners != top) & (owners != NOBODY)).any():
        raise Tangled
    return top


def merged(first: Owners, *others: Owners) -> Owners:
    """Of a sum, value by value."""
    for other in others:
        if other is not first:
            if ((first != other) & (first != NOBODY) & (other != NOBODY)).any():
                raise Tangled
            first = np.asarray(np.maximum(first, other))
    return first


class RowOwners:
    """Sorts rows by example.

    Attributes:
        run: if the examples take turns, the number of rows in a turn.
    """

    def __init__(self, owners: np.ndarray, count: int) -> None:
        self.owners, self.count = owners, count
        run = int(np.argmax(owners != 0)) if len(owners) else 0
        is_regular = run and len(owners) % (run * count) == 0
        turns = np.arange(len(owners)) // max(run, 1) % count
        self.run = run if is_regular and np.array_equal(owners, turns) else 0

    @property
    def longest(self) -> int:
        """The most rows that one example has, and at least one."""
        return len(self.owners) // self.count if self.run else self._sources.shape[1]

    def by_example(self, x: Tensor) -> Tensor:
        """From (row, ...) to (example, row, ...), filled up with zeros."""
        if self.run:
            return x.unflatten(0, (-1, self.count, self.run)).transpose(0, 1).flatten(1, 2)
        if not len(x):
            return x.new_zeros(self.count, 1, *x.shape[1:])
        sources = self._sources.ravel()
        table = x.index_select(0, upload(sources.clip(0), x.device))
        table.index_fill_(0, upload(np.flatnonzero(sources < 0), x.device), 0)
        return table.unflatten(0, self._sources.shape)

    @cached_property
    def _sources(self) -> np.ndarray:
        """Each example's rows, filled up with -1."""
        (known,) = np.nonzero(self.owners != NOBODY)
        rows = known[np.argsort(self.owners[known], kind="stable")]
        owners = self.owners[rows]
        places = np.arange(len(rows)) - owners.searchsorted(owners)
        sources = np.full((self.count, places.max(initial=0) + 1), -1)
        sources[owners, places] = rows
        return sources
