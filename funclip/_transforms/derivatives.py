"""Differentiate a guarded step as if a skipped one had never come.

A select drops the NaN of a skipped step, but its derivative multiplies that NaN by zero. A branch
would not, yet it makes XLA copy the state. So the step selects, and only its derivative branches.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from funclip._base.trees import PyTree, is_float

Outcome = tuple[Array, PyTree, PyTree]  # whether a step is taken, its updates, and the new state


def with_skip_safe_derivative(
    step: Callable[[], Outcome], inputs: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Run `step`, which reads `inputs` and `state`. Not taken, it hands on the tangents."""
    if not _is_traced((inputs, state)) and not _is_traced(result := step()):
        return result[1:]  # outside any transformation, where rules may look at their values
    # The jaxpr's constants are all that the step closes over, such as a learning rate.
    closed, shapes = jax.make_jaxpr(step, return_shape=True)()
    state_tree: Any = jax.tree.structure(shapes[2])
    olds = state_tree.flatten_up_to(state)

    def evaluate(constants: list[Any]) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, constants))()

    if any(isinstance(x, jax.Ref) for x in closed.consts):  # custom_jvp can't write to those
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(closed.consts))[1:]

    def jvp(primals: tuple[list[Any], ...], tangents: tuple[list[Any], ...]) -> tuple[Any, Any]:
        constants, (changes, old_changes) = primals[0], tangents
        moving = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]
        outputs = run(*primals)
        floats = [i for i, x in enumerate(outputs) if is_float(x)]

        def by_moving(*values: Array) -> list[Array]:
            moved = dict(zip(moving, values, strict=True))
            results = evaluate([moved.get(i, x) for i, x in enumerate(constants)])
            return [results[i] for i in floats]

        def taken() -> list[Array]:
            at, along = ([xs[i] for i in moving] for xs in (constants, changes))
            return jax.jvp(by_moving, at, along)[1]

        def skipped() -> list[Array]:
            kept = dict(enumerate(old_changes, len(outputs) - len(olds)))
            kept = {i: x for i, x in kept.items() if not isinstance(x, SymbolicZero)}
            zeros = {i: jnp.zeros_like(outputs[i]) for i in floats}
            return [x + kept[i].astype(x.dtype) if i in kept else x for i, x in zeros.items()]

        slopes = dict(zip(floats, jax.lax.cond(outputs[0], taken, skipped), strict=True))
        return outputs, [
            slopes[i] if i in slopes else np.zeros(jnp.shape(x), jax.dtypes.float0)
            for i, x in enumerate(outputs)
        ]

    run: Any = jax.custom_jvp(lambda constants, olds: evaluate(constants))
    run.defjvp(jvp, symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), run(closed.consts, olds))[1:]


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
