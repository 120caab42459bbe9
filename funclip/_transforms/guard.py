"""Accumulate, unscale, clip, judge and step, in that order, from one norm."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from funclip._base.checks import check_size
from funclip._base.states import GuardState
from funclip._base.trees import Leaves, PyTree, is_float, norm_dtype, widen
from funclip._steps.decide import State
from funclip._steps.limits import Limit, as_rule, select
from funclip._steps.scaling import LossScale
from funclip._transforms.clipper import Recipe, Transformation
from funclip._transforms.update_if import update_if


def guard(
    clipper: optax.GradientTransformation,
    optimizer: optax.GradientTransformation,
    *,
    skip_above: Limit | None = None,
    loss_scale: LossScale | None = None,
    accumulate: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Clip, then run `optimizer`; but on a bad step give zero updates and leave it as it was.

    A step is bad if its norm is NaN, inf or above `skip_above`. Its norm still shows in `metrics`.

    Args:
        clipper: a funclip clipper, not wrapped or chained.
        optimizer: any transformation. It is given unscaled, clipped gradients.
        skip_above: a number, a schedule or a rule, such as `spike_limit()`.
        loss_scale: turns on dynamic loss scaling. Multiply the loss with `scale_loss`.
        accumulate: average this many calls' gradients into each step. The other calls give zero
            updates. Use it in place of `optax.MultiSteps`, whose sum never recovers from a NaN.

    Example:
        >>> optimizer = funclip.guard(funclip.clip_by_global_norm(1.0), optax.adam(1e-3))
        >>> grads = jnp.array([jnp.nan, 1.0])
        >>> updates, state = optimizer.update(grads, optimizer.init(grads))
        >>> print(updates, funclip.metrics(state)["skipped"])
        [0. 0.] 1.0
    """
    if not isinstance(clipper, Transformation):
        raise ValueError(
            "clipper must be a funclip clipper, such as clip_by_global_norm(1.0). Chain other "
            "transformations in `optimizer`."
        )
    if isinstance(optimizer, optax.MultiSteps):
        raise ValueError("optimizer is a MultiSteps, which would clip too early. Use `accumulate`.")
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be an optax transformation, got {optimizer!r}.")
    if not isinstance(loss_scale, LossScale | None):
        raise ValueError(f"loss_scale must be a funclip.LossScale or None, got {loss_scale!r}.")
    if accumulate is not None:
        check_size("accumulate", accumulate, 1)
    inner = optax.with_extra_args_support(optimizer)
    skip_rule = as_rule("skip_above", jnp.inf if skip_above is None else skip_above)
    recipe = clipper.recipe.with_policy(skip_rule=skip_rule, scaling=loss_scale)
    steps = _Guard(recipe, inner, accumulate or 1)
    return optax.GradientTransformationExtraArgs(steps.init, steps.update)


@dataclass(frozen=True, eq=False)
class _Guard:
    recipe: Recipe
    optimizer: optax.GradientTransformationExtraArgs
    every: int

    @property
    def scaling(self) -> LossScale | None:
        return self.recipe.policy.scaling

    def init(self, params: PyTree) -> GuardState:
        def zeros(x: Any) -> jax.Array | None:
            return widen(jnp.zeros_like(x), norm_dtype([x])) if is_float(x) else None

        clip_state = self.recipe.init(params)
        return GuardState(
            clip_state=clip_state,
            skip_state=self.recipe.policy.init_skips(clip_state.grad_norm),
            inner_state=self.optimizer.init(params),
            loss_scale=jnp.array(self.scaling.init_scale if self.scaling else 1, jnp.float32),
            finite_streak=jnp.zeros((), jnp.int32),
            micro_step=jnp.zeros((), jnp.int32),
            grad_mean=jax.tree.map(zeros, params) if self.every > 1 else None,
        )

    def update(
        self, updates: PyTree, state: GuardState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GuardState]:
        grads = Leaves.of_gradients(updates)
        dtypes = self._dtypes(grads, params)
        if self.every == 1:
            values = [x.astype(dtype) for x, dtype in zip(grads.values, dtypes, strict=True)]
            return self._step(grads._replace(values=values), dtypes, True, state, params, extra)
        mean = Leaves.of(state.grad_mean)
        values = [
            old + x.astype(old.dtype) / self.every
            for old, x in zip(mean.values, grads.values, strict=True)
        ]
        due, grads = state.micro_step + 1 >= self.every, grads._replace(values=values)
        updates, stepped = self._step(grads, dtypes, due, state, params, extra)
        waiting = state._replace(inner_state=stepped.inner_state)  # that one is selected already
        return updates, select(due, stepped, waiting)._replace(
            micro_step=jnp.where(due, 0, state.micro_step + 1),
            grad_mean=_zero_unless(~due, mean.rebuild(values)),
        )

    def _step(
        self,
        grads: Leaves,
        dtypes: list[Any],
        due: Any,
        state: GuardState,
        params: PyTree,
        extra: Any,
    ) -> tuple[PyTree, GuardState]:
        scaled = (state.loss_scale, state.finite_streak) if self.scaling else ()
        before = State(state.clip_state, state.skip_state, *scaled)
        clipped, decision, after = self.recipe.clip(grads, before, params, extra)
        clipped = [x.astype(dtype) for x, dtype in zip(clipped, dtypes, strict=True)]
        taken = ~decision.skipped & due
        update = partial(self.optimizer.update, grads.rebuild(clipped), state.inner_state, params)
        updates, inner = update_if(taken, partial(update, **extra), state.inner_state)
        moved = {name: value for name, value in after._asdict().items() if value is not None}
        return _zero_unless(taken, updates), state._replace(inner_state=inner, **moved)

    def _dtypes(self, grads: Leaves, params: PyTree) -> list[Any]:
        """Unscaled in float16, gradients would underflow again. They take their weight's dtype."""
        weights = Leaves.of(params)
        wider = {
            path: jnp.result_type(w) for path, w in zip(weights.paths, weights.values, strict=True)
        }
        return [
            wider.get(path, jnp.float32) if self.scaling and x.dtype == jnp.float16 else x.dtype
            for path, x in zip(grads.paths, grads.values, strict=True)
        ]


def _zero_unless(condition: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(condition, x, 0) if is_float(x) else x, tree)
