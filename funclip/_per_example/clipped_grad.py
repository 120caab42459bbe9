"""The gradient of a batch, with each example's share clipped."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._base.checks import check_number, check_size
from funclip._base.trees import PyTree, norm_dtype
from funclip._per_example.batches import (
    check_sees_whole_batch,
    checked_mask,
    in_microbatches,
    on_every_device,
    varying,
    varying_axes,
    with_keys,
)
from funclip._per_example.choices import auto_limit, check_can_choose_limit, check_options
from funclip._per_example.clip import add_up
from funclip._per_example.gradients import (
    ARRAY,
    Call,
    Settings,
    check_only_weights,
    checked_weights,
    each_gradient,
)
from funclip._per_example.jaxpr import Dense, Form
from funclip._per_example.report import Report, noise_estimates
from funclip._steps.combine import local_norm
from funclip._transforms.loss_scale import current_scale


def clipped_grad(
    loss_fn: Callable[..., Any],
    max_norm: ArrayLike | Literal["auto"],
    *,
    has_aux: bool = False,
    reduction: Literal["mean", "sum"] = "mean",
    microbatch_size: int | None = None,
) -> "ClippedGrad":
    """Like `jax.grad` of a batch's mean loss, but each example's gradient is clipped first.

    The result is called as `(params, batch, *args, key=None, mask=None, opt_state=None, **kwargs)`,
    and returns `(grads, report)`. The report has `grad_norms`, `losses`, `aux` and `noise_scale`.
    An example whose gradient is not finite adds nothing. If all are such, the mean is NaN, so that
    a `guard` skips the step. An empty batch gives zeros. The call is compiled, as by `jax.jit`.

    Args:
        loss_fn: `loss_fn(params, example, *args, **kwargs)` is the loss of one example.
        max_norm: the limit on each example's 2-norm. It may be traced. Infinity only measures.
            "auto" is four times the median of the batch's norms, but at least 3. It gives no
                privacy guarantee.
        has_aux: `loss_fn` returns `(loss, aux)`.
        reduction: the "mean" or the "sum" of the clipped gradients.
        microbatch_size: work on at most this many examples at a time, to save memory.

    Notes:
        - `key` gives each example a random key, which `loss_fn` gets as `key=`. `mask` is False for
          padding, and the mean is over the others. `opt_state` is that of a `guard` with loss
          scaling; don't call `scale_loss` then. Other arguments are not batched, and a new Python
          value among them compiles the call again.
        - A leaf that is no floating-point array gets None, so an equinox model can be passed whole.
          Split an nnx model that has statistics or random streams with `nnx.split(model, nnx.Param,
          ...)`, pass the rest as a further argument, and give dropout `rngs=nnx.Rngs(key)`.
        - Under `jit`, shard the batch and the weights as you like. Under `shard_map`, keep the
          weights replicated. With `check_vma=False` or under `pmap`, `grads` is of this device's
          examples: give each device its own key, and average the results. "auto" and a masked mean
          are refused there.
        - Factors are found in matrix products, einsums, lookups and slices, with tied and reused
          weights, through reshapes, transposes, casts and scalar factors, inside `jit`,
          `checkpoint` and `scan`. Any other leaf holds a gradient for each example, as do
          convolutions, casts down to float16, and weights that the loss penalizes. `dense_leaves`
          on the result lists them.
        - All layers' factors are held until the norms are known, which undoes part of what
          `checkpoint` saves. An example whose norm they can't give accurately is made dense by
          itself. Products run at full float32 precision, which is slower than the default on a GPU
          or TPU.
        - A negative limit is an error; one that is traced makes `grads` NaN. fp8 layers are
          refused, and JAX may refuse a reverse-mode derivative of the result.

    Examples:
        >>> grad_fn = funclip.clipped_grad(lambda w, x: w @ x, 1.0)
        >>> grads, report = grad_fn(jnp.zeros(2), jnp.array([[3.0, 4.0], [0.0, 0.2]]))
        >>> print(grads, report.grad_norms)
        [0.3 0.5] [5.  0.2]
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (params, example), got {loss_fn!r}.")
    check_options(max_norm, reduction)
    if microbatch_size is not None:
        check_size("microbatch_size", microbatch_size, 1)
    if not (inspect.isroutine(loss_fn) or isinstance(loss_fn, partial)):
        loss_fn = partial(loss_fn)  # jit must hash it, and a module may hold arrays
    settings = Settings(loss_fn, has_aux, reduction == "mean", microbatch_size)
    return ClippedGrad(settings, None if isinstance(max_norm, str) else max_norm)


@dataclass(frozen=True, eq=False)
class ClippedGrad:
    _settings: Settings
    _max_norm: ArrayLike | None  # None for "auto"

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
                What isn't an array in those is compiled in.
            key: is split, and each example's is passed on as `key=`.
            mask: False for examples that are padding. The mean is over the others.
            opt_state: the state of a `guard` with loss scaling. `grads` are then at its scale.
        """
        check_only_weights(params)
        mask = mask if mask is None or isinstance(mask, jax.Array) else np.asarray(mask)
        if mask is not None and mask.dtype != bool:  # weights would be read as ones
            check_number("mask", mask, "0 or 1", lambda x: x * x == x, max_ndim=1)
        leaves, structure = jax.tree.flatten(Call.of(params, args, kwargs))
        is_traced = [isinstance(x, ARRAY) for x in leaves]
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
        call = Call.of(params, args, kwargs)

        def forms(batch: PyTree) -> list[Form]:
            examples = with_keys(batch, key, checked_mask(batch, None), ())
            return each_gradient(self._settings, call, examples, jnp.ones(()))[1]

        named = zip(call.weights.names, jax.eval_shape(forms, batch), strict=True)
        return {name: form.reason for name, form in named if isinstance(form, Dense)}


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    settings: Settings,
    structure: Any,
    static: tuple[Any, ...],
    traced: list[Any],
    batch: PyTree,
    key: Array | None,
    mask: Any,
    max_norm: Array | None,
    scale: Array,
) -> tuple[PyTree, Report]:
    call = structure.unflatten(
        x if s is None else s[1] for x, s in zip(traced, static, strict=True)
    )
    needs_whole_batch = max_norm is None or (mask is not None and settings.is_mean)
    leaves, mask = checked_weights(call.weights), checked_mask(batch, mask)
    if not (length := len(mask)):  # as Poisson sampling may give; one masked example stands in
        batch, mask = jax.tree.map(
            lambda x: jnp.zeros_like(x, shape=(1, *x.shape[1:])), (batch, mask)
        )
    axes = varying_axes((batch, mask))  # of a shard_map that splits the batch
    if needs_whole_batch:
        check_sees_whole_batch()
    if max_norm is None:
        check_can_choose_limit(length * (lax.axis_size(axes) if axes else 1))
    if axes:  # or each example's gradient would be summed with those on the other devices
        mask = varying(mask, axes)
        call = call._replace(params=leaves.rebuild(varying(x, axes) for x in leaves.values))
    dtype = norm_dtype(leaves.values)
    limit, scale = (
        jnp.astype(jnp.inf if max_norm is None else max_norm, dtype),
        jnp.astype(scale, dtype),
    )
    limit = jnp.where(limit < 0, jnp.nan, limit)  # too late to raise; no gradient is flipped
    count = jnp.maximum(lax.psum(mask.sum(dtype=dtype), axes), 1) if settings.is_mean else 1
    weight = jnp.ones((), dtype) / count

    size = settings.microbatch_size or len(mask)
    # A mean of no good example is NaN, so that a guard skips the step. Where `add_up` sees the
    # whole batch it does that through the weights, which spares a copy of the sums.
    is_whole = size >= len(mask) and not axes

    def clip(limit: Array, examples: PyTree, mask: Array) -> tuple[list[Array], PyTree]:
        grads, forms, (losses, aux) = each_gradient(settings, call, examples, scale)
        shapes = [jnp.shape(x) for x in leaves.values]
        total = partial(add_up, shapes, settings.is_mean and is_whole)
        if (mesh := jax.typeof(mask).sharding.mesh).explicit_axes:
            # The compiler can shard these sums. Explicit types would call them ambiguous.
            out = (
                [jax.typeof(x).sharding.update(mesh=mesh) for x in leaves.values],
                jax.typeof(mask).sharding,
            )
            total = jax.sharding.auto_axes(total, out_sharding=out)
        sums, norms = total(grads, forms, mask, losses, limit, scale, weight)
        return sums, (norms, jnp.where(mask, losses, 0), aux)

    examples = with_keys(batch, key, mask, axes)
    if max_norm is None:  # measure first. Without micro-batches, XLA shares the work of both
        norms = in_microbatches(partial(clip, limit), examples, mask, size)[1][0]
        limit = lax.stop_gradient(auto_limit(on_every_device(norms, axes), jnp)).astype(dtype)
    sums, (norms, losses, aux) = in_microbatches(partial(clip, limit), examples, mask, size)
    sums, kept = lax.psum(sums, axes), mask & jnp.isfinite(norms)
    if settings.is_mean and not is_whole:
        tried, good = lax.psum((mask.sum(), kept.sum()), axes)
        sums = [jnp.where((tried > 0) & (good == 0), jnp.nan, x) for x in sums]
    norm_of_sum = local_norm(sums) / scale * count
    estimates = noise_estimates(jnp.minimum(norms, limit), kept, norm_of_sum, axes)
    grads = map(jnp.astype, sums, map(jnp.result_type, leaves.values))
    by_slot = dict(zip(leaves.slots, grads, strict=True))
    params_tree: Any = jax.tree.structure(call.params)
    tree = params_tree.unflatten(map(by_slot.get, range(params_tree.num_leaves)))
    norms, losses, aux = jax.tree.map(lambda x: x[:length], (norms, losses, aux))
    return tree, Report(norms, losses, aux, *estimates)
