"""Accumulate, unscale, clip, judge and step, in that order, from one norm."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from funclip._base.checks import check_size
from funclip._base.debug_flags import without_false_alarms
from funclip._base.order import EUCLIDEAN
from funclip._base.parts import Norms
from funclip._base.states import (
    AnyGuardState,
    DetailedGuardState,
    GuardState,
    UpdateNorms,
    loss_state_of,
    states_of,
)
from funclip._base.trees import Leaves, PyTree, is_float, norm_dtype, trained, widen
from funclip._steps.combine import local_norm, tree_norms
from funclip._steps.layout import Layout
from funclip._steps.limits import Limit, select
from funclip._steps.policy import State, skip_rules
from funclip._steps.scaling import LossScale
from funclip._steps.shards import mean_over_devices
from funclip._transforms import accumulation
from funclip._transforms.clipper import MIGRATE, Recipe, Transformation
from funclip._transforms.derivatives import with_skip_safe_derivative
from funclip._transforms.update_if import update_if

_MULTI_STEPS = (
    "optax.MultiSteps can't go around a guard, where its sum would never recover from a NaN, or "
    "inside one, where each micro-batch would be clipped by itself. Pass accumulate=k to stabilize "
    "or guard instead."
)


def guard(
    clipper: optax.GradientTransformation,
    optimizer: optax.GradientTransformation,
    *,
    skip_above: Limit | None = None,
    skip_loss_above: Limit | None = None,
    loss_scale: LossScale | None = None,
    accumulate: int | None = None,
    track_updates: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Clip, then run `optimizer`; but on a bad step give zero updates and leave it as it was.

    A step is bad if its norm is NaN, inf or above `skip_above`. Its norm still shows in `metrics`.

    Args:
        clipper: a funclip clipper, not wrapped or chained.
        optimizer: any transformation. It is given unscaled, clipped gradients.
        skip_above: a number, a schedule or a rule, such as `spike_limit()`.
        skip_loss_above: the same for the loss, which may be negative. Give it, unscaled, as
            `update(..., value=loss)`. A non-finite loss is skipped too.
        loss_scale: turns on dynamic loss scaling. Multiply the loss with `scale_loss`.
        accumulate: average this many calls' gradients into each step. The other calls give zero
            updates. Use it in place of `optax.MultiSteps`, whose sum never recovers from a NaN.
        track_updates: also keep the 2-norms of the updates and of `params`, which `update` then
            needs. With `track_leaves`, those of each leaf too.

    Notes:
        - A skipped step leaves the optimizer and the clipper's rule as they were. A finite value
          above a limit still teaches that limit's rule, and counts as a good step for the loss
          scale.
        - The loss that counts is the mean over the accumulated calls, and over all the devices of a
          `shard_map` or `pmap`. To keep several runs apart, use `vmap`.
        - float16 gradients are unscaled in their weight's dtype, or in float32 without `params`.
        - `accumulate` averages in float32. An optimizer that reads `value`, as `reduce_on_plateau`
          does, gets the mean. Under `loss_scale` that needs `skip_loss_above`, which may be
          infinite.
        - A derivative through several steps is that of the good steps alone.
        - The optimizer's own state is `state.inner_state`. Give that to helpers that look inside,
          such as `optax.contrib.schedule_free_eval_params`.

    Examples:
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
        raise ValueError(_MULTI_STEPS)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be an optax transformation, got {optimizer!r}.")
    if not isinstance(loss_scale, LossScale | None):
        raise ValueError(f"loss_scale must be a funclip.LossScale or None, got {loss_scale!r}.")
    if accumulate is not None:
        check_size("accumulate", accumulate, 1)
    inner = optax.with_extra_args_support(optimizer)
    skip_rule, loss_rule = skip_rules(skip_above, skip_loss_above)
    recipe = clipper.recipe.with_policy(
        skip_rule=skip_rule, loss_rule=loss_rule, scaling=loss_scale
    )
    steps = _Guard(recipe, inner, accumulate or 1, bool(track_updates))
    return optax.GradientTransformationExtraArgs(steps.init, steps.update)


@dataclass(frozen=True, eq=False)
class _Guard:
    recipe: Recipe
    optimizer: optax.GradientTransformationExtraArgs
    accumulate: int
    track_updates: bool

    @property
    def scaling(self) -> LossScale | None:
        return self.recipe.policy.scaling

    def init(self, params: PyTree) -> AnyGuardState:
        def zeros(x: Array) -> Array | None:
            return _wide(jnp.zeros_like(x)) if is_float(x) else None

        clip_state = self.recipe.init(trained(params))
        judging = self.recipe.policy.init_judging(clip_state, detailed=self.track_updates)
        assert judging.skip_state is not None
        state = GuardState(
            clip_state=clip_state,
            skip_state=judging.skip_state,
            inner_state=self.optimizer.init(params),
            loss_scale=jnp.array(self.scaling.init_scale if self.scaling else 1, jnp.float32),
            finite_streak=jnp.zeros((), jnp.int32),
            micro_step=jnp.zeros((), jnp.int32),
            grad_mean=jax.tree.map(zeros, params) if self.accumulate > 1 else None,
        )
        if judging.skip_threshold is None:
            return state
        total, parts = clip_state.grad_norm, clip_state.leaf_grad_norms
        update_norms = jax.tree.map(jnp.zeros_like, UpdateNorms(total, total, parts, parts))
        return DetailedGuardState(
            **state._asdict(),
            skip_threshold=judging.skip_threshold,
            loss_state=judging.loss_state,
            update_norms=update_norms if self.track_updates else None,
        )

    @without_false_alarms
    def update(
        self, updates: PyTree, state: AnyGuardState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AnyGuardState]:
        self._check_made_for_us(state)
        _check_no_multi_steps(state)  # not in `init`: a stored state must open, to be migrated
        layout, grads = self.recipe.layout(updates), Leaves.of(updates)
        dtypes = self._unscaled_dtypes(grads, params)
        if (losses := loss_state_of(state)) is not None:
            extra["value"] = _checked_loss(extra.get("value"), losses.loss_mean.dtype)
        if self.accumulate == 1:
            layout = layout.of_tree(_cast(updates, dtypes))
            return self._step(layout, dtypes, state, params, extra, is_due=True)

        # Every call runs the step on the mean so far, and only the last keeps the result.
        grad_mean = accumulation.add_share(state.grad_mean, grads, self.accumulate)
        layout = layout.of_tree(grads.rebuild(grad_mean.values))
        is_due = state.micro_step + 1 >= self.accumulate
        step = partial(self._step, layout, dtypes, state, params, is_due=is_due)
        has_loss = is_float(extra.get("value")) and not jnp.shape(extra["value"])
        earlier = accumulation.loss_so_far(state, self.scaling) if has_loss else None
        if earlier is not None:
            extra["value"] = (
                earlier + _checked_loss(extra["value"], earlier.dtype) / self.accumulate
            )
        elif has_loss:
            accumulation.check_unread(lambda loss: step(extra | {"value": loss}), extra["value"])

        updates, stepped = step(extra)
        waiting = state._replace(inner_state=stepped.inner_state)  # that one is selected already
        state = select(is_due, stepped, waiting)._replace(
            micro_step=jnp.where(is_due, 0, state.micro_step + 1),
            grad_mean=_zero_unless(~is_due, grad_mean.rebuild(grad_mean.values)),
        )
        if earlier is not None:
            state = accumulation.with_loss_so_far(state, jnp.where(is_due, 0, extra["value"]))
        return updates, state

    def _step(
        self,
        layout: Layout,
        dtypes: list[DTypeLike],
        state: AnyGuardState,
        params: PyTree,
        extra: Mapping[str, Any],
        is_due: Array | bool,
    ) -> tuple[PyTree, AnyGuardState]:
        def step() -> tuple[Array, PyTree, AnyGuardState]:
            norms, aside = self.recipe.norms(layout), layout.aside
            if aside.values:
                norms = norms.with_aside(_all_finite(aside.values))
            before = self._for_decide(state)
            clipped, decision, after = self.recipe.clip(layout, norms, before, params, extra)
            grads = layout.leaves.rebuild(clipped)
            if self.scaling is not None:
                unscaled = (x / state.loss_scale.astype(x.dtype) for x in map(_wide, aside.values))
                grads = aside._replace(tree=grads).rebuild(unscaled)
            grads = _cast(grads, dtypes)

            is_taken = ~decision.skipped & is_due
            update = partial(self.optimizer.update, grads, state.inner_state, params, **extra)
            updates, inner_state = update_if(is_taken, update, state.inner_state)
            decided = {name: x for name, x in after._asdict().items() if x is not None}
            new_state = state._replace(inner_state=inner_state, **decided)
            return is_taken, _zero_unless(is_taken, updates), new_state

        updates, new = with_skip_safe_derivative(step, (layout.leaves.tree, params, extra), state)
        if self.track_updates:
            norms = self._measure_updates(layout, updates, params, like=new.update_norms)
            new = new._replace(update_norms=norms)
        return updates, new

    def _for_decide(self, state: AnyGuardState) -> State:
        return State(
            clip_state=state.clip_state,
            skip_state=state.skip_state,
            loss_scale=state.loss_scale if self.scaling else None,
            finite_streak=state.finite_streak if self.scaling else None,
            skip_threshold=state.skip_threshold if isinstance(state, DetailedGuardState) else None,
            loss_state=loss_state_of(state),
        )

    def _measure_updates(
        self, layout: Layout, updates: PyTree, params: PyTree, like: UpdateNorms
    ) -> UpdateNorms:
        def norms_of(tree: PyTree) -> Norms:
            values = layout.leaves.find_in(trained(tree), "track_updates")
            norms = tree_norms(layout.holding(values), EUCLIDEAN, self.recipe.float64)
            return jax.tree.map(lambda x: x.astype(like.update_norm.dtype), norms)

        of_params, of_updates = norms_of(params), norms_of(updates)
        by_leaf = like.leaf_update_norms is not None
        return UpdateNorms(
            update_norm=of_updates.total,
            param_norm=of_params.total,
            leaf_update_norms=of_updates.parts if by_leaf else None,
            leaf_param_norms=of_params.parts if by_leaf else None,
        )

    def _check_made_for_us(self, state: AnyGuardState) -> None:
        needs = {
            "skip_loss_above": ("loss_state", self.recipe.policy.loss_rule is not None),
            "track_updates": ("update_norms", self.track_updates),
        }
        for option, (field, is_on) in needs.items():
            if is_on != (getattr(state, field, None) is not None):
                made = "without" if is_on else "with"
                raise ValueError(f"The state was made {made} {option}. {MIGRATE}")
        if self.accumulate > 1 and state.grad_mean is None:
            raise ValueError(f"The state was made without accumulate. {MIGRATE}")

    def _unscaled_dtypes(self, grads: Leaves, params: PyTree) -> list[DTypeLike]:
        """Unscaled in float16, gradients would underflow again. They take their weight's dtype."""
        weights = Leaves.of(trained(params))
        wider = dict(zip(weights.paths, map(jnp.result_type, weights.values), strict=True))
        return [
            wider.get(path, jnp.float32) if self.scaling and dtype == jnp.float16 else dtype
            for path, dtype in zip(grads.paths, map(jnp.result_type, grads.values), strict=True)
        ]


def _check_no_multi_steps(state: AnyGuardState) -> None:
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    is_around_us = optax.MultiSteps.update.__code__ in callers  # only the call stack shows that
    if is_around_us or states_of(optax.MultiStepsState, state.inner_state):
        raise ValueError(_MULTI_STEPS)


def _all_finite(values: list[Array]) -> Array:
    """On every device, so that all reach one verdict."""
    # By their norm, whose sums XLA streams, and sends in one all-reduce with the other norms'.
    is_finite = jnp.isfinite(local_norm(jax.lax.stop_gradient(list(map(jnp.asarray, values)))))
    return mean_over_devices(jnp.where(is_finite, 0, jnp.float32(1))) == 0


def _wide(x: Array) -> Array:
    return widen(jnp.asarray(x), norm_dtype([x]))


def _checked_loss(value: Array | None, dtype: DTypeLike) -> Array:
    if value is None:
        raise ValueError("skip_loss_above needs the loss. Call update(..., value=loss).")
    if jnp.shape(value) or jnp.iscomplexobj(value):
        raise ValueError(f"value must be the loss, a real scalar, but is {jax.typeof(value)}.")
    return mean_over_devices(jnp.asarray(value).astype(dtype))


def _cast(tree: PyTree, dtypes: list[DTypeLike]) -> PyTree:
    leaves = Leaves.of(tree)
    return leaves.rebuild(map(jnp.astype, leaves.values, dtypes))


def _zero_unless(condition: Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(condition, x, 0) if is_float(x) else x, tree)
