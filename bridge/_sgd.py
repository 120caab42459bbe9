"""How far SGD would move the weights on this step's gradients, for `stabilize`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funclip._base.order import EUCLIDEAN
from funclip.bridge._memory.crossing import Vector, as_tensor, upload
from funclip.bridge._memory.gradients import Gradients, plain


def relative_step(
    gradients: Gradients,
    param_groups: Sequence[Mapping[str, Any]],
    scale: Tensor | None,
    is_pipelined: bool,
) -> Tensor:
    """The step's norm over the weights', as a vector of one. All ranks call together."""
    # Known by their settings, since trainers and torchrec hide the class behind wrappers.
    rates = {
        id(p): float(group["lr"]) * (1 + group["momentum"] * group["nesterov"])
        for group in param_groups
        if group.keys() >= {"lr", "momentum", "dampening", "nesterov"}
        for p in group["params"]
    }
    device = gradients.norms_device
    if not (rates or is_pipelined):  # another stage may have SGD, and would wait for this one
        return torch.zeros(1, device=device)

    def total(pieces: Vector) -> Tensor:
        return torch.atleast_2d(as_tensor(pieces, device))[0].clamp(min=0).double().norm()

    each = upload(np.array([rates.get(id(p), 0.0) for p in gradients.parameters]), device)
    moved = gradients.norms(
        EUCLIDEAN, False, scale=(1 if scale is None else scale.to(device)) / each
    )
    weights = [
        plain(p) if p.requires_grad and not p.is_meta else None for p in gradients.parameters
    ]
    return (total(moved) / total(gradients.norms(EUCLIDEAN, False, of=weights)).clamp(min=1))[None]
