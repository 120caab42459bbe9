"""The gradient of a batch, with each example's share clipped."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.checks import check_number, check_size
from funclip._base.trees import Leaves, PyTree, is_fp8_state, norm_dtype, widen
from funclip._per_example.batches import checked_mask, in_microbatches
from funclip._per_example.clip import clipped_sum
from funclip._per_example.factored import Factored, aligned, pays_off
from funclip._per_example.jaxpr import Dense, Form, Sum, with_forms
from funclip._per_example.report import Report, noise_estimates
from funclip._per_example.terms import Unfactorable
from funclip._steps.combine import local_norm
from funclip._transforms.loss_scale import current_scale


def clipped_grad(
    loss_fn: Callable[..., Any],
    max_norm: ArrayLike,
    *,
    has_aux: bool = False,
    reduction: Literal["mean", "sum"] = "mean",
    microbatch_size: int | None = None,
) -> "ClippedGrad":
    """Like `jax.grad` of a batch's mean loss, but each example's gradient is clipped first.

    The result is called as `(params, batch, *args, key=None, mask=None, opt_state=None, **kwargs)`,
    and returns `(grads, report)`. The report has `grad_norms`, `losses`, `aux` and `noise_scale`.
    An example whose gradient is not finite adds nothing. The call is compiled, as by `jax.jit`.

    Args:
        loss_fn: `loss_fn(params, example, *args, **kwargs)` is the loss of one example.
        max_norm: the limit on each example's 2-norm. It may be traced. Infinity only measures.
        has_aux: `loss_fn` returns `(loss, aux)`.
        reduction: the "mean" or the "sum" of the clipped gradients.
        microbatch_size: work on at most this many examples at a time, to save memory.

    Example:
        >>> grad_fn = funclip.clipped_grad(lambda w, x: w @ x, 1.0)
        >>> grads, report = grad_fn(jnp.zeros(2), jnp.array([[3.0, 4.0], [0.0, 0.2]]))
        >>> print(grads, report.grad_norms)
        [0.3 0.5] [5.  0.2]
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (params, example), got {loss_fn!r}.")
    check_number("max_norm", max_norm, "a number, zero or more", lambda x: x >= 0)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", got {reduction!r}.')
    if microbatch_size is not None:
        check_size("microbatch_size", microbatch_size, 1)
    return ClippedGrad(_Settings(loss_fn, has_aux, reduction == "mean", microbatch_size), max_norm)


class _Settings(NamedTuple):
    loss_fn: Callable[..., Any]
    has_aux: bool
    is_mean: bool
    microbatch_size: int | None


class _Call(NamedTuple):
    params: PyTree
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class ClippedGrad:
    _settings: _Settings
    _max_norm: ArrayLike

    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        *args: Any,
        key: Array | None = None,
        mask: ArrayLike | None = None,
        opt_state: PyTree = None,
        **kwargs: Any,
    ) -> tuple[PyTree, Report]:
        """The clipped gradients, with None for leaves that aren't floats, and the report.

        Args:
            batch: a tree whose leaves have a first axis of examples. `args` and `kwargs` don't.
            key: is split, and each example's is passed on as `key=`.
            mask: False for examples that are padding. The mean is over the others.
            opt_state: the state of a `guard` with loss scaling. `grads` are then at its scale.
        """
        mask = mask if mask is None or isinstance(mask, jax.Array) else np.asarray(mask)
        if mask is not None and mask.dtype != bool:  # weights would be read as ones
            check_number("mask", mask, "0 or 1", lambda x: x * x == x, max_ndim=1)
        leaves, structure = jax.tree.flatten(_Call(params, args, kwargs))
        is_traced = [isinstance(x, jax.Array | np.ndarray | np.generic | float) for x in leaves]
        traced = [x if flag else None for x, flag in zip(leaves, is_traced, strict=True)]
        # With their types, since jit would take True for 1.
        static = tuple(
            None if flag else (type(x), x) for x, flag in zip(leaves, is_traced, strict=True)
        )
        scale = 1.0 if opt_state is None else current_scale(opt_state)
        return _run(
            self._settings, structure, static, traced, batch, key, mask, self._max_norm, scale
        )

    def dense_leaves(
        self, params: PyTree, batch: PyTree, *args: Any, key: Array | None = None, **kwargs: Any
    ) -> dict[str, str]:
        """The leaves that hold a whole gradient for each example, and why. Nothing is computed."""

        def forms(batch: PyTree) -> list[Form]:
            examples = _examples(batch, key, checked_mask(batch, None), ())
            return _gradients(self._settings, _Call(params, args, kwargs), examples, jnp.ones(()))[
                1
            ]

        found = zip(Leaves.of(params).names, jax.eval_shape(forms, batch), strict=True)
        return {name: form.reason for name, form in found if isinstance(form, Dense)}


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    settings: _Settings,
    structure: Any,
    static: tuple[Any, ...],
    traced: list[Any],
    batch: PyTree,
    key: Array | None,
    mask: Any,
    max_norm: Array,
    scale: Array,
) -> tuple[PyTree, Report]:
    call = structure.unflatten(
        x if s is None else s[1] for x, s in zip(traced, static, strict=True)
    )
    leaves, mask = _checked_leaves(call.params), checked_mask(batch, mask)
    axes = _varying_axes((batch, mask))  # of a shard_map that splits the batch
    if axes:  # or each example's gradient would be summed with those on the other devices
        mask = _varying(mask, axes)
        call = call._replace(params=leaves.rebuild(_varying(x, axes) for x in leaves.values))
    dtype = norm_dtype(leaves.values)
    limit, scale = jnp.astype(max_norm, dtype), jnp.astype(scale, dtype)
    limit = jnp.where(limit < 0, jnp.nan, limit)  # too late to raise; no gradient is flipped
    count = jnp.maximum(lax.psum(mask.sum(dtype=dtype), axes), 1) if settings.is_mean else 1
    weight = jnp.ones((), dtype) / count

    def clip(examples: PyTree, mask: Array) -> tuple[list[Array], PyTree]:
        grads, forms, (losses, aux) = _gradients(settings, call, examples, scale)
        add_up = partial(_add_up, [jnp.shape(x) for x in leaves.values])
        if (mesh := jax.typeof(mask).sharding.mesh).explicit_axes:
            # The compiler can shard these sums. Explicit types would call them ambiguous.
            out = (
                [jax.typeof(x).sharding.update(mesh=mesh) for x in leaves.values],
                jax.typeof(mask).sharding,
            )
            add_up = jax.sharding.auto_axes(add_up, out_sharding=out)
        sums, norms = add_up(grads, forms, mask, losses, limit, scale, weight)
        return sums, (norms, jnp.where(mask, losses, 0), aux)

    examples, size = _examples(batch, key, mask, axes), settings.microbatch_size or len(mask)
    sums, (norms, losses, aux) = in_microbatches(clip, examples, mask, size)
    sums = lax.psum(sums, axes)
    kept, norm_of_sum = mask & jnp.isfinite(norms), local_norm(sums) / scale * count
    estimates = noise_estimates(jnp.minimum(norms, limit), kept, norm_of_sum, axes)
    grads = map(jnp.astype, sums, map(jnp.result_type, leaves.values))
    by_slot = dict(zip(leaves.slots, grads, strict=True))
    params_tree: Any = jax.tree.structure(call.params)
    return params_tree.unflatten(map(by_slot.get, range(params_tree.num_leaves))), Report(
        norms, losses, aux, *estimates
    )


def _gradients(
    settings: _Settings, call: _Call, examples: PyTree, scale: Array
) -> tuple[list[Array | None], list[Form], PyTree]:
    """For each leaf, its dense gradients or else its terms; and the losses with their aux."""
    leaves = Leaves.of(call.params)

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


def _add_up(
    shapes: list[tuple[int, ...]],
    grads: list[Any],
    forms: list[Form],
    mask: Array,
    losses: Array,
    limit: Array,
    *scalars: Array,
) -> tuple[list[Array], Array]:
    used = {
        i: Factored.of(form.terms, shapes[i], limit.dtype) if isinstance(form, Sum) else grads[i]
        for i, form in enumerate(forms)
        if isinstance(form, Dense) or form.terms
    }
    sums, norms = clipped_sum(list(used.values()), mask, losses, limit, *scalars)
    by_leaf, zero = dict(zip(used, sums, strict=True)), jnp.zeros_like(norms.sum())
    return [by_leaf.get(i, jnp.broadcast_to(zero, shape)) for i, shape in enumerate(shapes)], norms


def _examples(batch: PyTree, key: Array | None, mask: Array, axes: tuple[Any, ...]) -> PyTree:
    if key is None:
        return batch, {}
    # The keys of the whole batch, of which this device takes its share.
    keys = jax.random.split(key, (lax.axis_size(axes) if axes else 1, len(mask)))
    keys = keys[lax.axis_index(axes) if axes else 0]
    sharding = jax.typeof(mask).sharding
    return batch, {"key": jax.sharding.reshard(keys, sharding) if any(sharding.spec) else keys}


def _checked_leaves(params: PyTree) -> Leaves:
    leaves = Leaves.of(params)
    if not leaves.paths:
        raise ValueError("params has no floating-point leaf to differentiate by.")
    if any(map(is_fp8_state, leaves.paths)):
        raise ValueError("fp8 scales are no gradients, and can't be averaged over examples.")
    if axes := _varying_axes(leaves.values):
        raise ValueError(
            f"params vary over the mesh axes {axes}, so no device sees a whole gradient. Under "
            "shard_map they must be replicated. To shard them, use jit."
        )
    return leaves


def _checked_loss(result: Any, has_aux: bool) -> tuple[Array, PyTree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux=True, loss_fn must return a pair (loss, aux).")
    loss, aux = result if has_aux else (result, None)
    is_array = isinstance(loss, jax.Array | np.ndarray | np.generic | float)
    if not is_array or jnp.shape(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        found = jax.typeof(loss) if is_array else f"a {type(loss).__name__}; it may need has_aux"
        raise TypeError(f"loss_fn must return one example's loss, a real scalar, but gave {found}.")
    return jnp.asarray(loss), aux


def _varying_axes(tree: PyTree) -> tuple[Any, ...]:
    found = {axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).manual_axis_type.varying}
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in found)


def _varying(x: Array, axes: tuple[Any, ...]) -> Array:
    return lax.pcast(x, tuple(a for a in axes if a not in _varying_axes(x)), to="varying")
