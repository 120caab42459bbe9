"""Evaluate a jaxpr one equation at a time. JAX has no public function for that."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal


def read(values: Mapping[Any, Any], var: Any) -> Any:
    return var.val if isinstance(var, Literal) else values[var]


def bind(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    primitive, source = equation.primitive, equation.source_info
    scope = source_info_util.current_name_stack() + source.name_stack  # for profilers
    with equation.ctx.manager, source_info_util.user_context(source.traceback, name_stack=scope):
        made = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return made if primitive.multiple_results else [made]


def evaluate_only(closed: Any, wanted: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Some variables of a jaxpr. What they don't need isn't run, so it logs nothing either."""
    program, equations, needed = closed.jaxpr, [], set(map(id, wanted))
    for equation in reversed(program.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    given = zip([*program.constvars, *program.invars], [*closed.consts, *inputs], strict=True)
    values = dict(given)
    for equation in reversed(equations):
        made = bind(equation, [read(values, var) for var in equation.invars])
        values.update(zip(equation.outvars, made, strict=True))
    return [read(values, var) for var in wanted]
