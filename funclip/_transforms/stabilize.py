"""The default: a guard around a global clip, which also keeps the recent norms."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from funclip._base.states import RECENT_NORMS, NormWindow, WindowAndLimit
from funclip._base.trees import PyTree
from funclip._steps.limits import Limit, Rule, as_rule, select, shared
from funclip._transforms.clipper import MIGRATE, Transformation
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.guard import guard


def stabilize(
    optimizer: optax.GradientTransformation,
    max_norm: Limit = 1.0,
    *,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
    **guard_options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Clip the global norm to `max_norm`, and skip the steps whose norm is NaN or inf.

    On all other steps it gives the updates of `optax.clip_by_global_norm` ahead of `optimizer`.
    Beside those of `guard`, `metrics` has `usual_norm`: the median of the last 32 norms.

    Args:
        optimizer: the whole optimizer, without a clipper.
        max_norm: a number, a schedule or a rule.
        layer_axes: as for `clip_by_global_norm`.
        shard_specs: likewise.
        track_leaves: likewise.
        float64: likewise.
        **guard_options: for `guard`, such as `loss_scale`, `accumulate` and `track_updates`.

    Notes:
        - Skipped steps and norms of zero don't count toward `usual_norm`, which is 0 until one
          does.

    Examples:
        >>> optimizer = funclip.stabilize(optax.sgd(1.0))
        >>> state = optimizer.init(jnp.zeros(1))
        >>> for grad in [0.5, 0.5, 500.0, jnp.nan]:
        ...     updates, state = optimizer.update(jnp.array([grad]), state)
        ...     print(updates, funclip.metrics(state)["usual_norm"])
        [-0.5] 0.5
        [-0.5] 0.5
        [-1.] 0.5
        [0.] 0.5
    """
    clipper = clip_by_global_norm(
        keeping_recent_norms(max_norm),
        layer_axes=layer_axes,
        shard_specs=shard_specs,
        track_leaves=track_leaves,
        float64=float64,
    )
    return guard(clipper, optimizer, **guard_options)


def keeping_recent_norms(max_norm: Limit) -> Rule:
    """`max_norm` as a rule, with a window of norms in its state."""
    if isinstance(max_norm, Transformation):
        raise TypeError(
            "max_norm must be a number, a schedule or a rule, not a clipper. Give the clipper to "
            "funclip.guard, or in torch to GradientClippingOptimizer or ClipCallback."
        )
    return _with_window(as_rule("max_norm", max_norm))


@shared
def _with_window(limit_rule: Rule) -> Rule:
    def init(like: Array) -> NormWindow | WindowAndLimit:
        window, limit_state = NormWindow.empty(RECENT_NORMS, like), limit_rule.init(like)
        return WindowAndLimit(window, limit_state) if jax.tree.leaves(limit_state) else window

    def update(
        norm: Array, state: NormWindow | WindowAndLimit, params: None, **extra: Any
    ) -> tuple[Array, NormWindow | WindowAndLimit]:
        fresh = limit_rule.init(jnp.zeros_like(norm))
        if bool(jax.tree.leaves(fresh)) != isinstance(state, WindowAndLimit):
            raise ValueError(f"The state was made for another kind of max_norm. {MIGRATE}")
        if isinstance(state, WindowAndLimit):
            limit, limit_state = limit_rule.update(norm, state.limit_state, params, **extra)
            return limit, WindowAndLimit(_pushed(state.window_state, norm), limit_state)
        return limit_rule.update(norm, fresh, params, **extra)[0], _pushed(state, norm)

    with_window = type(limit_rule)(init, update)  # all that is known of the limit still holds
    vars(with_window).update(vars(limit_rule))
    return with_window


def _pushed(window: NormWindow, norm: Array) -> NormWindow:
    return select(norm > 0, window.push(norm, RECENT_NORMS), window)  # a zero marks an empty slot
