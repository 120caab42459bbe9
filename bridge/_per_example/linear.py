"""A backward pass is linear in its cotangents. A hook or a custom function may not be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funclip.bridge._per_example.unsummed import tensors_in

# For each operator, the arguments that it adds to a cotangent, or puts beside one.
_TERMS: dict[str, slice] = {
    **dict.fromkeys(["add", "sub", "rsub", "complex"], slice(2)),
    **dict.fromkeys(["cat", "stack"], slice(1)),
    **dict.fromkeys(["index_put", "_index_put_impl"], slice(0, 3, 2)),
    **dict.fromkeys(["index_add", "scatter", "scatter_add"], slice(0, 4, 3)),
    **dict.fromkeys(["masked_fill", "constant_pad_nd"], slice(0, 3, 2)),
    "where": slice(1, 3),
    "copy": slice(1, 2),
}
_PRODUCTS = "mul", "mm", "bmm", "mv"
_LINEAR_IN_FIRST = "div", "xlogy", "special_xlog1py"
_STATISTICS = "norm", "max", "min", "count_nonzero", "any", "all", "var", "std", "median"


def is_product_of_cotangents(name: str, args: Sequence[Any], cotangents: list[Tensor]) -> bool:
    is_second = name in _LINEAR_IN_FIRST and any(x is args[1] for x in cotangents)
    return is_second or (name in _PRODUCTS and len(cotangents) > 1)


def is_never_linear(operator: Any, name: str) -> bool:
    """Of an operator that has no rule. Hooks that only watch use these, and needn't be slow."""
    is_pointwise = torch.Tag.pointwise in operator.tags and not name.startswith("addc")
    return is_pointwise or name.removeprefix("a").endswith(_STATISTICS)


def adds_a_constant(name: str, args: Sequence[Any], is_known: Callable[[Tensor], bool]) -> bool:
    """`is_known` holds for cotangents, and for tensors that were made as zeros."""
    if name not in _TERMS:
        return False
    terms = args[_TERMS[name]]
    has_number = any(isinstance(x, int | float) and x != 0 for x in terms)
    return has_number or any(not is_known(x) and x.any() for x in tensors_in(terms, {}))
