"""The four steps, put together once for every clipper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from funclip._apply import scale_leaves
from funclip._checks import check_non_negative
from funclip._combine import Norms, tree_norms
from funclip._decide import Factor, clip_factor, next_limit
from funclip._order import ABSENT, Order
from funclip._shards import check_specs
from funclip._state import ClipState
from funclip._trees import Leaves, PyTree, leaf_ids, norm_dtype

# (recipe, leaves, limit, params, **extra arguments) -> (clipped leaves, whether any changed)
ClipWithin = Callable[..., tuple[list[Array], Array]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """A clipper's settings and steps. The bridge runs the same steps on torch's gradients.

    `scope` says what the limit bounds: the norm of the "tree" or of each "leaf", so that the norms
    alone decide; or each "value" or "unit" within the leaves, which `clip_within` then clips.
    """

    scope: Literal["tree", "leaf", "value", "unit"]
    rule: optax.GradientTransformationExtraArgs
    order: Order
    eps: ArrayLike = 0.0
    shard_specs: PyTree = None
    track_leaves: bool = False
    float64: bool = False
    clip_within: ClipWithin | None = None

    def __post_init__(self) -> None:
        check_non_negative("eps", self.eps)
        check_specs(self.shard_specs)

    def init(self, params: PyTree) -> ClipState:
        leaves = Leaves.of(params)
        dtype = norm_dtype(leaves.values, self.float64)
        names = leaves.names or [""]

        def zeros(*shape: int) -> Array:  # a new buffer each time, so that all can be donated
            return jnp.zeros(shape, dtype)

        has_specs = self.shard_specs is not None
        return ClipState(
            grad_norm=zeros(),
            clipped_grad_norm=zeros(),
            clip_scale=jnp.ones((), dtype),
            clip_threshold=zeros(),
            step_count=jnp.zeros((), jnp.int32),
            clip_count=jnp.zeros((), jnp.int32),
            rule_state=self.rule.init(zeros(len(names)) if self.scope == "leaf" else zeros()),
            sharded_grad_norm=zeros() if has_specs else None,
            replicated_grad_norm=zeros() if has_specs else None,
            leaf_grad_norms=zeros(len(names)) if self.track_leaves else None,
            leaf_ids=jnp.asarray(leaf_ids(names)) if self.track_leaves else None,
        )

    def update(
        self, updates: PyTree, state: ClipState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, ClipState]:
        leaves = Leaves.of_gradients(updates)
        clipped, state = self.clip(leaves, self.norms(leaves), None, state, params, **extra)
        return leaves.rebuild(clipped), state

    def norms(self, leaves: Leaves) -> Norms:
        return tree_norms(leaves, self.order, self.shard_specs, self.float64)

    def clip(
        self,
        leaves: Leaves,
        norms: Norms,
        unscale: Array | None,
        state: ClipState,
        params: PyTree,
        /,
        **extra: Any,
    ) -> tuple[list[Array], ClipState]:
        """Clip `leaves` times `unscale`, given the `norms` of the leaves as they are."""
        if unscale is not None:
            unscale = unscale.astype(norms.total.dtype)
            norms = norms.rescale(self.order, unscale)
        if self.clip_within is None:
            factor, state = self.decide(norms, state, **extra)
            if unscale is not None:
                factor = factor._replace(shift=factor.shift * unscale)
            return scale_leaves(leaves.values, factor), state
        if unscale is not None:
            factor = Factor(unscale, jnp.ones_like(unscale))
            leaves = leaves._replace(values=scale_leaves(leaves.values, factor))
        limit, state = self.begin(norms, state, **extra)
        clipped, fired = self.clip_within(self, leaves, limit, params, **extra)
        after = self.norms(leaves._replace(values=clipped)).total
        return clipped, finish(state, after, fired)

    def decide(self, norms: Norms, state: ClipState, /, **extra: Any) -> tuple[Factor, ClipState]:
        """The factor for the tree, or a vector of one for each leaf, from the norms alone."""
        limit, state = self.begin(norms, state, **extra)
        norm = self._bounded(norms)
        factor = clip_factor(norm + jnp.asarray(self.eps, norm.dtype), limit)
        after = self.order.rescale(self.order.rescale(norm, factor.value), factor.shift)
        fired = ~factor.is_one.all()
        if self.scope == "leaf":
            # A leaf of norm zero may be an empty one, which a negative order must pass over.
            kept = (norm != 0) | (norms.total == 0)
            after = self.order.combine(jnp.where(kept, lax.stop_gradient(after), ABSENT))
        return factor, finish(state, after, fired)

    def begin(self, norms: Norms, state: ClipState, /, **extra: Any) -> tuple[Array, ClipState]:
        """Note this step's norms, and find its limit."""
        if self.track_leaves and jax.tree.leaves(state.leaf_ids)[0].shape != norms.leaves.shape:
            raise ValueError(
                f"The gradients have {norms.leaves.size} leaves, but the state was made for "
                f"{jax.tree.leaves(state.leaf_ids)[0].size}. Call init on a tree like theirs."
            )
        limit, rule_state = next_limit(self.rule, self._bounded(norms), state.rule_state, **extra)

        def noted(old: Array | None, new: Array) -> Array | None:
            return None if old is None else _at_least(old, new)

        return limit, state._replace(
            grad_norm=_at_least(state.grad_norm, norms.total),
            clip_threshold=_at_least(state.clip_threshold, limit.max()),
            step_count=optax.safe_increment(state.step_count),
            rule_state=rule_state,
            sharded_grad_norm=noted(state.sharded_grad_norm, norms.sharded),
            replicated_grad_norm=noted(state.replicated_grad_norm, norms.replicated),
            leaf_grad_norms=noted(state.leaf_grad_norms, norms.leaves),
        )

    def _bounded(self, norms: Norms) -> Array:
        return norms.leaves if self.scope == "leaf" else norms.total


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that shows its recipe to `guard` and the bridge."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        self = cls(recipe.init, recipe.update)
        self.recipe = recipe
        return self


def finish(state: ClipState, clipped_norm: Array, fired: Array) -> ClipState:
    """Note what clipping did."""
    norm = state.grad_norm
    after = jnp.where(fired, clipped_norm.astype(norm.dtype), norm)
    return state._replace(
        clipped_grad_norm=after,
        clip_scale=jnp.where(fired & (norm != 0), after / jnp.where(norm == 0, 1, norm), 1),
        clip_count=state.clip_count + (fired & jnp.isfinite(norm)).astype(jnp.int32),
    )


def _at_least(old: Array, new: Array) -> Array:
    """`new`, widened to the state's dtype if that is wider, so that `scan` can carry it."""
    return new.astype(old.dtype) if old.dtype.itemsize > new.dtype.itemsize else new
