"""Limits on values and on units. Unlike the general path, these work on shards, and copy nothing.

What they did is known only afterwards, so a second call into XLA records it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.layers import Layers
from funclip._base.order import EUCLIDEAN, MAXIMUM
from funclip._base.states import groups_of
from funclip._steps.decide import record, record_groups
from funclip._steps.limits import clip_factor
from funclip._steps.policy import State
from funclip._transforms.clipper import Recipe
from funclip._transforms.groups import GroupRecipe
from funclip._transforms.units import Units, ratio_factor, unit_norms
from funclip.bridge._grads.gradients import Gradients, is_dtensor, plain
from funclip.bridge._grads.measure import kernel_norms
from funclip.bridge._grads.multiply import broadcast_multiply_, passes
from funclip.bridge._grads.squares import BLOCK
from funclip.bridge._grads.views import stored_values
from funclip.bridge._ranks.agreement import Plan
from funclip.bridge._ranks.dtensor import sharded_dims
from funclip.bridge._ranks.groups import Groups
from funclip.bridge._step.step import Step, as_norms
from funclip.bridge._xla.calls import Vector, call_on_vectors, running_on, to_jax, to_torch
from funclip.bridge._xla.routes import HOST, Route, route_of

Gather = Callable[[str | None], Gradients]  # those of a group, or all


class Elementwise:
    """The limits of this kind in a recipe: its own, or those of its groups."""

    def __init__(self, recipe: Recipe, plan: Plan, groups: Groups) -> None:
        self.order, self.plan, self.groups = recipe.policy.order, plan, groups
        members: Any = recipe.members if isinstance(recipe, GroupRecipe) else {None: recipe}
        self.recipes = {k: x for k, x in members.items() if not x.policy.bounds_norm}
        self._record = jax.jit(self._recorded)

    def check(self, gather: Gather, named: Mapping[str, Tensor]) -> None:
        names = {id(p): name for name, p in named.items()}
        for label, recipe in self.recipes.items():
            gradients = gather(label)
            if not isinstance(units := recipe.clip_within, Units):
                gradients.check_real()
                continue
            for slot, p in enumerate(gradients.parameters):
                axes = _axes(units, gradients, slot, names[id(p)])
                if fault := _fault(p, gradients.local[slot], axes, self.groups):
                    raise ValueError(f"adaptive_grad_clip can't clip {names[id(p)]!r}: {fault}.")

    def apply_(self, step: Step, gather: Gather) -> State:
        limits = dict(zip([None, *step.decider.groups], step.limits, strict=True))
        found: dict[str, Vector] = {}
        for label, recipe in self.recipes.items():
            if label is not None:
                step.gradients.separate_()  # a group sees no overlap with another
            gradients, limit = gather(label) if label is not None else step.gradients, limits[label]
            if isinstance(recipe.clip_within, Units):
                cuts = _clip_units_(gradients, recipe, limit, self.plan.mine(self.groups, label))
                peak, limit = gradients.norms(MAXIMUM, False, of=cuts), np.zeros(())
            else:
                peak = gradients.norms(MAXIMUM, False)
                gradients.clamp_(limit)
            after = gradients.norms(self.order, False)
            found |= {f"{label}/peak": peak, f"{label}/limit": limit, f"{label}/after": after}
        place = step.gradients.device, step.gradients.float64
        return call_on_vectors(self._record, found, step.state, *place)[1]

    def _recorded(self, found: dict[str, Array], state: State) -> tuple[Array, State]:
        groups = dict(groups_of(state.clip_state))
        fired: dict[Any, Array] = {label: x.clip_scale != 1 for label, x in groups.items()}
        for label in self.recipes:
            peak = as_norms(found[f"{label}/peak"], MAXIMUM).total
            after = as_norms(found[f"{label}/after"], self.order).total
            fired[label] = ~clip_factor(peak, found[f"{label}/limit"]).is_one
            if label is None:
                return after, record(state, after, fired[label])
            theirs = state._replace(clip_state=groups[label])
            groups[label] = record(theirs, after, fired[label]).clip_state
        return after, record_groups(self.order, state, groups, jnp.stack([*fired.values()]).any())


def _axes(units: Any, gradients: Gradients, slot: int, name: str = "") -> tuple[int, ...]:
    layers = gradients.stacks.layers[slot] if gradients.stacks else Layers()
    return units.axes(name, tuple(gradients.parameters[slot].shape), layers, output_axis_first=True)


def _fault(p: Tensor, grad: Tensor | None, axes: tuple[int, ...], groups: Groups) -> str | None:
    if grad is not None and stored_values(grad) is not grad:
        return "its gradient is sparse or expanded"
    if is_dtensor(p) and is_dtensor(p.grad) and p.grad.placements != p.placements:
        return "its gradient is placed differently"
    if groups.shards_of.get(id(p)):
        return "param_to_pgs doesn't say whether its units are split between ranks"
    is_split = len(axes) < p.ndim and sharded_dims(p) & set(axes)
    return "its units are split between ranks" if is_split else None


def _clip_units_(gradients: Gradients, recipe: Recipe, limit: Vector, mine: slice) -> list[Any]:
    """Returns the share that each unit lost. The norms of all units go to XLA as one vector."""
    gradients.separate_()
    weights = [None if p.is_meta else plain(p) for p in gradients.parameters]
    axes = [_axes(recipe.clip_within, gradients, slot) for slot in range(len(weights))]
    # A tensor that is one unit needs only its two norms, which may come from many ranks.
    ranks = [p.ndim for p in gradients.parameters]
    single = [w if len(a) == n else None for w, a, n in zip(weights, axes, ranks, strict=True)]
    by_part = torch.stack([gradients.norms(EUCLIDEAN, True, of)[0, mine] for of in (None, single)])
    pairs, shapes = [], []
    for i, (grad, weight) in enumerate(zip(gradients.local, weights, strict=True)):
        if weight is None or single[i] is not None or not weight.numel():
            part = gradients.stacks.ranges[i].start if gradients.stacks else i
            pairs.append(by_part[:, part : part + 1].clamp(min=0))
            shapes.append([1])
            continue
        shapes.append([1 if dim in axes[i] else n for dim, n in enumerate(weight.shape)])
        pairs.append(by_part.new_zeros(2, math.prod(shapes[-1])))  # one length, with or without
        if grad is not None:
            pairs[-1][0] = _unit_norms(grad, axes[i], gradients.float64)
            pairs[-1][1] = _unit_norms(weight, axes[i], gradients.float64)
    given = {"norms": torch.cat([*pairs, by_part[:, :0]], dim=1), "limit": limit}
    place = gradients.device, gradients.float64
    factors, _ = call_on_vectors(_unit_factors, given, recipe.policy.eps, *place)
    cuts, start = [], 0
    for grad, shape in zip(gradients.local, shapes, strict=True):
        factor = factors[:, start : (start := start + math.prod(shape))]
        for by in passes(factor) if grad is not None else ():
            broadcast_multiply_(torch.atleast_1d(grad), by.reshape(shape))
        cuts.append(None if grad is None else torch.as_tensor(1 - factor[0] * factor[1]))
    return cuts


def _unit_norms(tensor: Tensor, axes: tuple[int, ...], float64: bool) -> Tensor:
    if route_of(tensor.device) is Route.CPU and tensor.numel() >= BLOCK:
        with running_on(HOST, float64):
            norms = unit_norms(to_jax(tensor, HOST), axes, np.dtype("d" if float64 else "f"))
            return to_torch([norms], HOST)[0].view(-1)
    size = math.prod(tensor.shape[dim] for dim in axes)
    rows = tensor.movedim(axes, tuple(range(-len(axes), 0))).reshape(-1, size)
    return kernel_norms(list(rows.split(max(1, 2**24 // size))), EUCLIDEAN, float64, rows=True)


@jax.jit
def _unit_factors(given: dict[str, Array], eps: float) -> tuple[Array, None]:
    return jnp.stack(ratio_factor(*given["norms"], given["limit"], eps)), None
