"""Keep or drop an optimizer's new state, without making XLA copy the old one.

Selecting afterwards leaves the updates depending on the old moments. XLA then can't overwrite those
in place, and copies them: the step takes four times as long. So the optimizer's jaxpr is run here,
and each new state array is selected the moment that it is made. The updates then depend on the
selected arrays, and fuse as they do without a guard.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from funclip._base.equations import bind, read
from funclip._base.trees import PyTree
from funclip._steps.limits import select


def update_if(
    condition: Array, update: Callable[[], tuple[PyTree, PyTree]], old_state: PyTree
) -> tuple[PyTree, PyTree]:
    """`update()` if `condition`. Otherwise meaningless updates, and `old_state`."""
    closed, shapes = jax.make_jaxpr(update, return_shape=True)()
    program = closed.jaxpr
    state_tree: Any = jax.tree.structure(shapes[1])
    olds = state_tree.flatten_up_to(old_state)
    first = len(program.outvars) - len(olds)
    slot_of = {id(var): slot for slot, var in enumerate(program.outvars[first:])}
    values: dict[Any, Any] = dict(zip(program.constvars, closed.consts, strict=True))
    selected = {}

    for equation in program.eqns:
        made = bind(equation, [read(values, var) for var in equation.invars])
        for var, value in zip(equation.outvars, made, strict=True):
            if (slot := slot_of.get(id(var))) is not None:
                value = selected[slot] = select(condition, value, olds[slot])
            values[var] = value

    updates, new = (
        [read(values, var) for var in part]
        for part in (program.outvars[:first], program.outvars[first:])
    )
    state = [
        selected[i] if i in selected else select(condition, x, olds[i]) for i, x in enumerate(new)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes[0]), updates), state_tree.unflatten(state)
