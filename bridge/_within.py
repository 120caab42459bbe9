"""Limits on values and on units. What they did is known only afterwards, so they cross again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from funclip._base.layers import Layers
from funclip._base.order import EUCLIDEAN, MAXIMUM
from funclip._base.states import ClipState, groups_of
from funclip._steps.decide import record, record_groups
from funclip._steps.limits import clip_factor
from funclip._steps.policy import State
from funclip._transforms.units import Units, ratio_factor, unit_norms
from funclip.bridge._memory.crossing import (
    Route,
    Vector,
    as_tensor,
    ask,
    cross,
    route_of,
    running_on,
    to_torch,
)
from funclip.bridge._memory.gradients import Gradients, is_dtensor, plain
from funclip.bridge._memory.measure import kernel_norms
from funclip.bridge._memory.squares import BLOCK
from funclip.bridge._memory.views import stored_values
from funclip.bridge._ranks.dtensor import sharded_dims
from funclip.bridge._ranks.groups import Groups
from funclip.bridge._runner import Outcome, Runner, as_norms


class ByValue:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.order = runner, runner.policy.order
        self._record = jax.jit(self._recorded)

    def check(self, names: Sequence[str], gradients: Gradients, groups: Groups) -> None:
        gradients.check_real()

    def __call__(self, gradients: Gradients, norms: Vector, outcome: Outcome) -> State:
        return self.clip(gradients, norms, outcome.answer.limit, outcome.state)

    def clip(self, gradients: Gradients, norms: Vector | None, limit: Any, state: State) -> State:
        peak = gradients.norms(MAXIMUM, False)
        gradients.clamp_(limit)
        return self.record(gradients, peak, _as_vector(limit), state)

    def record(self, gradients: Gradients, peak: Vector, allowed: Vector, state: State) -> State:
        inputs = [gradients.norms(self.order, False), peak, allowed]
        return ask(self._record, inputs, state, gradients.device, gradients.wide)[1]

    def _recorded(self, inputs: list[Array], state: State) -> tuple[list[Array], State]:
        after, peak = as_norms(inputs[0], self.order).total, as_norms(inputs[1], MAXIMUM).total
        return [after[None]], record(state, after, ~clip_factor(peak, inputs[2][0]).is_one)


class ByUnit(ByValue):
    """adaptive_grad_clip on torch's layout. The norms of all units cross as one vector."""

    def axes(self, name: str, gradients: Gradients, slot: int) -> tuple[int, ...]:
        units: Units = self.runner.recipe.clip_within  # type: ignore[assignment]
        layers = gradients.stacks.layers[slot] if gradients.stacks else Layers()
        return units.axes(
            name, tuple(gradients.parameters[slot].shape), layers, output_axis_first=True
        )

    def check(self, names: Sequence[str], gradients: Gradients, groups: Groups) -> None:
        for slot, (name, p) in enumerate(zip(names, gradients.parameters, strict=True)):
            axes, grad, fault = self.axes(name, gradients, slot), gradients.local[slot], None
            if grad is not None and stored_values(grad) is not grad:
                fault = "its gradient is sparse or expanded"
            elif is_dtensor(p) and is_dtensor(p.grad) and p.grad.placements != p.placements:
                fault = "its gradient is placed differently"
            elif groups.shards_of.get(id(p)):
                fault = "param_to_pgs doesn't say whether its units are split between ranks"
            elif len(axes) < p.ndim and sharded_dims(p) & set(axes):
                fault = "its units are split between ranks"
            if fault:
                raise ValueError(f"adaptive_grad_clip can't clip {name!r}: {fault}.")

    def clip(self, gradients: Gradients, norms: Vector | None, limit: Any, state: State) -> State:
        norms = gradients.norms(EUCLIDEAN, True) if norms is None else norms
        gradients.separate_()
        weights = [None if p.is_meta else plain(p) for p in gradients.parameters]
        axes = [self.axes("", gradients, slot) for slot in range(len(weights))]
        # A tensor that is one unit needs only its two norms, which may come from many ranks.
        single = [
            w if w is not None and len(a) == w.ndim else None
            for w, a in zip(weights, axes, strict=True)
        ]
        tables = norms, gradients.norms(EUCLIDEAN, True, of=single)
        by_leaf = torch.stack(
            [
                torch.atleast_2d(as_tensor(x, gradients.norms_device))[0, self.runner.mine]
                for x in tables
            ]
        ).clamp(min=0)
        pairs, shapes = [], []
        for i, (grad, weight) in enumerate(zip(gradients.local, weights, strict=True)):
            if weight is None or single[i] is not None or not weight.numel():
                part = gradients.stacks.ranges[i].start if gradients.stacks else i
                pairs.append(by_leaf[:, part : part + 1])
                shapes.append([1])
                continue
            shapes.append([1 if dim in axes[i] else n for dim, n in enumerate(weight.shape)])
            pairs.append(by_leaf.new_zeros(2, math.prod(shapes[-1])))  # one length, with or without
            if grad is not None:
                pairs[-1][0], pairs[-1][1] = (
                    _unit_norms(x, axes[i], gradients.wide) for x in (grad, weight)
                )
        inputs = [
            torch.cat([*pairs, by_leaf[:, :0]], dim=1),
            _as_vector(limit),
        ]
        eps, device = self.runner.policy.eps, gradients.device
        tensors = [as_tensor(x, gradients.norms_device).to(gradients.dtype) for x in inputs]
        (factors,), _ = cross(_factors, tensors, eps, device=device, x64=gradients.wide)
        losses: list[Tensor | None] = []
        for grad, shape, factor in zip(
            gradients.local, shapes, factors.split([x.shape[1] for x in pairs]), strict=True
        ):
            if grad is not None and (gradients.route is Route.DEVICE or (factor != 1).any()):
                torch.atleast_1d(grad).mul_(factor.view(shape).to(grad.device))
            losses.append(None if grad is None else 1 - factor)
        peak = gradients.norms(MAXIMUM, False, of=losses)
        return self.record(gradients, peak, [0.0], state)


class ByGroup:
    """The groups of `clip_by_group` that have such a limit. Each is gathered by itself."""

    def __init__(
        self, runner: Runner, members: dict[str, ByValue], gather: Callable[[str], Gradients]
    ) -> None:
        self.order, self.members, self.gather = runner.policy.order, members, gather
        self._record = jax.jit(self._recorded)

    def check(self, names: Sequence[str], gradients: Gradients, groups: Groups) -> None:
        name_of = dict(zip(map(id, gradients.parameters), names, strict=True))
        for label, member in self.members.items():
            theirs = self.gather(label)
            member.check([name_of[id(p)] for p in theirs.parameters], theirs, groups)

    def __call__(self, gradients: Gradients, norms: Vector, outcome: Outcome) -> State:
        state, place = outcome.state, (gradients.device, gradients.wide)
        groups = dict(groups_of(state.clip_state))
        gradients.separate_()  # a group sees no overlap with another
        for label, member in self.members.items():
            with running_on(*place):
                (found,) = to_torch([groups[label].clip_threshold], gradients.device)
            limit = found if gradients.route is Route.DEVICE else found.item()
            theirs = state._replace(clip_state=groups[label])
            groups[label] = member.clip(self.gather(label), None, limit, theirs).clip_state
        with running_on(*place):
            return self._record(state, groups)

    def _recorded(self, state: State, groups: dict[str, ClipState]) -> State:
        before = groups_of(state.clip_state)
        fired = [
            (
                x.clip_count != before[label].clip_count
                if label in self.members
                else x.clip_scale != 1
            )
            for label, x in groups.items()
        ]
        return record_groups(self.order, state, groups, jnp.stack(fired).any())


def _as_vector(number: float | Tensor) -> Vector:
    return number[None] if isinstance(number, Tensor) else [number]


def _unit_norms(tensor: Tensor, axes: tuple[int, ...], wide: bool) -> Tensor:
    if route_of(tensor.device) is Route.CPU and tensor.numel() >= BLOCK:
        dtype = np.dtype(float if wide else "f")

        def program(arrays: list[Array]) -> tuple[list[Array], None]:
            return [unit_norms(arrays[0], axes, dtype)], None

        return cross(program, [tensor], device=tensor.device, x64=wide)[0][0].view(-1)
    size = math.prod(tensor.shape[dim] for dim in axes)
    rows = tensor.movedim(axes, tuple(range(-len(axes), 0))).reshape(-1, size)
    return kernel_norms(list(rows.split(max(1, 2**24 // size))), EUCLIDEAN, wide, rows=True)


@jax.jit
def _factors(inputs: list[Array], eps: float) -> tuple[list[Array], None]:
    (grad_norms, weight_norms), limit = inputs
    return [jnp.multiply(*ratio_factor(grad_norms, weight_norms, limit[0], eps))], None
