"""Fold the factor and the verdict into a fused optimizer's step: no pass of their own, and no wait.

These optimizers divide each gradient by their `grad_scale` attribute, write it back, and do nothing
if `found_inf` is set. That is how GradScaler drives them.
"""

import torch
from torch import Tensor

from funclip.bridge._memory.crossing import Vector
from funclip.bridge._memory.gradients import Gradients

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)  # subclasses may step otherwise


class Fused:
    """Lends those attributes to the optimizers that are about to step, if all can take them."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self._lent: set[str] = set()

    def takes(self, gradients: Gradients) -> bool:
        return (
            bool(self.optimizers)
            and all(type(optimizer) in _FUSABLE for optimizer in self.optimizers)
            and all(group.get("fused") for o in self.optimizers for group in o.param_groups)
            and not getattr(gradients, "meshes", None)
            and not gradients.wide  # grad_scale is a float32
            and all(kind.layout == torch.strided for kind in gradients.kinds)
        )

    def skip_if(self, skipped: Tensor, gradients: Gradients) -> bool:
        """Hand over the verdict unread. False if the host must read it after all."""
        # SGD would leave the momentum buffers of a skipped first step uninitialized.
        if not self.takes(gradients) or any(
            p.grad is not None and optimizer.state.get(p, {}).get("momentum_buffer") is None
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            if group.get("momentum")
            for p in group["params"]
        ):
            return False
        self._lend("found_inf", skipped)
        return True

    def fold(self, factor: Vector, gradients: Gradients) -> bool:
        """Hand over the factor. False if torch must multiply by it, or there is no need to."""
        if len(factor) > 2 or not self.takes(gradients):
            return False
        if isinstance(factor, Tensor):
            divisor = 1 / factor[0] / factor[1]
        elif 1e-38 < (whole := factor[0] * factor[1]) != 1:
            divisor = torch.scalar_tensor(1 / whole, dtype=torch.float32, device=gradients.device)
        else:
            return False
        if gradients.shared_slots():  # those would be divided twice
            return False
        self._lend("grad_scale", divisor)
        return True

    def release(self) -> None:
        for name in self._lent:
            for optimizer in self.optimizers:
                vars(optimizer).pop(name, None)
        self._lent.clear()

    def _lend(self, name: str, value: Tensor) -> None:
        self._lent.add(name)
        for optimizer in self.optimizers:
            setattr(optimizer, name, value)
