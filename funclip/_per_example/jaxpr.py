"""Read a gradient's jaxpr for terms. All that depends on JAX's primitives is here.

Every equation is evaluated as usual. Beside each value goes its **form**: the terms that it is the
sum of, or the reason why it is dense. The caller uses one of the two, and `jit` drops the other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from funclip._base.equations import bind, read
from funclip._base.trees import PyTree
from funclip._per_example.terms import Operand, Term, Unfactorable


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sum:
    """A sum of terms, and inside a `scan` of these carries too. Without any, it is zero."""

    terms: tuple[Term, ...] = ()
    carries: tuple[int, ...] = field(default=(), metadata={"static": True})


@jax.tree_util.register_static
@dataclass(frozen=True)
class Dense:
    reason: str


Form = Sum | Dense
_GIVEN = Dense("it is not made by a product")


def with_forms(function: Callable[[], tuple[list[Array], PyTree]]) -> tuple[Any, list[Form], Any]:
    """`function()` gives gradients and more. Returns the gradients, their forms, and the rest."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    values, forms = _evaluate(closed, [], [])
    grads, rest = jax.tree.unflatten(jax.tree.structure(shapes), values)
    return grads, forms[: len(grads)], rest


def _evaluate(program: Any, inputs: Sequence[Any], given: Sequence[Form]) -> tuple[Any, list[Form]]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))
    forms: dict[Any, Form] = dict(zip(jaxpr.invars, given, strict=True))

    def form(var: Any) -> Form:
        if isinstance(var, Literal):
            return Sum() if _is_real(var) and not np.any(var.val) else _GIVEN
        return forms.get(var, _GIVEN)

    for equation in jaxpr.eqns:
        operands = [read(values, var) for var in equation.invars], list(map(form, equation.invars))
        made, new_forms = _CALLS.get(equation.primitive.name, _primitive)(equation, *operands)
        values.update(zip(equation.outvars, made, strict=True))
        forms.update(zip(equation.outvars, new_forms, strict=True))
    return [read(values, var) for var in jaxpr.outvars], list(map(form, jaxpr.outvars))


def _inline(equation: Any, inputs: list[Any], forms: list[Form]) -> tuple[Any, list[Form]]:
    params = equation.params
    if params.get("differentiated") and params["prevent_cse"]:
        # As `checkpoint` does, or XLA would keep the forward pass's values for this one.
        inputs = lax.optimization_barrier(inputs)
    with equation.ctx.manager:
        return _evaluate(params.get("jaxpr", params.get("call_jaxpr")), inputs, forms)


def _scan(equation: Any, inputs: list[Any], forms: list[Form]) -> tuple[Any, list[Form]]:
    """Stacked layers' gradients are outputs. That of weights which all steps share is a carry."""
    params = equation.params
    if "ft_in" in params:  # newer releases of JAX
        first, carried, _ = map(len, params["ft_in"].unpack())
    else:
        first, carried = params["num_consts"], params["num_carry"]
    length = params["length"]
    constants, start, xs = inputs[:first], inputs[first:][:carried], inputs[first:][carried:]

    def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
        sums = [Sum(carries=(i,)) for i in range(carried)]
        given: list[Form] = [*[_GIVEN] * first, *sums, *[_GIVEN] * len(x)]
        values, body_forms = _evaluate(params["jaxpr"], [*constants, *carry, *x], given)
        return values[:carried], (values[carried:], body_forms)

    with equation.ctx.manager:
        carry, (ys, body_forms) = lax.scan(
            body, start, xs, length, params["reverse"], params["unroll"]
        )

    def result(i: int, form: Form) -> Form:
        if isinstance(form, Dense):
            return form
        if form.carries != ((i,) if i < carried else ()) or not length:
            return Dense("it is not a plain sum over the steps of a scan")
        stacked = Sum(tuple(x.stacked(None if i < carried else length) for x in form.terms))
        return _added(forms[first + i], stacked) if i < carried else stacked

    return [*carry, *ys], [result(i, form) for i, form in enumerate(body_forms)]


def _primitive(equation: Any, inputs: list[Any], forms: list[Form]) -> tuple[Any, list[Form]]:
    name, made = equation.primitive.name, bind(equation, inputs)
    if _is_understood(equation) and jnp.size(made[0]):
        try:
            if name == "dot_general" and (
                through := _dot_of_terms(inputs, forms, **equation.params)
            ):
                shape, dtype = made[0].shape, made[0].dtype
                return [sum(x.dense(shape, dtype) for x in through)], [Sum(through)]
            return made, [_RULES[name][0](inputs, forms, made[0], **equation.params)]
        except Unfactorable:
            pass
    return made, [Dense(f"it comes out of `{name}`")] * len(made)


def _is_understood(equation: Any) -> bool:
    """A rule covers only the settings that it was written for, and no rounding that loses much."""
    name, settings = equation.primitive.name, equation.params
    if name not in _RULES or not _is_real(equation.outvars[0]):
        return False
    known = _RULES[name][1].split()
    is_known = all(key in known or "sharding" in key or x is None for key, x in settings.items())
    return is_known and jnp.finfo(equation.outvars[0].aval.dtype).bits >= 16


def _dot(
    inputs: list[Any], forms: list[Form], _: Array, /, dimension_numbers: Any, **__: Any
) -> Form:
    (left, right), (summed, batch) = inputs, dimension_numbers
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in inputs):
        raise Unfactorable
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    labels = tuple(int(shared.get(dim, left.ndim + dim)) for dim in range(right.ndim))
    free = [dim for dim in range(left.ndim) if dim not in shared.values()]
    axes = [(int(dim), left.shape[dim]) for dim in (*batch[0], *free)]
    axes += [(labels[dim], n) for dim, n in enumerate(right.shape) if dim not in shared]
    return Sum((Term(Operand(left, tuple(range(left.ndim))), Operand(right, labels), tuple(axes)),))


def _dot_of_terms(
    inputs: list[Any], forms: list[Form], dimension_numbers: Any, **_: Any
) -> tuple[Term, ...]:
    """For `w + a @ b`, as LoRA may be written: a's gradient is w's times b, and needn't make it."""
    summed, batch = (tuple(map(tuple, dims)) for dims in dimension_numbers)
    for i, (x, form) in enumerate(zip(inputs, forms, strict=True)):
        terms = form.terms if isinstance(form, Sum) and not form.carries and not batch[0] else ()
        if terms and 2 * sum(term.stored for term in terms) <= x.size:
            other = inputs[1 - i], summed[1 - i]
            try:
                return tuple(term.dot(x.shape, summed[i], *other, first=i == 0) for term in terms)
            except Unfactorable:
                continue
    return ()


def _scatter_add(
    inputs: list[Any], forms: list[Form], _: Array, /, dimension_numbers: Any, mode: Any, **__: Any
) -> Form:
    """The gradient of looking up rows."""
    (table, indices, updates), numbers = inputs, dimension_numbers
    if numbers.operand_batching_dims:
        raise Unfactorable
    spanned = [dim for dim in range(table.ndim) if dim not in numbers.inserted_window_dims]
    window = dict(zip(spanned, numbers.update_window_dims, strict=True))
    sizes = [updates.shape[window[dim]] if dim in window else 1 for dim in range(table.ndim)]
    cut, indexed = _cut_dim(sizes, table), tuple(numbers.scatter_dims_to_operand_dims)
    if sizes[cut] != 1 or cut not in indexed:
        raise Unfactorable
    indices = indices.astype(int)
    last = np.array([table.shape[dim] - sizes[dim] for dim in indexed], indices.dtype)
    inside = jnp.clip(indices, 0, jnp.broadcast_to(last, indices.shape))
    if mode != lax.GatherScatterMode.CLIP:  # rows outside the table are dropped
        is_kept = jnp.expand_dims((inside == indices).all(-1), tuple(window.values()))
        updates = jnp.where(is_kept, updates, 0)
    if (single := window.pop(cut, None)) is not None:
        updates = updates.squeeze(single)
        window = {dim: axis - (axis > single) for dim, axis in window.items()}
    rows = inside[..., indexed.index(cut)]
    return _added(forms[0], _rows(rows, updates, tuple(window.values()), cut, table.shape[cut]))


def _pad(inputs: list[Any], forms: list[Form], made: Array, /, padding_config: Any) -> Form:
    """The gradient of a slice, as of a table of positions."""
    padded = [dim for dim, config in enumerate(padding_config) if any(config)]
    if len(padded) != 1 or forms[1] != Sum() or min(padding_config[padded[0]]) < 0:
        raise Unfactorable
    low, _, between = padding_config[padded[0]]
    return _block(inputs[0], made, padded[0], low, between + 1)


def _update_slice(inputs: list[Any], forms: list[Form], made: Array, /) -> Form:
    _, block, *starts = inputs
    if forms[0] != Sum():
        raise Unfactorable
    cut = _cut_dim(block.shape, made)
    start = jnp.clip(jnp.astype(starts[cut], int), 0, made.shape[cut] - block.shape[cut])
    return _block(block, made, cut, start, 1)


def _cut_dim(sizes: Sequence[int], table: Array) -> int:
    """The one dimension in which a slice is smaller than its table."""
    cut = [dim for dim, size in enumerate(sizes) if size != table.shape[dim]]
    if len(cut) != 1:
        raise Unfactorable
    return cut[0]


def _block(block: Array, made: Array, dim: int, start: Any, stride: int) -> Sum:
    indices = start + stride * jnp.arange(block.shape[dim])
    window = tuple(d for d in range(block.ndim) if d != dim)
    return _rows(indices, block, window, dim, made.shape[dim])


def _rows(indices: Array, updates: Array, window: tuple[int, ...], dim: int, count: int) -> Sum:
    if count == 1:
        raise Unfactorable
    labels, row = tuple(range(updates.ndim)), updates.ndim
    axes = [(label, updates.shape[label]) for label in window]
    axes.insert(dim, (row, count))
    left = Operand(indices, tuple(label for label in labels if label not in window), one_hot=row)
    return Sum((Term(left, Operand(updates, labels), tuple(axes)),))


def _added(first: Form, second: Form) -> Form:
    if isinstance(first, Dense) or isinstance(second, Dense):
        return first if isinstance(first, Dense) else second
    return Sum(first.terms + second.terms, first.carries + second.carries)


def _each(form: Form, change: Callable[[Term], Term]) -> Form:
    if isinstance(form, Dense):
        return form
    if form.carries:
        raise Unfactorable
    return Sum(tuple(map(change, form.terms)))


def _same(inputs: list[Any], forms: list[Form], _: Array, /, **__: Any) -> Form:
    """The same values in the same order."""
    return forms[0]


def _broadcast(
    inputs: list[Any], forms: list[Form], made: Array, /, broadcast_dimensions: Any, **_: Any
) -> Form:
    is_in_order = list(broadcast_dimensions) == sorted(broadcast_dimensions)
    if forms[0] != Sum() and not (is_in_order and jnp.size(inputs[0]) == jnp.size(made)):
        raise Unfactorable
    return forms[0]


def _convert(inputs: list[Any], forms: list[Form], made: Array, /, **_: Any) -> Form:
    """Factors keep their dtype, so they would not overflow or underflow where the cast does."""
    if forms[0] != Sum() and made.dtype == jnp.float16 != jnp.result_type(inputs[0]):
        raise Unfactorable
    return forms[0]


def _transpose(inputs: list[Any], forms: list[Form], _: Array, /, permutation: Any) -> Form:
    return _each(forms[0], lambda term: term.keeping(inputs[0].shape, permutation))


def _reduce_sum(inputs: list[Any], forms: list[Form], _: Array, /, axes: Any, **__: Any) -> Form:
    shape = jnp.shape(inputs[0])
    kept = [dim for dim in range(len(shape)) if dim not in axes]
    return _each(forms[0], lambda term: term.keeping(shape, kept))


def _add(inputs: list[Any], forms: list[Form], _: Array, /, **__: Any) -> Form:
    if jnp.shape(inputs[0]) != jnp.shape(inputs[1]):
        raise Unfactorable
    return _added(*forms)


def _mul(inputs: list[Any], forms: list[Form], _: Array, /, **__: Any) -> Form:
    for form, scalar in zip(forms, reversed(inputs), strict=True):
        if jnp.size(scalar) == 1 and form != Sum():  # zero times NaN isn't zero
            return _each(form, lambda term, by=scalar: term.times(by))  # type: ignore[misc]
    raise Unfactorable


def _div(inputs: list[Any], forms: list[Form], made: Array, /) -> Form:
    if jnp.size(inputs[1]) != 1:
        raise Unfactorable
    return _mul([inputs[0], 1 / jnp.asarray(inputs[1])], [forms[0], Sum()], made)


def _neg(inputs: list[Any], forms: list[Form], made: Array, /) -> Form:
    return _each(forms[0], lambda term: term.times(-jnp.ones((), made.dtype)))


def _is_real(var: Any) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.floating)


_CALLS = {"scan": _scan} | dict.fromkeys(["jit", "closed_call", "remat2", "checkpoint"], _inline)
# Each with the settings that it knows of. A reshape's `dimensions` would transpose.
_RULES: dict[str, tuple[Callable[..., Form], str]] = {
    "add": (_add, ""),
    "add_any": (_add, ""),
    "broadcast_in_dim": (_broadcast, "broadcast_dimensions shape"),
    "convert_element_type": (_convert, "new_dtype weak_type"),
    "copy": (_same, ""),
    "div": (_div, ""),
    "dot_general": (_dot, "dimension_numbers precision preferred_element_type"),
    "dynamic_update_slice": (_update_slice, ""),
    "mul": (_mul, ""),
    "neg": (_neg, ""),
    "pad": (_pad, "padding_config"),
    "pvary": (_same, "axes"),
    "reduce_sum": (_reduce_sum, "axes"),
    "reshape": (_same, "new_sizes"),
    "reshard": (_same, "concrete_mesh"),
    "scatter-add": (
        _scatter_add,
        "dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr",
    ),
    "sharding_constraint": (_same, "context_mesh layout unconstrained_dims"),
    "squeeze": (_same, "dimensions"),
    "transpose": (_transpose, "permutation"),
}
