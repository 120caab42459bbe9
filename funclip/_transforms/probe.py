"""How far a gradient would move the weights, found by trying the optimizer on it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.equations import bind, read
from funclip._base.order import EUCLIDEAN
from funclip._base.trees import PyTree
from funclip._steps.combine import local_norm, tree_norms
from funclip._steps.layout import Layout

# Beside a gradient this much larger, old momentum and weight decay vanish, and so does the step of
# an optimizer that normalizes. What is left is the part that clipping can shorten.
_MAGNIFICATION = 2.0**16


def relative_step(
    update: Callable[[PyTree], PyTree],
    layout: Layout,
    params: PyTree,
    loss_scale: ArrayLike,
    float64: bool,
) -> Array:
    """The norm of the step that is in proportion to the gradient, over that of the weights."""
    weights = layout.leaves.find_in(params, "stabilize")
    roomy = [x.astype("float32") if x.dtype == "float16" else x for x in layout.leaves.values]
    magnified = layout.leaves.rebuild(
        x * jnp.asarray(_MAGNIFICATION / loss_scale, x.dtype) for x in roomy
    )
    steps = layout.leaves.find_in(_without_effects(lambda: update(magnified)), "stabilize")
    moved, held = (
        tree_norms(layout.holding(lax.stop_gradient(x)), EUCLIDEAN, float64)
        for x in (steps, weights)
    )
    room = local_norm([jnp.where(moved.parts == 0, 0, held.parts)])  # frozen weights give none
    return moved.total / _MAGNIFICATION / jnp.maximum(room, 1)  # weights that are zero may move too


def _without_effects(function: Callable[[], PyTree]) -> PyTree:
    """Run only what the result needs, so that the optimizer logs nothing of this trial."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    program, equations = closed.jaxpr, []
    needed = set(map(id, program.outvars))
    for equation in reversed(program.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    values = dict(zip(program.constvars, closed.consts, strict=True))
    for equation in reversed(equations):
        made = bind(equation, [read(values, var) for var in equation.invars])
        values.update(zip(equation.outvars, made, strict=True))
    return jax.tree.unflatten(
        jax.tree.structure(shapes), [read(values, x) for x in program.outvars]
    )
