"""Accumulate, unscale, clip, judge and step, in that order, from one norm."""

import logging
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from funclip._base.checks import check_size
from funclip._base.debug_flags import without_false_alarms
from funclip._base.order import EUCLIDEAN
from funclip._base.parts import Norms
from funclip._base.states import AnyGuardState, DetailedGuardState, GuardState, UpdateNorms
from funclip._base.trees import Leaves, PyTree, is_float, norm_dtype, widen
from funclip._steps.combine import tree_norms
from funclip._steps.layout import Layout
from funclip._steps.limits import Limit, PreviewRule, StepRule, select
from funclip._steps.policy import State, skip_rules
from funclip._steps.preview import Preview
from funclip._steps.scaling import LossScale
from funclip._steps.shards import mean_over_devices
from funclip._transforms.clipper import MIGRATE, Recipe, Transformation
from funclip._transforms.derivatives import with_skip_safe_derivative
from funclip._transforms.probe import Probe, trained
from funclip._transforms.update_if import update_if

MULTI_STEPS = (
    "This guard is inside optax.MultiSteps, whose sum never recovers from a NaN: after one bad "
    "micro-batch, every step is skipped. Pass accumulate=k to stabilize or guard instead."
)
LAST_LOSS = (
    "With both accumulate and loss_scale, the optimizer is given the last micro-batch's `value`. "
    "For their mean, pass skip_loss_above=jnp.inf, which keeps it in the state."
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
        raise ValueError("optimizer is a MultiSteps, which would clip too early. Use `accumulate`.")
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
            return widen(jnp.zeros_like(x), norm_dtype([x])) if is_float(x) else None

        _warn_under_multi_steps()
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
        layout, grads = self.recipe.layout(updates), Leaves.of(updates)
        dtypes = self._dtypes(grads, layout, params)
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
        updates, stepped = self._step(layout, dtypes, due, state, params, extra)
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
        if not is_float(value) or jnp.shape(value):
            return None
        if self.scaling is not None:
            logging.getLogger("funclip").warning(LAST_LOSS)
            return None
        return jax.lax.bitcast_convert_type(state.finite_streak, jnp.float32)

    def _step(
        self, layout: Layout, dtypes: list[Any], due: Any, state: Any, params: PyTree, extra: Any
    ) -> tuple[PyTree, Any]:
        def step() -> tuple[jax.Array, PyTree, Any]:
            before = State._make(getattr(state, name, None) for name in State._fields)
            if self.scaling is None:
                before = before._replace(loss_scale=None, finite_streak=None)
            norms, for_rules = self.recipe.norms(layout), dict(extra)
            if isinstance(self.recipe.policy.rule, PreviewRule):
                for_rules["preview"] = self._preview(layout, norms, dtypes, state, params, extra)
            clipped, decision, after = self.recipe.clip(layout, norms, before, params, for_rules)
            grads, taken = _cast(layout.leaves.rebuild(clipped), dtypes), ~decision.skipped & due
            update = partial(self.optimizer.update, grads, state.inner_state, params, **extra)
            updates, inner = update_if(taken, update, state.inner_state)
            moved = {name: value for name, value in after._asdict().items() if value is not None}
            return taken, _zero_unless(taken, updates), state._replace(inner_state=inner, **moved)

        inputs = layout.leaves.values, params, extra
        updates, new = with_skip_safe_derivative(step, inputs, state)
        if self.track_updates:
            new = new._replace(
                update_norms=self._measure(layout, updates, params, new.update_norms)
            )
        return updates, new

    def _preview(
        self, layout: Layout, norms: Norms, dtypes: Any, state: Any, params: PyTree, extra: Any
    ) -> Preview:
        layout = layout.of_tree(_cast(layout.leaves.rebuild(layout.leaves.values), dtypes))
        scale = state.loss_scale.astype(norms.parts.dtype) if self.scaling else 1
        with_lengths = isinstance(self.recipe.policy.rule, StepRule)
        probe = Probe(
            lambda *x: self.optimizer.update(*x, params, **extra), layout, state.inner_state
        )
        return probe.preview(norms.parts / scale, params, with_lengths, self.recipe.float64)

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

    def _dtypes(self, grads: Leaves, layout: Layout, params: PyTree) -> list[Any]:
        """Unscaled in float16, gradients would underflow again. They take their weight's dtype."""
        weights, unscaled = (
            Leaves.of(trained(params)),
            set(layout.leaves.paths if self.scaling else ()),
        )
        wider = dict(zip(weights.paths, map(jnp.result_type, weights.values), strict=True))
        return [
            wider.get(path, jnp.float32) if path in unscaled and dtype == jnp.float16 else dtype
            for path, dtype in zip(grads.paths, map(jnp.result_type, grads.values), strict=True)
        ]


def _with_loss_so_far(state: Any, loss: jax.Array) -> Any:
    if getattr(state, "loss_state", None) is not None:
        return state._replace(loss_state=state.loss_state._replace(loss_mean=loss))
    # A new field would break checkpoints. Without loss scaling, this one has no other use.
    return state._replace(finite_streak=jax.lax.bitcast_convert_type(loss, jnp.int32))


def _warn_under_multi_steps() -> None:
    """Only the call stack shows what is around us, and a compiled step can say nothing later."""
    if any(f.f_code is optax.MultiSteps.init.__code__ for f, _ in traceback.walk_stack(None)):
        logging.getLogger("funclip").warning(MULTI_STEPS)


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
