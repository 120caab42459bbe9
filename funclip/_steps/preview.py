"""What is known of the optimizer's step before it is taken. `stabilize` sets its limit by this."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._steps.combine import local_norm

STEP_UNIT = 2.0**32  # steps are given in these, so that a huge gradient's step doesn't overflow


class Preview(NamedTuple):
    """`guard` finds it by tracing the optimizer, and the bridge from its parameter groups."""

    normalizes: ArrayLike  # no part's step grows with the gradient, as under Adam
    proportional: ArrayLike  # every part's does, as under SGD
    is_finite: ArrayLike  # the optimizer would not itself make a NaN
    moment_scale: ArrayLike = 1.0  # from the norm of its moments to that of a usual gradient
    length: ArrayLike = 0.0  # of the step that this gradient would cause, in STEP_UNIT
    room: ArrayLike = 1.0  # the norm of the weights that it would move

    def with_lengths(self, steps: Array, weights: Array, other_weights: Array) -> Self:
        """From each part's norms: of the step that is in proportion to its gradient, and its own.

        Weights that don't move give no room, nor do infinite ones, such as a mask. In a mix of
        optimizers, `other_weights` are those that the normalized steps move.
        """
        steps = jnp.maximum(steps, 0)
        moving = jnp.append(jnp.where(steps > 0, weights, 0), other_weights)
        steps, moving = lax.stop_gradient((steps, moving))
        room = local_norm([jnp.where(jnp.isfinite(moving) & (moving > 0), moving, 0)])
        return self._replace(
            is_finite=self.is_finite & ~jnp.isnan(moving).any(),
            length=local_norm([steps]),
            room=jnp.maximum(room, 1),  # weights that are zero may move too
        )

    def norm_for(self, length: ArrayLike, norm: Array) -> Array:
        """The norm at which this gradient, whose own is `norm`, would cause a step of `length`."""
        ours: Any = jnp.asarray(self.length, norm.dtype)
        is_known = (ours > 0) & jnp.isfinite(ours) & jnp.isfinite(norm)
        per_length = in_step_units(lax.stop_gradient(norm)) / jnp.where(is_known, ours, 1)
        return jnp.where(is_known, per_length * jnp.asarray(length, norm.dtype), jnp.inf)


def in_step_units(norms: Array) -> Array:
    # Without the barrier XLA may divide last, after the product with the rate has overflowed.
    return lax.optimization_barrier(norms / STEP_UNIT)
