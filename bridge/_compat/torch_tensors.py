"""torch's multi-tensor kernels, and what it tells of tensors and tracing only in private."""

import sys

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

PLAIN_TYPES = Tensor, FakeTensor
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
flatten_together = torch._C._nn.flatten_dense_tensors  # cat, of any shapes, with no loop in Python
uncoalesced_values = Tensor._values  # values() refuses, and coalescing would make a new tensor


def foreach_clone(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1))


def foreach_mul_float16_(tensors: list[Tensor], factor: Tensor) -> None:
    """GradScaler's kernel: the one multi-tensor multiply that takes a wider factor on a device."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or type(tensor) is FakeTensor)


def persistent_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's own that are in its `state_dict`, or will be once they are set."""
    caches = getattr(module, "_non_persistent_buffers_set", ())
    return {name: x for name, x in module._buffers.items() if name not in caches}


def is_left_out_of_ddp(parameter: Tensor) -> bool:
    """Ranks then have different gradients for it, as for torchrec's sharded tables."""
    return getattr(parameter, "_ddp_ignored", False)


def is_fsdp1(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def under_fsdp2() -> set[int]:
    """The ids of all such parameters. After a forward pass, some are plain tensors with no mark."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = [x for x in getattr(registry, "_module_state_mapping", ()) if hasattr(x, "reshard")]
    return {id(p) for module in modules for p in module.parameters()}


def is_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


def check_not_traced() -> None:
    if torch._C._len_torch_dispatch_stack() and get_proxy_mode() is not None:
        raise RuntimeError(
            "This call can't be traced, and the graph would not clip. Only the drop-in functions "
            "can be, on gradients that aren't sharded."
        )
