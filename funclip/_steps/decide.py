"""Step 3, decide: norms and state in; factors, a verdict and new state out.

`decide` is the whole policy of a step. The clippers, `guard` and the bridge all call it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from funclip._base.order import Order
from funclip._base.parts import GroupPerPart, Norms
from funclip._base.states import ClipState, GroupStates, SkipState, groups_of
from funclip._steps.limits import Factor, clip_factor, next_limit, select
from funclip._steps.policy import Policy, State
from funclip._steps.scaling import next_scale


class Clipping(NamedTuple):
    """What to do to the gradients. With `groups`, each of them says it for its own leaves."""

    factor: Factor  # for all parts or for each; it unscales, and meets a limit on the norm
    limit: Array
    fired: Array
    groups: Mapping[str, "Clipping"]


class Decision(NamedTuple):
    clipping: Clipping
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
        extra: the extra arguments of `update`, for the rules. The loss is "value".
        overflowed: under torch's loss scaler, whether that found an overflow on any rank.
        already_unscaled: the norms are, though the gradients are not. Ranks whose scales differ
            must unscale before they can combine.
    """
    old, skips = state.clip_state, state.skip_state
    unscale = None if state.loss_scale is None else 1 / state.loss_scale.astype(norms.total.dtype)
    if unscale is not None and not already_unscaled:
        norms = norms.rescale(policy.order, unscale)
    clipping, clip_state = _limit(policy, norms, old, extra, unscale)
    finite = jnp.isfinite(norms.total)
    bad_limit = jnp.isnan(clip_state.clip_threshold) & finite
    skipped = jnp.zeros((), bool)
    if skips is not None:
        skipped = bad_limit
        if overflowed is not None:  # a scaler skips what is not finite, with a skip rule or without
            skipped |= overflowed | ~finite
        skipped, state = _judge(policy, norms.total, skipped, state, skips, extra)
        clip_state = forget_if(skipped, clip_state, old)
    if policy.scaling is not None:
        scale, streak = next_scale(policy.scaling, state.loss_scale, state.finite_streak, finite)
        state = state._replace(loss_scale=scale, finite_streak=streak)
    return Decision(clipping, skipped, bad_limit), state._replace(clip_state=clip_state)


def forget_if(skipped: Array, new: ClipState, old: ClipState) -> ClipState:
    """A skipped step is reported, but moves no history and doesn't count as clipped."""
    if groups := groups_of(new):
        before = groups_of(old)
        history = GroupStates({k: forget_if(skipped, x, before[k]) for k, x in groups.items()})
    else:
        history = select(~skipped, new.rule_state, old.rule_state)
    count = jnp.where(skipped, old.clip_count, new.clip_count)
    return new._replace(rule_state=history, clip_count=count)


def record(state: State, clipped_norm: Array, fired: Array) -> State:
    """Note what clipping did. For limits on values and units, the caller finds that out."""
    old = state.clip_state
    skipped = 0 if state.skip_state is None else state.skip_state.skipped
    fields = _outcome(old.grad_norm, clipped_norm, fired, skipped, old.clip_count)
    return state._replace(clip_state=old._replace(**fields))


@partial(jax.jit, inline=True)
def _outcome(norm: Array, clipped: Array, fired: Array, skipped: Any, count: Array) -> Any:
    after = jnp.where(fired, clipped.astype(norm.dtype), norm)
    return {
        "clipped_grad_norm": after,
        "clip_scale": jnp.where(fired & (norm != 0), after / jnp.where(norm == 0, 1, norm), 1),
        "clip_count": _count(fired & jnp.isfinite(norm) & (skipped == 0), count),
    }


def record_groups(order: Order, state: State, groups: dict[str, ClipState], fired: Array) -> State:
    """Note what clipping did to the whole, from what it did to each group."""
    total, members = state.clip_state.grad_norm, groups.values()
    before = Norms(total, jnp.stack([x.grad_norm for x in members]), total, total)
    after = GroupPerPart().total(order, jnp.stack([x.clipped_grad_norm for x in members]), before)
    whole = state.clip_state._replace(rule_state=GroupStates(groups))
    return record(state._replace(clip_state=whole), after, fired)


def _limit(
    policy: Policy, norms: Norms, old: ClipState, extra: Mapping[str, Any], unscale: Array | None
) -> tuple[Clipping, ClipState]:
    """The factors, and the state as it will be if the step is taken."""
    order, bounded = policy.order, policy.grouping.group_norms(norms)
    factor, fired, groups, states = Factor(*jnp.ones(2, bounded.dtype)), jnp.array(False), {}, {}
    for label, group_policy in policy.groups.items():
        groups[label], states[label] = _limit(
            group_policy, norms.groups[label], groups_of(old)[label], extra, unscale
        )
        fired |= groups[label].fired
    if groups:
        limit, history = jnp.stack([x.clip_threshold for x in states.values()]), GroupStates(states)
    else:
        limit, history = next_limit(policy.rule, bounded, old.rule_state, extra)
    state = State(_report(old, norms, limit)._replace(rule_state=history))
    # A bad limit gives zeros, and no NaN, to a caller who can't skip or doesn't read the verdict.
    is_bad = jnp.isnan(state.clip_state.clip_threshold) & jnp.isfinite(norms.total)
    limit = jnp.where(is_bad, 0, limit)

    if policy.bounds_norm and groups:
        state = record_groups(order, state, states, fired)
    elif policy.bounds_norm:
        factor = clip_factor(bounded + jnp.asarray(policy.eps, bounded.dtype), limit)
        clipped = order.rescale(order.rescale(bounded, factor.value), factor.shift)
        fired = ~factor.is_one.all()
        state = record(state, policy.grouping.total(order, clipped, norms), fired)
    if unscale is not None:
        factor = factor._replace(shift=factor.shift * unscale)
    return Clipping(factor, limit, fired, groups), state.clip_state


def _judge(
    policy: Policy,
    norm: Array,
    skipped: Array,
    state: State,
    skips: SkipState,
    extra: Mapping[str, Any],
) -> tuple[Array, State]:
    history = skips.skip_rule_state
    if policy.skip_rule is not None:
        limit, history = next_limit(policy.skip_rule, norm, history, extra)
        skipped |= ~(jnp.isfinite(norm) & (norm <= limit))
        state = state._replace(skip_threshold=_noted(state.skip_threshold, limit))
    if policy.loss_rule is not None and (old := state.loss_state) is not None:
        loss = extra["value"].astype(old.judged_loss.dtype)
        limit, losses = next_limit(policy.loss_rule, loss, old.loss_rule_state, extra, signed=True)
        skipped |= ~(jnp.isfinite(loss) & (loss <= limit))
        judged = old._replace(judged_loss=loss, loss_threshold=limit, loss_rule_state=losses)
        state = state._replace(loss_state=judged)
    skips = SkipState(
        skipped=skipped.astype(jnp.int32),
        skipped_total=_count(skipped, skips.skipped_total),
        skipped_streak=jnp.where(skipped, optax.safe_increment(skips.skipped_streak), 0),
        skip_rule_state=history,
    )
    return skipped, state._replace(skip_state=skips)


def _report(state: ClipState, norms: Norms, limit: Array) -> ClipState:
    largest = jnp.where(jnp.isnan(limit).any(), jnp.nan, limit.max())  # a large max drops NaN
    return state._replace(
        grad_norm=_noted(state.grad_norm, norms.total),
        clip_threshold=_noted(state.clip_threshold, largest),
        step_count=optax.safe_increment(state.step_count),
        sharded_grad_norm=_noted(state.sharded_grad_norm, norms.sharded),
        replicated_grad_norm=_noted(state.replicated_grad_norm, norms.replicated),
        leaf_grad_norms=_noted(state.leaf_grad_norms, norms.parts),
    )


def _noted(old: Any, new: Array) -> Any:
    """Widened to the state's dtype if that is wider, so that `scan` can carry it."""
    if old is None:
        return None
    return new.astype(old.dtype) if old.dtype.itemsize > new.dtype.itemsize else new


@partial(jax.jit, inline=True)
def _count(happened: Array, count: Array) -> Array:
    return jnp.where(happened, optax.safe_increment(count), count)
