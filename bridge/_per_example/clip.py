"""Each example's norm, and the sum of the clipped gradients.

A norm from factors may overflow or nearly cancel. Such an example is **doubtful**. Its gradient is
made dense, and what is measured then is what is added.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from funclip._base.order import EUCLIDEAN
from funclip._per_example.choices import is_sound
from funclip.bridge._grads.devices import upload
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.plan import Separated


class Batch:
    """The gradients of `losses * seeds`. Those that are `left` take a pass for each example."""

    def __init__(self, losses: Tensor, seeds: Tensor, found: Separated, mask: np.ndarray) -> None:
        self.losses, self.seeds, self.gradients, self.left = losses, seeds, *found[:2]
        self.parameters = [x.parameter for x in self.gradients] + self.left
        squares, gross = np.zeros((2, len(mask)))
        if each := [x.squared_norms().to(losses.device) for x in self.gradients]:
            squares, gross = torch.stack(each).numpy(force=True).sum(0, float)
        self.is_doubtful = mask & ~is_sound(squares, gross, np.dtype("f"))
        self.norms = np.sqrt(np.where(mask & ~self.is_doubtful, squares, 0))
        for i in np.flatnonzero(self.is_doubtful).tolist():
            self.norms[i] = norm_of(self._dense(i))
        for i in np.flatnonzero(mask).tolist() if self.left else ():
            rest = norm_of(self._by_a_pass(np.arange(len(mask)) == i))
            self.norms[i] = np.hypot(self.norms[i], rest)
        if found.has_strays:  # blame the examples whose loss is bad, or failing those, all
            is_bad = ~losses.isfinite().numpy(force=True)
            self.norms[mask & is_bad] = np.nan
            if not is_bad.any() and np.isfinite(self.norms).all():
                self.norms[mask] = np.nan

    def weighted_sums(self, weights: np.ndarray) -> list[Tensor]:
        """An example with a weight of zero adds nothing, whatever it holds."""
        (sound,) = np.nonzero((weights > 0) & ~self.is_doubtful)
        by, sums = torch.from_numpy(weights[sound]), []
        # Dropped one by one, so that the factors make room for the sums.
        pending, doubtful = self.gradients[::-1], np.flatnonzero((weights > 0) & self.is_doubtful)
        self.gradients = []
        while pending:
            device = (gradient := pending.pop()).parameter.device
            picked = slice(None) if len(sound) == len(weights) else upload(sound, device)
            total = gradient.weighted_sum(by, picked)
            for i in doubtful.tolist():
                dense = gradient.weighted_sum(torch.ones(1), slice(i, i + 1))
                total += scaled(dense, weights[i])
            sums.append(total)
        return sums + (self._by_a_pass(weights) if self.left else [])

    def _dense(self, i: int) -> Iterable[Tensor]:
        return (x.weighted_sum(torch.ones(1), slice(i, i + 1)) for x in self.gradients)

    def _by_a_pass(self, weights: np.ndarray) -> list[Tensor]:
        seeds = self.seeds * self.seeds.new_tensor(weights)
        return list(
            torch.autograd.grad(self.losses, self.left, seeds, True, materialize_grads=True)
        )


def norm_of(tensors: Iterable[Tensor]) -> float:
    norms = (Gradients([x], [x]).norms(EUCLIDEAN).values for x in tensors)
    return math.hypot(*(float(norm.clamp(min=0)) for norm in norms))


def scaled(x: Tensor, weight: float) -> Tensor:
    """In two halves, if the weight is too small for float32."""
    return widen(x) * weight if weight > 1e-30 else widen(x) * weight**0.5 * weight**0.5
