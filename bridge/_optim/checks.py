"""Optimizers that can't be wrapped, and parameters that escape a wrapper."""

import warnings
from typing import Any

from funclip.bridge._compat.engines import check_not_hiding
from funclip.bridge._compat.torch_optim import is_updated_in_backward
from funclip.bridge._compat.torchrec import is_fused_table, keyed_parts
from funclip.bridge._grads.parameters import parameters_by_name


def check_wrappable(optimizer: Any) -> None:
    if not (callable(getattr(optimizer, "step", None)) and hasattr(optimizer, "param_groups")):
        raise TypeError(
            "optimizer must be a torch Optimizer, or have its `step` and `param_groups`, or be a "
            f"list of such; got {type(optimizer).__name__}."
        )
    check_not_hiding(optimizer)


def warn_of_updates_in_backward(optimizer: Any) -> None:
    """torchrec's fused tables are updated during the backward pass, and keep no gradient."""
    fused = {id(p) for x in keyed_parts(optimizer) if is_fused_table(x) for p in x.params.values()}
    names = [name for name, p in optimizer.params.items() if id(p) in fused] if fused else []
    names += [
        name for name, p in parameters_by_name(optimizer).items() if is_updated_in_backward(p)
    ]
    if names := list(dict.fromkeys(names)):
        warnings.warn(
            f"The tables {names} are updated during the backward pass, by a fused optimizer, so "
            "they are not measured, clipped or skipped here. Set gradient_clipping in their "
            "fused_params, or shard them with the dense kernel.",
            stacklevel=3,
        )
