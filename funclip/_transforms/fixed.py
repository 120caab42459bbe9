"""The three ways to apply a limit: to the tree's norm, to each leaf's norm, to each value."""

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.order import EUCLIDEAN, MAXIMUM, Order
from funclip._base.parts import GroupPerPart, OneGroup
from funclip._base.trees import PyTree
from funclip._steps.apply import clamp
from funclip._steps.combine import tree_norms
from funclip._steps.layout import Layout
from funclip._steps.limits import Limit, as_rule
from funclip._steps.policy import Policy
from funclip._transforms.clipper import Recipe, Transformation

# norm_type defaults to text, because optax.inject_hyperparams would trace a number.


def clip_by_global_norm(
    max_norm: Limit,
    *,
    norm_type: float | str = "2",
    eps: ArrayLike = 0.0,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Multiply all gradients by `min(1, max_norm / (norm + eps))`, and keep the norm in state.

    The method is that of Pascanu et al., arXiv 1211.5063.

    Args:
        max_norm: a number, an array, a schedule of the step, or a rule: an optax transformation
            from norms to limits. An infinite limit only measures.
        norm_type: the order p: any number, or text such as "inf".
        eps: added to the norm before the division. torch adds 1e-6.
        layer_axes: for leaves that stack many layers, the axis that counts them, or a tuple of
            such; None for the others. A prefix of the tree, or a function from the tree to one.
            Each layer is then named, tracked and clipped as a leaf of its own would be.
        shard_specs: under `shard_map` or `pmap`, the gradients' PartitionSpecs, or a prefix.
        track_leaves: also keep each leaf's norm.
        float64: accumulate in float64.

    Notes:
        - A rule gets a scalar, and any extra arguments of `update`. A step with a non-finite norm
          moves neither a rule nor a schedule.
        - A negative or NaN limit is a ValueError. One that is known only inside `jit` can't raise:
          the updates are then zero, and `clip_threshold` is NaN.
        - Under `optax.inject_hyperparams`, give an order as text, and list a rule in `static_args`.
        - Entries of `layer_axes` are matched by name, so a dict can describe an equinox or nnx
          model. Leaves that it doesn't name are not stacked. Where the parameters have a list or
          tuple themselves, a tuple gives one entry for each item. The layer axis may be sharded.
        - Leaves keep their dtype, and come back bit for bit when nothing is clipped. None, float0
          and empty leaves pass through, as do the scales of flax's fp8 layers. Integer leaves are
          refused. So is a tree that doesn't fit a state with entries for each leaf.
        - A healthy step passes `jax_debug_nans` and `jax_debug_infs`. Under the second, an infinite
          limit is reported as the largest float.

    Examples:
        >>> clipper = funclip.clip_by_global_norm(1.0)
        >>> grads = jnp.array([3.0, 4.0])
        >>> updates, state = clipper.update(grads, clipper.init(grads))
        >>> print(updates, state.grad_norm)
        [0.6 0.8] 5.0
    """
    policy = Policy(OneGroup(), as_rule("max_norm", max_norm), Order.parse(norm_type), eps)
    return Transformation.of(Recipe(policy, layer_axes, shard_specs, track_leaves, float64))


def clip_by_leaf_norm(
    max_norm: Limit,
    *,
    norm_type: float | str = "2",
    eps: ArrayLike = 0.0,
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Multiply each leaf by `min(1, max_norm / (its own norm + eps))`.

    The limit is a scalar, or a vector with one entry a leaf, in the order of `jax.tree.leaves`.
    Each layer of a leaf in `layer_axes` counts as a leaf.
    A rule is given the vector of the leaves' norms. The state's `grad_norm` is the whole tree's.
    The other arguments are those of `clip_by_global_norm`.

    Examples:
        >>> clipper = funclip.clip_by_leaf_norm(1.0)
        >>> grads = [jnp.array([3.0, 4.0]), jnp.array([0.5])]
        >>> print(*clipper.update(grads, clipper.init(grads))[0])
        [0.6 0.8] [0.5]
    """
    rule = as_rule("max_norm", max_norm, max_ndim=1)
    policy = Policy(GroupPerPart(), rule, Order.parse(norm_type), eps)
    return Transformation.of(Recipe(policy, layer_axes, shard_specs, track_leaves, float64))


def clip_by_value(
    max_value: Limit,
    *,
    norm_type: float | str = "2",
    layer_axes: PyTree = None,
    shard_specs: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Clamp each value to `[-max_value, max_value]`, and keep the norm before and after.

    `norm_type` is the order of the norm that is kept, and that a rule is given. The other
    arguments are those of `clip_by_global_norm`.

    Notes:
        - An inf is clamped, and then shows in the norm alone. Complex leaves are refused.

    Examples:
        >>> clipper = funclip.clip_by_value(3.5)
        >>> grads = jnp.array([3.0, -4.0])
        >>> updates, state = clipper.update(grads, clipper.init(grads))
        >>> print(updates, state.grad_norm)
        [ 3.  -3.5] 5.0
    """
    rule, order = as_rule("max_value", max_value), Order.parse(norm_type)
    policy = Policy(OneGroup(), rule, order, bounds_norm=False)
    return Transformation.of(
        Recipe(policy, layer_axes, shard_specs, track_leaves, float64, _clamp_leaves)
    )


def _clamp_leaves(
    recipe: Recipe, layout: Layout, limit: Array, params: PyTree, /, **_: object
) -> tuple[list[Array], Array, Array]:
    leaves = layout.leaves
    for name, x in zip(leaves.names, leaves.values, strict=True):
        if jnp.iscomplexobj(x):
            raise TypeError(f"Leaf {name!r} is complex, and can't be clipped by value.")

    def by_peak() -> Array:
        return ~(tree_norms(layout, MAXIMUM, recipe.float64).total <= limit)

    def by_count() -> Array:  # a sum, which joins the norms' all-reduce. The CPU would store these.
        beyond = [(~(abs(x.astype(limit.dtype)) <= limit)).astype(x.dtype) for x in leaves.values]
        return tree_norms(layout.holding(beyond), EUCLIDEAN, recipe.float64).total > 0

    fired = lax.platform_dependent(cpu=by_peak, default=by_count) & (limit != jnp.inf)
    clamped = [clamp(x, limit) for x in leaves.values]
    return clamped, fired, recipe.norms(layout.holding(clamped)).total
