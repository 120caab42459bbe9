"""Step 3, decide: norms and state in; factors, a verdict and new state out.

`decide` is the whole policy of a step. The clippers, `guard` and the bridge all call it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from funclip._base.checks import check_non_negative
from funclip._base.order import Order
from funclip._base.parts import Grouping, Norms
from funclip._base.states import ClipState, SkipState
from funclip._steps.limits import Factor, Rule, clip_factor, next_limit, select
from funclip._steps.scaling import LossScale, next_scale


@dataclass(frozen=True, eq=False)
class Policy:
    """The settings of a decision.

    Attributes:
        bounds_norm: whether the limit is on the groups' norms. If it is on values or units, the
            caller applies it, and tells `record` what came of that.
        skip_rule: with one, a step is skipped if its norm is non-finite or above that limit.
        scaling: how the loss scale moves, if it is ours to move.
    """

    grouping: Grouping
    rule: Rule
    order: Order
    eps: ArrayLike = 0.0
    bounds_norm: bool = True
    skip_rule: Rule | None = None
    scaling: LossScale | None = None

    def __post_init__(self) -> None:
        check_non_negative("eps", self.eps)

    def init_skips(self, norm: Array) -> SkipState:
        rule_state = self.skip_rule.init(jnp.zeros_like(norm)) if self.skip_rule else ()
        skipped, total, streak = (jnp.zeros((), jnp.int32) for _ in range(3))
        return SkipState(skipped, total, streak, rule_state)


class State(NamedTuple):
    """What a decision reads and moves. A caller that can't skip, or doesn't scale, gives None."""

    clip_state: ClipState
    skip_state: SkipState | None = None
    loss_scale: Array | None = None
    finite_streak: Array | None = None


class Decision(NamedTuple):
    factor: Factor  # for all parts or for each; it unscales, and meets a limit on the norm
    limit: Array
    skipped: Array
    bad_limit: Array  # a schedule or rule gave a negative or NaN limit for a finite norm


def decide(
    policy: Policy,
    norms: Norms,
    state: State,
    extra: Mapping[str, Any],
    *,
    overflowed: Array | None = None,
    already_unscaled: bool = False,
) -> tuple[Decision, State]:
    """Unscale, find the limits and factors, judge the step, and move the histories and the scale.

    Args:
        extra: the extra arguments of `update`, for the rules.
        overflowed: the finding of a loss scaler that isn't ours.
        already_unscaled: the norms are, though the gradients are not. Ranks whose scales differ
            must unscale before they can combine.
    """
    order, grouping, old = policy.order, policy.grouping, state.clip_state
    unscale = None if state.loss_scale is None else 1 / state.loss_scale.astype(norms.total.dtype)
    if unscale is not None and not already_unscaled:
        norms = norms.rescale(order, unscale)
    bounded, finite = grouping.group_norms(norms), jnp.isfinite(norms.total)
    limit, rule_state = next_limit(policy.rule, bounded, old.rule_state, **extra)
    clip_state = _report(old, norms, limit)

    bad_limit, skipped = jnp.isnan(clip_state.clip_threshold) & finite, jnp.zeros((), bool)
    if state.skip_state is not None:
        skipped, skip_state = _judge(policy, norms, bad_limit, overflowed, state.skip_state, extra)
        state = state._replace(skip_state=skip_state)
        rule_state = select(~skipped, rule_state, old.rule_state)
        limit = jnp.where(bad_limit, 0, limit)  # no NaN for a caller who doesn't read the verdict
    state = state._replace(clip_state=clip_state._replace(rule_state=rule_state))

    factor = Factor(*jnp.ones(2, bounded.dtype))
    if policy.bounds_norm:
        factor = clip_factor(bounded + jnp.asarray(policy.eps, bounded.dtype), limit)
        clipped = order.rescale(order.rescale(bounded, factor.value), factor.shift)
        state = record(state, grouping.total(order, clipped, norms), ~factor.is_one.all())
        factor = Factor(*map(grouping.for_parts, factor))
    if unscale is not None:
        factor = factor._replace(shift=factor.shift * unscale)
    if policy.scaling is not None:
        scale, streak = next_scale(policy.scaling, state.loss_scale, state.finite_streak, finite)
        state = state._replace(loss_scale=scale, finite_streak=streak)
    return Decision(factor, limit, skipped, bad_limit), state


def record(state: State, clipped_norm: Array, fired: Array) -> State:
    """Note what clipping did. A skipped step is reported, but doesn't count as clipped."""
    old = state.clip_state
    norm = old.grad_norm
    after = jnp.where(fired, clipped_norm.astype(norm.dtype), norm)
    counts = fired & jnp.isfinite(norm)
    if state.skip_state is not None:
        counts &= state.skip_state.skipped == 0
    new = old._replace(
        clipped_grad_norm=after,
        clip_scale=jnp.where(fired & (norm != 0), after / jnp.where(norm == 0, 1, norm), 1),
        clip_count=_count(counts, old.clip_count),
    )
    return state._replace(clip_state=new)


def _judge(
    policy: Policy,
    norms: Norms,
    bad_limit: Array,
    overflowed: Array | None,
    state: SkipState,
    extra: Mapping[str, Any],
) -> tuple[Array, SkipState]:
    skipped, nonfinite, rule_state = bad_limit, ~jnp.isfinite(norms.total), state.skip_rule_state
    if overflowed is not None:
        skipped |= overflowed | nonfinite
    if policy.skip_rule is not None:
        limit, rule_state = next_limit(policy.skip_rule, norms.total, rule_state, **extra)
        skipped |= nonfinite | ~(norms.total <= limit)
    return skipped, SkipState(
        skipped=skipped.astype(jnp.int32),
        skipped_total=_count(skipped, state.skipped_total),
        skipped_streak=jnp.where(skipped, optax.safe_increment(state.skipped_streak), 0),
        skip_rule_state=rule_state,
    )


def _report(state: ClipState, norms: Norms, limit: Array) -> ClipState:
    for ids in jax.tree.leaves(state.leaf_ids):
        if ids.shape != norms.parts.shape:
            raise ValueError(
                f"The gradients have {norms.parts.size} leaves, but the state was made for "
                f"{ids.size}. Call init on a tree like theirs."
            )

    def noted(old: Any, new: Array) -> Any:
        """Widened to the state's dtype if that is wider, so that `scan` can carry it."""
        if old is None:
            return None
        return new.astype(old.dtype) if old.dtype.itemsize > new.dtype.itemsize else new

    largest = jnp.where(jnp.isnan(limit).any(), jnp.nan, limit.max())  # a large max drops NaN
    return state._replace(
        grad_norm=noted(state.grad_norm, norms.total),
        clip_threshold=noted(state.clip_threshold, largest),
        step_count=optax.safe_increment(state.step_count),
        sharded_grad_norm=noted(state.sharded_grad_norm, norms.sharded),
        replicated_grad_norm=noted(state.replicated_grad_norm, norms.replicated),
        leaf_grad_norms=noted(state.leaf_grad_norms, norms.parts),
    )


def _count(happened: Array, count: Array) -> Array:
    return jnp.where(happened, optax.safe_increment(count), count)
