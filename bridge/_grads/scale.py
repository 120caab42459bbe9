"""Step 4, apply: torch changes the gradients in place."""

from functools import lru_cache
from itertools import compress, cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funclip._steps.limits import Factor
from funclip.bridge._compat.torch_tensors import foreach_mul_, foreach_mul_float16_
from funclip.bridge._grads.devices import HOST, Vector
from funclip.bridge._grads.measure import FLOAT64
from funclip.bridge._grads.views import stored_values

SMALLEST = torch.finfo(torch.float32).smallest_normal


def passes(factor: Factor[Vector]) -> list[Vector]:
    """The multiplications that apply a factor: none, one, or two."""
    product = factor.value * factor.shift
    if isinstance(product, Tensor):  # to look at it, we would have to wait
        return [product]
    values = set(product.tolist())
    if values <= {1}:
        return []
    has_lost_digits = any(value < SMALLEST for value in values)
    return list(factor) if has_lost_digits else [product]


def multiply_(tensors: list[Tensor], by: Vector, foreach: bool | None = None) -> None:
    """By one number, or one for each. The tensors are strided, of one kind, and share no memory."""
    first = tensors[0]
    dtype = torch.float64 if first.dtype in FLOAT64 else torch.float32
    # foreach refuses tensors that are lazily negated or conjugated.
    may_have_lazy_signs = first.is_complex() or any(map(Tensor.is_neg, tensors))
    together = foreach is not False and not may_have_lazy_signs
    factors: Any
    if isinstance(by, np.ndarray):
        if len(by) > 1:
            tensors, by = list(compress(tensors, by != 1)), by[by != 1]
        # CUDA's fast path takes Python's floats, which the CPU would round to half precision.
        factors = by.tolist() if first.is_cuda else torch.from_numpy(by).to(dtype)
    else:
        factors = by.to(first.device, dtype)
        if together and len(by) == 1 and first.dtype == torch.float16:
            return foreach_mul_float16_(tensors, factors)
        if together and len(by) == 1 and first.dtype == torch.bfloat16:
            # The multi-tensor kernel takes a factor only in the tensors' dtype, as in torch's clip.
            return foreach_mul_(tensors, factors[0].bfloat16())
        if first.itemsize == 2:  # CUDA would round a factor without dimensions to half precision
            tensors = list(map(torch.atleast_1d, tensors))
            factors = factors.expand(len(tensors))[:, None]
    if not together:
        for tensor, factor in zip(tensors, cycle(factors)):
            tensor.mul_(factor)
    elif tensors:
        foreach_mul_(tensors, factors[0] if len(factors) < len(tensors) else list(factors))


def broadcast_multiply_(tensor: Tensor, by: Vector) -> None:
    if isinstance(by, Tensor) or (by != 1).any():
        dtype = torch.promote_types(tensor.real.dtype, torch.float32)
        tensor.mul_(torch.as_tensor(by).to(dtype).to(tensor.device))


def clamp_(grads: list[Tensor], limit: float | Vector) -> None:
    for grad in grads:  # first, since a sparse gradient may share its values with another
        if grad.is_sparse and not grad.is_coalesced():  # the limit is on the sum at each index
            grad.copy_(grad.coalesce())
    for values in map(stored_values, grads):
        if isinstance(limit, Tensor):
            bound = limit.to(values.device, values.dtype)
            values.clamp_(-bound, bound)
        else:
            rounded = _rounded(float(limit), values.dtype)
            values.clamp_(-rounded, rounded)


@lru_cache(maxsize=8)
def _rounded(limit: float, dtype: torch.dtype) -> float:
    """clamp_ refuses a number that overflows the dtype, and this makes it inf."""
    return torch.tensor(limit, dtype=torch.float64, device=HOST).to(dtype).item()
