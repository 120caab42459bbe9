"""Read what the clippers did from an optimizer's state."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from funclip._base.states import ClipState, GuardState, SkipState, states_of
from funclip._base.trees import PyTree


def metrics(opt_state: PyTree) -> dict[str, Array]:
    """What clipping did on the last step, as a dict of scalars. Works inside `jit` too.

    The keys are `grad_norm` (before clipping), `clipped_grad_norm`, `clip_scale`,
    `clip_threshold` and `clip_rate` (the share of steps clipped so far). Under `guard` there are
    also `skipped`, `skipped_total`, `skipped_streak` and `loss_scale`. With several clippers,
    each key is led by what tells them apart, as in "actor/grad_norm".

    Example:
        >>> optimizer = optax.chain(funclip.clip_by_global_norm(1.0), optax.adam(1e-3))
        >>> grads = jnp.array([3.0, 4.0])
        >>> _, state = optimizer.update(grads, optimizer.init(grads))
        >>> print(funclip.metrics(state)["clip_scale"])
        0.2
    """
    return {
        prefix + name: value
        for prefix, (_, state, guard) in find_states(opt_state).items()
        for name, value in (state_metrics(state) | _guard_metrics(guard)).items()
    }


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
    return {name: value for name, value in values.items() if value is not None}


def skip_metrics(state: SkipState) -> dict[str, Array]:
    names = "skipped", "skipped_total", "skipped_streak"
    return {name: getattr(state, name).astype(jnp.float32) for name in names}  # as loggers want


def _guard_metrics(guard: GuardState | None) -> dict[str, Array]:
    return (
        {} if guard is None else {**skip_metrics(guard.skip_state), "loss_scale": guard.loss_scale}
    )


def find_states(opt_state: PyTree) -> dict[str, tuple[KeyPath, ClipState, GuardState | None]]:
    """Each clipper's path and state, and its guard's state, by the prefix of its metrics."""
    found = states_of(ClipState, opt_state)
    if not found:
        raise ValueError(
            f"There is no funclip clipper in this {type(opt_state).__name__}. Pass the state of an "
            "optimizer that has one."
        )
    guards = {
        (*p, GetAttrKey("clip_state")): s for p, s in states_of(GuardState, opt_state).items()
    }
    entries = [(path, state, guards.get(path)) for path, state in found.items()]
    return dict(zip(_prefixes(list(found)), entries, strict=True))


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
