"""A limit for `skip_above` that follows the recent norms."""

import math

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from funclip._base.checks import check_non_negative, check_window
from funclip._base.order import EUCLIDEAN
from funclip._base.states import NormWindow
from funclip._steps.limits import ReportedRule, Rule, rule, select, shared

_NORMAL_MAD = 0.67448975  # the median deviation of a normal distribution, in standard deviations
# At most one norm in 32 is a spike; one in 8 while the window fills. More than that are a shift.
_RARE, _RARE_AT_FIRST = 32, 8


def spike_limit(
    window: int = 128, deviations: ArrayLike = 6.0, *, robust: bool = False
) -> optax.GradientTransformationExtraArgs:
    """A rule: the mean of the last `window` finite norms, plus some of their standard deviations.

    The limit is infinite until half the window is filled. Spikes in the window, up to one norm in
    32, are left out of it, so that one doesn't hide the next. More than that are a lasting shift,
    which becomes the new normal. The deviation is the sample's, with n - 1. The rule serves for
    losses too.

    With `robust`, the limit is `median + deviations * 1.4826 * median(abs(norms - median))`, which
    even a long burst of spikes can't lift. A lasting rise is then skipped until it fills half the
    window. Exact zeros are left out of it.

    Examples:
        >>> optimizer = funclip.stabilize(optax.adam(1e-3), skip_above=funclip.spike_limit())
    """
    check_window(window, least=4)
    check_non_negative("deviations", deviations)
    return _spike_rule(window, deviations, robust)


@shared
def _spike_rule(window: int, deviations: ArrayLike, robust: bool) -> Rule:
    def step(norm: Array, state: NormWindow) -> tuple[Array, NormWindow]:
        count, pushed = jnp.asarray(deviations, norm.dtype), state.push(norm, window)
        if robust:
            center, spread = _median_and_deviation(state)
            # Zeros, as from a hinge loss, could make the median zero and every real step a spike.
            pushed = select((norm != 0).any(), pushed, state)
        else:
            center, spread = _mean_and_deviation_without_spikes(state, count)
        return jnp.where(2 * state.filled < window, jnp.inf, center + count * spread), pushed

    made = rule(lambda like: NormWindow.empty(window, like), step)
    return ReportedRule(*made) if robust else made


def _mean_and_deviation_without_spikes(state: NormWindow, deviations: Array) -> tuple[Array, Array]:
    """The few norms farthest from the median are spikes if they stand out from all the others."""
    norms, median = state.recent_norms, _median(state, state.recent_norms)
    distances = jnp.where(state.is_filled, jnp.abs(norms - median[None]), 0)
    most_spikes = jnp.minimum(math.ceil(len(norms) / _RARE), state.filled // _RARE_AT_FIRST)
    is_far = distances > jnp.sort(distances, axis=0)[len(norms) - 1 - most_spikes][None]
    mean, deviation = _mean_and_deviation(norms, state.is_filled & ~is_far, median)
    is_spike = is_far & (jnp.abs(norms - mean[None]) > deviations * deviation[None])
    return _mean_and_deviation(norms, state.is_filled & ~is_spike, median)


def _mean_and_deviation(norms: Array, counted: Array, median: Array) -> tuple[Array, Array]:
    count = jnp.maximum(counted.sum(axis=0, keepdims=True), 2).astype(norms.dtype)
    # Offsets from the median make a constant history give exactly its own value.
    offsets = jnp.where(counted, norms - median[None], 0)
    mean = jnp.sum(offsets / count, axis=0, keepdims=True)
    distances = jnp.where(counted, jnp.abs(offsets - mean), 0).reshape(len(offsets), -1)
    spread = jax.vmap(EUCLIDEAN.norm, 1)(jax.lax.stop_gradient(distances))
    return median + mean[0], spread.reshape(median.shape) / jnp.sqrt(count[0] - 1)


def _median_and_deviation(state: NormWindow) -> tuple[Array, Array]:
    center = _median(state, state.recent_norms)
    spread = _median(state, jnp.abs(state.recent_norms - center[None])) / _NORMAL_MAD
    # Over half the window may be one value, as with a loss in bfloat16. Its next is no spike.
    return center, jnp.where(spread > 0, spread, jnp.abs(center) * 2.0**-7)


def _median(state: NormWindow, values: Array) -> Array:
    """Of the `values` in the slots that are filled."""
    ordered = jnp.sort(jnp.where(state.is_filled, values, jnp.finfo(values.dtype).max), axis=0)
    return ordered[jnp.maximum(state.filled - 1, 0) // 2] / 2 + ordered[state.filled // 2] / 2
