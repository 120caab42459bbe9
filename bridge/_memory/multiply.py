"""Step 4, apply: torch changes the gradients in place."""

from functools import lru_cache
from itertools import compress, cycle
from operator import mul
from typing import Any

import torch
from torch import Tensor

from funclip.bridge._memory.crossing import HOST, Vector
from funclip.bridge._memory.measure import WIDE
from funclip.bridge._memory.views import stored_values

_SMALLEST = torch.finfo(torch.float32).smallest_normal


def passes(factor: Vector) -> list[Vector]:
    """The multiplications that apply a factor: its values, and then as many shifts."""
    values, shifts = factor[: len(factor) // 2], factor[len(factor) // 2 :]
    if isinstance(values, Tensor):  # to look at it, we would have to wait
        return [values * shifts]
    whole = list(map(mul, values, shifts))
    if whole.count(1) == len(whole):
        return []
    # A product that is too small for float32 has lost digits.
    return [values, shifts] if any(x < _SMALLEST for x in whole) else [whole]


def multiply_(tensors: list[Tensor], by: Vector, foreach: bool | None = None) -> None:
    """By one number, or one for each. The tensors are strided, of one kind, and share no memory."""
    first = tensors[0]
    wide, is_half = torch.float64 if first.dtype in WIDE else torch.float32, first.itemsize == 2
    factors: Any
    if isinstance(by, Tensor):
        by = by.to(first.device, wide)
        if is_half:  # CUDA would round a factor without dimensions to half precision
            tensors, by = list(map(torch.atleast_1d, tensors)), by.expand(len(tensors))[:, None]
        factors = by.unbind()
    elif len(by) == 1:
        factors = [torch.scalar_tensor(by[0], dtype=wide, device=HOST)]
    else:
        fires = [factor != 1 for factor in by]
        tensors, factors = list(compress(tensors, fires)), list(compress(by, fires))
        if is_half and not first.is_cuda:  # the CPU would round a Python float to half precision
            factors = torch.tensor(factors, dtype=wide, device=HOST).unbind()
    # foreach refuses tensors that are lazily negated or conjugated.
    if foreach is False or first.is_complex() or any(map(Tensor.is_neg, tensors)):
        for tensor, factor in zip(tensors, cycle(factors)):
            tensor.mul_(factor)
    elif tensors:
        torch._foreach_mul_(tensors, factors[0] if len(factors) < len(tensors) else factors)


def clamp_(grads: list[Tensor], limit: Tensor | float) -> None:
    for grad in grads:  # first, since a sparse gradient may share its values with another
        if grad.is_sparse and not grad.is_coalesced():  # the limit is on the sum at each index
            grad.copy_(grad.coalesce())
    for values in map(stored_values, grads):
        if isinstance(limit, Tensor):
            bound = limit.to(values.device, values.dtype)
            values.clamp_(-bound, bound)
        else:
            rounded = _rounded(limit, values.dtype)
            values.clamp_(-rounded, rounded)


@lru_cache(maxsize=8)
def _rounded(limit: float, dtype: torch.dtype) -> float:
    """clamp_ refuses a number that overflows the dtype, and this makes it inf."""
    return torch.tensor(limit, dtype=torch.float64, device=HOST).to(dtype).item()
