"""How an optimizer's results grow with the gradient, read from its jaxpr without running it.

The **degree** of a value is d if multiplying a large gradient by c multiplies the value by c ** d.
Adam's updates have degree 0, and SGD's degree 1. Terms that don't depend on the gradient (old
momentum, weight decay, noise, an epsilon) drop out.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

Degree = float | None  # None if the value doesn't depend on the gradient
UNKNOWN = math.nan

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "shard_map"}
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3, "square": 2}
# A NaN in any input of these is a NaN in the result.
ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "neg", "copy", "convert_element_type", "pvary"}
_KEEP_DEGREE = ARITHMETIC | {
    *("abs", "max", "min", "clamp", "conj", "real", "imag", "complex", "reduce_precision"),
    *("reduce_sum", "reduce_max", "reduce_min", "psum", "psum_invariant", "select_n"),
    *("broadcast_in_dim", "reshape", "transpose", "squeeze", "slice", "split", "concatenate"),
    *("stack", "unstack", "pad", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("stop_gradient", "sharding_constraint", "reshard", "device_put", "optimization_barrier"),
}


def degrees(jaxpr: Any, inputs: Sequence[Degree]) -> list[Degree]:
    """The degree of each output, from those of the inputs."""
    found = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(variables: Sequence[Any]) -> list[Degree]:
        return [None if isinstance(var, Literal) else found.get(var) for var in variables]

    for equation in jaxpr.eqns:
        if any(x is not None for x in of(equation.invars)):
            made = _of_outputs(equation, of(equation.invars))
            for var, degree in zip(equation.outvars, made, strict=True):
                # A comparison only chooses between values, which have their own degrees.
                found[var] = None if var.aval.dtype == jnp.bool_ else degree
    return of(jaxpr.outvars)


def _of_outputs(equation: Any, inputs: list[Degree]) -> list[Degree]:
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if name in _CALLS:
        return degrees(inner[0], inputs)
    if name == "cond":
        return [_common(x) for x in zip(*(degrees(x, inputs[1:]) for x in inner), strict=True)]
    return [_of_primitive(equation, inputs)] * len(equation.outvars)


def _of_primitive(equation: Any, inputs: list[Degree]) -> Degree:
    name, (first, *others) = equation.primitive.name, (x or 0.0 for x in inputs)
    if name in ("mul", "dot_general"):
        return first + others[0]
    if name == "div":
        return first - others[0]
    if name in _ROOTS:
        return first * _ROOTS[name]
    if name == "integer_pow":
        return first * equation.params["y"]
    if name == "pow" and isinstance(power := equation.invars[1], Literal):
        return first * float(power.val)
    if name in ("min", "clamp") and None in inputs and any(inputs):
        return UNKNOWN  # it grows only up to a constant
    if name in _KEEP_DEGREE:
        return _common(inputs)
    # Any function of values that don't grow, such as Muon's iteration, doesn't grow either.
    return 0.0 if name == "sign" or not any(inputs) else UNKNOWN


def _common(terms: Sequence[Degree]) -> Degree:
    distinct = set(terms) - {None}
    return UNKNOWN if len(distinct) > 1 else next(iter(distinct), None)
