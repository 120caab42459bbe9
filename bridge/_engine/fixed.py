"""Under a fixed limit a step's answer needs no state, and so no call of XLA."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from funclip._base.order import ABSENT, Order
from funclip._base.parts import OneGroup
from funclip._steps.limits import Factor, clip_factor_in, constant_of
from funclip._steps.policy import Policy
from funclip.bridge._engine.decision import Answer, Inputs
from funclip.bridge._engine.options import TORCH_EPS
from funclip.bridge._grads.devices import can_decide_in_torch, upload
from funclip.bridge._grads.dlpack import on_host
from funclip.bridge._grads.gradients import Gradients


class FixedLimit(NamedTuple):
    """On the global norm. A step that isn't finite is skipped if it `skips`, or under a scaler."""

    limit: float
    order: Order
    eps: float = TORCH_EPS
    skips: bool = False

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        """None if the policy does more than that."""
        limit = constant_of(policy.rule)
        skips = policy.skip_rule is not None
        skips_spikes = skips and constant_of(policy.skip_rule) != math.inf
        is_global = isinstance(policy.grouping, OneGroup) and not policy.groups
        is_plain_clip = is_global and policy.bounds_norm
        if limit is None or not is_plain_clip or skips_spikes or policy.loss_rule is not None:
            return None
        return cls(float(limit), policy.order, np.asarray(policy.eps).item(), skips)

    @np.errstate(all="ignore")
    def answer(self, inputs: Inputs, gradients: Gradients) -> Answer:
        """That of `decide`. An accelerator with float64 computes it, and nothing waits."""
        order = self.order
        xp: Any = torch if can_decide_in_torch(gradients.device) else np

        def vector(tensor: Tensor) -> Any:
            if xp is np:
                return on_host(tensor, gradients.float64).reshape(-1)
            return upload(tensor, gradients.device).to(gradients.dtype).reshape(-1)

        def total(parts: Any) -> Any:
            whole = parts if len(parts) == 1 else order.combine(parts[:, None], 0, xp)
            return xp.where(whole < 0, 0, whole)

        parts = vector(inputs.norms.values)
        norm = total(parts)
        zero = xp.zeros_like(norm)
        sharded = zero
        replicated = norm
        if inputs.norms.is_sharded is not None:
            is_sharded = vector(inputs.norms.is_sharded) == 1
            sharded = total(xp.where(is_sharded, parts, ABSENT))
            replicated = total(xp.where(is_sharded, ABSENT, parts))

        limit = zero + self.limit
        value, shift = factor = clip_factor_in(xp, norm + self.eps, limit)
        clipped = order.rescale(order.rescale(norm, value), shift)
        scale = xp.where(factor.is_one | (norm == 0), 1, clipped / norm)
        if inputs.loss_scale is not None:
            shift = shift * (1 / vector(inputs.loss_scale))

        skipped = zero
        if self.skips or inputs.found_inf is not None:
            skipped = xp.where(xp.isfinite(norm), zero, 1)
        if inputs.found_inf is not None:
            skipped = xp.where(vector(inputs.found_inf) == 0, skipped, 1)
        verdict = xp.concatenate([norm, sharded, replicated, scale, limit, skipped, zero, zero])
        return Answer(verdict, limit, Factor(value, shift))


def total_norm(gradients: Gradients, order: Order) -> Tensor:
    if gradients.shape_only is not None:
        return gradients.shape_only
    answer = FixedLimit(math.inf, order).answer(Inputs(gradients.norms(order)), gradients)
    return answer.norm(gradients)
