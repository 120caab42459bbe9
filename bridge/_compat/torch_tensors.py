"""torch's multi-tensor kernels, and what it tells of tensors and tracing only in private."""

import sys

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

PLAIN_TYPES = Tensor, FakeTensor
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
uncoalesced_values = Tensor._values  # values() refuses, and coalescing would make a new tensor


def foreach_mul_float16_(tensors: list[Tensor], factor: Tensor) -> None:
    """GradScaler's kernel: the one multi-tensor multiply that takes a wider factor on a device."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or type(tensor) is FakeTensor)


def version(tensor: Tensor) -> tuple[int, int]:
    """Changes when the tensor is replaced, or written other than through `.data`."""
    return tensor.data_ptr(), tensor._version


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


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
