"""Preview a torch optimizer's step, for `stabilize`. All ranks call together.

A torch optimizer can't be tried without stepping. It is known by the settings of its groups, since
trainers and torchrec hide its class behind wrappers.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.order import EUCLIDEAN
from funclip._steps.preview import STEP_UNIT, Preview
from funclip.bridge._memory.crossing import Vector, as_tensor, upload
from funclip.bridge._memory.gradients import Gradients, plain
from funclip.bridge._ranks.collectives import all_gather
from funclip.bridge._ranks.groups import Groups

_SGD = {"momentum", "dampening", "nesterov"}
_NORMALIZING = (
    {"betas"},  # Adam and its kin, and Lion
    {"ns_steps"},  # Muon
    {"beta2_decay"},  # torch's Adafactor
    {"decay_rate", "clip_threshold"},  # that of transformers
    {"alpha", "centered"},  # RMSprop
    {"initial_accumulator_value"},  # Adagrad
    {"rho", "eps"},  # Adadelta
)


def preview_vectors(
    gradients: Gradients, optimizer: Any, scale: Tensor | None, groups: Groups, with_lengths: bool
) -> list[Vector]:
    """What `as_preview` needs: three flags, and three norms for each part."""
    device, settings = gradients.norms_device, optimizer.param_groups
    is_sgd = [is_like_sgd(group) for group in settings]
    normalizes = all(any(group.keys() >= keys for keys in _NORMALIZING) for group in settings)
    rates = _rates([group.get("lr") for group in settings], device)
    flags: Vector = [float(normalizes and not any(is_sgd)), float(all(is_sgd))]
    if isinstance(rates, list):
        flags = [*flags, float(not np.isnan(rates).any())]
    else:
        flags = torch.cat([as_tensor(flags, device), ~rates.isnan().any()[None]])
    if groups.pipeline is not None:  # the stages may have different optimizers
        flags = all_gather(as_tensor(flags, device), groups.pipeline).amin(0)
    elif not any(is_sgd):
        with_lengths = False
    if not with_lengths:
        return [flags, [0.0], [0.0], [0.0]]

    found = {
        id(p): (n, _gain(group, optimizer, p) if is_sgd[n] else 0)
        for n, group in enumerate(settings)
        for p in group["params"]
    }
    owners, gains = zip(*(found[id(p)] for p in gradients.parameters), strict=True)
    # Ranks may hold different numbers of plain shards, so those give only their totals.
    by_part = not groups.shards
    parts = list(map(len, gradients.stacks.ranges)) if by_part and gradients.stacks else 1
    rates = as_tensor(rates, device)[upload(np.repeat(owners, parts), device)].nan_to_num(0)
    gain, moves = rates * upload(np.repeat(gains, parts).astype(float), device), rates > 0
    unit = STEP_UNIT * (1 if scale is None else scale.to(device).double())
    tables = [gradients.norms(EUCLIDEAN, by_part, scale=unit / gain)]
    for of_sgd in (True, False):
        weights = [
            plain(p) if p.grad is not None and not p.is_meta and is_sgd[n] == of_sgd else None
            for p, n in zip(gradients.parameters, owners, strict=True)
        ]
        tables.append(gradients.norms(EUCLIDEAN, by_part, of=weights, scale=1 / moves.double()))
    return [flags, *(torch.atleast_2d(as_tensor(x, device))[0] for x in tables)]


def as_preview(flags: Array, *norms: Array) -> Preview:
    return Preview(*jnp.unstack(flags == 1)).with_lengths(*norms)


def is_like_sgd(group: Mapping[str, Any]) -> bool:
    return group.keys() >= _SGD


def _rates(rates: list[Any], device: torch.device) -> Vector:
    """To read a rate that is a tensor would be to wait for its device."""
    if not any(isinstance(x, Tensor) for x in rates):
        return [float(x or 0) for x in rates]
    vectors = (x.detach().reshape(1) if isinstance(x, Tensor) else [x or 0] for x in rates)
    return torch.cat([as_tensor(x, device).double() for x in vectors])


def _gain(group: Mapping[str, Any], optimizer: Any, parameter: Tensor) -> float:
    """The share of this step's gradient that the rate multiplies."""
    momentum, dampening = group["momentum"], group["dampening"]
    # torch doesn't dampen the first gradient.
    if momentum and dampening and "momentum_buffer" in optimizer.state.get(parameter, ()):
        return 1 - dampening
    return 1 + momentum * group["nesterov"]
