"""Each example's gradient, for each leaf dense or as terms."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funclip._base.trees import Leaves, PyTree, is_fp8_state, leaf_name, widen
from funclip._per_example.batches import varying_axes
from funclip._per_example.factored import aligned, pays_off
from funclip._per_example.jaxpr import Dense, Form, Sum, with_forms
from funclip._per_example.terms import Unfactorable

ARRAY = jax.Array | np.ndarray | np.generic


class Settings(NamedTuple):
    loss_fn: Callable[..., Any]
    has_aux: bool
    is_mean: bool
    microbatch_size: int | None


class Call(NamedTuple):
    params: PyTree
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, params: PyTree, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        # Python floats are weights wherever jax.grad would take the tree. In an equinox model,
        # beside functions and flags, they are settings such as a dropout rate.
        if all(isinstance(x, ARRAY | float) for x in jax.tree.leaves(params)):
            params = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, params)
        return cls(params, args, kwargs)

    @property
    def weights(self) -> Leaves:
        leaves = Leaves.of(self.params)
        return leaves.only([i for i, x in enumerate(leaves.values) if isinstance(x, ARRAY)])


def each_gradient(
    settings: Settings, call: Call, examples: PyTree, scale: Array
) -> tuple[list[Array | None], list[Form], PyTree]:
    """For each leaf, its dense gradients or else its terms; and the losses with their aux."""
    leaves = call.weights

    def scaled_loss(values: list[Array], example: PyTree, keys: dict[str, Array]) -> Any:
        result = settings.loss_fn(
            leaves.rebuild(values), example, *call.args, **keys, **call.kwargs
        )
        loss, aux = _checked_loss(result, settings.has_aux)
        return widen(loss, scale.dtype) * scale, (loss, aux)

    def one(example: PyTree, keys: dict[str, Array]) -> Any:
        gradient = partial(jax.grad(scaled_loss, has_aux=True), leaves.values, example, keys)
        grads, forms, rest = with_forms(gradient)
        forms = [_chosen(form, jnp.size(x)) for form, x in zip(forms, grads, strict=True)]
        return (
            [x if isinstance(f, Dense) else None for x, f in zip(grads, forms, strict=True)],
            forms,
            rest,
        )

    return jax.vmap(one)(*examples)


def _chosen(form: Form, size: int) -> Form:
    if isinstance(form, Dense):
        return form
    try:
        terms = aligned(form.terms)
    except Unfactorable:
        return Dense("its uses cut it into different rows and columns")
    return Sum(tuple(terms)) if pays_off(terms, size) else Dense("that is cheaper than its factors")


def check_only_weights(params: PyTree) -> None:
    """flax nnx keeps statistics and random streams in the same tree as the weights."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    leaves = jax.tree.leaves_with_path(params, is_leaf=lambda x: isinstance(x, nnx.Variable))
    for path, x in leaves:
        if isinstance(x, nnx.Variable) and not isinstance(x, nnx.Param):
            raise ValueError(
                f"params has {leaf_name(path)!r}, a {type(x).__name__}, which would get a gradient "
                "or never change. Split the model with nnx.split(model, nnx.Param, ...), and pass "
                "the rest as a further argument."
            )


def checked_weights(leaves: Leaves) -> Leaves:
    if not leaves.paths:
        raise ValueError("params has no floating-point leaf to differentiate by.")
    if any(map(is_fp8_state, leaves.paths)):
        raise ValueError("fp8 scales are no gradients, and can't be averaged over examples.")
    if axes := varying_axes(leaves.values):
        raise ValueError(
            f"params vary over the mesh axes {axes}, so no device sees a whole gradient. Under "
            "shard_map they must be replicated. To shard them, use jit."
        )
    return leaves


def _checked_loss(result: Any, has_aux: bool) -> tuple[Array, PyTree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux=True, loss_fn must return a pair (loss, aux).")
    loss, aux = result if has_aux else (result, None)
    is_array = isinstance(loss, ARRAY | float)
    if not is_array or jnp.shape(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        kind = jax.typeof(loss) if is_array else f"a {type(loss).__name__}; it may need has_aux"
        raise TypeError(f"loss_fn must return one example's loss, a real scalar, but gave {kind}.")
    return jnp.asarray(loss), aux
