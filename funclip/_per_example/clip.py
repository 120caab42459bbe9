"""Clip each example of a batch, and add them up.

A norm from factors is a sum of products, which may overflow or nearly cancel. Such an example is
**doubtful**. Its gradient is made dense, and what is measured then is exactly what is added.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funclip._per_example.choices import example_factors, is_sound
from funclip._per_example.factored import Factored, norms_along, weighted
from funclip._per_example.jaxpr import Dense, Form, Sum
from funclip._steps.combine import local_norm
from funclip._steps.limits import Factor, clip_factor

_ROUNDINGS = 8  # units in the last place that each product may be off by


def add_up(
    shapes: list[tuple[int, ...]],
    needs_one: bool,
    grads: list[Any],
    forms: list[Form],
    mask: Array,
    losses: Array,
    limit: Array,
    *scalars: Array,
) -> tuple[list[Array], Array]:
    """`_clipped_sum` for each leaf's dense `grads` or its terms. Without any, it is zero."""
    used = {
        i: Factored.of(form.terms, shapes[i], limit.dtype) if isinstance(form, Sum) else grads[i]
        for i, form in enumerate(forms)
        if isinstance(form, Dense) or form.terms
    }
    sums, norms = _clipped_sum(list(used.values()), needs_one, mask, losses, limit, *scalars)
    by_leaf, zero = dict(zip(used, sums, strict=True)), jnp.zeros_like(norms.sum())
    return [by_leaf.get(i, jnp.broadcast_to(zero, shape)) for i, shape in enumerate(shapes)], norms


def _clipped_sum(
    leaves: Sequence[Array | Factored],
    needs_one: bool,
    mask: Array,
    losses: Array,
    limit: Array,
    scale: Array,
    weight: Array,
) -> tuple[list[Array], Array]:
    """The sum of the clipped gradients times `weight`, and each example's norm.

    Args:
        leaves: each leaf's gradients for all examples, dense or as factors.
        needs_one: give NaN if there are examples, but none is finite.
        scale: the loss scale. The sum keeps it; the limit and the norms are without.
    """
    dtype = limit.dtype
    summed = {
        i: x for i, x in enumerate(leaves) if isinstance(x, Factored) and not x.is_outer_product
    }
    certain = [_norms(x, dtype) for i, x in enumerate(leaves) if i not in summed]
    others = norms_along(jnp.stack([jnp.zeros_like(mask, dtype), *certain]), (1,), dtype)

    def weights(norms: Array) -> Factor:
        factor = clip_factor(jnp.where(jnp.isfinite(norms), norms / scale, 0), limit)
        return factor._replace(shift=factor.shift * weight)

    norms, bounds, doubtful = others, others, jnp.zeros_like(mask)
    if summed:
        by_leaf = [x.squared_norms() for x in summed.values()]
        squares, gross = (reduce(jnp.add, terms) for terms in zip(*by_leaf, strict=True))
        squares += others**2
        doubtful = mask & ~is_sound(squares, gross, dtype)
        norms, sums = _settle(summed, doubtful, others, jnp.sqrt(squares), weights)
        margin = jnp.sqrt(squares + _ROUNDINGS * np.finfo(dtype).epsneg.item() * gross)
        bounds = jnp.where(doubtful, norms, margin)

    kept, factors = example_factors(bounds / scale, limit, mask, losses, scale != 1, needs_one, jnp)
    factors, totals = factors._replace(shift=factors.shift * weight), []
    for i, x in enumerate(leaves):
        if i in summed:
            totals.append(sums[i] + summed[i].weighted_sum(kept & ~doubtful, factors))
        elif isinstance(x, Factored):
            totals.append(x.weighted_sum(kept, factors))
        else:
            # As a product. For a sum, XLA would write out each broadcast weight.
            # With a factor's axes, a bias shares this copy with the weights of its layer.
            shifted = weighted(x[None, :, None], kept, [factors.shift], 1)[0, :, 0]
            totals.append(
                jnp.tensordot(factors.value.astype(shifted.dtype), shifted, 1, precision="highest")
            )
    return totals, jnp.where(mask, norms / scale, 0)


def _norms(leaf: Array | Factored, dtype: np.dtype) -> Array:
    return leaf.outer_norms() if isinstance(leaf, Factored) else norms_along(leaf, (0,), dtype)


def _settle(
    leaves: dict[int, Factored], doubtful: Array, others: Array, norms: Array, weights: Any
) -> tuple[Array, dict[int, Array]]:
    """The doubtful examples' true norms, and their clipped sum. As a rule there are none."""
    positions = jnp.arange(len(doubtful))

    def settle(carry: tuple[Array, Array, dict[int, Array]]) -> Any:
        pending, norms, sums = carry
        index = jnp.where(pending, positions, len(pending)).min()
        chosen = positions == index
        # Or XLA might make them twice, and round them in two ways.
        grads = lax.optimization_barrier({i: x.example(index) for i, x in leaves.items()})
        norm = local_norm([jnp.where(chosen, others, 0), *grads.values()])
        value, shift = weights(norm)
        sums = {
            i: x + jnp.where(jnp.isfinite(norm), grads[i], 0) * value * shift
            for i, x in sums.items()
        }
        return pending & ~chosen, jnp.where(chosen, norm, norms), sums

    zero = jnp.zeros_like(norms.sum())  # varies between devices as the examples do
    start = doubtful, norms, {i: jnp.broadcast_to(zero, x.shape) for i, x in leaves.items()}
    return lax.while_loop(lambda carry: carry[0].any(), settle, start)[1:]
