"""Add the clipped sums to `.grad`. That goes through autograd, so hooks run and DDP reduces."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

# A rank that refuses its batch sends this in place of every value. No clipped sum looks like it.
_REFUSAL = math.inf


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sums: list[Tensor], *parameters: Tensor) -> Tensor:
        context.sums, context.dtypes = sums, [p.dtype for p in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd takes over a sum that nobody else holds, and copies any other.
        return None, *(context.sums.pop(0).to(dtype) for dtype in context.dtypes)


def accumulate(source: object, parameters: list[Tensor], sums: list[Tensor]) -> None:
    """It empties `sums`."""
    if parameters:
        with torch.enable_grad():
            _Given.apply(sums, *parameters).backward()
    if _reduces(source) and parameters and _is_a_refusal(parameters[0].grad):
        for parameter in parameters:
            parameter.grad = None
        raise ValueError("Another rank has refused its batch; see its error. `.grad` is cleared.")


@contextmanager
def refusing_together(source: object, parameters: list[Tensor]) -> Iterator[None]:
    """The other ranks would wait for this one's gradients, so those carry the refusal to them."""
    try:
        yield
    except ValueError:
        if _reduces(source):
            with torch.enable_grad():
                _Given.apply(
                    [torch.full_like(p, _REFUSAL) for p in parameters], *parameters
                ).backward()
            for parameter in parameters:
                parameter.grad = None
        raise


def _reduces(source: object) -> bool:
    is_ddp = isinstance(source, DistributedDataParallel)
    return is_ddp and source.require_backward_grad_sync  # type: ignore[attr-defined]


def _is_a_refusal(grad: Tensor | None) -> bool:
    return (
        grad is not None
        and not grad.is_sparse
        and grad.numel() > 0
        and bool(grad.min() == _REFUSAL)
    )
