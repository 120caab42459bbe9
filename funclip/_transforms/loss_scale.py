"""Scale a loss by the current scale of a `guard`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funclip._base.states import AnyGuardState, states_of
from funclip._base.trees import PyTree, norm_dtype


def scale_loss(loss: ArrayLike, opt_state: PyTree) -> Array:
    """The loss, in float32 or wider, times the scale of the `guard` in `opt_state`.

    Examples:
        >>> clipper, scaling = funclip.clip_by_global_norm(1.0), funclip.LossScale(init_scale=8.0)
        >>> state = funclip.guard(clipper, optax.sgd(0.1), loss_scale=scaling).init(jnp.zeros(2))
        >>> print(funclip.scale_loss(0.5, state))
        4.0
    """
    loss = jnp.asarray(loss)
    dtype = norm_dtype([loss])
    return loss.astype(dtype) * current_scale(opt_state).astype(dtype)


def current_scale(opt_state: PyTree) -> Array:
    guards = list(states_of(AnyGuardState, opt_state).values())
    if len(guards) != 1:
        raise ValueError(
            f"opt_state must hold one funclip.guard to take the loss scale from, not {len(guards)}."
        )
    return guards[0].loss_scale
