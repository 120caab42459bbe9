"""The settings of a decision, and the state that it moves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funclip._base.checks import check_non_negative
from funclip._base.order import Order
from funclip._base.parts import Grouping
from funclip._base.states import ClipState, LossState, SkipState
from funclip._steps.limits import Limit, MutableRule, ReportedRule, Rule, TrustedRule, as_rule
from funclip._steps.scaling import LossScale


class State(NamedTuple):
    """What a decision reads and moves. A caller gives None for what it doesn't do."""

    clip_state: ClipState
    skip_state: SkipState | None = None
    loss_scale: Array | None = None
    finite_streak: Array | None = None
    skip_threshold: Array | None = None
    loss_state: LossState | None = None


@dataclass(frozen=True)
class Policy:
    """The settings of a decision.

    Attributes:
        bounds_norm: whether the limit is on norms. If it is on values or units, the caller applies
            it, and tells `record` what came of that.
        groups: with these, each sets the limit of its own leaves, in place of `rule`.
        skip_rule: with one, a step is skipped if its norm is non-finite or above that limit.
        loss_rule: the same for the loss.
        scaling: how the loss scale moves, if it is ours to move.
    """

    grouping: Grouping
    rule: Rule
    order: Order
    eps: ArrayLike = field(default=0.0, hash=False)
    bounds_norm: bool = True
    groups: Mapping[str, "Policy"] = field(default_factory=dict, hash=False)
    skip_rule: Rule | None = None
    loss_rule: Rule | None = None
    scaling: LossScale | None = None

    def __post_init__(self) -> None:
        check_non_negative("eps", self.eps)

    @property
    def is_trusted(self) -> bool:
        """Whether no limit can come out negative or NaN."""
        return all(isinstance(x.rule, TrustedRule) for x in (self, *self.groups.values()))

    @property
    def has_only_our_rules(self) -> bool:
        rules = self.skip_rule, self.loss_rule
        return self.is_trusted and all(isinstance(x, TrustedRule | None) for x in rules)

    def check_limits_unchanged(self) -> None:
        for rule in (self.rule, self.skip_rule, self.loss_rule):
            if isinstance(rule, MutableRule):
                rule.check_unchanged()
        for group in self.groups.values():
            group.check_limits_unchanged()

    def init_judging(self, clip_state: ClipState, detailed: bool = False) -> State:
        """The state of a caller that can skip. A `detailed` one keeps the skip limit."""

        def zero() -> Array:  # a new buffer each time, so that all can be donated
            return jnp.zeros_like(clip_state.grad_norm)

        skipped, total, streak = (jnp.zeros((), jnp.int32) for _ in range(3))
        history = self.skip_rule.init(zero()) if self.skip_rule else ()
        state = State(clip_state, SkipState(skipped, total, streak, history))
        if self.loss_rule is not None:
            losses = LossState(zero(), zero(), self.loss_rule.init(zero()), zero())
            state = state._replace(loss_state=losses)
        detailed |= self.loss_rule is not None or isinstance(self.skip_rule, ReportedRule)
        return state._replace(skip_threshold=zero()) if detailed else state


def skip_rules(above: Limit | None, loss_above: Limit | None) -> tuple[Rule, Rule | None]:
    """A policy's `skip_rule` and `loss_rule`. With no limit, it skips what is not finite."""
    losses = None if loss_above is None else as_rule("skip_loss_above", loss_above, signed=True)
    return as_rule("skip_above", jnp.inf if above is None else above), losses
