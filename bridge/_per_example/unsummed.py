"""A sum over the examples that has not been carried out, on its way to a parameter."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from funclip.bridge._compat.torch_autograd import without_values
from funclip.bridge._per_example.terms import Dense, Product, Term, densely

aten = torch.ops.aten


class Unsummed(Tensor):
    """To autograd it is the sum. A pass is linear, so an operator can act on each example alone.

    Attributes:
        is_pairwise: it comes from a matrix with a row and a column for each example.
        is_aliased: it is a view, or has one, which would miss a change in place.
    """

    terms: list[Term]
    is_pairwise = is_aliased = False
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, terms: Sequence[Term], shape: Sequence[int], dtype: torch.dtype) -> Self:
        self = without_values(cls, shape, dtype, terms[0][0].device)
        self.terms = list(terms)
        return self

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"A hook kept a gradient from inside clipped_backward, and ran {operator} on it. Read "
            "`.grad` afterwards instead."
        )

    @classmethod
    def of(cls, each: Tensor, dtype: torch.dtype) -> Self:
        return cls(
            [Dense(each.reshape(len(each), math.prod(each.shape[1:])))], each.shape[1:], dtype
        )

    def each(self) -> Tensor:
        values = densely(self.terms, self.numel())
        return values.reshape(len(values), *self.shape).to(self.dtype)

    def shaped(self, shape: Sequence[int], offset: int = 0) -> "Unsummed":
        terms = [x._replace(offset=x.offset + offset) for x in self.terms]
        return Unsummed(terms, shape, self.dtype)


def for_each_example(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The way for any operator that `RELABELLINGS` lacks or declines."""
    values = {id(x): x.each() for x in tensors_in(args, kwargs) if isinstance(x, Unsummed)}
    results = []
    for i in range(len(next(iter(values.values())))):
        theirs, named = replaced(lambda x: values[id(x)][i].clone(), args, kwargs)  # noqa: B023
        results.append(operator(*theirs, **named))

    def stacked(outputs: Sequence[Any]) -> Any:
        if isinstance(first := outputs[0], tuple | list):
            return type(first)(map(stacked, zip(*outputs, strict=True)))
        if first is not None and not (isinstance(first, Tensor) and first.is_floating_point()):
            raise NotImplementedError(str(operator))
        return None if first is None else Unsummed.of(torch.stack(outputs), first.dtype)  # type: ignore[arg-type]

    return stacked(results)


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    every = (*args, *kwargs.values())
    flat = (x for arg in every for x in (arg if isinstance(arg, list | tuple) else (arg,)))
    return [x for x in flat if isinstance(x, Tensor)]


def replaced(change: Callable[[Unsummed], Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    def new(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(new, x))
        return change(x) if isinstance(x, Unsummed) else x

    return new(args), {name: new(x) for name, x in kwargs.items()}


def _same(x: Unsummed, *_: Any, **__: Any) -> Unsummed:
    return x.shaped(x.shape)


def _cast(x: Unsummed, dtype: Any = None, device: Any = None, **_: Any) -> Unsummed | None:
    """Factors keep their dtype, so they would not overflow where a cast down to float16 does."""
    dtype = dtype or x.dtype
    is_safe = dtype in (x.dtype, torch.bfloat16, torch.float32, torch.float64)
    return Unsummed(x.terms, x.shape, dtype) if is_safe and device in (None, x.device) else None


def _view(x: Unsummed, shape: Sequence[int]) -> Unsummed:
    return x.shaped(torch.empty(x.shape, device="meta").view(shape).shape)


def _transpose(x: Unsummed, first: int = 0, second: int = -1) -> Unsummed | None:
    if x.ndim < 2 or {first % x.ndim, second % x.ndim} != {x.ndim - 2, x.ndim - 1}:
        return None
    *stack, rows, columns = x.shape
    terms: list[Term] = []
    for term in x.terms:
        if term.size != rows * columns or term.offset % term.size:
            return None
        if isinstance(term, Product) and term.shape == (rows, columns):
            terms.append(term.transposed())
        else:
            flipped = term.dense().unflatten(1, (rows, columns)).mT
            terms.append(Dense(flipped.flatten(1), term.offset))
    return Unsummed(terms, (*stack, columns, rows), x.dtype)


def _add(x: Any, y: Any, alpha: float = 1) -> Unsummed | None:
    """As for a weight that is used twice."""
    if not (isinstance(x, Unsummed) and isinstance(y, Unsummed) and alpha == 1):
        return None
    dtype = torch.promote_types(x.dtype, y.dtype)
    return Unsummed(x.terms + y.terms, x.shape, dtype) if x.shape == y.shape else None


def _embed(x: Unsummed, shape: Any, dim: int, start: int, _: int = 0, step: int = 1) -> Any:
    """The gradient of one expert's weights, or of some rows, within that of all."""
    if math.prod(shape[:dim]) != 1 or step != 1 or not -shape[dim] <= start < shape[dim]:
        return None
    return x.shaped(shape, start % shape[dim] * math.prod(shape[dim:][1:]))


def _cat(parts: list[Any], dim: int = 0) -> Unsummed | None:
    if dim != 0 or not all(isinstance(x, Unsummed) for x in parts):
        return None
    shape, terms, offset = (sum(map(len, parts)), *parts[0].shape[1:]), [], 0
    for part in parts:
        terms += part.shaped(shape, offset).terms
        offset += part.numel()
    return Unsummed(terms, shape, parts[0].dtype)


# Operators that leave the factors as they are. Each gives None where it doesn't apply.
RELABELLINGS: dict[Any, Callable[..., Unsummed | None]] = {
    aten.alias.default: _same,
    aten.clone.default: _same,
    aten.detach.default: _same,
    aten._to_copy.default: _cast,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.add.Tensor: _add,
    aten.select_backward.default: _embed,
    aten.slice_backward.default: _embed,
    aten.cat.default: _cat,
}
