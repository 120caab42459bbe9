"""What clippers and guards remember. The field names are the checkpoint format."""

from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import KeyPath

from funclip._trees import PyTree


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
        leaf_grad_norms: with `track_leaves`, a vector of each leaf's norm before clipping.
        leaf_ids: with `track_leaves`, the CRC-32 of each leaf's name.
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
    leaf_ids: Array | None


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


def states_of(kind: Any, opt_state: PyTree) -> dict[KeyPath, Any]:
    """Found by type, so that no parameter's name can be mistaken for a field."""
    nodes = jax.tree.leaves_with_path(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return {path: _unbox(node) for path, node in nodes if isinstance(node, kind)}


def _unbox(state: Any) -> Any:
    """flax nnx puts each array of a state in a Variable."""

    def is_box(node: object) -> bool:
        return hasattr(node, "get_value")

    return jax.tree.map(lambda x: x.get_value() if is_box(x) else x, state, is_leaf=is_box)
