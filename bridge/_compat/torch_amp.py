"""What a GradScaler knows but doesn't pass on to the optimizer that it steps."""

import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

SCALER_ATTRIBUTES = "grad_scale", "found_inf"  # it sets them on an optimizer for one step


class Scaling(NamedTuple):
    scale: Tensor | None = None  # if it is still in the gradients
    found_inf: Tensor | None = None  # the scaler's own finding, or 0

    @property
    def has_scaler(self) -> bool:
        return self.found_inf is not None


UNSCALED = Scaling()


class UnscalesItself:
    """A scaler leaves the gradients of such an optimizer scaled, and sets those attributes."""

    _step_supports_amp_scaling = True


def is_unscaled(scaler: GradScaler, optimizer: object) -> bool:
    states = scaler._per_optimizer_states
    return id(optimizer) in states and states[id(optimizer)]["stage"] is OptState.UNSCALED


def current_scaling(wrapper: Any, inner: list[Any]) -> Scaling:
    """That of the `GradScaler.step` that is running, which only the call stack shows.

    The scaler may have been given a proxy of the `wrapper`. It also tracks each object by itself,
    and so can't know that the `inner` ones were unscaled.
    """
    call = _scaler_call()
    given = wrapper if "found_inf" in vars(wrapper) else call.get("optimizer")
    if hasattr(type(given), "_step_supports_amp_scaling") and not isinstance(given, type(wrapper)):
        return UNSCALED  # an optimizer around the wrapper, whose own job it is to unscale
    scale, found_inf = map(getattr(given, "__dict__", {}).get, SCALER_ATTRIBUTES)
    if found_inf is None:
        return UNSCALED
    unscaled = [is_unscaled(call["self"], optimizer) for optimizer in inner if call]
    if any(unscaled) and (scale is None or not all(unscaled)):
        raise RuntimeError(
            "The gradients were unscaled twice, or only some of them. Call scaler.unscale_ once, "
            "on the wrapper, or not at all."
        )
    scale = None if scale is None or any(unscaled) else scale.reshape(()).clone()
    return Scaling(scale, torch.as_tensor(found_inf))  # a plain 0 if there are no gradients


def scale_of_backward() -> Tensor | None:
    """That of the `GradScaler.step` that is running, even if the gradients have been unscaled."""
    call = _scaler_call()
    return call["self"]._scale if call else None


def make_scaler_back_off_if(overflowed: Tensor) -> None:
    """Its `update` adds up what it found on each device, so this poses as one more."""
    if call := _scaler_call():
        state = call["self"]._per_optimizer_states[id(call["optimizer"])]
        state["found_inf_per_device"]["other ranks"] = overflowed.float()


def is_stepped_on_overflow(optimizer: object) -> bool:
    """Whether a scaler leaves the skipping to it, as to torch's fused optimizers."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def _scaler_call() -> dict[str, Any]:
    """The arguments of the `GradScaler.step` that is running, if one is."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next((x.f_locals for x in frames if x.f_code is GradScaler.step.__code__), {})
