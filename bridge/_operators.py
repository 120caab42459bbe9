"""The drop-ins as torch operators, for whoever traces or transforms them. Eager calls bypass these.

torch.compile, fake tensors, `make_fx` and `torch.func` then each see one opaque operation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funclip.bridge._compat.torch_tensors import is_fsdp1
from funclip.bridge._grads.gradients import any_float64, is_dtensor


def operands(tensors: Any, take_grads: bool) -> list[Tensor] | None:
    """What to give an operator, or None if the call needs the parameters themselves."""
    if not all(isinstance(x, Tensor) and not is_dtensor(x) and not is_fsdp1(x) for x in tensors):
        return None
    chosen = [x.grad if take_grads else x for x in dict.fromkeys(tensors)]
    # One meta tensor would send the whole call to the fake kernel.
    return [x for x in chosen if x is not None and not x.is_meta] or None


def operator(function: Callable[..., Tensor | None]) -> Any:
    """An operator that returns a norm or nothing. A name that ends in `_` changes `tensors`."""
    name = function.__name__.lstrip("_")
    has_norm = function.__annotations__["return"] is Tensor
    op: Any = torch.library.custom_op(
        f"funclip::{name}",
        function,
        mutates_args=["tensors"] if name.endswith("_") else [],
        tags=[torch.Tag.cudagraph_unsafe],
    )

    @op.register_fake
    def fake(tensors: list[Tensor], *rest: Any) -> Tensor | None:
        dtype = torch.float64 if any_float64(tensors) else torch.float32
        return tensors[0].new_empty((), dtype=dtype) if has_norm else None

    @op.register_vmap
    def batched(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor | None, int | None]:
        def pick(x: Any, dim: Any, i: int) -> Any:
            if isinstance(x, list):
                return [pick(*pair, i) for pair in zip(x, dim, strict=True)]
            return x if dim is None else x.select(dim, i)

        if name.endswith("_") and None in dims[0]:
            raise ValueError("Under vmap every gradient must be batched, to be clipped in place.")
        norms = [op(*pick(list(arguments), dims, i)) for i in range(info.batch_size)]
        return (torch.stack(norms), 0) if has_norm else (None, None)

    return op
