"""What clippers and guards remember. The field names are the checkpoint format."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from funclip._base.trees import PyTree

RECENT_NORMS = 32  # in the window of `stabilize`


class ClipState(NamedTuple):
    """The state of every clipper. Norms are float32, or float64 where the gradients are.

    Attributes:
        grad_norm: the norm of the whole tree on the last step, before clipping.
        clipped_grad_norm: the same after clipping.
        clip_scale: the second over the first.
        clip_threshold: the last limit; the largest, if each leaf has its own.
        step_count: steps so far.
        clip_count: steps that had a finite norm and were clipped.
        rule_state: the state of the schedule or rule that sets the limit.
        sharded_grad_norm: with `shard_specs`, the norm of the leaves that they split.
        replicated_grad_norm: with `shard_specs`, the norm of the others.
        leaf_grad_norms: with `track_leaves`, a vector of each part's norm before clipping.
        leaf_ids: with `track_leaves`, the CRC-32 of each part's name. If some leaves are stacked
            or set aside, a tuple with an array or None for each leaf.
    """

    grad_norm: Array
    clipped_grad_norm: Array
    clip_scale: Array
    clip_threshold: Array
    step_count: Array
    clip_count: Array
    rule_state: PyTree
    sharded_grad_norm: Array | None
    replicated_grad_norm: Array | None
    leaf_grad_norms: Array | None
    leaf_ids: PyTree


class GroupStates(NamedTuple):
    """The `rule_state` of `clip_by_group`."""

    by_label: dict[str, ClipState]


class SkipState(NamedTuple):
    skipped: Array  # 1 if the last step was, else 0
    skipped_total: Array
    skipped_streak: Array
    skip_rule_state: PyTree


class GuardState(NamedTuple):
    clip_state: ClipState
    skip_state: SkipState
    inner_state: PyTree
    loss_scale: Array  # for the next step; 1 without loss scaling
    finite_streak: Array  # finite steps since the scale last moved
    micro_step: Array  # calls since the last step, when accumulating
    grad_mean: PyTree  # their gradients' share of the mean, in float32 or wider


class LossState(NamedTuple):
    judged_loss: Array
    loss_threshold: Array
    loss_rule_state: PyTree
    loss_mean: Array  # the share of the calls since the last step, when accumulating


class UpdateNorms(NamedTuple):
    update_norm: Array
    param_norm: Array
    leaf_update_norms: Array | None
    leaf_param_norms: Array | None


class DetailedGuardState(NamedTuple):
    """For the options that need more fields. flax couldn't load old states into a longer tuple."""

    clip_state: ClipState
    skip_state: SkipState
    inner_state: PyTree
    loss_scale: Array
    finite_streak: Array
    micro_step: Array
    grad_mean: PyTree
    skip_threshold: Array
    loss_state: LossState | None
    update_norms: UpdateNorms | None


AnyGuardState = GuardState | DetailedGuardState


class ScheduleState(NamedTuple):
    schedule_step: Array


class NormWindow(NamedTuple):
    """A ring buffer of the latest norms, for rules that look back."""

    recent_norms: Array
    cursor: Array  # counts up to twice the length, then returns to the length

    @classmethod
    def empty(cls, size: int, like: Array) -> Self:
        return cls(jnp.zeros((size, *like.shape), like.dtype), jnp.zeros((), jnp.int32))

    @property
    def filled(self) -> Array:
        return jnp.minimum(self.cursor, len(self.recent_norms))

    @property
    def is_filled(self) -> Array:
        """A mask that broadcasts against `recent_norms`."""
        slots = jnp.arange(len(self.recent_norms), dtype=jnp.int32)
        return (slots < self.cursor).reshape(-1, *[1] * (self.recent_norms.ndim - 1))

    def push(self, norm: Array, size: int) -> Self:
        if len(self.recent_norms) != size:  # some checkpointers restore any length unchecked
            raise ValueError(
                f"The state has a window of {len(self.recent_norms)} norms, but window is {size}."
            )
        recent = jnp.asarray(self.recent_norms, norm.dtype).at[self.cursor % size].set(norm)
        return type(self)(recent, jnp.where(self.cursor + 1 < 2 * size, self.cursor + 1, size))


class WindowAndLimit(NamedTuple):
    """The `rule_state` of `stabilize` for a schedule or rule. For a number, the window alone is."""

    window_state: NormWindow
    limit_state: PyTree


class ZClipState(NamedTuple):
    norm_mean: Array
    norm_deviation: Array  # the root of the variance, which itself could overflow
    warmup_count: Array
    spike_streak: Array


class AdaGCState(NamedTuple):
    reference_norms: Array
    warmup_counts: Array


# The states of our rules. A checkpoint is refused if one holds a negative or non-finite value.
HISTORIES = AdaGCState, NormWindow, ScheduleState, ZClipState


def groups_of(state: ClipState) -> dict[str, ClipState]:
    return state.rule_state.by_label if isinstance(state.rule_state, GroupStates) else {}


def loss_state_of(state: AnyGuardState) -> LossState | None:
    return state.loss_state if isinstance(state, DetailedGuardState) else None


def recent_norms_of(rule_state: PyTree) -> NormWindow | None:
    """The window of `stabilize`, if this is its state. Under `vmap`, axes of runs lead."""
    if isinstance(rule_state, WindowAndLimit):
        return rule_state.window_state
    if not isinstance(rule_state, NormWindow):
        return None
    shape_of_one_run = jnp.shape(rule_state.recent_norms)[jnp.ndim(rule_state.cursor) :]
    return rule_state if shape_of_one_run == (RECENT_NORMS,) else None


class HealedState(NamedTuple):
    """Of `Healer.wrap`. A factor of 0 holds the optimizer, and is never seen outside a step."""

    rate_factor: Array
    healed_state: Any


def states_of(kind: Any, opt_state: PyTree) -> dict[KeyPath, Any]:
    """Found by type, so that no parameter's name can be mistaken for a field."""
    nodes = jax.tree.leaves_with_path(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return {path: _unbox(node) for path, node in nodes if isinstance(node, kind)}


def _unbox(state: Any) -> Any:
    """flax nnx puts each array of a state in a Variable."""

    def is_box(node: object) -> bool:
        return hasattr(node, "get_value")

    return jax.tree.map(lambda x: x.get_value() if is_box(x) else x, state, is_leaf=is_box)
