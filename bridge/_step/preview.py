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
from funclip.bridge._grads.gradients import Gradients, plain
from funclip.bridge._ranks.collectives import all_gather
from funclip.bridge._ranks.groups import Groups
from funclip.bridge._xla.calls import Vector
from funclip.bridge._xla.routes import upload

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
) -> dict[str, Vector]:
    """What `rule_arguments` needs: the kind, the rates, and for SGD three norms for each part."""
    device, settings = gradients.norms_device, optimizer.param_groups
    is_sgd = [is_like_sgd(group) for group in settings]
    normalizes = all(any(group.keys() >= keys for keys in _NORMALIZING) for group in settings)
    kind: Any = np.array([normalizes and not any(is_sgd), all(is_sgd)], float)
    rates: Any = _rates([group.get("lr") for group in settings], device)
    least_rate = rates.min()  # NaN if any is
    if groups.pipeline is not None:  # the stages may have different optimizers
        kind = all_gather(upload(kind, device), groups.pipeline).amin(0)
        least_rate = all_gather(upload(least_rate, device), groups.pipeline).amin()
    if not (with_lengths and (any(is_sgd) or groups.pipeline is not None)):
        return {"kind": kind, "least_rate": least_rate}

    found = {
        id(p): (n, _gain(group, optimizer, p) if is_sgd[n] else 0)
        for n, group in enumerate(settings)
        for p in group["params"]
    }
    owners, gains = zip(*(found[id(p)] for p in gradients.parameters), strict=True)
    # Ranks may hold different numbers of plain shards, so those give only their totals.
    by_part = not groups.shards
    parts = list(map(len, gradients.stacks.ranges)) if by_part and gradients.stacks else 1
    rates = upload(rates, device)[upload(np.repeat(owners, parts), device)].nan_to_num(0)
    gain, moves = rates * upload(np.repeat(gains, parts).astype(float), device), rates > 0
    unit = STEP_UNIT * (1 if scale is None else scale.to(device).double())
    tables = [gradients.norms(EUCLIDEAN, by_part, scale=unit / gain)]
    for of_sgd in (True, False):
        weights = [
            plain(p) if p.grad is not None and not p.is_meta and is_sgd[n] == of_sgd else None
            for p, n in zip(gradients.parameters, owners, strict=True)
        ]
        tables.append(gradients.norms(EUCLIDEAN, by_part, of=weights, scale=1 / moves.double()))
    return {"kind": kind, "least_rate": least_rate, "lengths": torch.stack([x[0] for x in tables])}


def rule_arguments(given: Mapping[str, Array]) -> dict[str, Any]:
    if "kind" not in given:
        return {}
    normalizes, proportional = jnp.unstack(given["kind"] == 1)
    preview = Preview(normalizes, proportional, ~jnp.isnan(given["least_rate"]))
    preview = preview.with_lengths(*given["lengths"]) if "lengths" in given else preview
    # The rule in a wrapper that version 0.2 pickled reads the second.
    relative_step = jnp.divide(preview.length, preview.room) * STEP_UNIT
    return {"preview": preview, "relative_step": relative_step}


def is_like_sgd(group: Mapping[str, Any]) -> bool:
    return group.keys() >= _SGD


def _rates(rates: list[Any], device: torch.device) -> Vector:
    """To read a rate that is a tensor would be to wait for its device."""
    if not any(isinstance(x, Tensor) for x in rates):
        return np.array([x or 0 for x in rates], float)
    vectors = (x.detach() if isinstance(x, Tensor) else np.array(x or 0) for x in rates)
    return torch.cat([upload(x, device).double().reshape(1) for x in vectors])


def _gain(group: Mapping[str, Any], optimizer: Any, parameter: Tensor) -> float:
    """The share of this step's gradient that the rate multiplies."""
    momentum, dampening = group["momentum"], group["dampening"]
    # torch doesn't dampen the first gradient.
    if momentum and dampening and "momentum_buffer" in optimizer.state.get(parameter, ()):
        return 1 - dampening
    return 1 + momentum * group["nesterov"]
