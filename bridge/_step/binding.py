"""A transformation, its history, and the parameters that it follows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import PartitionSpec
from torch import Tensor, nn

from funclip._base.states import AnyGuardState, states_of
from funclip._observe.blame import leaf_norms, streak_error
from funclip._observe.incidents import Incident
from funclip._observe.pinned import PinnedNorms
from funclip._steps.policy import State
from funclip._transforms.clipper import Transformation
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.groups import GroupRecipe
from funclip._transforms.units import Units
from funclip.bridge._grads.gradients import Gradients, has_float64, home_device
from funclip.bridge._grads.parameters import parameters_by_id, parameters_by_name
from funclip.bridge._grads.stacks import Stacks
from funclip.bridge._ranks.agreement import Plan, agree
from funclip.bridge._ranks.gradients import gather
from funclip.bridge._state import checkpoint
from funclip.bridge._state.history import History
from funclip.bridge._state.parts import entries_for_parts, find_parts, new_names
from funclip.bridge._step.buffers import Buffers
from funclip.bridge._step.elementwise import Elementwise
from funclip.bridge._step.general import General
from funclip.bridge._step.in_backward import InBackward
from funclip.bridge._step.report import holding_nan
from funclip.bridge._step.settings import Settings
from funclip.bridge._step.step import Decider, total_norm
from funclip.bridge._step.watch import Watch
from funclip.bridge._xla.calls import running_on

_SGD_SETTINGS = {"momentum", "dampening", "nesterov"}  # trainers and torchrec hide the class


class Binding:
    """Call `follow` first: it gives the parameters that the `owner` has now.

    Args:
        owner: a module, an optimizer, or a dict of parameters.
        model: names an optimizer's parameters.
    """

    def __init__(
        self, owner: Any, settings: Settings, agreed: Plan | None = None, model: Any = None
    ) -> None:
        self.owner, self.settings, self.model = owner, settings, model
        named = parameters_by_name(owner, model)
        self.names, parameters = list(named), list(named.values())
        self._ids, self._is_agreed = list(map(id, parameters)), agreed is not None
        # A module may rename a tensor. An optimizer's are not held, and so are freed if replaced.
        self._held: Any = named if isinstance(owner, nn.Module | dict) else dict.fromkeys(named)
        tx, groups = settings.transformation, settings.groups
        self.general = None if isinstance(tx, Transformation) else General(tx, named, groups)
        recipe = (clip_by_global_norm(np.inf) if self.general else tx).recipe
        self.parts = find_parts(named, recipe, groups)
        self._stacks = Stacks(self.parts.layers)
        recipe = recipe.with_policy(skip_rule=settings.skip_rule, loss_rule=settings.loss_rule)
        # Any specs make the state keep the sharded and the replicated norm.
        recipe, self.policy = replace(recipe, shard_specs=PartitionSpec()), recipe.policy
        by_leaf = self.policy.grouping.tells_parts_apart or bool(self.policy.groups)
        by_leaf |= recipe.track_leaves or isinstance(recipe.clip_within, Units)
        # An incident names layers, but ranks with plain shards may not have the same ones.
        each = by_leaf or (settings.incidents and not groups.shards)
        self.plan = agreed or Plan(settings.measures, each, [self.parts.names(self.names)])
        if by_leaf and (groups.shards or groups.pipeline is not None):
            self.agreed_plan(parameters)  # now: the state has an entry for every stage's parts
        labels = self.plan.labels
        self.decider = Decider(recipe, labels, self.plan.mine(groups))
        self.elementwise = Elementwise(recipe, self.plan, groups)

        device = home_device(parameters)
        float64 = recipe.float64 or has_float64([parameters[i] for i in self.parts.slots])
        inner = self.general and self.general.init(parameters, float64)
        if states_of(AnyGuardState, inner):
            raise ValueError(
                "funclip.guard and funclip.stabilize wrap an optax optimizer, and can't stop one "
                "of torch's. Use bridge.stabilize(optimizer), or give the guard's clipper alone."
            )

        def init() -> State:
            positions, dtype = list(map(str, range(len(labels)))), np.dtype("d" if float64 else "f")
            return recipe.policy.init_judging(recipe.init_parts(positions, labels, dtype))

        with running_on(device, float64) as place:
            state = jax.device_put(jax.jit(init)(), place)
        by_part = entries_for_parts(recipe, labels)
        self.history = History(
            state,
            inner,
            bool(self.general),
            settings.can_skip,
            by_part,
            self.policy.order.p,
            device,
            float64,
        )
        self._fresh = state, inner
        self.watch = Watch() if settings.incidents else None
        self.buffers: Buffers | None = None
        self.has_stepped, self.pinned = False, PinnedNorms()
        self.has_aside = isinstance(recipe, GroupRecipe) and bool(recipe.aside)
        self.warns_of_skips = settings.warns_of_skips
        self.in_backward = None
        if settings.measures or settings.skip_rule is not None:
            self.in_backward = InBackward(
                {self.names[i]: parameters[i] for i in self.parts.slots}, owner
            )

    def __reduce__(self) -> tuple[Any, ...]:
        saved = checkpoint.to_bytes(self.state_dict())  # plain pickle can't load a uint32 tensor
        named = dict(zip(self.names, self.follow(), strict=True))
        return Binding, (named, self.settings, self.plan if self._is_agreed else None), saved

    def __setstate__(self, saved: bytes) -> None:
        self.prepare_load(checkpoint.from_bytes(saved))()

    def follow(self) -> list[Tensor]:
        found = parameters_by_id(self.owner)
        if list(found) != self._ids:
            self._rebind(len(found))
        return list(found.values())

    def _rebind(self, count: int) -> None:
        """Move the history to parameters that were replaced, renamed, reordered or added to."""
        old = self.history
        if count != len(self.names):
            old.check_can_grow(self.policy)
        new = Binding(self.owner, self.settings, model=self.model)
        names = None
        if count == len(self.names):
            names = new_names(self._held, parameters_by_name(self.owner, self.model))
        if names and not new.general:
            new.prepare_load(old.save(self._saved_names(names)))()
        else:
            fresh, kept = new.history.state.clip_state, old.state.clip_state
            kept = kept._replace(leaf_grad_norms=fresh.leaf_grad_norms, leaf_ids=fresh.leaf_ids)
            new.history.put(old.state._replace(clip_state=kept), old.inner)
        if names and new.general and self.general:  # its state has the keys that it began with
            keys = dict(zip(names, self.general.names, strict=True))
            new.general.names = [keys[name] for name in new.names]
        new.watch, new.buffers = self.watch, self.buffers
        self.__dict__ = new.__dict__

    def agreed_plan(self, parameters: list[Tensor]) -> Plan:
        """The first time, all ranks must ask together."""
        if not self._is_agreed:
            self.plan = agree(self.peers(parameters), self.settings.groups, self.plan, self.policy)
            self._is_agreed = True
        return self.plan

    def peers(self, parameters: list[Tensor]) -> Gradients:
        """For `exchange`, which needs only the parameters."""
        return gather(parameters, self.settings.groups, [None] * len(parameters))

    @torch.no_grad()
    def gradients(self, parameters: list[Tensor], label: str | None = None) -> Gradients:
        """Those that are measured, or those of one group."""
        settings, parts = self.settings, self.parts if label is None else self.parts.of_group(label)
        measured = [parameters[i] for i in parts.slots]
        gradients = gather(measured, settings.groups, None, self.history.float64, settings.raising)
        if any(layers.dims for layers in parts.layers):
            gradients.stacks = self._stacks if label is None else Stacks(parts.layers)
        gradients.stages = self.plan.counts(label)
        return gradients

    def norm(self) -> Tensor:
        """That of the gradients as they are. No state moves."""
        return total_norm(self.gradients(self.follow()), self.policy.order)

    def look_for_incidents(self, is_scaled: bool) -> None:
        """Apart from the step, since one that is clipped early can't know of a loss scaler."""
        if self.watch is not None:
            self.watch.is_scaled = is_scaled
            self.watch.look()

    def is_sgd(self) -> bool:
        groups = getattr(self.owner, "param_groups", ())
        return bool(groups) and all(x.keys() >= _SGD_SETTINGS for x in groups)

    def metrics(self) -> dict[str, Tensor]:
        found = self.history.metrics()
        if "clip_scale" in found and self.is_sgd():
            found["step_scale"] = found["clip_scale"]
        return found

    def incidents(self) -> list[Incident]:
        if self.watch is None:
            raise ValueError("Incidents are not being kept. Pass incidents=True.")
        return self.watch.incidents()

    def check_skips(self, most: int) -> None:
        state = self.history.read(self.history.state)
        if (streak := int(state.skip_state.skipped_streak)) >= most:
            detail = " ".join(map(str, self.incidents()[-1:])) if self.watch else ""
            named = dict(zip(self.names, self.follow(), strict=False))
            raise streak_error(streak, state, detail, holding_nan(named))

    @cached_property
    def measured_names(self) -> list[str]:
        """Of the norms that a step brings to its decision, once the plan is agreed."""
        return self.part_names() if self.plan.by_leaf else []

    def leaf_norms(self) -> dict[str, Tensor]:
        history, norms = self.history, self.history.state.clip_state.leaf_grad_norms
        with running_on(history.device, history.float64):
            if self.general:
                like = self.general.tree([jnp.zeros(())] * len(self.names))
                return history.in_torch(leaf_norms(history.inner, like))
            if norms is None:
                raise ValueError(
                    "The clipper doesn't keep the leaves' norms. Pass it track_leaves=True."
                )
            return dict(zip(self.part_names(), history.in_torch({"": norms})[""], strict=False))

    def state_dict(self) -> dict[str, Any]:
        self.follow()
        return self.history.save(self._saved_names(self.names))

    def prepare_load(self, saved: object) -> Callable[[], None]:
        float64 = has_float64(self.follow()) or self.history.float64  # it may have been converted
        restart = self.settings.restart_on_mismatch
        return self.history.prepare_load(saved, self._saved_names(self.names), float64, restart)

    def forget(self) -> None:
        self.history.put(*self._fresh)

    def part_names(self, names: Sequence[str] | None = None) -> list[str]:
        """Of every pipeline stage."""
        if self.settings.groups.pipeline is None:
            return list(self.parts.names(names or self.names))
        return [f"{i}/{name}" for i, stage in enumerate(self.plan.stages) for name in stage]

    def _saved_names(self, names: Sequence[str]) -> list[str] | None:
        if not self.history.by_part or all(name.isdecimal() for name in names):
            return None
        # With its group in its name, a part that has changed groups doesn't pass for the same.
        pairs = zip(self.part_names(names), self.plan.labels, strict=True)
        return [name if label is None else f"{name} in {label}" for name, label in pairs]
