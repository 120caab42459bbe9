"""Dynamic loss scaling, by the rule of `torch.amp.GradScaler`."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from funclip._base.checks import check_number, check_size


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


def next_scale(settings: LossScale, scale: Any, streak: Any, finite: Array) -> tuple[Array, Array]:
    """The scale, and the streak of finite steps at it, after one more step."""
    due = streak + 1 >= settings.growth_interval
    grown = scale * settings.growth_factor
    grown = jnp.where(due & jnp.isfinite(grown), grown, scale)
    shrunk = jnp.maximum(scale * settings.backoff_factor, settings.min_scale)
    return jnp.where(finite, grown, shrunk), jnp.where(finite & ~due, streak + 1, 0)
