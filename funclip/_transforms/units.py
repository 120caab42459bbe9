"""Clip each output unit's gradient against the norm of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.layers import Layers, vmap_over
from funclip._base.order import EUCLIDEAN
from funclip._base.parts import Norms, OneGroup
from funclip._base.trees import PyTree, norm_dtype, widen
from funclip._steps.apply import scale
from funclip._steps.combine import local_norm, tree_norms
from funclip._steps.layout import Layout
from funclip._steps.limits import Factor, Limit, as_rule, clip_factor
from funclip._steps.policy import Policy
from funclip._steps.shards import Placement
from funclip._transforms.clipper import Recipe, Transformation


def adaptive_grad_clip(
    clipping: Limit,
    eps: ArrayLike = 1e-3,
    axis: int | tuple[int, ...] | None = None,
    *,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Limit each unit's gradient norm to `clipping * max(the norm of its weights, eps)`.

    Brock et al., arXiv 2102.06171. `update` needs `params`.

    Args:
        clipping: the largest ratio of the two norms: a number, a schedule or a rule.
        eps: lets weights of zero move.
        axis: the axes that one unit spans. By default those of optax: all of a vector; axis 0 at
            ranks 2 and 3; all but the last at higher ranks. Through the bridge, all but the first.
            In a stacked leaf these count within one layer.
            The other arguments are as for `clip_by_global_norm`.

    Notes:
        - In torch it takes DTensors that are split along the output axis, and vectors split in any
          way. It refuses other splits, `param_to_pgs`, and sparse, expanded or `Partial` gradients.

    Examples:
        >>> clipper, weights = funclip.adaptive_grad_clip(0.5), jnp.array([0.0, 2.0])
        >>> print(clipper.update(jnp.array([3.0, 4.0]), clipper.init(weights), weights)[0])
        [0.6 0.8]
    """
    axes = None if axis is None else tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(a, int) for a in axes or ()):
        raise TypeError(f"axis must be None, an int or a tuple (and static_args), got {axis!r}.")
    policy = Policy(OneGroup(), as_rule("clipping", clipping), EUCLIDEAN, eps, bounds_norm=False)
    return Transformation.of(
        UnitRecipe(policy, layer_axes, shard_specs, track_leaves, float64, Units(axes))
    )


@dataclass(frozen=True)
class Units:
    axis: tuple[int, ...] | None

    def axes(
        self, name: str, shape: tuple[int, ...], layers: Layers, output_axis_first: bool
    ) -> tuple[int, ...]:
        """The axes that one unit spans."""
        every = layers.within(len(shape))
        shape = tuple(shape[dim] for dim in every)
        if self.axis is not None:
            if not all(-len(shape) <= a < len(shape) for a in self.axis):
                raise ValueError(f"axis {self.axis} doesn't fit leaf {name!r} of shape {shape}.")
            return tuple(sorted({every[a] for a in self.axis}))
        if sum(n != 1 for n in shape) <= 1:
            return every
        return every[1:] if output_axis_first else every[:-1] if len(shape) > 3 else every[:1]

    def measure(
        self, layout: Layout, dtype: np.dtype, output_axis_first: bool = False
    ) -> Iterator[tuple[Array, tuple[int, ...], Placement]]:
        """For each leaf: its units' norms on this device, their axes, and who holds the rest."""
        leaves = layout.leaves
        for name, x, place in zip(leaves.names, leaves.values, layout.places, strict=True):
            if not x.size:
                yield x, (), Placement()
                continue
            by_dim = place.placement.by_dim or ((),) * x.ndim
            shape = tuple(
                n * lax.axis_size(split) if split else n
                for n, split in zip(x.shape, by_dim, strict=False)
            )
            axes = self.axes(name, shape, place.layers, output_axis_first)
            split = Placement(tuple(a for dim in axes for a in by_dim[dim]))
            yield unit_norms(x, axes, dtype), axes, split

    def __call__(
        self,
        recipe: Recipe,
        layout: Layout,
        limit: Array,
        params: PyTree,
        /,
        output_axis_first: bool = False,
        **_: object,
    ) -> tuple[list[Array], Array, Array]:
        weights = layout.leaves.find_in(params, "adaptive_grad_clip")
        units = self.measure(layout, limit.dtype, output_axis_first)
        clipped, after, changed = [], [], []
        for x, weight, (local, axes, split) in zip(
            layout.leaves.values, weights, units, strict=True
        ):
            factor = Factor(*jnp.ones(2, limit.dtype))
            if x.size:
                pair = (_whole(y, split) for y in (local, unit_norms(weight, axes, limit.dtype)))
                factor = ratio_factor(*pair, limit, recipe.policy.eps)
            clipped.append(scale(x, factor))
            after.append(scale(local, factor))
            changed.append(jnp.where(factor.is_one, 0, jnp.ones_like(local)))
        count, norm = (
            tree_norms(layout.holding(x), EUCLIDEAN, recipe.float64).total for x in (changed, after)
        )
        return clipped, count > 0, norm


@dataclass(frozen=True, eq=False)
class UnitRecipe(Recipe):
    clip_within: Units = Units(None)

    def norms(self, layout: Layout) -> Norms:
        """From the units' norms, so that XLA reads the gradients once for both."""
        units = self.clip_within.measure(layout, norm_dtype(layout.leaves.values, self.float64))
        return super().norms(layout.holding([norms for norms, _, _ in units]))


def _whole(local: Array, split: Placement) -> Array:
    return split.combine(local.ravel(), EUCLIDEAN).reshape(local.shape) if split.shards else local


@partial(jax.jit, static_argnames=("axes", "dtype"))
def unit_norms(x: Array, axes: tuple[int, ...], dtype: np.dtype) -> Array:
    """One norm for each unit, shaped to broadcast against `x`."""
    kept = [dim for dim in range(x.ndim) if dim not in axes]
    return jnp.expand_dims(vmap_over(local_norm, kept)([widen(x, dtype)]), axes)


@jax.jit
def ratio_factor(grad_norm: Array, weight_norm: Array, limit: Array, eps: ArrayLike) -> Factor:
    floored = jnp.maximum(weight_norm, jnp.asarray(eps, limit.dtype))
    return clip_factor(grad_norm, jnp.where(limit == jnp.inf, limit, limit * floored))
