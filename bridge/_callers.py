"""What GradScaler and the Trainer know but don't pass on. All looks at the call stack are here."""

import inspect
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState


def caller(kind: type) -> FrameType | None:
    """The nearest running method of an instance of `kind`."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self" and _is_a(frame, kind):
            return frame
        frame = frame.f_back
    return None


def is_unscaled(scaler: GradScaler, optimizer: object) -> bool:
    states = scaler._per_optimizer_states
    return id(optimizer) in states and states[id(optimizer)]["stage"] is OptState.UNSCALED


def scaler_findings(wrapper: Any, inner: list[Any]) -> tuple[Tensor | None, Tensor | None]:
    """The scale that is still in the gradients, and the overflow flag, of a `GradScaler.step`.

    A scaler sets both on the object that it was given, which may be a proxy of the `wrapper`. It
    also tracks each object by itself, and so can't know that the `inner` ones were unscaled.
    """
    frame, given = inspect.currentframe(), wrapper
    while frame is not None and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    scaler = frame and frame.f_locals["self"]
    if frame is not None and "found_inf" not in vars(wrapper):
        outer = frame.f_locals["optimizer"]
        scales_itself = hasattr(type(outer), "_step_supports_amp_scaling")
        given = outer if isinstance(outer, type(wrapper)) or not scales_itself else wrapper
    scale, found_inf = (getattr(given, "__dict__", {}).get(x) for x in ("grad_scale", "found_inf"))
    if found_inf is None:
        return None, None
    unscaled = [is_unscaled(scaler, optimizer) for optimizer in inner] if scaler else []
    if any(unscaled) and (scale is None or not all(unscaled)):
        raise RuntimeError(
            "The gradients were unscaled twice, or only some of them. Call scaler.unscale_ once, "
            "on the wrapper, or not at all."
        )
    # found_inf is a plain 0 if there are no gradients.
    return None if any(unscaled) else scale, torch.as_tensor(found_inf)


def _is_a(frame: FrameType, kind: type) -> bool:
    return isinstance(frame.f_locals.get("self"), kind)
