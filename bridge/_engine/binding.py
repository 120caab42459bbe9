"""A transformation, bound to one list of parameters: all that needn't be found on every step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import PartitionSpec
from torch import Tensor

from funclip._base.states import AnyGuardState, groups_of, states_of
from funclip._transforms.clipper import Transformation
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.groups import GroupRecipe
from funclip._transforms.units import Units
from funclip.bridge._distributed.agreement import Agreement, agree
from funclip.bridge._distributed.gradients import collect
from funclip.bridge._distributed.groups import Groups
from funclip.bridge._engine.decision import decider_for
from funclip.bridge._engine.fixed import FixedLimit
from funclip.bridge._engine.general import General
from funclip.bridge._engine.options import Options
from funclip.bridge._engine.parts import entries_for_parts, find_parts
from funclip.bridge._engine.state import EngineState
from funclip.bridge._grads.dlpack import running_on
from funclip.bridge._grads.gradients import Gradients, T, any_float64, home_device
from funclip.bridge._grads.stacks import Stacks


class Binding:
    """It holds no parameter, so that those which a trainer replaces can be freed.

    Attributes:
        general: runs a transformation that is no funclip clipper. `recipe` then only measures.
        agreement: what this rank wants measured; after `agree`, what all ranks do.
        fixed_limit: if a step's answer needs no state.
        saved_by_part: the paths in a saved state that have entries for parts, and for which.
    """

    def __init__(
        self,
        named: Mapping[str, Tensor],
        options: Options,
        groups: Groups,
        agreement: Agreement | None = None,
    ) -> None:
        self.options, self.groups = options, groups
        self.names, self.ids = list(named), list(map(id, named.values()))
        transformation, skipping = options.transformation, options.skipping
        self.general = None
        if not isinstance(transformation, Transformation):
            self.general = General(transformation, named, groups)
            transformation = clip_by_global_norm(np.inf)
        recipe = transformation.recipe
        self.parts = find_parts(named, recipe, groups)
        self._stacks = Stacks(self.parts.layers) if self.parts.are_stacked else None
        recipe = recipe.with_policy(skip_rule=skipping.skip_rule, loss_rule=skipping.loss_rule)
        # Any specs make the state keep the sharded and the replicated norm.
        self.recipe, self.policy = replace(recipe, shard_specs=PartitionSpec()), recipe.policy

        clips_by_part = (
            self.policy.grouping.tells_parts_apart
            or bool(self.policy.groups)
            or isinstance(recipe.clip_within, Units)
        )
        needs_parts = clips_by_part or recipe.track_leaves
        # An incident names layers, but ranks with plain shards may not have the same ones.
        by_part = needs_parts or (options.incidents and not groups.shards)
        stage = self.parts.labels_by_name(self.names)
        self.agreement = agreement or Agreement(options.reports_norm, by_part, [stage])
        self.is_agreed = agreement is not None
        self.part_names = self.name_parts(self.names)
        if needs_parts and groups.are_given:
            self.agree(list(named.values()))  # now: the state has an entry for every stage's parts

        labels = self.agreement.labels
        group_parts = tuple(
            (label, tuple(i for i, x in enumerate(labels) if x == label))
            for label in self.policy.groups
        )
        own_parts = self.agreement.own_parts(groups) if groups.pipeline is not None else None
        self.decider = decider_for(self.policy, group_parts, own_parts)
        is_plain = self.general is None and not self.sets_aside
        self.fixed_limit = FixedLimit.of(self.policy) if is_plain else None
        self.saved_by_part = entries_for_parts(recipe, labels)

    @property
    def clips_by_norm(self) -> bool:
        """Whether the decision's factor is all that there is to apply."""
        return self.policy.bounds_norm and self.general is None

    @property
    def sets_aside(self) -> bool:
        """Whether it does on any rank, since all must meet in the same collectives."""
        return isinstance(self.recipe, GroupRecipe) and bool(self.recipe.aside)

    @property
    def own_part_names(self) -> list[str]:
        return list(self.parts.labels_by_name(self.names))

    def has_history_by_part(self, state: EngineState) -> bool:
        clips = state.core.clip_state
        pairs = [(self.policy, clips)]
        pairs += [(self.policy.groups[label], x) for label, x in groups_of(clips).items()]
        histories = [x.rule_state for policy, x in pairs if policy.grouping.tells_parts_apart]
        return any(map(np.ndim, jax.tree.leaves((histories, state.general))))

    def initial_state(self, parameters: list[Tensor]) -> EngineState:
        device = home_device(parameters)
        float64 = self.recipe.float64 or any_float64(self.measured(parameters))
        general = None if self.general is None else self.general.init(parameters, float64)
        if states_of(AnyGuardState, general):
            raise ValueError(
                "funclip.guard and funclip.stabilize wrap an optax optimizer, and can't stop one "
                "of torch's. Use bridge.stabilize(optimizer), or give the guard's clipper alone."
            )
        labels, dtype = self.agreement.labels, np.dtype(np.float64 if float64 else np.float32)
        positions = list(map(str, range(len(labels))))
        with running_on(device, float64) as jax_device:
            core = self.policy.init_judging(self.recipe.init_parts(positions, labels, dtype))
            return EngineState(jax.device_put(core, jax_device), general, device, float64)

    def agree(self, parameters: list[Tensor]) -> Agreement:
        """The first time, all ranks must call this together."""
        if not self.is_agreed:
            peers = self.peers(parameters)
            self.agreement = agree(peers, self.groups, self.agreement, self.policy)
            self.is_agreed, self.part_names = True, self.name_parts(self.names)
        return self.agreement

    def peers(self, parameters: list[Tensor]) -> Gradients:
        """For asking the ranks that share these parameters, which needs no gradient."""
        return collect(parameters, self.groups, [None] * len(parameters))

    def collect(
        self, parameters: list[Tensor], float64: bool, label: str | None = None
    ) -> Gradients:
        """The gradients that are measured, or those of one group."""
        parts, stacks = self.parts, self._stacks
        if label is not None:
            parts = parts.of_group(label)
            stacks = Stacks(parts.layers) if parts.are_stacked else None
        return collect([parameters[i] for i in parts.slots], self.groups, None, float64, stacks)

    def measured(self, parameters: Sequence[T]) -> list[T]:
        return [parameters[i] for i in self.parts.slots]

    def aside(self, parameters: list[Tensor]) -> list[Tensor]:
        """Those of the groups that `clip_by_group` sets aside."""
        measured = set(self.parts.slots)
        return [p for i, p in enumerate(parameters) if i not in measured]

    def frozen_parts(self, parameters: list[Tensor]) -> set[str]:
        """Their names. In a pipeline all count, since a stage doesn't know the others'."""
        if self.groups.pipeline is not None:
            return set(self.part_names)
        pairs = zip(self.parts.slots, self.parts.layers, strict=True)
        frozen = [(self.names[i], layers) for i, layers in pairs if not parameters[i].requires_grad]
        return {part for name, layers in frozen for part in layers.names(name)}

    def name_parts(self, names: Sequence[str]) -> list[str]:
        """From the parameters' names. In a pipeline, the parts of every stage."""
        if self.groups.pipeline is None:
            return list(self.parts.labels_by_name(names))
        return [f"{i}/{name}" for i, stage in enumerate(self.agreement.stages) for name in stage]
