"""The one path of every call: measure and combine the gathered gradients, decide, and apply.

The decision is the core's. This brings it the norms, in one crossing, and carries out its answer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.order import Order
from funclip._base.parts import Norms, OneGroup
from funclip._steps.combine import summarize
from funclip._steps.decide import Clipping, decide
from funclip._steps.limits import Factor, PreviewRule, TrustedRule
from funclip._steps.policy import Policy, State
from funclip._steps.preview import STEP_UNIT
from funclip._transforms.clipper import Recipe
from funclip.bridge._fused import Fused
from funclip.bridge._memory.crossing import Vector, ask, check_not_capturing, running_on
from funclip.bridge._memory.gradients import Gradients
from funclip.bridge._preview import as_preview
from funclip.bridge._report import nonfinite_error, skips_error, warn_of_bad_update

TORCH_EPS = 1e-6  # what torch adds to the norm before it divides


class Answer(NamedTuple):
    """The head of the vector that comes back. The factor follows it."""

    norm: Any
    sharded_norm: Any
    replicated_norm: Any
    limit: Any
    skipped: Any
    bad_limit: Any
    bad_update: Any


class Outcome(NamedTuple):
    norm: Tensor
    state: Any
    vector: Vector
    go_on: bool = True  # whether to call the optimizer
    error: Exception | None = None  # to raise once the state is kept

    @property
    def answer(self) -> Answer:
        return Answer(*self.vector[:_HEAD])

    @property
    def factor(self) -> Vector:
        return self.vector[_HEAD:]


_HEAD = len(Answer._fields)

# Applies a limit that is not on norms: (gradients, norms, outcome) -> the state after that.
Within = Callable[[Gradients, Vector, Outcome], State]


class Runner:
    """Runs a recipe on torch's gradients.

    Args:
        labels: the group of each part of every pipeline stage. Those of this stage are `mine`.
    """

    def __init__(
        self, recipe: Recipe, labels: Sequence[str | None] = (), mine: slice = slice(None)
    ) -> None:
        self.recipe, self.policy, self.mine = recipe, recipe.policy, mine
        self.groups = {g: [i for i, x in enumerate(labels) if x == g] for g in self.policy.groups}
        self.is_trusted = self.policy.is_trusted
        self.program = jax.jit(self._decide)

    def run(
        self,
        gradients: Gradients,
        state: State | None,
        *,
        limit: float = math.inf,
        by_leaf: bool = False,
        norms: Vector | None = None,
        error_if_nonfinite: bool = False,
        max_skips: int | None = None,
        names: Sequence[str] | None = None,
        weights: Mapping[str, Tensor] = {},
        scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        extra: Sequence[Vector] = (),
        optimizer: Fused | None = None,
        within: Within | None = None,
        foreach: bool | None = None,
    ) -> Outcome:
        """Clip in place. An error leaves the gradients as they were.

        Args:
            state: None for a step without a history, whose rule is given the `limit`.
            norms: to decide on, in place of a measurement.
            scale: with `found_inf`, what a GradScaler knows.
            extra: the loss, if the policy judges it; then the preview, if its rule asks.
            optimizer: the one whose step follows. Without it, nothing can act on a verdict.
        """
        device, policy = gradients.device, self.policy
        check_not_capturing(device)
        if norms is None:
            norms = gradients.norms(policy.order, by_leaf, scale=scale)
        given = (
            [[limit]] if state is None else [x for x in (found_inf, scale, *extra) if x is not None]
        )
        vector, state = ask(self.program, [norms, *given], state, device, gradients.wide)
        if isinstance(vector, list):
            norm = torch.scalar_tensor(vector[0], dtype=gradients.dtype, device=device)
        else:
            norm = vector[0].clone()
        outcome = Outcome(norm, state, vector)

        may_skip = policy.skip_rule is not None or found_inf is not None or not self.is_trusted
        must_read = isinstance(vector, list) or error_if_nonfinite or max_skips
        if may_skip and optimizer and not must_read:
            must_read = not optimizer.skip_if(outcome.answer.skipped, gradients)
        if must_read:
            seen = Answer(*(vector if isinstance(vector, list) else vector.tolist())[:_HEAD])
            if error_if_nonfinite and not math.isfinite(seen.norm):
                raise nonfinite_error(gradients, policy.order, names)
            if seen.bad_limit:
                raise ValueError("The schedule or rule gave a negative or NaN limit.")
            if seen.skipped:
                with running_on(device, gradients.wide):
                    judged = jax.device_get(state) if max_skips or seen.bad_update else None
                streak = int(judged.skip_state.skipped_streak) if judged else 0
                outcome = outcome._replace(go_on=False)
                if max_skips and streak >= max_skips:
                    error = skips_error(streak, judged, gradients, policy.order, names, weights)
                    outcome = outcome._replace(error=error)
                elif seen.bad_update and streak.bit_count() == 1:
                    warn_of_bad_update(streak, weights)

        factor = outcome.factor
        if within is not None:
            if scale is not None or self.groups:
                gradients.unscale_(factor)
            return outcome._replace(state=within(gradients, norms, outcome))
        folder = None if self.groups else optimizer  # it would scale what is set aside
        if outcome.go_on and not (folder and folder.fold(factor, gradients)):
            gradients.scale_(factor, foreach)
        return outcome

    def _decide(self, inputs: list[Array], state: State | None) -> tuple[list[Array], State | None]:
        table, *given = inputs
        extra: dict[str, Any] = {"limit": given.pop()[0]} if state is None else {}
        if isinstance(self.policy.rule, PreviewRule):
            given, preview = given[:-4], as_preview(*given[-4:])
            # The rule in a wrapper that version 0.2 pickled reads the second.
            extra |= {
                "preview": preview,
                "relative_step": preview.length / preview.room * STEP_UNIT,
            }
        extra |= {} if self.policy.loss_rule is None else {"value": given.pop()[0]}
        found_inf, scale = (*given, None, None)[:2]
        norms = as_norms(table, self.policy.order, self.groups)
        old = state or State(self.recipe.init_parts([], [], table.dtype))
        decision, new = decide(
            self.policy,
            norms,
            old._replace(loss_scale=None if scale is None else scale.reshape(())),
            extra,
            overflowed=None if found_inf is None else found_inf.any(),
            already_unscaled=True,
        )
        limit, (_, *verdict) = decision.clipping.limit.max(), decision
        head = Answer(norms.total, norms.sharded, norms.replicated, limit, *verdict)
        factor = [x[self.mine] if x.ndim else x for x in self._factor(decision.clipping)]
        vector = jnp.concatenate([x.astype(table.dtype).ravel() for x in (*head, *factor)])
        return [vector], state and new._replace(loss_scale=None)

    def _factor(self, clipping: Clipping) -> Factor:
        """For all parts, or for each."""
        if not self.groups:
            return clipping.factor
        rows = jnp.ones((2, max(1, sum(map(len, self.groups.values())))), clipping.limit.dtype)
        for label, parts in self.groups.items():
            if parts:
                theirs = jnp.stack(clipping.groups[label].factor).reshape(2, -1)
                rows = rows.at[:, np.array(parts)].set(theirs)
        return Factor(*rows)


def as_norms(table: Array, order: Order, groups: Mapping[str, Sequence[int]] = {}) -> Norms:
    """From what `Gradients.norms` gives."""
    if table.shape == (1,) and not groups:  # the usual call, where each of XLA's kernels counts
        norm = jnp.where(table < 0, 0, table)
        return Norms(norm[0], norm, jnp.zeros_like(norm[0]), norm[0])
    if table.ndim == 1:
        return summarize(table, np.zeros(len(table), bool), order, groups)
    return summarize(table[0], table[1] == 1, order, groups)


@lru_cache(maxsize=8)
def stateless_runner(order: Order) -> Runner:
    """For the drop-ins. The limit is an argument, so that a new one compiles nothing."""
    given = TrustedRule(lambda _: (), lambda norm, state, params, limit: (limit, state))
    return Runner(Recipe(Policy(OneGroup(), given, order, TORCH_EPS)))


def measure_only(gradients: Gradients, order: Order, error_if_nonfinite: bool = False) -> Tensor:
    def leave(gradients: Gradients, norms: Vector, outcome: Outcome) -> State:
        return outcome.state

    runner = stateless_runner(order)
    return runner.run(gradients, None, error_if_nonfinite=error_if_nonfinite, within=leave).norm
