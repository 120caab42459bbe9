"""Read what the clippers did from an optimizer's state."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from funclip._base.debug_flags import without_false_alarms
from funclip._base.states import (
    AnyGuardState,
    ClipState,
    NormWindow,
    groups_of,
    recent_norms_of,
    states_of,
)
from funclip._base.trees import PyTree
from funclip._transforms.rules import window_percentile


class ClipperStates(NamedTuple):
    """A clipper in an optimizer's state."""

    state: ClipState
    guard: AnyGuardState | None
    stale: Array | None  # whether the last call left it as it was; None if no call can


@without_false_alarms
def metrics(opt_state: PyTree) -> dict[str, Array]:
    """What clipping did on the last step, as a dict of scalars. Works inside `jit` too.

    The keys are `grad_norm` (before clipping), `clipped_grad_norm`, `clip_scale`,
    `clip_threshold` and `clip_rate` (the share of steps clipped so far). With several clippers or
    groups, each key is led by what tells them apart, as in "actor/grad_norm". A clipper that
    doesn't run on every call also has `stale`: 1 if its figures are of an earlier call. Under
    SGD, whose step shrinks with the gradient, `step_scale` repeats `clip_scale`.

    Under `guard` there are also `stepped` (on this call), `skipped`, `skipped_total`,
    `skipped_streak` and `loss_scale`, and a key for each reason to skip: `skipped_nonfinite`,
    `skipped_spike` and `skipped_bad_limit`. The manual's "Metrics" has all. `stabilize` adds
    `usual_norm`, the median of the last 32 norms before clipping.

    Examples:
        >>> optimizer = optax.chain(funclip.clip_by_global_norm(1.0), optax.adam(1e-3))
        >>> grads = jnp.array([3.0, 4.0])
        >>> _, state = optimizer.update(grads, optimizer.init(grads))
        >>> print(funclip.metrics(state)["clip_scale"])
        0.2
    """
    by_name: dict[str, Array] = {}
    for prefix, (state, guard, stale) in find_states(opt_state).items():
        values = state_metrics(state)
        if _is_sgd(opt_state if guard is None else guard.inner_state):
            values["step_scale"] = state.clip_scale
        if guard is not None:
            values |= (
                skip_metrics(guard) | {"loss_scale": guard.loss_scale} | _update_metrics(guard)
            )
        if stale is not None:
            values["stale"] = stale.astype(jnp.float32)
            if guard is not None:
                values["stepped"] *= 1 - values["stale"]
        by_name |= {prefix + name: x for name, x in values.items()}
    return by_name


def _is_sgd(opt_state: PyTree) -> bool:
    """Whether it keeps no more than a momentum and a schedule's count."""
    plain = optax.EmptyState | optax.TraceState | optax.ScaleByScheduleState
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, plain | ClipState))
    others = [node for node in nodes if not isinstance(node, ClipState)]
    # optax.sgd is a chain of two. One alone may be a group that is set aside.
    return len(others) > 1 and all(isinstance(node, plain) for node in others)


def state_metrics(state: ClipState) -> dict[str, Array]:
    steps = jnp.maximum(state.step_count, 1).astype(jnp.float32)
    values = {
        "grad_norm": state.grad_norm,
        "clipped_grad_norm": state.clipped_grad_norm,
        "clip_scale": state.clip_scale,
        "clip_threshold": state.clip_threshold,
        "clip_rate": state.clip_count.astype(jnp.float32) / steps,
        "sharded_grad_norm": state.sharded_grad_norm,
        "replicated_grad_norm": state.replicated_grad_norm,
    }
    if (window := recent_norms_of(state.rule_state)) is not None:
        values["usual_norm"] = _usual_norm(*window)
    for label, group in groups_of(state).items():
        values |= {f"{label}/{name}": x for name, x in state_metrics(group).items()}
    return {name: value for name, value in values.items() if value is not None}


@jax.jit
@partial(jnp.vectorize, signature="(n),()->()")  # a state under `vmap` holds several runs
def _usual_norm(recent_norms: Array, cursor: Array) -> Array:
    """Zero before the first step."""
    norms = jnp.where(NormWindow(recent_norms, cursor).is_filled, recent_norms, 0)
    return jnp.where(norms.any(), window_percentile(norms, 50), 0)


def skip_metrics(state: Any) -> dict[str, Array]:
    """Of a guard's state or the bridge's. The reasons follow from what both have kept."""
    skips, norm = state.skip_state, state.clip_state.grad_norm
    skipped, finite = skips.skipped == 1, jnp.isfinite(norm)
    limit, losses = (getattr(state, name, None) for name in ("skip_threshold", "loss_state"))
    limits = [state.clip_state.clip_threshold, limit, losses and losses.loss_threshold]
    bad_limit = finite & reduce(jnp.logical_or, map(jnp.isnan, jax.tree.leaves(limits)))
    spike = finite & (~bad_limit if limit is None else norm > limit)
    reasons = {"skipped_spike": spike, "skipped_bad_limit": bad_limit}
    values = {} if limit is None else {"skip_threshold": limit}
    if losses is not None:
        loss = losses.judged_loss
        reasons["skipped_loss"] = ~jnp.isfinite(loss) | (loss > losses.loss_threshold)
        values |= {"judged_loss": loss, "loss_threshold": losses.loss_threshold}
    # With no other reason, a GradScaler found an overflow in what isn't measured here.
    reasons["skipped_nonfinite"] = ~finite | ~reduce(jnp.logical_or, reasons.values())
    counts = {
        "stepped": ~skipped & (state.clip_state.step_count > 0),
        "skipped": skipped,
        "skipped_total": skips.skipped_total,
        "skipped_streak": skips.skipped_streak,
        **{name: skipped & holds for name, holds in reasons.items()},
    }
    return {name: x.astype(jnp.float32) for name, x in counts.items()} | values  # as loggers want


def update_ratio(update_norm: Array, param_norm: Array) -> Array:
    """Zero for weights of zero, such as new biases, against which any step would be infinite."""
    return jnp.where(param_norm == 0, 0, update_norm / jnp.where(param_norm == 0, 1, param_norm))


def _update_metrics(guard: AnyGuardState) -> dict[str, Array]:
    if (norms := getattr(guard, "update_norms", None)) is None:
        return {}
    pair = {"update_norm": norms.update_norm, "param_norm": norms.param_norm}
    return pair | {"update_ratio": update_ratio(**pair)}


def find_states(opt_state: PyTree) -> dict[str, ClipperStates]:
    """Each clipper, by the prefix of its metrics."""
    by_path = dict(_clippers(opt_state, (), None))
    if not by_path:
        raise ValueError(
            f"There is no funclip clipper in this {type(opt_state).__name__}. Pass the state of an "
            "optimizer that has one. In torch, call the wrapper's or the callback's own method."
        )
    return dict(zip(_prefixes(list(by_path)), by_path.values(), strict=True))


def _clippers(
    tree: PyTree, at: KeyPath, stale: Array | None
) -> Iterator[tuple[KeyPath, ClipperStates]]:
    """Walks down through the wrappers that may leave their inner state as it was."""

    def or_if(held: Array) -> Array:
        return held if stale is None else stale | held

    kinds = ClipState | AnyGuardState | optax.MultiStepsState | optax.ApplyIfFiniteState
    for below, node in states_of(kinds, tree).items():
        path, inner = (*at, *below), "inner_state"
        if isinstance(node, ClipState):
            yield path, ClipperStates(node, None, stale)
            continue
        if isinstance(node, optax.MultiStepsState):
            held, inner = node.mini_step != 0, "inner_opt_state"
        elif isinstance(node, optax.ApplyIfFiniteState):
            held = jnp.logical_not(node.last_finite)
        else:
            waits = node.micro_step != 0
            own = stale if node.grad_mean is None else or_if(waits)
            yield (*path, GetAttrKey("clip_state")), ClipperStates(node.clip_state, node, own)
            held = waits | (node.skip_state.skipped == 1)
        yield from _clippers(getattr(node, inner), (*path, GetAttrKey(inner)), or_if(held))


def _prefixes(paths: Sequence[KeyPath]) -> list[str]:
    """The shortest labels that differ: by dict keys, else with positions, else with fields."""
    filters: list[Callable[[object], bool]] = [
        lambda key: isinstance(key, DictKey),
        lambda key: not isinstance(key, GetAttrKey),
        lambda key: True,
    ]
    shared = min(map(len, paths))
    shared = next((n for n in range(shared) if len({p[n] for p in paths}) > 1), shared)
    for keep in filters:
        labels = [
            "".join(
                jax.tree_util.keystr((key,), simple=True) + "/" for key in p[shared:] if keep(key)
            )
            for p in paths
        ]
        if len(set(labels)) == len(paths):
            return labels
    return [f"{i}/" for i in range(len(paths))]
