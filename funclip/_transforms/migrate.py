"""Carry a running job's optimizer state over to another arrangement of transformations."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import DictKey, KeyPath

from funclip._base.states import (
    AdaGCState,
    AnyGuardState,
    ClipState,
    GroupStates,
    NormWindow,
    ScheduleState,
    WindowAndLimit,
    groups_of,
    recent_norms_of,
    states_of,
)
from funclip._base.trees import PyTree
from funclip._transforms.nnx_states import as_saved, as_tuples, is_nnx_state

# What an entry is, whichever chains and wrappers hold it: a type and a field for each named tuple
# above it, and the keys of each dict or module.
Key = tuple[tuple[str, str], ...]

_CLIPPER, _SKIPPER, _ACCUMULATOR = (
    ("funclip", kind) for kind in ("clipper", "skipper", "accumulator")
)


def migrate_state(old_state: PyTree, new_state: PyTree) -> PyTree:
    """`new_state`'s form with `old_state`'s memory, so that a job can change its clipping mid-run.

    Moments and counts are found through `optax.chain`, `apply_if_finite`, `MultiSteps` and `guard`,
    and keep their sharding. If one would be lost, or could go to two places, that is an error. A
    clipper's history is kept if the new limit is of the same kind, and each leaf's follows its
    name. A history that doesn't fit starts anew, with a warning. Call this outside `jit`.

    Args:
        old_state: as the old optimizer left it. Restore a checkpoint into that optimizer's form.
        new_state: from the new optimizer's `init`.

    Notes:
        - With flax nnx, pass each optimizer's `opt_state`, or its `nnx.state`.
        - Counts of steps and skips are kept. So is a loss scale other than 1, if the new guard
          scales the loss. Gradients that are partly accumulated are kept from one `MultiSteps` to
          another, and are otherwise an error.
        - A state knows its leaves' names if its clipper has `track_leaves`, `layer_axes` or groups.
          Without those, or under a new name, a leaf's history starts anew. So do all histories, but
          for a schedule's count, when one clipper becomes several groups.
        - A state doesn't say which `norm_type` its norms had, or which leaves a group covered. If
          you change those, migrate only the optimizer's own state, such as `old_state.inner_state`.

    Examples:
        >>> params, adam = jnp.ones(2), optax.adam(1e-3)
        >>> old = optax.chain(optax.clip_by_global_norm(1.0), adam)
        >>> _, state = old.update(params, old.init(params))
        >>> new = funclip.guard(funclip.clip_by_global_norm(1.0), adam)
        >>> print(funclip.migrate_state(state, new.init(params)).inner_state[0].count)
        1
    """
    leaves = jax.tree.leaves((old_state, new_state))
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
        raise ValueError("migrate_state needs the values of both states. Call it outside jit.")
    if is_nnx_state(new_state):
        return as_saved(migrate_state(as_tuples(old_state), as_tuples(new_state)), new_state)
    olds, news = _entries(old_state), _entries(new_state)
    for key, entries in olds.items():
        _check_has_a_place(key, entries, news.get(key, []))
    migration = _Migration()
    queues = {key: iter(x) for key, x in olds.items() if len(x) == len(news.get(key, ()))}

    def carry(key: Key, new: Any) -> Any:
        return migration.carry(key, next(queues[key]), new) if key in queues else new

    state = _map_entries(carry, new_state)
    unplaced = (x for key in set(olds) - set(queues) if _CLIPPER in key for x in olds[key])
    migration.lost += [x.rule_state for x in unplaced if not groups_of(x)]
    if kinds := sorted({type(x).__name__ for x in migration.lost if jax.tree.leaves(x)}):
        warnings.warn(
            f"The histories {kinds} don't fit the new limits, or some leaves in them, so those "
            "start anew. A history needs the same kind of limit. One for each leaf also needs the "
            "same names, which a state keeps with track_leaves=True.",
            stacklevel=2,
        )
    return state


class _Migration:
    def __init__(self) -> None:
        self.lost: list[PyTree] = []  # the histories that start anew

    def carry(self, key: Key, old: Any, new: Any) -> Any:
        if _CLIPPER in key:
            return self._clipper(old, new)
        if _SKIPPER in key:
            return self._skipper(old, new)
        if _ACCUMULATOR in key:
            fields = "mini_step", "gradient_step", "acc_grads"
            return new._replace(
                **{f: migrate_state(getattr(old, f), getattr(new, f)) for f in fields}
            )
        return _placed(old, new, _name(key))

    def _clipper(self, old: ClipState, new: ClipState) -> ClipState:
        new = _with_fields(new, step_count=old.step_count, clip_count=old.clip_count)
        if groups_of(old):  # its groups are entries of their own
            return new
        if not (groups := groups_of(new)):
            return new._replace(rule_state=self._rule_state(old, new))
        # A schedule's count holds for any group. A history of all leaves' norms holds for none.
        if not isinstance(old.rule_state, ScheduleState):
            self.lost.append(old.rule_state)
            return new
        scheduled = {
            label: group._replace(rule_state=self._history(old.rule_state, group.rule_state))
            for label, group in groups.items()
            if isinstance(group.rule_state, ScheduleState)
        }
        return new._replace(rule_state=GroupStates(groups | scheduled))

    def _rule_state(self, old: ClipState, new: ClipState) -> PyTree:
        if _is_by_leaf(old):
            return self._history_by_leaf(old, new)
        history, fresh = old.rule_state, new.rule_state
        if not any(isinstance(x, WindowAndLimit) for x in (history, fresh)):
            return self._history(history, fresh)
        # The window of `stabilize` and the state of its limit each move by themselves.
        window, limit_state = _window_and_limit(history)
        if isinstance(fresh, WindowAndLimit):
            return WindowAndLimit(*map(self._history, (window, limit_state), fresh))
        return self._history(limit_state if recent_norms_of(fresh) is None else window, fresh)

    def _skipper(self, old: Any, new: Any) -> Any:
        if isinstance(old, optax.ApplyIfFiniteState):
            total, streak = old.total_notfinite, old.notfinite_count
        else:
            total, streak = old.skip_state.skipped_total, old.skip_state.skipped_streak
        if isinstance(new, optax.ApplyIfFiniteState):
            return _with_fields(new, total_notfinite=total, notfinite_count=streak)
        skips = _with_fields(new.skip_state, skipped_total=total, skipped_streak=streak)
        if isinstance(old, optax.ApplyIfFiniteState):
            return new._replace(skip_state=skips)
        history = self._history(old.skip_state.skip_rule_state, skips.skip_rule_state)
        new = new._replace(skip_state=skips._replace(skip_rule_state=history))
        before, losses = (getattr(x, "loss_state", None) for x in (old, new))
        if before is not None and losses is not None:
            history = self._history(before.loss_rule_state, losses.loss_rule_state)
            new = new._replace(loss_state=losses._replace(loss_rule_state=history))
        # A guard that doesn't unscale has a scale of 1. It must neither get nor give another.
        if not (_is_one(old.loss_scale) or _is_one(new.loss_scale)):
            new = _with_fields(new, loss_scale=old.loss_scale, finite_streak=old.finite_streak)
        return new

    def _history(self, old: PyTree, new: PyTree) -> PyTree:
        if _form(old) != _form(new):
            self.lost.append(old)
            return new
        return jax.tree.map(lambda x, like: _placed(x.astype(like.dtype), like), old, new)

    def _history_by_leaf(self, old: ClipState, new: ClipState) -> PyTree:
        """Each entry follows its leaf's name, which only a state with `leaf_ids` knows."""
        history, fresh = old.rule_state, new.rule_state
        old_ids, new_ids = _ids(old), _ids(new)
        if old_ids and old_ids == new_ids:
            return self._history(history, fresh)
        positions = {id_: i for i, id_ in enumerate(old_ids)}
        sources = np.array([positions.get(id_, -1) for id_ in new_ids], int)
        is_new = sources < 0
        lengths = {x.shape[-1] for x in jax.tree.leaves(history) if np.ndim(x)}
        has_names = bool(new_ids) and lengths == {len(positions)} == {len(old_ids)}
        is_same_kind = _form(history)[0] == _form(fresh)[0]
        # Only in adagc does each leaf count its own warm-up, so that a new one can join.
        can_follow = isinstance(history, AdaGCState) or not is_new.any()
        if not (has_names and is_same_kind and can_follow):
            self.lost.append(history)
            return fresh
        if is_new.any():
            self.lost.append(history)

        def reordered(x: Array) -> Array | np.ndarray:
            return np.where(is_new, 0, np.asarray(x)[..., sources]) if np.ndim(x) else x

        return self._history(jax.tree.map(reordered, history), fresh)


def _window_and_limit(rule_state: PyTree) -> tuple[NormWindow | None, PyTree]:
    if isinstance(rule_state, WindowAndLimit):
        return rule_state
    window = recent_norms_of(rule_state)
    return window, rule_state if window is None else None


def _is_one(loss_scale: PyTree) -> bool:
    return all(np.all(x == 1) for x in jax.tree.leaves(loss_scale))  # nnx boxes it


def _is_by_leaf(state: ClipState) -> bool:
    """Whether the history has any vector but a window of the whole tree's norms."""
    windows = states_of(NormWindow, state.rule_state).values()
    vectors = sum(np.ndim(x) > 0 for x in jax.tree.leaves(state.rule_state))
    return vectors > sum(x.recent_norms.ndim == 1 for x in windows)


def _map_entries(on: Callable[[Key, Any], Any], node: Any, key: Key = ()) -> Any:
    """Rebuild a state, with `on` applied to each array, clipper and wrapper in it."""
    labels = tuple(part for part in key if part[0] == "")
    if isinstance(node, ClipState):
        if groups := groups_of(node):
            groups = {k: _map_entries(on, x, (*key, ("", k))) for k, x in groups.items()}
            node = node._replace(rule_state=GroupStates(groups))
        return on((*labels, _CLIPPER), node)
    if isinstance(node, AnyGuardState | optax.ApplyIfFiniteState | optax.MultiStepsState):
        inside = {"clip_state", "inner_state", "inner_opt_state"}.intersection(node._fields)
        node = node._replace(**{f: _map_entries(on, getattr(node, f), key) for f in sorted(inside)})
        kind = _ACCUMULATOR if isinstance(node, optax.MultiStepsState) else _SKIPPER
        return on((*labels, kind), node)
    if jax.tree_util.all_leaves([node]):
        return on(key, node)
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    is_chain = type(node) is tuple and all(isinstance(x, tuple) for x in node)
    keys = (key if is_chain else (*key, _step(node, path)) for path, _ in children)
    mapped = [_map_entries(on, x, below) for below, (_, x) in zip(keys, children, strict=True)]
    return jax.tree.unflatten(structure, mapped)


def _step(node: Any, path: KeyPath) -> tuple[str, str]:
    owner = "" if isinstance(path[0], DictKey) else type(node).__name__
    return owner, jax.tree_util.keystr(path, simple=True)


def _entries(state: PyTree) -> dict[Key, list[Any]]:
    entries = defaultdict(list)

    def note(key: Key, entry: Any) -> Any:
        entries[key].append(entry)
        return entry

    _map_entries(note, state)
    return entries


def _check_has_a_place(key: Key, olds: list[Any], news: list[Any]) -> None:
    if _SKIPPER in key or _ACCUMULATOR in key:
        stays = _ACCUMULATOR in key and len(olds) == len(news)
        calls = [getattr(x, "micro_step", getattr(x, "mini_step", 0)) for x in olds]
        if not stays and any(map(np.any, jax.tree.leaves(calls))):
            raise ValueError(
                "The old state is partway through accumulating, and those gradients would be "
                "lost. Migrate just after a call on which the optimizer stepped."
            )
    elif _CLIPPER not in key and not news:
        raise ValueError(
            f"The old state's {_name(key)} has no place in the new one, and would be lost. Keep "
            "the optimizer and the parameters' names, and restore a checkpoint into the form of "
            "the old optimizer's state."
        )
    elif _CLIPPER not in key and len(olds) != len(news):
        raise ValueError(
            f"{_name(key)} is ambiguous: the old state has {len(olds)} and the new {len(news)}."
        )


def _placed(old: Any, new: Any, name: str = "state") -> Any:
    """`old`, on the devices that it has, unless `new` is on others."""
    if not isinstance(new, jax.Array):
        return old
    dtype = getattr(old, "dtype", new.dtype)
    fits = dtype == new.dtype or np.can_cast(dtype, new.dtype, "safe")
    if np.shape(old) != new.shape or not fits:
        raise ValueError(
            f"The old {name} is {dtype}{list(np.shape(old))}, and would not go whole into the "
            f"new, which is {new.dtype}{list(new.shape)}."
        )
    old = old if dtype == new.dtype and hasattr(old, "dtype") else jnp.asarray(old, new.dtype)
    if isinstance(old, jax.Array) and old.sharding.device_set >= new.sharding.device_set:
        return old
    return jax.device_put(old, new.sharding if new.committed else None)


def _with_fields(state: Any, **fields: Any) -> Any:
    return state._replace(
        **{name: jax.tree.map(_placed, x, getattr(state, name)) for name, x in fields.items()}
    )


def _form(tree: PyTree) -> tuple[Any, list[Any]]:
    return jax.tree.structure(tree), [np.shape(x) for x in jax.tree.leaves(tree)]


def _ids(state: ClipState) -> list[int]:
    return [id_ for ids in jax.tree.leaves(state.leaf_ids) for id_ in np.ravel(ids).tolist()]


def _name(key: Key) -> str:
    return repr("/".join(f"{owner}.{field}" if owner else field for owner, field in key))
