"""Accumulate, unscale, clip, judge and step, in that order, from one norm."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from funclip._base.checks import check_size
from funclip._base.debug_flags import without_false_alarms
from funclip._base.order import EUCLIDEAN
from funclip._base.states import (
    AnyGuardState,
    DetailedGuardState,
    GuardState,
    UpdateNorms,
    states_of,
)
from funclip._base.trees import Leaves, PyTree, is_float, norm_dtype, trained, widen
from funclip._steps.combine import tree_norms
from funclip._steps.layout import Layout
from funclip._steps.limits import Limit, select
from funclip._steps.policy import State, skip_rules
from funclip._steps.scaling import LossScale
from funclip._steps.shards import mean_over_devices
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
    rules = skip_rules(skip_above, skip_loss_above)
    recipe = clipper.recipe.with_policy(**rules, scaling=loss_scale)
    steps = _Guard(recipe, inner, accumulate or 1, bool(track_updates))
    return optax.GradientTransformationExtraArgs(steps.init, steps.update)


@dataclass(frozen=True, eq=False)
class _Guard:
    recipe: Recipe
    optimizer: optax.GradientTransformationExtraArgs
    every: int
    track_updates: bool

    @property
    def scaling(self) -> LossScale | None:
        return self.recipe.policy.scaling

    def init(self, params: PyTree) -> AnyGuardState:
        def zeros(x: Any) -> jax.Array | None:
            return _wide(jnp.zeros_like(x)) if is_float(x) else None

        clip_state = self.recipe.init(trained(params))
        judging: Any = self.recipe.policy.init_judging(clip_state, detailed=self.track_updates)
        state = GuardState(
            clip_state=clip_state,
            skip_state=judging.skip_state,
            inner_state=self.optimizer.init(params),
            loss_scale=jnp.array(self.scaling.init_scale if self.scaling else 1, jnp.float32),
            finite_streak=jnp.zeros((), jnp.int32),
            micro_step=jnp.zeros((), jnp.int32),
            grad_mean=jax.tree.map(zeros, params) if self.every > 1 else None,
        )
        if judging.skip_threshold is None:
            return state
        total, parts = clip_state.grad_norm, clip_state.leaf_grad_norms
        norms = jax.tree.map(jnp.zeros_like, UpdateNorms(total, total, parts, parts))
        return DetailedGuardState(
            *state,
            judging.skip_threshold,
            judging.loss_state,
            norms if self.track_updates else None,
        )

    @without_false_alarms
    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AnyGuardState]:
        self._check_made_for_us(state)
        _check_no_multi_steps(state)  # not in `init`: a stored state must open, to be migrated
        layout, grads = self.recipe.layout(updates), Leaves.of(updates)
        dtypes = self._dtypes(grads, params)
        if self.recipe.policy.loss_rule is not None:
            extra["value"] = _loss(extra.get("value"), state.loss_state.loss_mean.dtype)
        if self.every == 1:
            cast = _cast(updates, dtypes)
            return self._step(layout.of_tree(cast), dtypes, True, state, params, extra)

        mean = self._added(Leaves.of(state.grad_mean), grads)
        so_far = self._loss_so_far(state, extra.get("value"))
        if so_far is not None:
            extra["value"] = so_far + _loss(extra["value"], so_far.dtype) / self.every
        due, layout = state.micro_step + 1 >= self.every, layout.of_tree(grads.rebuild(mean.values))
        step = partial(self._step, layout, dtypes, due, state, params)
        if so_far is None and _is_loss(extra.get("value")):
            _check_loss_is_unread(lambda value: step(extra | {"value": value}), extra["value"])
        updates, stepped = step(extra)
        waiting = state._replace(inner_state=stepped.inner_state)  # that one is selected already
        state = select(due, stepped, waiting)._replace(
            micro_step=jnp.where(due, 0, state.micro_step + 1),
            grad_mean=_zero_unless(~due, mean.rebuild(mean.values)),
        )
        if so_far is not None:
            state = _with_loss_so_far(state, jnp.where(due, 0, extra["value"]))
        return updates, state

    def _loss_so_far(self, state: Any, value: Any) -> jax.Array | None:
        """The earlier micro-batches' share of the mean loss, which the optimizer may read."""
        if self.recipe.policy.loss_rule is not None:
            return state.loss_state.loss_mean
        if not _is_loss(value) or self.scaling is not None:
            return None
        return jax.lax.bitcast_convert_type(state.finite_streak, jnp.float32)

    def _step(
        self, layout: Layout, dtypes: list[Any], due: Any, state: Any, params: PyTree, extra: Any
    ) -> tuple[PyTree, Any]:
        def step() -> tuple[jax.Array, PyTree, Any]:
            before = State._make(getattr(state, name, None) for name in State._fields)
            if self.scaling is None:
                before = before._replace(loss_scale=None, finite_streak=None)
            norms, aside = self.recipe.norms(layout), layout.aside
            if aside.values:
                norms = norms.with_aside(_all_finite(aside.values))
            clipped, decision, after = self.recipe.clip(layout, norms, before, params, extra)
            grads = layout.leaves.rebuild(clipped)
            if self.scaling is not None:
                unscaled = (x / state.loss_scale.astype(x.dtype) for x in map(_wide, aside.values))
                grads = aside._replace(tree=grads).rebuild(unscaled)
            grads, taken = _cast(grads, dtypes), ~decision.skipped & due
            update = partial(self.optimizer.update, grads, state.inner_state, params, **extra)
            updates, inner = update_if(taken, update, state.inner_state)
            moved = {name: value for name, value in after._asdict().items() if value is not None}
            return taken, _zero_unless(taken, updates), state._replace(inner_state=inner, **moved)

        inputs = layout.leaves.tree, params, extra
        updates, new = with_skip_safe_derivative(step, inputs, state)
        if self.track_updates:
            new = new._replace(
                update_norms=self._measure(layout, updates, params, new.update_norms)
            )
        return updates, new

    def _measure(
        self, layout: Layout, updates: PyTree, params: PyTree, old: UpdateNorms
    ) -> UpdateNorms:
        weights, changes = (
            layout.leaves.find_in(trained(x), "track_updates") for x in (params, updates)
        )
        moved, held = (
            tree_norms(layout.holding(values), EUCLIDEAN, self.recipe.float64)
            for values in (changes, weights)
        )
        pairs = zip((moved.total, held.total, moved.parts, held.parts), old, strict=True)
        found: list[Any] = [None if like is None else x.astype(like.dtype) for x, like in pairs]
        return UpdateNorms(*found)

    def _added(self, mean: Leaves, grads: Leaves) -> Leaves:
        made, given = (
            [(name, jnp.shape(x)) for name, x in zip(found.names, found.values, strict=True)]
            for found in (mean, grads)
        )
        if made != given:
            name, shape = next(x for x in (*given, *made) if x not in made or x not in given)
            raise ValueError(
                f"accumulate adds up gradients like the params that init had, but only one of the "
                f"two has a floating-point leaf {name!r} of shape {shape}. Call init on a tree "
                "like the gradients. For lookahead, put the guard inside it."
            )
        pairs = zip(mean.values, map(jnp.asarray, grads.values), strict=True)
        return mean._replace(values=[old + x.astype(old.dtype) / self.every for old, x in pairs])

    def _check_made_for_us(self, state: Any) -> None:
        needs = {
            "skip_loss_above": ("loss_state", self.recipe.policy.loss_rule is not None),
            "track_updates": ("update_norms", self.track_updates),
        }
        for option, (field, is_on) in needs.items():
            if is_on != (getattr(state, field, None) is not None):
                made = "without" if is_on else "with"
                raise ValueError(f"The state was made {made} {option}. {MIGRATE}")
        if self.every > 1 and state.grad_mean is None:
            raise ValueError(f"The state was made without accumulate. {MIGRATE}")

    def _dtypes(self, grads: Leaves, params: PyTree) -> list[Any]:
        """Unscaled in float16, gradients would underflow again. They take their weight's dtype."""
        weights = Leaves.of(trained(params))
        wider = dict(zip(weights.paths, map(jnp.result_type, weights.values), strict=True))
        return [
            wider.get(path, jnp.float32) if self.scaling and dtype == jnp.float16 else dtype
            for path, dtype in zip(grads.paths, map(jnp.result_type, grads.values), strict=True)
        ]


def _with_loss_so_far(state: Any, loss: jax.Array) -> Any:
    if getattr(state, "loss_state", None) is not None:
        return state._replace(loss_state=state.loss_state._replace(loss_mean=loss))
    # A new field would break checkpoints. Without loss scaling, this one has no other use.
    return state._replace(finite_streak=jax.lax.bitcast_convert_type(loss, jnp.int32))


def _check_no_multi_steps(state: AnyGuardState) -> None:
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    is_around_us = optax.MultiSteps.update.__code__ in callers  # only the call stack shows that
    if is_around_us or states_of(optax.MultiStepsState, state.inner_state):
        raise ValueError(_MULTI_STEPS)


def _check_loss_is_unread(step: Callable[[jax.Array], PyTree], value: jax.Array) -> None:
    """For a state that has no room for the micro-batches' mean loss."""
    program = jax.make_jaxpr(step)(value).jaxpr
    operands = [var for equation in program.eqns for var in equation.invars]
    if any(var is program.invars[0] for var in operands):
        raise ValueError(
            "The optimizer or a rule reads `value`, and would see only the last micro-batch's. "
            "With both accumulate and loss_scale, pass skip_loss_above=jnp.inf, which keeps their "
            "mean in the state."
        )


def _is_loss(value: Any) -> bool:
    return is_float(value) and not jnp.shape(value)


def _all_finite(values: list[jax.Array]) -> jax.Array:
    """On every device, so that all reach one verdict."""
    here = jnp.stack([jnp.isfinite(x).all() for x in values]).all()
    return mean_over_devices(jnp.where(here, 0, jnp.float32(1))) == 0


def _wide(x: jax.Array) -> jax.Array:
    return widen(jnp.asarray(x), norm_dtype([x]))


def _loss(value: Any, dtype: Any) -> jax.Array:
    if value is None:
        raise ValueError("skip_loss_above needs the loss. Call update(..., value=loss).")
    if jnp.shape(value) or jnp.iscomplexobj(value):
        raise ValueError(f"value must be the loss, a real scalar, but is {jax.typeof(value)}.")
    return mean_over_devices(jnp.asarray(value).astype(dtype))


def _cast(tree: PyTree, dtypes: list[Any]) -> PyTree:
    leaves = Leaves.of(tree)
    return leaves.rebuild(map(jnp.astype, leaves.values, dtypes))


def _zero_unless(condition: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(condition, x, 0) if is_float(x) else x, tree)
