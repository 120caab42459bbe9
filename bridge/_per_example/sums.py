"""The operators that sum over rows. Where rows are of different examples, we keep the terms.

A **cotangent** is any tensor that depends on the seeds of the backward pass.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.owners import Rows
from funclip.bridge._per_example.terms import Product, Term, cheapest
from funclip.bridge._per_example.unsummed import Unsummed

aten = torch.ops.aten


class Sum(NamedTuple):
    """One call of such an operator.

    Attributes:
        cotangent: gives it with the summed rows first; then, perhaps, with another axis first.
        unsummed: gives the operator's results.
        role: a "layer" always has rows of single examples, unless the model mixes them. Other
            "sums" may lie within an example. A "scatter" may also only put rows back in order.
    """

    cotangent: Callable[[], list[Tensor]]
    unsummed: Callable[[Rows], Any]
    role: Literal["layer", "sum", "scatter"]


Matcher = Callable[..., Sum | None]  # (operator, which tensors are cotangents, *its arguments)
IsCotangent = Callable[[Any], bool]


def product(
    rows: Rows, left: Tensor, right: Tensor, height: int = 0, offset: int = 0
) -> list[Term]:
    shape = height or left.shape[1], right.shape[1]
    return cheapest([Product(rows.by_example(left), rows.by_example(right), shape, offset)])


def added_up(rows: Rows, x: Tensor, dtype: torch.dtype) -> Unsummed:
    each = rows.by_example(x)
    return Unsummed.of(each[:, 0] if each.shape[1] == 1 else widen(each).sum(1), dtype)


def _mm(_: Any, is_cotangent: IsCotangent, a: Tensor, b: Tensor) -> Sum | None:
    if is_cotangent(a) == is_cotangent(b):
        return None
    grad = a.T if is_cotangent(a) else b

    def unsummed(rows: Rows) -> Unsummed:
        result = Unsummed(product(rows, a.T, b), (len(a), b.shape[1]), a.dtype)
        result.is_pairwise = grad.shape == (rows.count, rows.count)
        return result

    return Sum(lambda: [grad, grad.T], unsummed, "sum")


def _mv(_: Any, is_cotangent: IsCotangent, a: Tensor, b: Tensor) -> Sum | None:
    if is_cotangent(a) == is_cotangent(b):
        return None
    grad = a.T if is_cotangent(a) else b
    return Sum(lambda: [grad], lambda rows: added_up(rows, a.T * b[:, None], a.dtype), "sum")


def _bmm(_: Any, is_cotangent: IsCotangent, a: Tensor, b: Tensor) -> Sum | None:
    if is_cotangent(a) == is_cotangent(b):
        return None
    shape = len(a), a.shape[1], b.shape[2]

    def unsummed(rows: Rows) -> Unsummed:
        size = shape[1] * shape[2]
        terms = [x for i in range(len(a)) for x in product(rows, a[i].T, b[i], offset=i * size)]
        return Unsummed(terms, shape, a.dtype)

    return Sum(lambda: [(a.mT if is_cotangent(a) else b).transpose(0, 1)], unsummed, "sum")


def _grouped_mm(
    _: Any, is_cotangent: IsCotangent, a: Tensor, b: Tensor, offs: Any = None, *rest: Any
) -> Sum | None:
    if is_cotangent(a) == is_cotangent(b) or (a.ndim, b.ndim) != (2, 2) or any(rest):
        return None
    ends, size = offs.tolist(), len(a) * b.shape[1]

    def unsummed(rows: Rows) -> Unsummed:
        terms = []
        for i, (start, end) in enumerate(pairwise([0, *ends])):
            theirs = rows.between(start, end)
            terms += product(theirs, a.T[start:end], b[start:end], offset=i * size)
        return Unsummed(terms, (len(ends), len(a), b.shape[1]), a.dtype)

    return Sum(lambda: [(a.T if is_cotangent(a) else b)[: ends[-1]]], unsummed, "sum")


def _sum(
    _: Any, __: IsCotangent, x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Sum | None:
    dims = sorted(dim % max(1, x.ndim) for dim in dims or range(x.ndim))
    if not x.ndim:
        return None

    def by_row() -> Tensor:
        rows = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
        for dim in dims if keepdim else ():
            rows = rows.unsqueeze(dim + 1)
        return rows

    return Sum(lambda: [by_row()], lambda rows: added_up(rows, by_row(), dtype or x.dtype), "sum")


def _look_up(ids: Tensor, grad: Tensor, shape: Any, role: Any, padding: int = -1) -> Sum:
    def by_row() -> Tensor:
        return grad.reshape(ids.numel(), math.prod(shape[1:]))

    def unsummed(rows: Rows) -> Unsummed:
        index = ids.flatten().long() % shape[0]
        values = by_row() if padding < 0 else by_row().masked_fill((index == padding)[:, None], 0)
        return Unsummed(product(rows, index, values, height=shape[0]), shape, grad.dtype)

    return Sum(lambda: [by_row()], unsummed, role)


def _embedding(
    _: Any, __: IsCotangent, grad: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool
) -> Sum | None:
    return None if by_frequency else _look_up(ids, grad, (count, grad.shape[-1]), "layer", padding)


def _index_put(
    _: Any, is_cotangent: IsCotangent, table: Tensor, indices: Any, grad: Tensor, adds: bool = False
) -> Sum | None:
    ids = indices[0]
    if len(indices) > 1 or not adds or is_cotangent(table) or ids.dtype.itemsize == 1:
        return None
    is_whole = grad.shape == (*ids.shape, *table.shape[1:])
    return _look_up(ids, grad, table.shape, "scatter") if is_whole else None


def _index_add(
    op: Any, is_cotangent: IsCotangent, table: Tensor, dim: int, ids: Any, grad: Any, alpha: Any = 1
) -> Sum | None:
    return None if dim or alpha != 1 else _index_put(op, is_cotangent, table, [ids], grad, True)


SUMS: dict[Any, Matcher] = {
    aten.mm.default: _mm,
    aten.mv.default: _mv,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.embedding_dense_backward.default: _embedding,
    aten.index_put.default: _index_put,
    aten.index_add.default: _index_add,
}
