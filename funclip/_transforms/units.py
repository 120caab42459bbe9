"""Clip each output unit's gradient against the norm of its weights."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.order import EUCLIDEAN
from funclip._base.parts import OneGroup
from funclip._base.trees import Leaves, PyTree, widen
from funclip._steps.apply import scale
from funclip._steps.combine import local_norm
from funclip._steps.decide import Policy
from funclip._steps.limits import Factor, Limit, as_rule, clip_factor
from funclip._steps.shards import Placement, find_placements, mapped_axes
from funclip._transforms.clipper import Recipe, Transformation


def adaptive_grad_clip(
    clipping: Limit,
    eps: ArrayLike = 1e-3,
    axis: int | tuple[int, ...] | None = None,
    *,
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
            The other arguments are as for `clip_by_global_norm`.

    Example:
        >>> clipper, weights = funclip.adaptive_grad_clip(0.5), jnp.array([0.0, 2.0])
        >>> print(clipper.update(jnp.array([3.0, 4.0]), clipper.init(weights), weights)[0])
        [0.6 0.8]
    """
    axes = None if axis is None else tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(a, int) for a in axes or ()):
        raise TypeError(f"axis must be None, an int or a tuple (and static_args), got {axis!r}.")
    policy = Policy(OneGroup(), as_rule("clipping", clipping), EUCLIDEAN, eps, bounds_norm=False)
    return Transformation.of(Recipe(policy, shard_specs, track_leaves, float64, Units(axes)))


@dataclass(frozen=True)
class Units:
    axis: tuple[int, ...] | None

    def axes(self, name: str, shape: tuple[int, ...], output_axis_first: bool) -> tuple[int, ...]:
        """The axes that one unit spans."""
        every = tuple(range(len(shape)))
        if self.axis is not None:
            if not all(-len(shape) <= a < len(shape) for a in self.axis):
                raise ValueError(f"axis {self.axis} doesn't fit leaf {name!r} of shape {shape}.")
            return tuple(sorted({every[a] for a in self.axis}))
        if sum(n != 1 for n in shape) <= 1:
            return every
        return every[1:] if output_axis_first else every[:-1] if len(shape) > 3 else (0,)

    def __call__(
        self,
        recipe: Recipe,
        leaves: Leaves,
        limit: Array,
        params: PyTree,
        /,
        output_axis_first: bool = False,
        **_: object,
    ) -> tuple[list[Array], Array]:
        found = Leaves.of(params)
        weights = dict(zip(found.paths, found.values, strict=True))
        splits = mapped_axes(leaves, recipe.shard_specs)
        placements = find_placements(leaves, recipe.shard_specs)
        clipped, fired = [], jnp.zeros((), limit.dtype)
        for path, name, x, placement in zip(
            leaves.paths, leaves.names, leaves.values, placements, strict=True
        ):
            if path not in weights:
                raise ValueError(f"adaptive_grad_clip needs params, with a weight for {name!r}.")
            by_dim = next(splits)
            shape = tuple(
                n * lax.axis_size(split) if split else n
                for n, split in zip(x.shape, by_dim, strict=False)
            )
            axes = self.axes(name, shape, output_axis_first)
            split = tuple(a for dim, names in enumerate(by_dim) if dim in axes for a in names)
            pair = (unit_norms(y, axes, limit.dtype, Placement(split)) for y in (x, weights[path]))
            factor = ratio_factor(*pair, limit, recipe.policy.eps)
            clipped.append(scale(x, factor))
            fired += placement.sum((~factor.is_one).astype(limit.dtype))
        return clipped, fired > 0


@partial(jax.jit, static_argnames=("axes", "dtype", "placement"))
def unit_norms(x: Array, axes: tuple[int, ...], dtype: np.dtype, placement: Placement) -> Array:
    """One norm for each unit, shaped to broadcast against `x`."""
    norm, kept = local_norm, [dim for dim in range(x.ndim) if dim not in axes]
    for done, dim in reversed(list(enumerate(kept))):
        norm = jax.vmap(norm, in_axes=dim - done)
    local = norm([widen(x, dtype)])
    if placement.shards:
        local = placement.combine(local.ravel(), EUCLIDEAN).reshape(local.shape)
    return jnp.expand_dims(local, axes)


@jax.jit
def ratio_factor(grad_norm: Array, weight_norm: Array, limit: Array, eps: ArrayLike) -> Factor:
    floored = jnp.maximum(weight_norm, jnp.asarray(eps, limit.dtype))
    return clip_factor(grad_norm, jnp.where(limit == jnp.inf, limit, limit * floored))
