"""A sum over the examples that has not been carried out, on its way to a parameter."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._compat.torch_autograd import without_values
from funclip.bridge._per_example.terms import Dense, Product, Term, densely


class Unsummed(Tensor):
    """To autograd it is the sum. A pass is linear, so an operator can act on each example alone.

    Attributes:
        may_mix: rows that were one example's own may now serve several.
        is_compared: it is of weights, or of encoded rows, that examples may be scored against.
        is_aliased: it is a view, or has one, which would miss a change in place.
        is_sparse_table: autograd would have given a sparse gradient.
    """

    terms: list[Term]
    may_mix = is_compared = is_aliased = is_sparse_table = False
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, terms: Sequence[Term], shape: Sequence[int], dtype: torch.dtype) -> Self:
        self = without_values(cls, shape, dtype, terms[0][0].device)
        self.terms = list(terms)
        return self

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For a hook that has kept it beyond the pass."""
        args, kwargs = replaced(summed, args, kwargs or {})
        return operator(*args, **kwargs)

    @classmethod
    def of(cls, each: Tensor, dtype: torch.dtype) -> Self:
        return cls(
            [Dense(each.reshape(len(each), math.prod(each.shape[1:])))], each.shape[1:], dtype
        )

    def each(self) -> Tensor:
        values = densely(self.terms, self.numel())
        return values.reshape(len(values), *self.shape).to(self.dtype)

    def total(self) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        total = torch.zeros(self.numel(), dtype=dtype, device=self.device)
        for term in self.terms:
            part = total[term.offset : term.offset + term.size]
            term.add_to_(part, np.ones(term.examples), is_first=False, may_round=False)
        return total.view(self.shape)

    @property
    def is_factored(self) -> bool:
        return any(isinstance(term, Product) for term in self.terms)

    def inherit(self, sources: Sequence["Unsummed"]) -> None:
        self.may_mix |= any(x.may_mix for x in sources)
        self.is_compared |= any(x.is_compared for x in sources)
        self.is_sparse_table = bool(sources) and all(x.is_sparse_table for x in sources)

    def shaped(self, shape: Sequence[int], offset: int = 0) -> "Unsummed":
        terms = [x._replace(offset=x.offset + offset) for x in self.terms]
        return Unsummed(terms, shape, self.dtype)


def summed(x: Tensor) -> Tensor:
    return x.total().to(x.dtype) if isinstance(x, Unsummed) else x


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    every = (*args, *kwargs.values())
    flat = (x for arg in every for x in (arg if isinstance(arg, list | tuple) else (arg,)))
    return [x for x in flat if isinstance(x, Tensor)]


def replaced(change: Callable[[Tensor], Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    def new(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return (tuple if isinstance(x, tuple) else list)(map(new, x))
        return change(x) if isinstance(x, Tensor) else x

    return new(args), {name: new(x) for name, x in kwargs.items()}


def _same(x: Unsummed, *_: Any, **__: Any) -> Unsummed:
    return x.shaped(x.shape)


def _cast(x: Unsummed, dtype: Any = None, device: Any = None, **_: Any) -> Unsummed | None:
    """Factors keep their dtype, so they would not overflow where a cast down to float16 does."""
    dtype = dtype or x.dtype
    is_real = not x.is_complex()
    is_safe = dtype == x.dtype or (
        is_real and dtype in (torch.bfloat16, torch.float32, torch.float64)
    )
    return Unsummed(x.terms, x.shape, dtype) if is_safe and device in (None, x.device) else None


def _view(x: Unsummed, shape: Sequence[int] | torch.dtype) -> Unsummed | None:
    if isinstance(shape, torch.dtype):
        return None
    return x.shaped(torch.empty(x.shape, device="meta").view(shape).shape)


def _transpose(x: Unsummed, first: int = 0, second: int = -1) -> Unsummed | None:
    if x.ndim < 2 or {first % x.ndim, second % x.ndim} != {x.ndim - 2, x.ndim - 1}:
        return None
    *stack, rows, columns = x.shape
    terms: list[Term] = []
    for term in x.terms:
        if not term.size:
            terms.append(term)
            continue
        if term.size != rows * columns or term.offset % term.size:
            return None
        if isinstance(term, Product) and term.shape == (rows, columns):
            terms.append(term.transposed())
        else:
            values = term.values if isinstance(term, Dense) else term.dense()
            terms.append(Dense(values.reshape(-1, rows, columns).mT, term.offset))
    return Unsummed(terms, (*stack, columns, rows), x.dtype)


def _permute(x: Unsummed, axes: Sequence[int]) -> Unsummed | None:
    order, same = [axis % x.ndim for axis in axes], list(range(x.ndim))
    if order == same:
        return _same(x)
    return _transpose(x, -2, -1) if order == [*same[:-2], *same[:-3:-1]] else None


def _add(x: Any, y: Any, alpha: float = 1) -> Unsummed | None:
    """As for a weight that is used twice."""
    if not (isinstance(x, Unsummed) and isinstance(y, Unsummed) and alpha == 1):
        return None
    dtype = torch.promote_types(x.dtype, y.dtype)
    return Unsummed(x.terms + y.terms, x.shape, dtype) if x.shape == y.shape else None


def _scale(x: Any, y: Any) -> Unsummed | None:
    """By a number, as for a tied head that is scaled."""
    x, by = (x, y) if isinstance(x, Unsummed) else (y, x)
    if (isinstance(by, Tensor) and (by.ndim or by.is_complex())) or isinstance(by, complex):
        return None
    return Unsummed([term.times(by) for term in x.terms], x.shape, x.dtype)


def _divide(x: Unsummed, by: Any, rounding_mode: str | None = None) -> Unsummed | None:
    is_plain = rounding_mode is None and (isinstance(by, Tensor) or by != 0)
    return _scale(x, 1 / by) if is_plain else None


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
RELABELLINGS: dict[str, Callable[..., Unsummed | None]] = {
    **dict.fromkeys(["alias", "clone", "detach"], _same),
    "_to_copy": _cast,
    **dict.fromkeys(["view", "_unsafe_view"], _view),
    **dict.fromkeys(["t", "transpose"], _transpose),
    "permute": _permute,
    "add": _add,
    "mul": _scale,
    "div": _divide,
    **dict.fromkeys(["select_backward", "slice_backward"], _embed),
    "cat": _cat,
}
