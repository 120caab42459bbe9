"""The default that needs no tuning: a guard, and a rule that also looks at the optimizer's step."""

import math
from typing import Any

import optax
from jax.typing import ArrayLike

from funclip._base.checks import check_number
from funclip._base.trees import PyTree
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.guard import guard
from funclip._transforms.rules import stabilizing_rule

MAX_STEP = 0.005


def stabilize(
    optimizer: optax.GradientTransformation,
    *,
    max_step: ArrayLike | None = MAX_STEP,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
    **guard_options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Keep a run alive, with nothing to tune: skip non-finite steps, and clip the others.

    The limit on the global norm is the least of three, and none depends on the loss's scale.

    - **Against spikes:** 1.5 times the median of the last 32 norms.
    - **Against a bad start:** for the first 20 steps, a share of that which grows from 1% to all,
      so that huge first gradients don't linger in the optimizer's moments.
    - **Against too long a step:** the norm at which one gradient would move the weights by
      `max_step` times their own norm, or times 1 if that is less. It binds optimizers whose step
      grows with the gradient, such as SGD, and leaves Adam and its kin alone.

    To find the third, `optimizer.update` is tried on each step, so `update` needs `params`.

    Args:
        optimizer: the whole optimizer, with its learning rate and without a clipper.
        max_step: None drops the third limit, and what it costs. That loses nothing under Adam.
        layer_axes: as for `clip_by_global_norm`.
        shard_specs: likewise.
        track_leaves: likewise.
        float64: likewise.
        **guard_options: for `guard`, such as `loss_scale`, `accumulate` and `track_updates`.

    Examples:
        >>> optimizer = funclip.stabilize(optax.adam(1e-3))
        >>> params, grads = jnp.ones(2), jnp.array([3.0, 4.0])
        >>> state = optimizer.init(params)
        >>> for spike in [1] * 30 + [1000]:
        ...     updates, state = optimizer.update(spike * grads, state, params)
        >>> print(state.clip_state.grad_norm, state.clip_state.clip_threshold)
        5000.0 7.5
    """
    options = {"shard_specs": shard_specs, "track_leaves": track_leaves, "float64": float64}
    clipper = stabilizing_clipper(max_step, layer_axes=layer_axes, **options)
    return guard(clipper, optimizer, **guard_options)


def stabilizing_clipper(max_step: ArrayLike | None, **options: Any) -> optax.GradientTransformation:
    if max_step is not None:
        check_number(
            "max_step", max_step, "positive and finite, or None", lambda x: 0 < x < math.inf
        )
    return clip_by_global_norm(stabilizing_rule(max_step), **options)
