"""The default: a guard, and a rule that also looks at the optimizer's step."""

from typing import Any

import optax
from jax.typing import ArrayLike

from funclip._base.trees import PyTree
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.guard import guard
from funclip._transforms.stable_limit import MAX_STEP, Bound, StableLimit


def stabilize(
    optimizer: optax.GradientTransformation,
    *,
    min_norm: Bound = "auto",
    max_norm: Bound | None = "auto",
    max_step: ArrayLike | None = MAX_STEP,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
    **guard_options: Any,
) -> optax.GradientTransformationExtraArgs:
    """In place of a limit of 1: skip non-finite steps, and clip the others to a limit near 1.

    The limit on the global norm is 1.5 times the median of the last 32 norms, or for the first 20
    steps a share of that which grows from 1%. It is kept between a floor and a cap. Unless you
    set those, they follow the kind of the optimizer, which is found when `update` is traced:

    | The optimizer's step | Floor | Cap |
    | --- | --- | --- |
    | is normalized: Adam, Lion, Adafactor, Muon | 0.3 | 1 |
    | grows with the gradient: SGD | 1 | 1, or more where that would stall the run |
    | is a mix of those, or of no known kind | 1 | 1 |

    SGD's cap is the lower of (median / 4) ** 2 and the norm that gives a step of length 0.03, but
    at least 1. So it lifts only where the norms are large and the rate small, as for a summed loss.

    Args:
        optimizer: the whole optimizer, with its learning rate and without a clipper.
        min_norm: the floor. It lets the rare steps through that carry a sparse reward.
        max_norm: the cap, or None for none. With `min_norm=0` too, the loss's scale has no effect.
        max_step: above the floor, the limit is at most the norm at which one gradient would move
            the weights by this share of their own norm. It binds only steps that grow with the
            gradient, and for those `update` needs `params`. None drops this bound, and with it the
            0.03 in SGD's cap.
        layer_axes: as for `clip_by_global_norm`.
        shard_specs: likewise.
        track_leaves: likewise.
        float64: likewise.
        **guard_options: for `guard`, such as `loss_scale`, `accumulate` and `track_updates`.

    Examples:
        >>> optimizer = funclip.stabilize(optax.adam(1e-3))
        >>> params, grads = jnp.ones(2), jnp.array([0.0, 0.5])
        >>> state = optimizer.init(params)
        >>> for spike in [1] * 30 + [1000]:
        ...     updates, state = optimizer.update(spike * grads, state, params)
        >>> print(state.clip_state.grad_norm, state.clip_state.clip_threshold)
        500.0 0.75
    """
    options = {"layer_axes": layer_axes, "track_leaves": track_leaves, "float64": float64}
    clipper = stable_clipper(min_norm, max_norm, max_step, shard_specs=shard_specs, **options)
    return guard(clipper, optimizer, **guard_options)


def stable_clipper(
    min_norm: Bound, max_norm: Bound | None, max_step: ArrayLike | None, **options: Any
) -> optax.GradientTransformation:
    return clip_by_global_norm(StableLimit(min_norm, max_norm, max_step).as_rule(), **options)
