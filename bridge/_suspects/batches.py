"""What is known of a micro-batch before its backward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

MOST_BYTES = 2**26  # of a step's inputs, for them to be kept


@dataclass
class Batch:
    inputs: Any = None  # a copy, since a loop may fill the same tensors again
    size: int = 0  # until it is known
    indices: Tensor | None = None  # in the data set
    loss_terms: Tensor | int | None = None  # the tokens that the loss is a mean of, if not its own
    weight: float = 1.0  # what else the loss was divided by, where that differs between steps
    has_bad_input: Tensor | None = None  # by example: a NaN or inf ahead of the first BatchNorm

    @classmethod
    def of(cls, inputs: Any) -> Self:
        sizes = [x.size(0) for x in _tensors(inputs) if x.ndim]
        size = max(sizes, key=sizes.count, default=0)  # a mask may have another first axis
        is_small = bytes_in(inputs) <= MOST_BYTES
        return cls(_map(_copy, inputs) if is_small else None, size)


def bytes_in(inputs: Any) -> int:
    return sum(x.numel() * x.itemsize for x in _tensors(inputs))


def on_host(inputs: Any) -> Any:
    return _map(lambda x: x.cpu() if isinstance(x, Tensor) else x, inputs)


def _map(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Unlike JAX's, it opens any mapping, and needs no keys that can be sorted."""
    if isinstance(inputs, Mapping):
        return {key: _map(function, x) for key, x in inputs.items()}
    if not isinstance(inputs, list | tuple):
        return function(inputs)
    items = [_map(function, x) for x in inputs]
    return items if isinstance(inputs, list) else getattr(inputs, "_make", tuple)(items)


def _tensors(inputs: Any) -> list[Tensor]:
    leaves: list[Any] = []
    _map(leaves.append, inputs)
    return [x for x in leaves if isinstance(x, Tensor)]


def _copy(leaf: object) -> object:
    """Any other object, such as a cache, may be of any size."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf if isinstance(leaf, str | int | float) else None
