"""A step that was clipped ahead of time, by the wrapper's `clip_grad_norm_`."""

import torch
from torch import Tensor

from funclip._base.order import EUCLIDEAN
from funclip.bridge._grads.gradients import Gradients
from funclip.bridge._step.binding import Binding


@torch.no_grad()
def fingerprint(binding: Binding) -> Tensor:
    """The norms of this rank's gradients. They show a change, even one made through `.data`."""
    parameters = binding.follow()
    gradients = Gradients(parameters, [p.grad for p in parameters], binding.history.float64)
    return gradients.norms(EUCLIDEAN, by_leaf=True)[0]


def is_unchanged(binding: Binding, then: Tensor) -> bool:
    """On all ranks. One may have no gradients to see a change in, yet must join the others."""
    now = fingerprint(binding)
    here = now.shape == then.shape and torch.allclose(now, then.to(now), 0, 0, equal_nan=True)
    return all(binding.peers(binding.follow()).exchange(here).values())
