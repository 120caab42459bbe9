"""The fast path: a funclip clipper decides from the norms, and torch applies the decision."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from torch import Tensor

from funclip._clipper import Recipe, finish
from funclip._combine import Norms
from funclip._decide import clip_factor
from funclip._metrics import state_metrics
from funclip._order import MAXIMUM
from funclip._skip import forget_if
from funclip._state import ClipState
from funclip._units import Units
from funclip.bridge._apply import scale_
from funclip.bridge._dlpack import on_host, to_torch
from funclip.bridge._gradients import Gradients, owned
from funclip.bridge._units import check_units, clip_units_


class FastPath:
    """Runs `recipe` on `count` leaves, of which this pipeline stage holds those in `mine`."""

    def __init__(self, recipe: Recipe, count: int, mine: slice) -> None:
        if recipe.shard_specs is not None:
            raise ValueError("shard_specs is for JAX. For torch, use DTensors or param_to_pgs.")
        # Any specs make the state keep the sharded and the replicated norm.
        self.recipe = dataclasses.replace(recipe, shard_specs=PartitionSpec())
        self.order, self.count, self.mine = recipe.order, count, mine
        self.has_factor = recipe.clip_within is None
        self._decide, self._begin = jax.jit(self._decision), jax.jit(self._limit)

    def init(self, parameters: Sequence[Tensor]) -> ClipState:
        # The state depends only on the number of leaves, and on whether JAX is in 64-bit mode.
        return jax.jit(lambda: self.recipe.init([jnp.zeros(())] * (self.count or 1)))()

    def check(self, names: Sequence[str], gradients: Gradients) -> None:
        if isinstance(self.recipe.clip_within, Units):
            check_units(self.recipe.clip_within, names, gradients)
        elif self.recipe.scope == "value":
            gradients.check_real()

    def clip_(self, gradients: Gradients, norms: Norms, state: ClipState) -> ClipState:
        if not self.has_factor:
            return self._clip_within_(gradients, norms, state)
        factor, state = self.decide(gradients, norms, state)
        scale_(gradients.kinds, factor)
        return state

    def decide(
        self, gradients: Gradients, norms: Norms, state: ClipState
    ) -> tuple[Tensor, ClipState]:
        factor, state = self._decide(norms, state)
        _check_limit(gradients, state)
        return to_torch(factor), state

    forget_if = staticmethod(jax.jit(forget_if))

    def remembers_leaves(self, state: ClipState) -> bool:
        return self.recipe.scope == "leaf" and any(
            x.ndim for x in jax.tree.leaves(state.rule_state)
        )

    def carry_over(self, old: ClipState, new: ClipState) -> ClipState:
        """The `old` history, for the leaves that `new` was made for."""
        return old._replace(leaf_grad_norms=new.leaf_grad_norms, leaf_ids=new.leaf_ids)

    def metrics(self, state: ClipState) -> dict[str, Array]:
        return _metrics(state)

    def step_count(self, state: ClipState) -> int:
        return int(state.step_count)

    def leaf_norms(self, state: ClipState, names: list[str]) -> dict[str, Tensor]:
        if state.leaf_grad_norms is None:
            raise ValueError(
                "The clipper doesn't keep the leaves' norms. Pass it track_leaves=True."
            )
        return dict(zip(names, owned(state.leaf_grad_norms), strict=False))

    def _clip_within_(self, gradients: Gradients, norms: Norms, state: ClipState) -> ClipState:
        limit, state = self._begin(norms, state)
        _check_limit(gradients, state)
        if isinstance(units := self.recipe.clip_within, Units):
            losses = clip_units_(units, gradients, norms, limit, self.recipe.eps, self.mine)
            peak, allowed = gradients.norms(MAXIMUM, of=losses).total, jnp.zeros_like(limit)
        else:
            peak, allowed = gradients.norms(MAXIMUM).total, limit
            gradients.clamp_(to_torch(limit))
        return _finish(state, gradients.norms(self.order).total, peak, allowed)

    def _decision(self, norms: Norms, state: ClipState) -> tuple[Array, ClipState]:
        factor, state = self.recipe.decide(self._unpadded(norms), state)
        both = jnp.stack(factor)
        return (both[:, self.mine] if both.ndim > 1 else both), state

    def _limit(self, norms: Norms, state: ClipState) -> tuple[Array, ClipState]:
        return self.recipe.begin(self._unpadded(norms), state)

    def _unpadded(self, norms: Norms) -> Norms:
        return norms._replace(leaves=norms.leaves[: self.count or 1])


def _check_limit(gradients: Gradients, state: ClipState) -> None:
    readable = on_host(gradients.device)
    if readable and math.isnan(state.clip_threshold) and math.isfinite(state.grad_norm):
        raise ValueError("The schedule or rule gave a negative or NaN limit.")


_metrics = jax.jit(state_metrics)


@jax.jit
def _finish(state: ClipState, after: Array, peak: Array, limit: Array) -> ClipState:
    return finish(state, after, ~clip_factor(peak, limit).is_one)
