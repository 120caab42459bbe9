"""Limits on values and on units. Unlike the general path, these work on shards, and copy nothing.

What they did is known only afterwards, so a second call into XLA records it.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.layers import Layers
from funclip._base.order import EUCLIDEAN, MAXIMUM, Order
from funclip._base.states import groups_of
from funclip._steps.decide import record, record_groups
from funclip._steps.limits import Factor, clip_factor
from funclip._steps.policy import State
from funclip._transforms.clipper import Recipe
from funclip._transforms.groups import GroupRecipe
from funclip._transforms.units import Units, ratio_factor, unit_norms
from funclip.bridge._distributed.dtensor import sharded_dims
from funclip.bridge._distributed.groups import Groups
from funclip.bridge._engine.binding import Binding
from funclip.bridge._engine.decision import Answer, as_norms
from funclip.bridge._grads.devices import HOST, Vector, is_host
from funclip.bridge._grads.dlpack import call_xla, running_on, to_jax, to_torch
from funclip.bridge._grads.gradients import Gradients, PartNorms, is_dtensor, plain
from funclip.bridge._grads.measure import BLOCK, kernel_norms
from funclip.bridge._grads.scale import broadcast_multiply_, passes
from funclip.bridge._grads.views import stored_values


class _Outcome(NamedTuple):
    """Of one limit. It has changed a gradient if the `peak` was above the `bound`."""

    peak: PartNorms
    bound: Vector
    clipped_norms: PartNorms


def check(binding: Binding, parameters: list[Tensor], float64: bool) -> None:
    names = dict(zip(binding.ids, binding.names, strict=True))
    for label, recipe in _recipes(binding).items():
        gradients = binding.collect(parameters, float64, label)
        if not isinstance(units := recipe.clip_within, Units):
            gradients.check_real()
            continue
        for slot, p in enumerate(gradients.parameters):
            axes = _axes(units, gradients, slot, names[id(p)])
            if why := _why_not_by_unit(p, gradients.local[slot], axes, binding.groups):
                raise ValueError(f"adaptive_grad_clip can't clip {names[id(p)]!r}: {why}.")


def apply_(
    binding: Binding, parameters: list[Tensor], every: Gradients, answer: Answer, state: State
) -> State:
    """Returns the state with what came of it."""
    order, recipes = binding.policy.order, _recipes(binding)
    limits = dict(zip([None, *binding.policy.groups], answer.limits, strict=True))
    outcomes = []
    for label, recipe in recipes.items():
        gradients, limit = every, limits[label]
        if label is not None:
            every.separate_()  # a group sees no overlap with another
            gradients = binding.collect(parameters, every.float64, label)
        if isinstance(recipe.clip_within, Units):
            cuts = _clip_units_(binding, label, gradients, recipe.clip_within, limit)
            peak, bound = gradients.norms(MAXIMUM, of=cuts), np.zeros(())
        else:
            peak, bound = gradients.norms(MAXIMUM), limit
            gradients.clamp_(limit)
        outcomes.append(_Outcome(peak, bound, gradients.norms(order)))
    program = partial(_record, labels=tuple(recipes), order=order)
    return call_xla(program, outcomes, state, every.device, every.float64)[1]


def _recipes(binding: Binding) -> dict[str | None, Recipe]:
    """The limits of this kind: the clipper's own, under None, or those of its groups."""
    if not isinstance(binding.recipe, GroupRecipe):
        return {None: binding.recipe}
    return {label: x for label, x in binding.recipe.members.items() if not x.policy.bounds_norm}


@partial(jax.jit, static_argnames=("labels", "order"))
def _record(
    outcomes: list[Any], state: State, labels: tuple[str | None, ...], order: Order
) -> tuple[Array, State]:
    groups = dict(groups_of(state.clip_state))
    fired = [group.clip_scale != 1 for label, group in groups.items() if label not in labels]
    for label, outcome in zip(labels, outcomes, strict=True):
        clipped_norm = as_norms(outcome.clipped_norms, order).total
        fired.append(~clip_factor(as_norms(outcome.peak, MAXIMUM).total, outcome.bound).is_one)
        if label is None:
            return clipped_norm, record(state, clipped_norm, fired[-1])
        of_group = state._replace(clip_state=groups[label])
        groups[label] = record(of_group, clipped_norm, fired[-1]).clip_state
    return clipped_norm, record_groups(order, state, groups, jnp.stack(fired).any())


def _axes(units: Units, gradients: Gradients, slot: int, name: str = "") -> tuple[int, ...]:
    layers = gradients.stacks.layers[slot] if gradients.stacks else Layers()
    return units.axes(name, tuple(gradients.parameters[slot].shape), layers, output_axis_first=True)


def _why_not_by_unit(
    p: Tensor, grad: Tensor | None, axes: tuple[int, ...], groups: Groups
) -> str | None:
    if grad is not None and stored_values(grad) is not grad:
        return "its gradient is sparse or expanded"
    if is_dtensor(p) and is_dtensor(p.grad) and p.grad.placements != p.placements:
        return "its gradient is placed differently"
    if groups.shards_of.get(id(p)):
        return "param_to_pgs doesn't say whether its units are split between ranks"
    is_split = len(axes) < p.ndim and sharded_dims(p) & set(axes)
    return "its units are split between ranks" if is_split else None


def _clip_units_(
    binding: Binding, label: str | None, gradients: Gradients, units: Units, limit: Vector
) -> list[Tensor | None]:
    """Returns the share that each unit lost. The norms of all units go to XLA as one matrix."""
    gradients.separate_()
    norms, shapes = _norms_of_units(binding, label, gradients, units)
    eps = _recipes(binding)[label].policy.eps
    factors, _ = call_xla(_unit_factors, (norms, limit), eps, gradients.device, gradients.float64)
    cuts: list[Tensor | None] = []
    start = 0
    for grad, shape in zip(gradients.local, shapes, strict=True):
        factor = Factor(*factors[:, start : start + math.prod(shape)])
        start += math.prod(shape)
        if grad is None:
            cuts.append(None)
            continue
        for by in passes(factor):
            broadcast_multiply_(torch.atleast_1d(grad), by.reshape(shape))
        cuts.append(torch.as_tensor(1 - factor.value * factor.shift))
    return cuts


def _norms_of_units(
    binding: Binding, label: str | None, gradients: Gradients, units: Units
) -> tuple[Tensor, list[list[int]]]:
    """A row for their gradients and one for their weights; and how each tensor's units lie."""
    parameters = gradients.parameters
    weights = [None if p.is_meta else plain(p) for p in parameters]
    axes = [_axes(units, gradients, slot) for slot in range(len(parameters))]
    is_one_unit = [len(x) == p.ndim for x, p in zip(axes, parameters, strict=True)]

    # A tensor that is one unit needs only its two norms, which may come from many ranks.
    single_weights = [w if is_one else None for w, is_one in zip(weights, is_one_unit, strict=True)]
    sizes = binding.agreement.stage_sizes(label)
    own = binding.agreement.own_parts(binding.groups, label)
    part_norms = partial(gradients.norms, EUCLIDEAN, by_part=True, stage_sizes=sizes)
    by_part = torch.stack([part_norms().values, part_norms(of=single_weights).values])
    by_part = by_part[:, own.start : own.stop].clamp(min=0)

    columns, shapes = [by_part[:, :0]], []
    for slot, (grad, weight) in enumerate(zip(gradients.local, weights, strict=True)):
        if weight is None or is_one_unit[slot] or not weight.numel():
            part = gradients.stacks.ranges[slot].start if gradients.stacks else slot
            columns.append(by_part[:, part : part + 1])
            shapes.append([1])
            continue
        shapes.append([1 if dim in axes[slot] else n for dim, n in enumerate(weight.shape)])
        # As many with a gradient as without, so that one program serves every step.
        columns.append(by_part.new_zeros(2, math.prod(shapes[-1])))
        if grad is not None:
            columns[-1][0] = _unit_norms(grad, axes[slot], gradients.float64)
            columns[-1][1] = _unit_norms(weight, axes[slot], gradients.float64)
    return torch.cat(columns, dim=1), shapes


def _unit_norms(tensor: Tensor, axes: tuple[int, ...], float64: bool) -> Tensor:
    if is_host(tensor.device) and tensor.numel() >= BLOCK:
        with running_on(HOST, float64):
            norms = unit_norms(to_jax(tensor, HOST), axes, np.dtype("d" if float64 else "f"))
            return to_torch([norms], HOST)[0].view(-1)
    size = math.prod(tensor.shape[dim] for dim in axes)
    rows = tensor.movedim(axes, tuple(range(-len(axes), 0))).reshape(-1, size)
    return kernel_norms(list(rows.split(max(1, 2**24 // size))), EUCLIDEAN, float64, rows=True)


@jax.jit
def _unit_factors(inputs: tuple[Array, Array], eps: Any) -> tuple[Array, None]:
    (grad_norms, weight_norms), limit = inputs
    return jnp.stack(ratio_factor(grad_norms, weight_norms, limit, eps)), None
