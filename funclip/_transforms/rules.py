"""The adaptive limits, as rules from norms to limits.

To add one:

- Build it with `rule`, which promises that no limit is negative or NaN, and mark it `@shared`.
- Define its state in `_base/states.py`, and list that in `HISTORIES`.
- Cast its settings to the norm's dtype.
- Learn nothing from a norm of zero. It says nothing of a gradient's size, and would drag the limit
  to a zero from which nothing grows. `decide` itself undoes non-finite and skipped steps.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.states import AdaGCState, NormWindow, ZClipState
from funclip._steps.combine import local_norm
from funclip._steps.limits import Rule, clip_factor, rule, select, shared


@shared
def percentile_rule(percentile: ArrayLike, window: int) -> Rule:
    def step(norm: Array, state: NormWindow) -> tuple[Array, NormWindow]:
        state = select((norm > 0) & jnp.isfinite(norm), state.push(norm, window), state)
        return window_percentile(
            jnp.where(state.is_filled, state.recent_norms, 0), percentile
        ), state

    return rule(lambda like: NormWindow.empty(window, like), step)


def window_percentile(norms: Array, percentile: ArrayLike) -> Array:
    """Of the entries that aren't zero, since those are unfilled. Infinite if there are none."""
    count, norms = jnp.count_nonzero(norms).astype(jnp.int32), jnp.where(norms > 0, norms, jnp.inf)
    # Positive floats are in the order of their bits, which XLA sorts several times as fast.
    bits = lax.stop_gradient(norms).view(f"int{8 * norms.itemsize}")
    ordered, last = jnp.sort(bits, stable=False), jnp.maximum(count - 1, 0)
    position = last.astype(norms.dtype) * jnp.asarray(percentile, norms.dtype) / 100
    below = jnp.minimum(position.astype(jnp.int32), last)
    ranks = below, jnp.minimum(below + 1, last)
    low, high = (norms[jnp.argmax(bits == ordered[rank])] for rank in ranks)
    limit = low + (position - below.astype(norms.dtype)) * (high - low)
    return jnp.where(count > 0, limit, jnp.inf)


_PATIENCE = 25  # spikes in a row that show the statistics to be stale


@shared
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


@shared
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
