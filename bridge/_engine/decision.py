"""Step 3, decide. The decision is the core's: this brings it the norms, and reads its answer."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.order import Order
from funclip._base.parts import Norms
from funclip._observe.metrics import skip_metrics
from funclip._steps.combine import summarize
from funclip._steps.decide import Clipping, decide
from funclip._steps.limits import Factor
from funclip._steps.policy import Policy, State
from funclip.bridge._grads.devices import Vector
from funclip.bridge._grads.dlpack import call_xla
from funclip.bridge._grads.gradients import Gradients, PartNorms

GroupParts = tuple[tuple[str, tuple[int, ...]], ...]  # each label, and the parts that have it


class Inputs(NamedTuple):
    """All that crosses to XLA."""

    norms: PartNorms  # without the loss scale
    loss: Tensor | None = None
    loss_scale: Tensor | None = None  # if it is still in the gradients
    found_inf: Tensor | None = None  # by a loss scaler
    aside_norms: Tensor | None = None  # of the gradients that are set aside


class Verdict(NamedTuple):
    """What the host may need to know of a step. The flags are 0 or 1."""

    grad_norm: float
    sharded_grad_norm: float
    replicated_grad_norm: float
    clip_scale: float
    clip_threshold: float
    skipped: float
    skipped_for_loss: float
    bad_limit: float


class Answer(NamedTuple):
    """All that comes back. What an accelerator has computed stays there, until it is `read`."""

    verdict: Vector  # the fields of a Verdict
    limits: Vector  # the clipper's, and then each group's
    factor: Factor[Vector]  # unscales and clips: one for all parts, or one for each

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.verdict, np.ndarray)

    def read(self) -> Verdict:
        """Unless the answer `is_on_host`, this waits for the device."""
        return Verdict(*self.verdict.tolist())

    def unread(self, field: str) -> Tensor:
        return torch.as_tensor(self.verdict)[Verdict._fields.index(field)].clone()

    def norm(self, gradients: Gradients) -> Tensor:
        if not self.is_on_host:
            return self.unread("grad_norm")
        device = gradients.norms_device if gradients.float64 else gradients.device
        return torch.scalar_tensor(self.read().grad_norm, dtype=gradients.dtype, device=device)


class Decider:
    """The core's `decide`, compiled for one policy.

    Args:
        own_parts: in a pipeline, those of this stage. The norms are of all stages' parts.
    """

    def __init__(
        self, policy: Policy, groups: GroupParts = (), own_parts: range | None = None
    ) -> None:
        self._policy, self._groups, self._own_parts = policy, dict(groups), own_parts
        self._program = jax.jit(self._decide)

    def __call__(
        self, inputs: Inputs, state: State, device: torch.device, float64: bool
    ) -> tuple[Answer, State]:
        vector, state = call_xla(self._program, inputs, state, device, float64)
        limits_start = len(Verdict._fields)
        factor_start = limits_start + 1 + len(self._groups)
        value, shift = vector[factor_start:].reshape(2, -1)
        limits = vector[limits_start:factor_start]
        return Answer(vector[:limits_start], limits, Factor(value, shift)), state

    def _decide(self, inputs: Any, state: State) -> tuple[Array, State]:
        """The answer is one vector, since each array that crosses takes as long as the rest."""
        norms = as_norms(inputs.norms, self._policy.order, self._groups)
        if inputs.aside_norms is not None:
            norms = norms.with_aside(jnp.isfinite(inputs.aside_norms).all())
        dtype = norms.total.dtype
        decision, new = decide(
            self._policy,
            norms,
            state._replace(loss_scale=inputs.loss_scale),
            {} if inputs.loss is None else {"value": inputs.loss},
            overflowed=None if inputs.found_inf is None else inputs.found_inf.any(),
            already_unscaled=True,
        )
        verdict = {
            "grad_norm": norms.total,
            "sharded_grad_norm": norms.sharded,
            "replicated_grad_norm": norms.replicated,
            "clip_scale": new.clip_state.clip_scale,
            "clip_threshold": new.clip_state.clip_threshold,
            "skipped": decision.skipped,
            "skipped_for_loss": 0 if new.loss_state is None else skip_metrics(new)["skipped_loss"],
            "bad_limit": decision.bad_limit,
        }
        clipping = decision.clipping
        limits = [x.limit.max() for x in (clipping, *clipping.groups.values())]
        fields = *map(verdict.get, Verdict._fields), *limits, *self._factor(clipping)
        answer = jnp.concatenate([jnp.asarray(x, dtype).ravel() for x in fields])
        return answer, new._replace(loss_scale=None)

    def _factor(self, clipping: Clipping) -> Factor[Array]:
        factor = clipping.factor
        if self._groups:
            count = sum(map(len, self._groups.values()))
            rows = jnp.ones((2, max(1, count)), clipping.limit.dtype)
            for label, parts in self._groups.items():
                of_group = jnp.stack(clipping.groups[label].factor).reshape(2, -1)
                rows = rows.at[:, np.array(parts)].set(of_group) if parts else rows
            factor = Factor(*rows)
        if self._own_parts is None or factor.value.ndim == 0:
            return factor
        return Factor(*(x[self._own_parts.start : self._own_parts.stop] for x in factor))


_shared_decider = lru_cache(maxsize=32)(Decider)


def decider_for(policy: Policy, groups: GroupParts, own_parts: range | None) -> Decider:
    """Equal policies share one, and so compile once.

    Not if a rule is the user's: it may read a variable that has changed since the last time.
    """
    make = _shared_decider if policy.has_only_our_rules else Decider
    return make(policy, groups, own_parts)


def as_norms(parts: Any, order: Order, groups: Mapping[str, Sequence[int]] = {}) -> Norms:
    """From a `PartNorms` that has crossed to XLA, as floats."""
    values, is_sharded = parts
    if is_sharded is not None:
        return summarize(values, is_sharded == 1, order, groups)
    if len(values) > 1 or groups:
        return summarize(values, np.zeros(len(values), bool), order, groups)
    norm = jnp.where(values < 0, 0, values)  # the usual call, where each of XLA's kernels counts
    return Norms(norm[0], norm, sharded=jnp.zeros_like(norm[0]), replicated=norm[0])
