"""A limit for `skip_above` that follows the recent norms."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from funclip._base.checks import check_non_negative, check_window
from funclip._base.order import EUCLIDEAN
from funclip._base.states import NormWindow
from funclip._steps.limits import ReportedRule, rule, select

_NORMAL_MAD = 0.67448975  # the median deviation of a normal distribution, in standard deviations


def spike_limit(
    window: int = 128, deviations: ArrayLike = 6.0, *, robust: bool = False
) -> optax.GradientTransformationExtraArgs:
    """A rule: the mean of the last `window` finite norms, plus some of their standard deviations.

    The limit is infinite until half the window is filled. A spike is judged by the norms before
    it, and then joins them, so a lasting shift becomes the new normal. The deviation is the
    sample's, with n - 1. The rule serves for losses too.

    With `robust`, the limit is `median + deviations * 1.4826 * median(abs(norms - median))`, which
    one huge spike can't lift. A lasting rise is then skipped until it fills half the window. Exact
    zeros are left out of it.

    Examples:
        >>> clipper = funclip.clip_by_global_norm(1.0)
        >>> optimizer = funclip.guard(clipper, optax.adam(1e-3), skip_above=funclip.spike_limit())
    """
    check_window(window, least=4)
    check_non_negative("deviations", deviations)

    def step(norm: Array, state: NormWindow) -> tuple[Array, NormWindow]:
        center, spread = (_median_and_deviation if robust else _mean_and_deviation)(state)
        limit = center + spread * jnp.asarray(deviations, norm.dtype)
        # Zeros, as from a hinge loss, could make the median zero and every real step a spike.
        pushed = state.push(norm, window)
        pushed = select((norm != 0).any(), pushed, state) if robust else pushed
        return jnp.where(2 * state.filled < window, jnp.inf, limit), pushed

    made = rule(lambda like: NormWindow.empty(window, like), step)
    return ReportedRule(*made) if robust else made


def _mean_and_deviation(state: NormWindow) -> tuple[Array, Array]:
    count = jnp.maximum(state.filled, 2).astype(state.recent_norms.dtype)
    # Offsets from one entry make a constant history give exactly its own value.
    origin = state.recent_norms[:1]
    offsets = jnp.where(state.is_filled, state.recent_norms - origin, 0)
    mean = jnp.sum(offsets / count, axis=0, keepdims=True)
    distances = jnp.where(state.is_filled, jnp.abs(offsets - mean), 0).reshape(len(offsets), -1)
    spread = jax.vmap(EUCLIDEAN.norm, 1)(jax.lax.stop_gradient(distances))
    return (origin + mean)[0], spread.reshape(origin.shape[1:]) / jnp.sqrt(count - 1)


def _median_and_deviation(state: NormWindow) -> tuple[Array, Array]:
    def median(values: Array) -> Array:
        ordered = jnp.sort(jnp.where(state.is_filled, values, jnp.finfo(values.dtype).max), axis=0)
        return ordered[jnp.maximum(state.filled - 1, 0) // 2] / 2 + ordered[state.filled // 2] / 2

    center = median(state.recent_norms)
    spread = median(jnp.abs(state.recent_norms - center[None])) / _NORMAL_MAD
    # Over half the window may be one value, as with a loss in bfloat16. Its next is no spike.
    return center, jnp.where(spread > 0, spread, jnp.abs(center) * 2.0**-7)
