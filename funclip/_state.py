"""What a clipper remembers. The field names are the checkpoint format."""

from typing import NamedTuple

from jax import Array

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
