"""The four steps, put together once for every clipper."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from funclip._base.debug_flags import without_false_alarms
from funclip._base.parts import Norms
from funclip._base.states import ClipState, groups_of
from funclip._base.trees import Leaves, PyTree, leaf_ids, norm_dtype
from funclip._steps.apply import scale_leaves
from funclip._steps.combine import tree_norms
from funclip._steps.decide import Clipping, Decision, decide, record
from funclip._steps.layout import Layout
from funclip._steps.policy import Policy, State
from funclip._steps.shards import check_specs

# (recipe, layout, limit, params, **extra) -> (clipped leaves, whether any changed, their norm)
ClipWithin = Callable[..., tuple[list[Array], Array, Array]]

MIGRATE = "To change settings during a run, use funclip.migrate_state."


@dataclass(frozen=True, eq=False)
class Recipe:
    """A clipper's settings. `clip_within` applies a limit that is on values or units."""

    policy: Policy
    layer_axes: PyTree = None
    shard_specs: PyTree = None
    track_leaves: bool = False
    float64: bool = False
    clip_within: ClipWithin | None = None

    def __post_init__(self) -> None:
        check_specs(self.shard_specs)

    def with_policy(self, **changes: Any) -> Self:
        return replace(self, policy=replace(self.policy, **changes))

    def layout(self, tree: PyTree, of_gradients: bool = True) -> Layout:
        leaves = Leaves.of_gradients(tree) if of_gradients else Leaves.of(tree)
        return Layout.of(leaves, self.shard_specs, self.layer_axes, strict=of_gradients)

    def init(self, params: PyTree) -> ClipState:
        layout = self.layout(params, of_gradients=False)
        dtype = norm_dtype(layout.leaves.values, self.float64)
        state = self.init_parts(layout.part_names, layout.part_groups, dtype)
        ids = _ids_by_leaf(layout) if self.track_leaves else None
        return state if ids is None else state._replace(leaf_ids=ids)

    def init_parts(
        self, names: Sequence[str], groups: Sequence[str | None], dtype: np.dtype
    ) -> ClipState:
        def zeros(*shape: int) -> Array:  # a new buffer each time, so that all can be donated
            return jnp.zeros(shape, dtype)

        names, has_specs = names or [""], self.shard_specs is not None
        norms = Norms(zeros(), zeros(len(names)), zeros(), zeros())
        # Ids say whose a history is. States without these options have no room for them.
        by_layer = self.policy.grouping.tells_parts_apart and self.layer_axes is not None
        return ClipState(
            grad_norm=zeros(),
            clipped_grad_norm=zeros(),
            clip_scale=jnp.ones((), dtype),
            clip_threshold=zeros(),
            step_count=jnp.zeros((), jnp.int32),
            clip_count=jnp.zeros((), jnp.int32),
            rule_state=self.policy.rule.init(self.policy.grouping.group_norms(norms)),
            sharded_grad_norm=zeros() if has_specs else None,
            replicated_grad_norm=zeros() if has_specs else None,
            leaf_grad_norms=zeros(len(names)) if self.track_leaves else None,
            leaf_ids=jnp.asarray(leaf_ids(names)) if self.track_leaves or by_layer else None,
        )

    @without_false_alarms
    def update(
        self, updates: PyTree, state: ClipState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, ClipState]:
        layout = self.layout(updates)
        clipped, _, new = self.clip(layout, self.norms(layout), State(state), params, extra)
        return layout.leaves.rebuild(clipped), new.clip_state

    def clip(
        self, layout: Layout, norms: Norms, state: State, params: PyTree, extra: Mapping[str, Any]
    ) -> tuple[list[Array], Decision, State]:
        if self.track_leaves and state.clip_state.leaf_grad_norms is None:
            raise ValueError(f"The state was made without track_leaves. {MIGRATE}")
        _check_fits(self.policy, norms, state.clip_state)
        decision, state = decide(self.policy, norms, state, extra)
        values, _, state = self.apply(layout, decision.clipping, state, params, extra)
        return values, decision, state

    def norms(self, layout: Layout) -> Norms:
        return tree_norms(layout, self.policy.order, self.float64, self.policy.groups)

    def apply(
        self,
        layout: Layout,
        clipping: Clipping,
        state: State,
        params: PyTree,
        extra: Mapping[str, Any],
    ) -> tuple[list[Array], Array, State]:
        """The clipped leaves, whether any changed, and the state that says so."""
        if self.clip_within is None:
            return scale_leaves(layout, clipping.factor), clipping.fired, state
        if state.loss_scale is not None:
            layout = layout.holding(scale_leaves(layout, clipping.factor))
        values, fired, after = self.clip_within(self, layout, clipping.limit, params, **extra)
        return values, fired, record(state, after, fired)


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that shows its recipe to `guard` and the bridge."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        self = cls(recipe.init, recipe.update)
        self.recipe = recipe
        return self


def _ids_by_leaf(layout: Layout) -> tuple[Array | None, ...] | None:
    """Unless each leaf is one part: ids whose shapes tell the layers, which `jit` can read."""
    leaves, every = layout.leaves, Leaves.of(layout.leaves.tree).slots
    if leaves.slots == every and not any(place.layers.dims for place in layout.places):
        return None
    ids = {
        slot: jnp.asarray(leaf_ids(place.layers.names(name)).reshape(place.layers.shape))
        for slot, name, place in zip(leaves.slots, leaves.names, layout.places, strict=True)
        if place.layers.size
    }
    return tuple(map(ids.get, every))


def _check_fits(policy: Policy, norms: Norms, state: ClipState) -> None:
    """Entries for parts must be as many as the parts. A single one would broadcast."""
    if set(groups := groups_of(state)) != set(policy.groups):
        raise ValueError(
            f"The state has the groups {sorted(groups)}, not {sorted(policy.groups)}. {MIGRATE}"
        )
    for label, group_policy in policy.groups.items():
        _check_fits(group_policy, norms.groups[label], groups[label])
    pairs = [(x, norms.parts) for x in jax.tree.leaves(state.leaf_grad_norms)]
    if policy.grouping.tells_parts_apart:
        wanted = jax.eval_shape(policy.rule.init, norms.parts)
        pairs += zip(jax.tree.leaves(state.rule_state), jax.tree.leaves(wanted), strict=False)
    for kept, like in pairs:
        if like.shape[-1:] == norms.parts.shape and jnp.shape(kept)[-1:] != like.shape[-1:]:
            raise ValueError(
                f"The gradients have {norms.parts.size} leaves, but the state was made for "
                f"{(1, *jnp.shape(kept))[-1]}. Call init on a tree like theirs, with the same "
                "layer_axes."
            )
