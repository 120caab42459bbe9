"""Step 4, apply: torch changes the gradients in place."""

from functools import lru_cache

import torch
from torch import Tensor

from funclip.bridge._dlpack import on_host
from funclip.bridge._measure import Kinds
from funclip.bridge._views import flat_view, stored_values

_SMALLEST = torch.finfo(torch.float32).smallest_normal


def scale_(
    kinds: Kinds, factor: Tensor, foreach: bool | None = None, unscale: Tensor | None = None
) -> None:
    """Multiply by a factor's value and shift: two scalars, or two rows with a column a gradient."""
    value, shift = factor
    whole = value * shift if unscale is None else value * shift * unscale
    if not on_host(whole.device):  # to look at the factor, we would have to wait for it
        parts = [whole]
    elif (whole.numpy() < _SMALLEST).any():  # it has lost digits, so take two passes
        parts = [value, shift if unscale is None else shift * unscale]
    else:
        parts = [whole] if (whole.numpy() != 1).any() else []
    for part in parts:
        for (device, dtype, _), (slots, grads) in kinds.items():
            local = part.to(device, torch.promote_types(dtype.to_real(), torch.float32))
            _multiply_(_writable(slots, grads), local, dtype, foreach)


def clamp_(grad: Tensor, limit: Tensor | float) -> None:
    if grad.is_sparse and not grad.is_coalesced():  # the limit is on the sum at each index
        grad.copy_(grad.coalesce())
    values = stored_values(grad)
    if isinstance(limit, Tensor) and not on_host(limit.device):
        bound = limit.to(values.device, values.dtype)
        values.clamp_(-bound, bound)
    else:
        rounded = _rounded(float(limit), values.dtype)
        values.clamp_(-rounded, rounded)


@lru_cache(maxsize=8)
def _rounded(limit: float, dtype: torch.dtype) -> float:
    """clamp_ refuses a number that overflows the dtype, and this makes it inf."""
    return torch.tensor(limit, dtype=torch.float64, device="cpu").to(dtype).item()


def _multiply_(
    grads: dict[int, Tensor], factor: Tensor, dtype: torch.dtype, foreach: bool | None
) -> None:
    if dtype.itemsize == 2 and not on_host(factor.device):
        # CUDA would round a factor without dimensions to half precision.
        for slot, values in grads.items():
            torch.atleast_1d(values).mul_((factor[slot] if factor.ndim else factor)[None])
    elif factor.ndim:
        idle = (factor == 1).tolist() if on_host(factor.device) else None
        for slot, values in grads.items():
            if not (idle and idle[slot]):
                values.mul_(factor[slot])
    elif foreach is False or dtype.is_complex or any(map(Tensor.is_neg, grads.values())):
        for values in grads.values():  # foreach refuses lazily negated or conjugated tensors
            values.mul_(factor)
    else:
        torch._foreach_mul_(list(grads.values()), factor)


def _writable(slots: list[int], grads: list[Tensor]) -> dict[int, Tensor]:
    """Each gradient's stored values. Parameters may share one gradient, which is scaled once."""
    if grads[0].layout != torch.strided or not all(map(Tensor.is_contiguous, grads)):
        grads = [stored_values(grad) for grad in grads]
    pairs = zip(slots, grads, strict=True)
    if len(set(map(Tensor.data_ptr, grads))) == len(grads):
        return dict(pairs)
    return dict({_memory(values): (slot, values) for slot, values in pairs}.values())


def _memory(values: Tensor) -> tuple[object, ...]:
    flat = flat_view(values)
    run = values if flat is None else flat
    return run.data_ptr(), run.shape, run.stride()
