"""Running beneath autograd, and what its graph tells only in private."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

__all__ = ["DispatchMode"]


def without_values(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def backward_pass_id() -> int | None:
    """None outside a backward pass."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def is_compiled(module: torch.nn.Module) -> bool:
    is_wrapped = type(module).__name__ == "OptimizedModule"
    is_scripted = type(module).__module__.startswith("torch.jit")
    return is_wrapped or is_scripted or module._compiled_call_impl is not None


@cache
def mutates(operator: Any) -> bool:
    return operator._schema.is_mutable


@cache
def only_views(operator: Any) -> bool:
    """Whether its results share the memory of its first argument, and no value changes."""
    is_unmarked = operator.overloadpacket.__name__.startswith(("_unsafe_view", "unsafe_split"))
    return operator.is_view or is_unmarked or torch.Tag.inplace_view in operator.tags


def current_node() -> Any:
    """Of the graph, while a backward pass runs it."""
    return torch._C._current_autograd_node()


def last_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    return torch._C._autograd._get_sequence_nr() - 1


def current_node_number() -> int:
    return current_node()._sequence_nr()


@contextmanager
def hooks_held_back(tensors: Sequence[Tensor]) -> Iterator[None]:
    """`autograd.grad` would run the hooks on these, and so would the later `backward`."""
    held = [(hooks, dict(hooks)) for x in tensors if (hooks := x._backward_hooks)]
    try:
        for hooks, _ in held:
            hooks.clear()
        yield
    finally:
        for hooks, functions in held:
            hooks.update(functions)


def has_other_hooks(handle: Any) -> bool:
    """Whether the node on which this hook was registered has more of its kind."""
    return len(handle.hooks_dict_ref()) > 1


def heed_conjugates() -> None:
    """Until a mode's handler returns. In there, torch takes `x.conj()` for `x`, even in kernels."""
    torch._C._dispatch_tls_set_dispatch_key_excluded(torch._C.DispatchKey.Conjugate, False)
    torch._C._dispatch_tls_set_dispatch_key_excluded(torch._C.DispatchKey.Negative, False)


def reshape_(x: Tensor, like: Tensor) -> None:
    """For tensors `without_values`, which would otherwise be asked how."""
    with torch._C._DisableTorchDispatch():
        x.as_strided_(like.shape, like.stride())
