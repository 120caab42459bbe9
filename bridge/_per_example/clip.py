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
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.terms import Gradient


class ExampleGradients:
    """Its one wait for the device is for the norms."""

    def __init__(self, gradients: list[Gradient], mask: np.ndarray, device: torch.device) -> None:
        self.gradients, self.parameters = gradients, [x.parameter for x in gradients]
        squares, gross = np.zeros((2, len(mask)))
        if each := [x.squared_norms().to(device) for x in gradients]:
            squares, gross = torch.stack(each).numpy(force=True).sum(0, float)
        self.is_doubtful = mask & ~is_sound(squares, gross, np.dtype("f"))
        self.norms = np.sqrt(np.where(mask & ~self.is_doubtful, squares, 0))
        for i in np.flatnonzero(self.is_doubtful).tolist():
            self.norms[i] = norm_of(self._of_one(x, i) for x in gradients)

    def weighted_sums(self, weights: np.ndarray, may_round: bool) -> list[Tensor]:
        """An example with a weight of zero adds nothing, whatever it holds.

        Args:
            may_round: whether all examples are so far below the limit that bfloat16 will do.
        """
        of_sound = np.where(self.is_doubtful, 0, weights)
        # Dropped one by one, so that the factors make room for the sums.
        pending, doubtful = self.gradients[::-1], np.flatnonzero((weights > 0) & self.is_doubtful)
        self.gradients, sums = [], []
        while pending:
            gradient = pending.pop()
            is_rounded_anyway = gradient.parameter.dtype == torch.bfloat16
            total = gradient.weighted_sum(of_sound, may_round or is_rounded_anyway)
            for i in doubtful.tolist():
                total += scaled(self._of_one(gradient, i), weights[i])
            sums.append(total.to_sparse(1) if gradient.is_sparse else total)
        return sums

    def _of_one(self, gradient: Gradient, example: int) -> Tensor:
        is_it = np.arange(len(self.norms)) == example
        return gradient.weighted_sum(is_it.astype(float), may_round=False)


def norm_of(tensors: Iterable[Tensor]) -> float:
    norms = (Gradients([x], [x]).norms(EUCLIDEAN).values for x in tensors)
    return math.hypot(*(float(norm.clamp(min=0)) for norm in norms))


def scaled(x: Tensor, weight: float) -> Tensor:
    """In two halves, if the weight is too small for float32."""
    return widen(x) * weight if weight > 1e-30 else widen(x) * weight**0.5 * weight**0.5
