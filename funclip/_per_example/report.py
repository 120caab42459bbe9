"""What per-example clipping tells of a batch."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from funclip._base.trees import PyTree


class Report(NamedTuple):
    """Of one call of a `clipped_grad`. A masked example has a norm and a loss of zero.

    Attributes:
        grad_norms: each example's gradient norm, before clipping.
        losses: each example's loss.
        aux: with `has_aux`, each example's further results.
        noise: the total variance of one example's clipped gradient.
        signal: the squared norm of its expectation. Both are unbiased estimates.
        noise_scale: the first over the second, or inf if that isn't positive. With fewer than two
            examples, all three are NaN.
    """

    grad_norms: Array
    losses: Array
    aux: PyTree
    noise: Array
    signal: Array
    noise_scale: Array


def noise_estimates(
    clipped_norms: Array, kept: Array, norm_of_sum: Array, axes: tuple[Hashable, ...]
) -> tuple[Array, Array, Array]:
    """McCandlish et al., arXiv 1812.06162, for batches of one and of all."""
    norms = jnp.where(kept, clipped_norms, 0)
    unit = lax.pmax(lax.stop_gradient(norms.max()), axes)  # so that no square overflows
    unit = jnp.where(unit > 0, unit, 1)
    count, squares = lax.psum((kept.sum(dtype=norms.dtype), jnp.sum((norms / unit) ** 2)), axes)
    pairs = jnp.where(count > 1, count * (count - 1), jnp.nan)
    signal = ((norm_of_sum / unit) ** 2 - squares) / pairs
    noise = jnp.maximum(squares / count - signal, 0)
    return (
        noise * unit * unit,
        signal * unit * unit,
        jnp.where(signal <= 0, jnp.inf, noise / signal),
    )
