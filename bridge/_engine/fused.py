"""Fold the factor and the verdict into a fused optimizer's step: no pass of their own, and no wait.

These optimizers divide each gradient by their `grad_scale` attribute, write it back, and do nothing
if `found_inf` is set. That is how GradScaler drives them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from funclip._steps.limits import Factor
from funclip.bridge._compat.torch_amp import SCALER_ATTRIBUTES
from funclip.bridge._compat.torch_optim import has_step_pre_hooks
from funclip.bridge._distributed.gradients import DistributedGradients
from funclip.bridge._grads.devices import Vector, upload
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._grads.scale import SMALLEST

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)  # subclasses may step otherwise


class Fused:
    """The optimizers that are about to step.

    Args:
        is_next: whether nothing else may look at the gradients first.
    """

    def __init__(self, optimizers: list[Any], is_next: bool = True) -> None:
        self.optimizers = optimizers
        self._is_next = is_next

    def folds(self, gradients: Gradients) -> bool:
        """Whether the factor can wait for their step. If not, they get only the verdict."""
        has_dtensors = isinstance(gradients, DistributedGradients) and bool(gradients.meshes)
        is_watched = any(map(has_step_pre_hooks, self.optimizers))
        return self._is_next and not is_watched and not has_dtensors

    def takes(self, gradients: Gradients) -> bool:
        """Whether all of them would heed those attributes."""
        return (
            all(type(optimizer) in _FUSABLE for optimizer in self.optimizers)
            and all(group.get("fused") for o in self.optimizers for group in o.param_groups)
            and not gradients.float64  # grad_scale is a float32
            and all(kind.layout == torch.strided for kind in gradients.kinds)
            # On MPS they ignore grad_scale before torch 2.13.
            and all(kind.device.type in ("cpu", "cuda") for kind in gradients.kinds)
        )

    def can_skip(self) -> bool:
        """SGD would leave the momentum buffers of a skipped first step uninitialized."""
        return not any(
            p.grad is not None and optimizer.state.get(p, {}).get("momentum_buffer") is None
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            if group.get("momentum")
            for p in group["params"]
        )

    def lend(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        for name, value in zip(SCALER_ATTRIBUTES, (grad_scale, found_inf), strict=True):
            if value is not None:
                for optimizer in self.optimizers:
                    setattr(optimizer, name, value)

    @contextmanager
    def lent(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> Iterator[None]:
        """For a step that a trainer takes, whose loss scaler would overwrite them."""
        with ExitStack() as stack:
            stack.callback(self.release)
            self.lend(grad_scale, found_inf)
            for optimizer in self.optimizers if found_inf is not None else ():
                hook = optimizer.register_step_pre_hook(lambda *_: self.lend(grad_scale, found_inf))
                stack.callback(hook.remove)
            yield

    def release(self) -> None:
        for optimizer in self.optimizers:
            if type(optimizer) in _FUSABLE:
                for name in SCALER_ATTRIBUTES:
                    vars(optimizer).pop(name, None)


def as_grad_scale(factor: Factor[Vector], gradients: Gradients) -> Tensor | None:
    """One factor for all, as a divisor. None if torch must multiply by it, or need not."""
    value, shift = factor.value[0], factor.shift[0]
    if not isinstance(value, Tensor):  # the host has it, and so may look
        is_idle, is_too_small = value * shift == 1, not value * shift >= SMALLEST
        if is_idle or is_too_small:
            return None
    if gradients.shared_slots():  # values that gradients share would be divided twice
        return None
    return upload(1 / value / shift, gradients.device).float()
