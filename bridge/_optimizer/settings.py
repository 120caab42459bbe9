"""A wrapper's arguments, checked. torchrec's settings become a transformation."""

import inspect
from collections.abc import Callable
from enum import Enum
from functools import wraps
from numbers import Real
from typing import Any, Concatenate, ParamSpec

import numpy as np
import optax
import torch
from torch import Tensor

from funclip._transforms.fixed import clip_by_global_norm, clip_by_value
from funclip.bridge._engine.options import TORCH_EPS
from funclip.bridge._functional import as_limit

Arguments = ParamSpec("Arguments")


class GradientClipping(Enum):
    """torchrec's kinds of clipping: `NORM` for the global norm, `VALUE`, and `NONE`."""

    NORM = "norm"
    VALUE = "value"
    NONE = "none"


def noting_arguments(
    init: Callable[Concatenate[Any, Arguments], None],
) -> Callable[Concatenate[Any, Arguments], None]:
    """The defaults are torchrec's, and real values, so they can't show what a caller left out."""

    @wraps(init)
    def noting(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self._given = set(inspect.signature(init).bind(self, *args, **kwargs).arguments)
        init(self, *args, **kwargs)

    return noting


def as_mode(clipping: object, given: set[str]) -> GradientClipping | None:
    """None for a transformation. A limit among the `given` arguments must not go unused."""
    if isinstance(clipping, optax.GradientTransformation):
        if given & {"max_gradient", "norm_type"}:
            raise ValueError("max_gradient and norm_type don't apply: set them in `clipping`.")
        return None
    if "max_gradient" in given and "clipping" not in given:
        raise ValueError(
            "max_gradient is given without `clipping`, which is NONE, so nothing would be clipped. "
            "Pass clipping=GradientClipping.NORM."
        )
    try:
        return GradientClipping(getattr(clipping, "value", clipping))  # torchrec's enum will do
    except ValueError:
        raise ValueError(
            f"clipping must be a GradientClipping or an optax transformation, got {clipping!r}."
        ) from None


def as_transformation(
    mode: GradientClipping, max_gradient: float, norm_type: float | str
) -> optax.GradientTransformation:
    limit: Any = as_limit("max_gradient", max_gradient)
    if isinstance(max_gradient, Tensor | np.ndarray):  # a view, so that a later change is seen
        limit = max_gradient.reshape(())
    if mode is GradientClipping.VALUE:
        return clip_by_value(limit, norm_type=norm_type)
    limit = limit if mode is GradientClipping.NORM else torch.inf
    return clip_by_global_norm(limit, norm_type=norm_type, eps=TORCH_EPS)


def is_a_loss(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not (value.is_complex() or value.is_meta)
    return isinstance(value, Real) or (isinstance(value, np.ndarray) and value.shape == ())


def as_loss(value: Tensor | float | None) -> Tensor | float | None:
    if value is not None and not is_a_loss(value):
        what = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
        raise ValueError(f"value must be the loss, a real scalar, but {what}.")
    return value
