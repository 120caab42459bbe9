"""Step 4, apply: one cheap elementwise operation, which XLA fuses into the optimizer."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from funclip._base.trees import widen
from funclip._steps.layout import Layout, part_ranges
from funclip._steps.limits import Factor


def scale_leaves(layout: Layout, factor: Factor) -> list[Array]:
    """By one factor, or by one for each part."""
    leaves, stacks = layout.leaves.values, [place.layers for place in layout.places]
    # XLA copies cheap arithmetic, such as the whole decision, into each leaf's kernel. It copies no
    # division. That makes a tree of many leaves quicker to compile.
    one = lax.optimization_barrier(jnp.ones((), factor.value.dtype))
    factor = Factor(factor.value / one, factor.shift / one)
    if factor.value.ndim == 0:
        return [scale(x, factor) for x in leaves]
    return [
        scale(x, Factor(*(layers.along(by[parts.start : parts.stop], x.ndim) for by in factor)))
        for x, layers, parts in zip(leaves, stacks, part_ranges(stacks), strict=True)
    ]


@jax.jit
def scale(x: Array, factor: Factor) -> Array:
    wide = widen(x, factor.value.dtype)
    scaled = wide * factor.value.astype(wide.dtype) * factor.shift.astype(wide.dtype)
    if (x.dtype, scaled.dtype) == (jnp.bfloat16, jnp.float32):
        return lax.platform_dependent(factor.is_one, x, scaled, cpu=_round_by_bits, default=_round)
    return _round(factor.is_one, x, scaled)


def _round(idle: Array, x: Array, scaled: Array) -> Array:
    return jnp.where(idle, x, scaled.astype(x.dtype))  # a product with one would flush subnormals


@jax.custom_jvp
def _round_by_bits(idle: Array, x: Array, scaled: Array) -> Array:
    """`_round` to bfloat16. XLA deems the plain cast too dear to fuse twice, and stores a copy."""
    bits = lax.reduce_precision(scaled, exponent_bits=8, mantissa_bits=7).view(jnp.uint32) >> 16
    return jnp.where(idle, x.view(jnp.uint16), bits.astype(jnp.uint16)).view(jnp.bfloat16)


@_round_by_bits.defjvp
def _round_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _round_by_bits(*primals), _round(primals[0], *tangents[1:])


@jax.jit
def clamp(x: Array, limit: Array) -> Array:
    wide = x.astype(limit.dtype)
    return jnp.where(jnp.abs(wide) <= limit, x, jnp.clip(wide, -limit, limit).astype(x.dtype))
