"""The four steps, put together once for every clipper."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from funclip._base.parts import Norms
from funclip._base.states import ClipState
from funclip._base.trees import Leaves, PyTree, leaf_ids, norm_dtype
from funclip._steps.apply import scale_leaves
from funclip._steps.combine import tree_norms
from funclip._steps.decide import Decision, Policy, State, decide, record
from funclip._steps.shards import check_specs

# (recipe, leaves, limit, params, **extra arguments) -> (clipped leaves, whether any changed)
ClipWithin = Callable[..., tuple[list[Array], Array]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """A clipper's settings. `clip_within` applies a limit that is on values or units."""

    policy: Policy
    shard_specs: PyTree = None
    track_leaves: bool = False
    float64: bool = False
    clip_within: ClipWithin | None = None

    def __post_init__(self) -> None:
        check_specs(self.shard_specs)

    def with_policy(self, **changes: Any) -> Self:
        return replace(self, policy=replace(self.policy, **changes))

    def init(self, params: PyTree) -> ClipState:
        leaves = Leaves.of(params)
        return self.init_parts(leaves.names, norm_dtype(leaves.values, self.float64))

    def init_parts(self, names: Sequence[str], dtype: np.dtype) -> ClipState:
        def zeros(*shape: int) -> Array:  # a new buffer each time, so that all can be donated
            return jnp.zeros(shape, dtype)

        names, has_specs = names or [""], self.shard_specs is not None
        norms = Norms(zeros(), zeros(len(names)), zeros(), zeros())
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
            leaf_ids=jnp.asarray(leaf_ids(names)) if self.track_leaves else None,
        )

    def update(
        self, updates: PyTree, state: ClipState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, ClipState]:
        leaves = Leaves.of_gradients(updates)
        clipped, _, new = self.clip(leaves, State(state), params, extra)
        return leaves.rebuild(clipped), new.clip_state

    def clip(
        self, leaves: Leaves, state: State, params: PyTree, extra: Mapping[str, Any]
    ) -> tuple[list[Array], Decision, State]:
        decision, state = decide(self.policy, self.norms(leaves), state, extra)
        values = leaves.values
        if self.clip_within is None or state.loss_scale is not None:
            values = scale_leaves(values, decision.factor)
        if self.clip_within is not None:
            leaves = leaves._replace(values=values)
            values, fired = self.clip_within(self, leaves, decision.limit, params, **extra)
            state = record(state, self.norms(leaves._replace(values=values)).total, fired)
        return values, decision, state

    def norms(self, leaves: Leaves) -> Norms:
        return tree_norms(leaves, self.policy.order, self.shard_specs, self.float64)


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that shows its recipe to `guard` and the bridge."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        self = cls(recipe.init, recipe.update)
        self.recipe = recipe
        return self
