"""Adaptive clippers: each is a rule, given to one of the plain clippers."""

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from funclip._base.checks import check_non_negative, check_number, check_window
from funclip._base.trees import PyTree
from funclip._transforms.fixed import clip_by_global_norm, clip_by_leaf_norm
from funclip._transforms.rules import leaf_average_rule, percentile_rule, z_score_rule


def autoclip(
    percentile: ArrayLike = 10,
    *,
    window: int | None = None,
    norm_type: float | str = "2",
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Clip the global norm to a percentile of the norms so far, this step's included.

    AutoClip: Seetharaman et al., arXiv 2007.14469. The paper keeps every norm; this keeps the last
    `window`, and so departs from it once that is full.

    Args:
        percentile: from 0 to 100, linearly interpolated.
        window: from 1 to 100,000; None means 1,000. The rest are as for `clip_by_global_norm`.

    Notes:
        - A step whose norm is NaN, inf or zero enters no history. That holds for `zclip` and
          `adagc` too, where it doesn't count toward warm-up.

    Examples:
        >>> clipper = funclip.autoclip()
        >>> _, state = clipper.update(4.0, clipper.init(0.0))
        >>> print(clipper.update(2.0, state)[1].clip_threshold)
        2.2
    """
    window = 1000 if window is None else window  # optax.inject_hyperparams would trace a default
    check_number("percentile", percentile, "from 0 to 100", lambda x: 0 <= x <= 100)
    check_window(window, least=1)
    return clip_by_global_norm(
        percentile_rule(percentile, window),
        norm_type=norm_type,
        layer_axes=layer_axes,
        shard_specs=shard_specs,
        track_leaves=track_leaves,
        float64=float64,
    )


def zclip(
    *,
    decay: ArrayLike = 0.97,
    z_threshold: ArrayLike = 2.5,
    eps: ArrayLike = 1e-6,
    warmup_steps: ArrayLike = 25,
    max_norm: ArrayLike | None = 1.0,
    norm_type: float | str = "2",
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Clip the global norm when its z-score marks it as a spike. ZClip: arXiv 2504.02507.

    In warm-up only `max_norm` applies, and the norms give a mean m and a population variance v.
    After it, for a norm n, and with a = `decay`:

        z = (n - m) / (sqrt(v) + eps)
        T = m + z_threshold ** 2 * sqrt(v) / z  if z > z_threshold, else n
        limit = min(T, max_norm)
        m = a * m + (1 - a) * T
        v = a * v + (1 - a) * (T - m) ** 2

    After 25 spikes in a row the warm-up starts again. `max_norm=None` removes the cap. The other
    arguments are as for `clip_by_global_norm`.

    Notes:
        - The paper has no new warm-up. There a constant warm-up, or a large lasting rise, shrinks
          the variance to zero, and the limit never follows.
    """
    cap = jnp.inf if max_norm is None else max_norm
    _check_average(decay, warmup_steps, cap)
    check_number("z_threshold", z_threshold, "positive and finite", lambda x: 0 < x < jnp.inf)
    check_non_negative("eps", eps)
    return clip_by_global_norm(
        z_score_rule(decay, z_threshold, eps, warmup_steps, cap),
        norm_type=norm_type,
        layer_axes=layer_axes,
        shard_specs=shard_specs,
        track_leaves=track_leaves,
        float64=float64,
    )


def adagc(
    *,
    ratio: ArrayLike = 1.04,
    decay: ArrayLike = 0.99,
    warmup_steps: ArrayLike = 100,
    max_norm: ArrayLike = 1.0,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Clip each leaf against an average of its own past norms. AdaGC: arXiv 2502.11034.

    In warm-up, gradients are clipped to the global norm `max_norm`, and g is the least norm that
    the leaf had after that clipping. After it:

        limit = ratio * g
        g = decay * g + (1 - decay) * the leaf's clipped norm

    Each leaf counts its own warm-up, over the steps on which it has a gradient. The other arguments
    are as for `clip_by_global_norm`.

    Notes:
        - So a LoRA matrix or an idle expert gets its warm-up when it wakes. Public versions differ
          on whether warm-up keeps the norm from before or after the global clip.
    """
    _check_average(decay, warmup_steps, max_norm)
    check_number("ratio", ratio, "finite and above 1, or no limit grows", lambda x: 1 < x < jnp.inf)
    rule = leaf_average_rule(ratio, decay, warmup_steps, max_norm)
    return clip_by_leaf_norm(
        rule,
        layer_axes=layer_axes,
        shard_specs=shard_specs,
        track_leaves=track_leaves,
        float64=float64,
    )


def _check_average(decay: ArrayLike, warmup_steps: ArrayLike, max_norm: ArrayLike) -> None:
    check_number("decay", decay, "at least 0 and below 1", lambda x: 0 <= x < 1)
    check_number(
        "warmup_steps", warmup_steps, "whole, 1 or more", lambda x: 1 <= x < 2**31 and x % 1 == 0
    )
    check_number("max_norm", max_norm, "above zero", lambda x: x > 0)
