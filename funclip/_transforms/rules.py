"""The adaptive limits, as rules from norms to limits.

None learns from a norm of zero. It says nothing of a gradient's size, and would drag the limit to a
zero from which nothing grows.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.states import AdaGCState, NormWindow, ZClipState
from funclip._steps.combine import local_norm
from funclip._steps.limits import Rule, StepRule, TrustedRule, clip_factor, rule, select


def percentile_rule(percentile: ArrayLike, window: int) -> Rule:
    def step(norm: Array, state: NormWindow) -> tuple[Array, NormWindow]:
        state = select((norm > 0) & jnp.isfinite(norm), state.push(norm, window), state)
        norms = jnp.where(state.is_filled, state.recent_norms, jnp.inf)
        # Positive floats are in the order of their bits, which XLA sorts several times as fast.
        bits = lax.stop_gradient(norms).view(f"int{8 * norms.itemsize}")
        ordered = jnp.sort(bits, stable=False)
        last = jnp.maximum(state.filled - 1, 0)
        position = last.astype(norm.dtype) * jnp.asarray(percentile, norm.dtype) / 100
        below = jnp.minimum(position.astype(jnp.int32), last)
        ranks = below, jnp.minimum(below + 1, last)
        low, high = (norms[jnp.argmax(bits == ordered[rank])] for rank in ranks)
        limit = low + (position - below.astype(norm.dtype)) * (high - low)
        return jnp.where(state.filled > 0, limit, jnp.inf), state

    return rule(lambda like: NormWindow.empty(window, like), step)


def stabilizing_rule(max_step: ArrayLike | None) -> Rule:
    """The constants were chosen on half of the study's tasks: see docs/choosing.md."""
    median, headroom, first_share, slow_steps = percentile_rule(50, 32), 1.5, 0.01, 20

    def update(
        norm: Array, state: NormWindow, params: None = None, **extra: Array
    ) -> tuple[Array, NormWindow]:
        usual, moved = median.update(norm, state)
        to_go = 1 - state.filled.astype(norm.dtype) / slow_steps
        limit = headroom * jnp.where(
            to_go > 0, jnp.minimum(norm, usual) * first_share**to_go, usual
        )
        if max_step is not None:
            step = extra["relative_step"].astype(norm.dtype)
            bound = jnp.minimum(limit, norm * (max_step / jnp.where(step > 0, step, 1)))
            # If the trial overflowed, a NaN limit skips the step. Zero would stall the run unseen.
            limit = jnp.where(step == 0, limit, jnp.where(jnp.isfinite(step), bound, jnp.nan))
        return limit, moved

    return (TrustedRule if max_step is None else StepRule)(median.init, update)


_PATIENCE = 25  # spikes in a row that show the statistics to be stale


def z_score_rule(
    decay: ArrayLike, z_threshold: ArrayLike, eps: ArrayLike, warmup: ArrayLike, cap: ArrayLike
) -> Rule:
    def init(like: Array) -> ZClipState:
        return ZClipState(*(jnp.zeros((), d) for d in (like.dtype, like.dtype, "int32", "int32")))

    def step(norm: Array, state: ZClipState) -> tuple[Array, ZClipState]:
        a, z0, tiny, top = (jnp.asarray(x, norm.dtype) for x in (decay, z_threshold, eps, cap))
        mean, deviation, count, streak = state
        gap, warming = norm - mean, count < warmup

        seen = count.astype(norm.dtype)  # Welford's running mean and population variance
        spread = jnp.hypot(deviation, gap / jnp.sqrt(seen + 1)) * jnp.sqrt(seen / (seen + 1))
        warmed = ZClipState(mean + gap / (seen + 1), spread, count + 1, streak)

        spike = gap > z0 * (deviation + tiny)
        inverse_z = (deviation + tiny) / jnp.where(spike, gap, 1)
        target = jnp.where(spike, mean + z0**2 * deviation * inverse_z, norm)
        new_mean = mean + (1 - a) * (target - mean)
        spread = jnp.hypot(jnp.sqrt(a) * deviation, jnp.sqrt(1 - a) * (target - new_mean))
        # A norm equal to the mean shows nothing about the spread, so it ends no streak.
        streak = jnp.where(spike, streak + 1, jnp.where(jnp.abs(gap) > 1e-6 * mean, 0, streak))
        moved = select(streak < _PATIENCE, ZClipState(new_mean, spread, count, streak), init(norm))

        limit = jnp.where(warming, top, jnp.minimum(target, top))
        return limit, select(norm > 0, select(warming, warmed, moved), state)

    return rule(init, step)


def leaf_average_rule(
    ratio: ArrayLike, decay: ArrayLike, warmup: ArrayLike, max_norm: ArrayLike
) -> Rule:
    def step(norms: Array, state: AdaGCState) -> tuple[Array, AdaGCState]:
        r, b, top = (jnp.asarray(x, norms.dtype) for x in (ratio, decay, max_norm))
        reference, counts = state
        warming = counts < warmup
        factor = clip_factor(local_norm([norms]), top)
        limits = jnp.where(warming, norms * factor.value * factor.shift, r * reference)
        clipped = jnp.minimum(norms, limits)
        least = jnp.where(counts == 0, clipped, jnp.minimum(reference, clipped))
        reference = jnp.where(warming, least, reference + (1 - b) * (clipped - reference))
        moved = AdaGCState(reference, counts + warming.astype(counts.dtype))
        return limits, select(clipped > 0, moved, state)

    return rule(lambda like: AdaGCState(jnp.zeros_like(like), jnp.zeros_like(like, "int32")), step)
