"""Step 4, apply: one cheap elementwise operation, which XLA fuses into the optimizer."""

import jax
import jax.numpy as jnp
from jax import Array

from funclip._decide import Factor
from funclip._trees import widen


def scale_leaves(leaves: list[Array], factor: Factor) -> list[Array]:
    if factor.value.ndim == 0:
        return [scale(x, factor) for x in leaves]
    return [scale(x, Factor(factor.value[i], factor.shift[i])) for i, x in enumerate(leaves)]


@jax.jit
def scale(x: Array, factor: Factor) -> Array:
    wide = widen(x, factor.value.dtype)
    scaled = wide * factor.value.astype(wide.dtype) * factor.shift.astype(wide.dtype)
    # A product with one would flush subnormals.
    return jnp.where(factor.is_one, x, scaled.astype(x.dtype))


@jax.jit
def clamp(x: Array, limit: Array) -> Array:
    wide = x.astype(limit.dtype)
    return jnp.where(jnp.abs(wide) <= limit, x, jnp.clip(wide, -limit, limit).astype(x.dtype))
