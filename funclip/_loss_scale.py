"""Dynamic loss scaling, by the rule of `torch.amp.GradScaler`."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funclip._checks import check_number, check_size
from funclip._state import GuardState, states_of
from funclip._trees import PyTree, norm_dtype


@dataclass(frozen=True)
class LossScale:
    """Settings for `guard(..., loss_scale=...)`.

    Attributes:
        init_scale: the first scale.
        growth_factor: multiplies the scale after `growth_interval` finite steps in a row.
        backoff_factor: multiplies the scale after a step with a non-finite norm.
        growth_interval: see `growth_factor`.
        min_scale: the floor, which keeps a run of NaN from driving the scale to zero.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 1.0

    def __post_init__(self) -> None:
        for name, wanted, holds in [
            ("min_scale", "a positive float32", lambda x: 1e-37 < x < 1e38),
            ("init_scale", "a float32, at least min_scale", lambda x: self.min_scale <= x < 3e38),
            ("growth_factor", "finite and above 1", lambda x: 1 < x < jnp.inf),
            ("backoff_factor", "between 0 and 1", lambda x: 0 < x < 1),
        ]:
            check_number(name, getattr(self, name), wanted, holds)
        check_size("growth_interval", self.growth_interval, 1)


def next_scale(
    settings: LossScale, scale: Array, streak: Array, finite: Array
) -> tuple[Array, Array]:
    """The scale, and the streak of finite steps at it, after one more step."""
    due = streak + 1 >= settings.growth_interval
    grown = scale * settings.growth_factor
    grown = jnp.where(due & jnp.isfinite(grown), grown, scale)
    shrunk = jnp.maximum(scale * settings.backoff_factor, settings.min_scale)
    return jnp.where(finite, grown, shrunk), jnp.where(finite & ~due, streak + 1, 0)


def scale_loss(loss: ArrayLike, opt_state: PyTree) -> Array:
    """The loss, in float32 or wider, times the scale of the `guard` in `opt_state`.

    Example:
        >>> clipper, scaling = funclip.clip_by_global_norm(1.0), funclip.LossScale(init_scale=8.0)
        >>> state = funclip.guard(clipper, optax.sgd(0.1), loss_scale=scaling).init(jnp.zeros(2))
        >>> print(funclip.scale_loss(0.5, state))
        4.0
    """
    loss = jnp.asarray(loss)
    dtype = norm_dtype([loss])
    return loss.astype(dtype) * current_scale(opt_state).astype(dtype)


def current_scale(opt_state: PyTree) -> Array:
    guards = list(states_of(GuardState, opt_state).values())
    if len(guards) != 1:
        raise ValueError(
            f"opt_state must hold one funclip.guard to take the loss scale from, not {len(guards)}."
        )
    return guards[0].loss_scale
