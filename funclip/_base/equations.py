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
