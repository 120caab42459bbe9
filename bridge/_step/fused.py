"""Fold the factor and the verdict into a fused optimizer's step: no pass of their own, and no wait.

These optimizers divide each gradient by their `grad_scale` attribute, write it back, and do nothing
if `found_inf` is set. That is how GradScaler drives them.
"""

import numpy as np
import torch

from funclip.bridge._compat.torch_amp import SCALER_ATTRIBUTES
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._step.step import Step
from funclip.bridge._xla.routes import upload

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)  # subclasses may step otherwise


class Fused:
    """Lends those attributes to the optimizers that are about to step, if all can take them."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers

    def takes(self, gradients: Gradients) -> bool:
        return (
            all(type(optimizer) in _FUSABLE for optimizer in self.optimizers)
            and all(group.get("fused") for o in self.optimizers for group in o.param_groups)
            and not getattr(gradients, "meshes", None)
            and not gradients.float64  # grad_scale is a float32
            and all(kind.layout == torch.strided for kind in gradients.kinds)
            # On MPS they ignore grad_scale before torch 2.13.
            and all(kind.device.type in ("cpu", "cuda") for kind in gradients.kinds)
        )

    def take_verdict(self, step: Step) -> bool:
        """Hand it over unread. False if the host must read it after all."""
        # SGD would leave the momentum buffers of a skipped first step uninitialized.
        if not self.takes(step.gradients) or any(
            p.grad is not None and optimizer.state.get(p, {}).get("momentum_buffer") is None
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            if group.get("momentum")
            for p in group["params"]
        ):
            return False
        self._lend("found_inf", step.skipped.float())
        return True

    def take_factor(self, step: Step) -> bool:
        """False if torch must multiply by it, or there is no need to."""
        (value, *others), (shift, *_) = step.factor
        if others or (step.is_on_host and not 1e-38 < value * shift != 1):
            return False
        # Values that gradients share would be divided twice.
        if not self.takes(step.gradients) or step.gradients.shared_slots():
            return False
        divisor = 1 / value / shift
        self._lend("grad_scale", upload(divisor, step.gradients.device).float())
        return True

    def release(self) -> None:
        for optimizer in self.optimizers:
            for name in SCALER_ATTRIBUTES if type(optimizer) in _FUSABLE else ():
                vars(optimizer).pop(name, None)

    def _lend(self, name: str, value: torch.Tensor | np.ndarray) -> None:
        for optimizer in self.optimizers:
            setattr(optimizer, name, value)
