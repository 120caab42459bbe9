"""Fold the clip factor into a fused optimizer's step, so that it needs no pass of its own.

These optimizers divide each gradient by their `grad_scale` attribute, write it back, and do nothing
if `found_inf` is set. That is how GradScaler drives them.
"""

import torch
from jax import Array
from torch import Tensor

from funclip.bridge._dlpack import on_host, to_torch
from funclip.bridge._gradients import Gradients

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)  # subclasses may step otherwise


class Fused:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._lent: list[str] = []

    def takes(self, gradients: Gradients) -> bool:
        if type(self.optimizer) not in _FUSABLE or gradients.layout.meshes:
            return False
        if not all(group.get("fused") for group in self.optimizer.param_groups):
            return False
        if gradients.dtype.itemsize > 4 or any(k[2] != torch.strided for k in gradients.kinds):
            return False  # grad_scale is a float32
        present = [grad.data_ptr() for grad in gradients.local if grad is not None]
        return len(set(present)) == len(present)  # a shared gradient would be divided twice

    def fold(self, factor: Tensor, scale: Tensor | None, skipped: Array | None) -> bool:
        """Hand over the factor, and the verdict if the host hasn't read it. False if it can't."""
        if skipped is not None:
            self._lend("found_inf", to_torch(skipped).float())
        if factor.ndim > 1:
            return False
        divisor = (1 if scale is None else scale.to(factor.device)) / factor[0] / factor[1]
        if on_host(divisor.device) and (divisor == 1 or not divisor.isfinite()):
            return False
        self._lend("grad_scale", divisor)
        return True

    def release(self) -> None:
        while self._lent:
            vars(self.optimizer).pop(self._lent.pop(), None)

    def _lend(self, name: str, value: Tensor) -> None:
        setattr(self.optimizer, name, value)
        self._lent.append(name)
