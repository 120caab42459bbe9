"""A limit for `skip_above` that follows the recent norms."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from funclip._base.checks import check_non_negative, check_window
from funclip._base.order import EUCLIDEAN
from funclip._base.states import NormWindow
from funclip._steps.limits import rule


def spike_limit(
    window: int = 128, deviations: ArrayLike = 6.0
) -> optax.GradientTransformationExtraArgs:
    """A rule: the mean of the last `window` finite norms, plus some of their standard deviations.

    The limit is infinite until half the window is filled. A spike is judged by the norms before
    it, and then joins them, so a lasting shift becomes the new normal. The deviation is the
    sample's, with n - 1.

    Example:
        >>> clipper = funclip.clip_by_global_norm(1.0)
        >>> optimizer = funclip.guard(clipper, optax.adam(1e-3), skip_above=funclip.spike_limit())
    """
    check_window(window, least=4)
    check_non_negative("deviations", deviations)

    def step(norm: Array, state: NormWindow) -> tuple[Array, NormWindow]:
        count = jnp.maximum(state.filled, 2).astype(norm.dtype)
        # Offsets from one entry make a constant history give exactly its own value.
        origin = state.recent_norms[:1]
        offsets = jnp.where(state.is_filled, state.recent_norms - origin, 0)
        mean = jnp.sum(offsets / count, axis=0, keepdims=True)
        distances = jnp.where(state.is_filled, jnp.abs(offsets - mean), 0).reshape(len(offsets), -1)
        spread = jax.vmap(EUCLIDEAN.norm, 1)(jax.lax.stop_gradient(distances)).reshape(norm.shape)
        limit = (origin + mean)[0] + spread / jnp.sqrt(count - 1) * jnp.asarray(
            deviations, norm.dtype
        )
        return jnp.where(2 * state.filled < window, jnp.inf, limit), state.push(norm, window)

    return rule(lambda like: NormWindow.empty(window, like), step)
