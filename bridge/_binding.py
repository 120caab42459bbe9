"""A transformation and its state, bound to named parameters, for `Clipper` and the wrapper."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import is_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.sharding import PartitionSpec
from torch import Tensor, nn

from funclip._base.order import EUCLIDEAN
from funclip._base.states import AnyGuardState, ClipState, NormWindow, groups_of, states_of
from funclip._base.trees import PyTree
from funclip._observe.blame import leaf_norms
from funclip._observe.metrics import metrics, skip_metrics, state_metrics
from funclip._steps.limits import PreviewRule, StepRule
from funclip._steps.policy import State
from funclip._transforms.clipper import Recipe, Transformation
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.groups import GroupRecipe
from funclip._transforms.moving_in import is_fresh, moved_in
from funclip._transforms.units import Units
from funclip.bridge import _checkpoint
from funclip.bridge._fused import Fused
from funclip.bridge._general import General
from funclip.bridge._memory.crossing import Vector, as_tensor, running_on, to_torch
from funclip.bridge._memory.gradients import Gradients, home_device, is_wide
from funclip.bridge._moments import usual_norm
from funclip.bridge._operators import check_not_traced
from funclip.bridge._parameters import optimizer_parameters
from funclip.bridge._parts import entries_for_parts, find_parts
from funclip.bridge._preview import preview_vectors
from funclip.bridge._ranks.agreement import Plan, agree
from funclip.bridge._ranks.gradients import gather
from funclip.bridge._ranks.loss import mean_loss
from funclip.bridge._report import log_step
from funclip.bridge._runner import Runner, measure_only
from funclip.bridge._settings import Settings
from funclip.bridge._within import ByGroup, ByUnit, ByValue


class Binding:
    def __init__(
        self, named: Mapping[str, Tensor], settings: Settings, agreed: Plan | None = None
    ) -> None:
        self.names, self.parameters, self.settings = list(named), list(named.values()), settings
        tx, groups = settings.transformation, settings.groups
        is_ours = isinstance(tx, Transformation)
        recipe = (tx if is_ours else clip_by_global_norm(np.inf)).recipe
        self.parts = find_parts(named, recipe, groups)
        self._measured = list(self.parts.measured.values())
        self._part_names = list(self.parts.names)
        self._aside = [p for name, p in named.items() if name not in self.parts.measured]
        recipe = recipe.with_policy(skip_rule=settings.skip_rule, loss_rule=settings.loss_rule)
        # Any specs make the state keep the sharded and the replicated norm.
        self.recipe = recipe = replace(recipe, shard_specs=PartitionSpec())
        self.device = home_device(self.parameters)
        self.wide = recipe.float64 or is_wide(self._measured)
        self.general = None if is_ours else General(tx, dict(named), groups, self.wide)
        if self.general and states_of(AnyGuardState, self.general.state):
            warnings.warn(
                "A guard here can only zero the gradients, and the optimizer still steps. To skip, "
                "give its clipper to GradientClippingOptimizer, with skip_nonfinite or skip_above.",
                stacklevel=3,
            )
        policy, by_unit = recipe.policy, isinstance(recipe.clip_within, Units)
        by_leaf = policy.grouping.tells_parts_apart or recipe.track_leaves or by_unit
        by_leaf |= bool(policy.groups)
        self.plan = agreed or Plan(settings.measures, by_leaf, [self.parts.names])
        self._agreed, self.has_stepped = agreed is not None, False
        if by_leaf and (groups.shards or groups.pipeline is not None):
            self.agreed_plan()  # now, since the state has an entry for every stage's parts
        labels = self.plan.labels
        self.runner = Runner(recipe, labels, self.plan.mine(groups))
        self.within = self.general or self._within(recipe)

        def init() -> State:
            positions = list(map(str, range(len(labels))))
            dtype = np.dtype(float if self.wide else "f")
            return policy.init_judging(recipe.init_parts(positions, labels, dtype))

        self._step: int | None = None
        self._may_move_in, self._is_old_run = True, False
        with running_on(self.device, self.wide) as place:
            self.state = jax.device_put(jax.jit(init)(), place)

    def _within(self, recipe: Recipe, label: str | None = None) -> Any:
        """What applies the limits that are not on norms, if there are any."""
        if recipe.policy.bounds_norm:
            return None
        if isinstance(recipe, GroupRecipe):
            members = {label: self._within(x, label) for label, x in recipe.members.items()}
            return ByGroup(self.runner, {k: x for k, x in members.items() if x}, self._gather)
        runner = Runner(recipe, mine=self.plan.mine(self.settings.groups, label))
        return (ByUnit if isinstance(recipe.clip_within, Units) else ByValue)(runner)

    def _gather(self, label: str | None = None, stops: int = 0) -> Gradients:
        """The gradients that are measured, or those of one group."""
        parameters, stacks = self._measured, self.parts.stacks
        if label is not None:
            slots = [i for i, theirs in enumerate(self.parts.labels) if theirs == label]
            parameters = [parameters[i] for i in slots]
            stacks = stacks.only(slots) if stacks and slots else None
        gradients = gather(parameters, self.settings.groups, None, self.wide, stops)
        gradients.stacks, gradients.stages = stacks, self.plan.counts(label)
        return gradients

    def __reduce__(self) -> tuple[Any, ...]:
        named = dict(zip(self.names, self.parameters, strict=True))
        return (
            Binding,
            (named, self.settings, self.plan if self._agreed else None),
            _checkpoint.to_bytes(self.state_dict()),  # plain pickle can't load a uint32 tensor
        )

    def __setstate__(self, saved: bytes) -> None:
        self.stage(_checkpoint.from_bytes(saved))()

    def following_groups(self, optimizer: Any, model: nn.Module | None = None) -> "Binding":
        """For the parameters that an optimizer has now: trainers add and swap them."""
        now = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
        return self if self._holds(now) else self.following(optimizer_parameters(optimizer, model))

    def following(self, named: Mapping[str, Tensor]) -> "Binding":
        """The binding for these parameters, which may have been replaced or added to."""
        if self._holds(named.values()):
            return self
        if len(named) != len(self.parameters):
            self.check_can_grow()
        new = Binding(named, self.settings)
        if sorted(new.names) == sorted(self.names):  # perhaps in another order
            new.stage(self.state_dict())()
            return new
        fresh, kept = new.state.clip_state, self.state.clip_state
        kept = kept._replace(leaf_grad_norms=fresh.leaf_grad_norms, leaf_ids=fresh.leaf_ids)
        new._restore(self.state._replace(clip_state=kept), self.general and self.general.state)
        return new

    def _holds(self, parameters: Collection[Tensor]) -> bool:
        return len(parameters) == len(self.parameters) and all(
            map(is_, parameters, self.parameters)
        )

    def check_can_grow(self) -> None:
        clip_state, policy = self.state.clip_state, self.recipe.policy
        pairs = [
            (policy, clip_state),
            *((policy.groups[k], x) for k, x in groups_of(clip_state).items()),
        ]
        by_part = [x.rule_state for theirs, x in pairs if theirs.grouping.tells_parts_apart]
        history = self.general.state if self.general else by_part
        if any(np.ndim(x) for x in jax.tree.leaves(history)):
            raise ValueError(
                "The transformation keeps a history for each parameter, so none can be added. "
                "List them all from the start; those without a gradient cost nothing."
            )

    def agreed_plan(self) -> Plan:
        """The first time, all ranks must ask together."""
        if not self._agreed:
            policy, groups = self.recipe.policy, self.settings.groups
            settings = {
                "norm_type": policy.order.p,
                "the kind of clipper": (type(policy.grouping).__name__, policy.bounds_norm),
                "skipping": policy.skip_rule is not None,
                "skip_loss_above": policy.loss_rule is not None,
                "the groups": tuple((k, x.bounds_norm) for k, x in policy.groups.items()),
            }
            self.plan = agree(self.peers(), groups, self.plan, settings)
            self._agreed = True
        return self.plan

    def peers(self) -> Gradients:
        """For `exchange`, which needs only the parameters."""
        return gather(self.parameters, self.settings.groups, [None] * len(self.parameters))

    @torch.no_grad()
    def norm(self) -> Tensor:
        """The norm of the gradients as they are. No state moves."""
        return measure_only(self._gather(), self.recipe.policy.order)

    @torch.no_grad()
    def local_norms(self) -> Tensor:
        """To notice a change in this rank's gradients, even one made through `.data`."""
        gradients = Gradients(self.parameters, [p.grad for p in self.parameters], self.wide)
        return as_tensor(gradients.norms(EUCLIDEAN, by_leaf=True), gradients.norms_device)

    def has_norms(self, norms: Tensor) -> bool:
        now = self.local_norms()
        return now.shape == norms.shape and torch.allclose(now, norms.to(now), 0, 0, equal_nan=True)

    def has_gradients(self) -> bool:
        """On any rank. All must ask together."""
        return any(self.peers().exchange(any(p.grad is not None for p in self.parameters)).values())

    @torch.no_grad()
    def clip_(
        self,
        optimizer: Fused | None = None,
        scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        ignore_zero: bool = False,
        loss: Any = None,
        stepper: Any = None,
    ) -> tuple[Tensor, bool]:
        """The unscaled norm, and whether to step. `scale` and `found_inf` are a GradScaler's.

        With `ignore_zero`, a step whose norm is zero moves no state.
        """
        check_not_traced()
        settings = self.settings
        stops = settings.error_if_nonfinite + 2 * (settings.max_skips or 0)
        gradients = self._gather(stops=stops)
        if gradients.shape_only is not None:
            return gradients.shape_only, True
        if self.within is not None:
            self.within.check(list(self.parts.measured), gradients, settings.groups)
        is_half = scale is not None and torch.float16 in gradients.dtypes
        if is_half and (
            self.within or self.runner.groups or not (optimizer and optimizer.takes(gradients))
        ):
            raise ValueError("float16 gradients can't be unscaled: keep the weights in float32.")
        plan = self.agreed_plan()
        gradients.stages = plan.counts()  # the other stages may only now be known
        extra: list[Vector] = []
        is_pipelined = settings.groups.pipeline is not None
        if settings.loss_rule is not None:
            extra.append(mean_loss(loss, gradients.norms_device, is_pipelined))
        if isinstance(rule := self.recipe.policy.rule, PreviewRule):
            self._move_in(gradients, stepper)
            extra += preview_vectors(
                gradients, stepper, scale, settings.groups, isinstance(rule, StepRule)
            )
        self.wide = gradients.wide
        if gradients.device != self.device:  # the model has moved
            self.device = gradients.device
            self._restore(self.state, self.general and self.general.state)
        inner = self.general and self.general.state
        outcome = self.runner.run(
            gradients,
            self.state,
            by_leaf=plan.by_leaf,
            error_if_nonfinite=settings.error_if_nonfinite,
            max_skips=settings.max_skips,
            names=self._part_names,
            weights=self.parts.measured,
            scale=scale,
            found_inf=found_inf,
            extra=extra,
            optimizer=optimizer,
            within=self.within,
        )
        if scale is not None and self._aside:  # they are gradients of the scaled loss too
            aside = Gradients(self._aside, [p.grad for p in self._aside], self.wide)
            aside.scale_(torch.stack([1 / scale, torch.ones_like(scale)]))
        if ignore_zero and outcome.norm == 0:
            self._restore(self.state, inner)
            self._may_move_in = True  # a checkpointer made the state that it is about to fill
            return outcome.norm, True
        self.state, self.has_stepped = outcome.state, True
        if outcome.error is not None:
            raise outcome.error
        if every := settings.log_every:
            # Counted on the host, so that only the steps that are logged wait for the device.
            with running_on(self.device, self.wide):
                self._step = self._step + 1 if self._step else int(self.state.clip_state.step_count)
            if self._step % every == 0:
                log_step(self._step, self.metrics())
        return outcome.norm, outcome.go_on

    def expect_old_run(self) -> None:
        """The optimizer has loaded a checkpoint that has nothing of ours."""
        self._is_old_run = self._may_move_in = True

    def _move_in(self, gradients: Gradients, optimizer: Any) -> None:
        """Before the first step of `stabilize`, inherit the limit of an optimizer that has run."""
        if not self._may_move_in:
            return
        self._may_move_in, clip_state = False, self.state.clip_state
        with running_on(self.device, self.wide):
            window = clip_state.rule_state
            if not (isinstance(window, NormWindow) and is_fresh(window)):
                return
            size = usual_norm(gradients, optimizer)
            if size is not None or self._is_old_run:
                window = moved_in(window, size and jnp.asarray(size), is_scaled=True)
                self._restore(
                    self.state._replace(clip_state=clip_state._replace(rule_state=window)), None
                )

    def metrics(self) -> dict[str, Tensor]:
        with running_on(self.device, self.wide):
            found = _metrics(self.state.clip_state)
            if self.general:
                inner = self.general.state
                found = {"grad_norm": found["grad_norm"]}
                found |= metrics(inner) if states_of(ClipState, inner) else {}
            if self.settings.steps:
                found |= _skip_metrics(self.state)
            return self._in_torch(found)

    def leaf_norms(self) -> dict[str, Tensor]:
        norms = self.state.clip_state.leaf_grad_norms
        with running_on(self.device, self.wide):
            if general := self.general:
                like = general.tree([jnp.zeros(())] * len(self.names))
                return self._in_torch(leaf_norms(general.state, like))
            if norms is None:
                raise ValueError(
                    "The clipper doesn't keep the leaves' norms. Pass it track_leaves=True."
                )
            return dict(zip(self._all_names(), self._in_torch({"": norms})[""], strict=False))

    def state_dict(self) -> dict[str, Any]:
        return _checkpoint.save(self._saved_form(), self.device, self._leaf_entries()[0])

    def stage(self, saved: object) -> Callable[[], None]:
        """Check a saved state, and return the function that puts it in place."""
        wide = self.wide or is_wide(self.parameters)  # the model may have been converted since
        like, restart = self._saved_form(), self.settings.restart_on_mismatch
        found = _checkpoint.load(saved, like, self.device, wide, restart, *self._leaf_entries())
        state, inner = self.state, None
        if self.settings.steps:
            state, found = state._replace(**found), found["clip_state"]
        if self.general:
            counted = self.state.clip_state._replace(
                grad_norm=found["norm"], step_count=found["steps"]
            )
            found, inner = counted, found["inner"]

        def commit() -> None:
            self.wide, self._may_move_in = wide, True
            self._restore(state._replace(clip_state=found), inner)

        return commit

    def _all_names(self) -> list[str]:
        staged = [f"{i}/{name}" for i, names in enumerate(self.plan.stages) for name in names]
        return self._part_names if self.settings.groups.pipeline is None else staged

    def _leaf_entries(self) -> tuple[list[str] | None, dict[str, Sequence[int]]]:
        """The names to save for the parts, if any, and where the state has entries for them."""
        paths = entries_for_parts(self.recipe, self.plan.labels)
        if not paths or all(name.isdecimal() for name in self.names):
            return None, paths
        # With its group in its name, a part that has changed groups doesn't pass for the same.
        pairs = zip(self._all_names(), self.plan.labels, strict=True)
        return [name if label is None else f"{name} in {label}" for name, label in pairs], paths

    def _saved_form(self) -> PyTree:
        ours: Any = self.state.clip_state
        if self.general:
            ours = {"norm": ours.grad_norm, "steps": ours.step_count, "inner": self.general.state}
        judging = {name: x for name, x in self.state._asdict().items() if x is not None}
        return judging | {"clip_state": ours} if self.settings.steps else ours

    def _restore(self, state: State, inner: PyTree) -> None:
        with running_on(self.device, x64=True) as place:
            self.state, inner = jax.device_put((state, inner), place)
        self._step = None
        if self.general:
            self.general.state = inner

    def _in_torch(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        tensors = to_torch(list(arrays.values()), self.device)
        return {name: x.to(self.device) for name, x in zip(arrays, tensors, strict=True)}


_metrics, _skip_metrics = jax.jit(state_metrics), jax.jit(skip_metrics)
