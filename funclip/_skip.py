"""Which steps to skip: those with a non-finite norm, and spikes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from funclip._checks import check_non_negative
from funclip._decide import Limit, as_rule, next_limit, rule, select
from funclip._order import EUCLIDEAN
from funclip._state import ClipState, SkipState
from funclip._window import NormWindow, check_window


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


class Judge(NamedTuple):
    """Decides, from the unclipped norm, whether a step is skipped."""

    rule: optax.GradientTransformationExtraArgs

    @classmethod
    def of(cls, skip_above: Limit | None) -> "Judge":
        return cls(as_rule("skip_above", jnp.inf if skip_above is None else skip_above))

    def init(self, norm: Array) -> SkipState:
        counters = (jnp.zeros((), jnp.int32) for _ in range(3))
        return SkipState(*counters, skip_rule_state=self.rule.init(jnp.zeros_like(norm)))  # type: ignore[misc]

    def update(
        self, norm: Array, spoiled: ArrayLike, state: SkipState, /, **extra: object
    ) -> SkipState:
        """`spoiled` is the caller's own reason to skip."""
        limit, rule_state = next_limit(self.rule, norm, state.skip_rule_state, **extra)
        skipped = (~(jnp.isfinite(norm) & (norm <= limit)) | spoiled).astype(jnp.int32)
        return SkipState(
            skipped=skipped,
            skipped_total=state.skipped_total + skipped,
            skipped_streak=(state.skipped_streak + 1) * skipped,
            skip_rule_state=rule_state,
        )


def forget_if(skipped: Array, before: ClipState, after: ClipState) -> ClipState:
    """A skipped step is reported, but moves no history and doesn't count as clipped."""
    old, new = ((state.rule_state, state.clip_count) for state in (before, after))
    rule_state, clip_count = select(skipped == 0, new, old)
    return after._replace(rule_state=rule_state, clip_count=clip_count)
