"""The operators that add up rows. Where those are of different examples, we keep the terms."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._compat.torch_autograd import mutates
from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.owners import (
    NOBODY,
    Owners,
    RowOwners,
    Tangled,
    along,
    collapsed,
    merged,
    with_axes,
)
from funclip.bridge._per_example.rules import Call, Rule, as_positions, of_one_example
from funclip.bridge._per_example.terms import Product, Term, cheapest
from funclip.bridge._per_example.unsummed import Unsummed


def product(
    rows: RowOwners, left: Tensor, right: Tensor, height: int = 0, offset: int = 0
) -> list[Term]:
    if right.is_complex():
        raise Tangled
    shape = height or left.shape[1], right.shape[1]
    return cheapest([Product(left, right, rows, shape, offset)])


def added_up(rows: RowOwners, x: Tensor, dtype: torch.dtype) -> Unsummed:
    each = rows.by_example(x)
    return Unsummed.of(each[:, 0] if each.shape[1] == 1 else widen(each).sum(1), dtype)


def _matmul(call: Call, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Any:
    """`mm`, and `bmm`, whose first axis is as a rule the examples' or else the experts'."""
    is_left = call.cotangents[0] is a
    owners, summed = call.owners(a if is_left else b), -1 if is_left else -2
    with suppress(Tangled):
        return call.run(collapsed(owners, [summed]))
    owners = owners.swapaxes(-1, -2) if is_left else owners
    each = np.broadcast_to(collapsed(owners, [-1])[..., 0], b.shape[:-1]).reshape(-1, b.shape[-2])
    pairs = zip(each, a if a.ndim > 2 else [a], b if b.ndim > 2 else [b], strict=True)
    terms, size = [], a.shape[-2] * b.shape[-1]
    for n, (of_rows, left, right) in enumerate(pairs):
        terms += product(RowOwners(of_rows, call.examples), left.T, right, offset=n * size)
    result = Unsummed(terms, (*a.shape[:-1], b.shape[-1]), a.dtype)
    result.is_compared = True
    return result


def _mv(call: Call, a: Tensor, b: Tensor) -> Any:
    owners = call.owners(a) if call.cotangents[0] is a else call.owners(b)[None]
    with suppress(Tangled):
        return call.run(collapsed(owners, [1])[:, 0])
    return added_up(call.rows(owners.T, b.shape), a.T * b[:, None], a.dtype)


def _grouped_mm(call: Call, a: Tensor, b: Tensor, offs: Any = None, *rest: Any) -> Any:
    is_left = call.cotangents[0] is a
    if is_left and (a.ndim, b.ndim) == (2, 3) and not any(x is not None for x in rest[:1]):
        return call.run(collapsed(call.owners(a), [1]))
    if (a.ndim, b.ndim) != (2, 2) or any(x is not None for x in rest):
        raise Tangled
    owners = call.rows(call.owners(a).T if is_left else call.owners(b), b.shape[:1]).owners
    terms, size = [], len(a) * b.shape[1]
    for n, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        rows = RowOwners(owners[start:end], call.examples)
        terms += product(rows, a.T[start:end], b[start:end], offset=n * size)
    return Unsummed(terms, (len(offs), len(a), b.shape[1]), a.dtype)


def _sum(call: Call, x: Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes, owners = sorted(axis % max(1, x.ndim) for axis in axes or range(x.ndim)), call.owners(x)
    with suppress(Tangled):
        kept = collapsed(owners, axes)
        return call.run(kept if keepdim or not x.ndim else kept.squeeze(tuple(axes)))
    # Sum first along the axes that have one owner, so that nothing large is copied to be sorted.
    if inner := [axis for axis in axes if owners.shape[axis] == 1 < x.shape[axis]]:
        x, dtype = x.sum(inner, True, dtype=widen(x[:0]).dtype), dtype or x.dtype
    first = list(range(len(axes)))
    rows = call.rows(np.moveaxis(owners, axes, first), [x.shape[axis] for axis in axes])
    total = added_up(rows, x.movedim(axes, first).flatten(0, len(axes) - 1), dtype or x.dtype)
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return total.shaped(shape) if keepdim else total


def look_up(
    rows: RowOwners, ids: Tensor, grad: Tensor, shape: Sequence[int], offset: int = 0
) -> Unsummed:
    """The gradient of a table, of which these rows were read."""
    values = grad.reshape(ids.numel(), math.prod(shape[1:]))
    terms = product(rows, ids.flatten().long() % shape[0], values, shape[0], offset)
    return Unsummed(terms, shape, grad.dtype)


def _embedding(
    call: Call, grad: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool
) -> Any:
    if by_frequency:
        raise Tangled
    rows = call.rows(call.owners(grad), ids.shape)
    grad = grad if padding < 0 else grad.masked_fill((ids == padding)[..., None], 0)
    return look_up(rows, ids, grad, (count, grad.shape[-1]))


def _scattered(table: Tensor, places: dict[int, np.ndarray], owners: Owners) -> Owners:
    """Of a table into which values are put, at these places along some axes.

    Where one axis is enough to tell the owner, the zeros beside a value count as its owner's.
    """
    for axes in (*([axis] for axis in places), sorted(places)):
        *index, values = np.broadcast_arrays(*(places[axis] for axis in axes), owners)
        index, values = [x[values != NOBODY] for x in index], values[values != NOBODY]
        result = np.full([table.shape[axis] for axis in axes], NOBODY)
        result[tuple(index)] = values
        if np.array_equal(result[tuple(index)], values):
            return result.reshape([n if axis in axes else 1 for axis, n in enumerate(table.shape)])
    raise Tangled


def _put(call: Call, table: Tensor, places: dict[int, np.ndarray], owners: Owners) -> Tensor:
    result = call.run(merged(call.owners(table), _scattered(table, places, owners)))
    call.ledger.looked_up.add(result.untyped_storage())
    return result


def _index_put(
    call: Call, table: Tensor, indices: Any, grad: Tensor, adds: bool = False, *_: Any
) -> Any:
    by_axis = {axis: x for axis, x in enumerate(as_positions(indices)) if x is not None}
    ids, axes = torch.broadcast_tensors(*by_axis.values()), list(by_axis)
    # The values have the indices' axes in the place of those indexed; or first, if those lie apart.
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    ndim, span = table.ndim - len(axes) + ids[0].ndim, range(start, start + ids[0].ndim)
    owners, places = with_axes(call.owners(grad), ndim), {}
    if all(owners.shape[axis] == 1 for axis in span) and (
        owners.size > 1 or not call.ledger.has(grad)
    ):
        rest = np.expand_dims(owners.squeeze(tuple(span)), tuple(axes))
        return call.run(merged(call.owners(table), rest))
    for axis, index in zip(axes, ids, strict=True):
        places[axis] = index.numpy(force=True).reshape(
            [1] * start + [*index.shape] + [1] * (ndim - span.stop)
        )
    others = [axis for axis in range(table.ndim) if axis not in by_axis]
    for axis, its in zip(others, (a for a in range(ndim) if a not in span), strict=True):
        if owners.shape[its] > 1:
            places[axis] = along(np.arange(table.shape[axis]), its, ndim)
    with suppress(Tangled):
        return _put(call, table, places, owners)
    is_a_lookup = adds and axes == [0] and grad.shape == (*ids[0].shape, *table.shape[1:])
    if not is_a_lookup or call.ledger.has(table) or mutates(call.operator):
        raise Tangled
    result = look_up(call.rows(owners, ids[0].shape), ids[0], grad, table.shape)
    result.is_compared = True
    return result


def _index_add(
    call: Call, table: Tensor, axis: int, ids: Tensor, grad: Tensor, alpha: float = 1
) -> Any:
    if not table.ndim:
        return of_one_example(call)
    indices = [*[None] * (axis % table.ndim), ids.reshape(-1)]
    return _index_put(call, table, indices, grad, alpha == 1)


def _scatter(call: Call, table: Tensor, axis: int, index: Tensor, grad: Any, **kwargs: Any) -> Any:
    if not table.ndim:
        return of_one_example(call)
    if not index.numel():  # which may have any shape
        return call.run(call.owners(table))
    index = torch.atleast_1d(index)
    owners = call.owners(grad) if isinstance(grad, Tensor) else np.array(NOBODY)
    owners = with_axes(owners, table.ndim)[tuple(map(slice, index.shape))]
    is_whole = all(n in (1, size) for n, size in zip(owners.shape, table.shape, strict=True))
    if owners.shape[axis] == 1 and is_whole:
        return call.run(merged(call.owners(table), owners))
    places = {a: along(np.arange(n), a, table.ndim) for a, n in enumerate(index.shape)}
    places[axis % table.ndim] = index.numpy(force=True)
    return _put(call, table, places, owners)


SUMS: dict[str, Rule] = {
    "mm": _matmul,
    "bmm": _matmul,
    "mv": _mv,
    "_grouped_mm": _grouped_mm,
    "sum": _sum,
    "embedding_dense_backward": _embedding,
}
SCATTERS: dict[str, Rule] = {
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "index_add": _index_add,
    "scatter": _scatter,
    "scatter_add": _scatter,
}
