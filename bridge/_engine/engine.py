"""The one owner of a clipper's state. `Clipper`, the wrapper and the callbacks all step here."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from torch import Tensor, nn

from funclip._base.order import EUCLIDEAN
from funclip._observe.blame import leaf_norms, streak_error
from funclip._observe.log_lines import log_line
from funclip._steps.limits import Factor
from funclip.bridge._compat.torch_amp import UNSCALED, Scaling
from funclip.bridge._compat.torch_tensors import check_not_traced
from funclip.bridge._distributed.collectives import mean_loss, rank
from funclip.bridge._distributed.gradients import collect
from funclip.bridge._distributed.groups import NO_GROUPS, Groups
from funclip.bridge._engine import checkpoint, elementwise
from funclip.bridge._engine.binding import Binding
from funclip.bridge._engine.buffers import Buffers, Outcome
from funclip.bridge._engine.decision import Answer, Inputs, Verdict
from funclip.bridge._engine.errors import blame_own, blame_parts, check_finite, not_finite
from funclip.bridge._engine.fixed import total_norm
from funclip.bridge._engine.fused import Fused, as_grad_scale
from funclip.bridge._engine.in_backward import InBackward
from funclip.bridge._engine.options import Options
from funclip.bridge._engine.parts import new_names
from funclip.bridge._engine.state import EngineState
from funclip.bridge._grads.devices import can_decide_in_torch, decides_on, is_host, upload
from funclip.bridge._grads.dlpack import running_on
from funclip.bridge._grads.gradients import Gradients, PartNorms, any_float64, plain
from funclip.bridge._grads.parameters import Owner, parameters_by_id, parameters_by_name

_SGD_SETTINGS = {"momentum", "dampening", "nesterov"}  # trainers and torchrec hide the class


class Figures(NamedTuple):
    """What a step measured and decided, for whoever watches the run."""

    answer: Answer
    verdict: Verdict | None  # if the host has read it
    norms: Tensor  # of the parts, or of the whole
    loss: Tensor | float | None
    has_all_gradients: bool
    stall: RuntimeError | None  # to raise, after too many skips in a row


class Result(NamedTuple):
    """Of one call of `Engine.clip`."""

    norm: Tensor  # unscaled, and before clipping
    should_step: bool = True  # whether to call `step`; with `found_inf`, that may still skip
    # What fused optimizers must heed in that call, since it was left to them.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    figures: Figures | None = None  # unless the gradients have only shapes


class Engine:
    """Follows the parameters that the `owner` has at each call.

    Args:
        model: names an optimizer's parameters. A skipped step is taken out of its buffers.
    """

    binding: Binding
    state: EngineState
    buffers: Buffers | None
    _earlier_count: int | None  # of the state that the last call of `clip` began with
    _in_backward: InBackward | None  # until the first step has checked them

    def __init__(
        self,
        owner: Owner,
        options: Options,
        groups: Groups = NO_GROUPS,
        model: nn.Module | None = None,
    ) -> None:
        self.owner, self.options, self.model = owner, options, model
        named = parameters_by_name(owner, model)
        binding = Binding(named, options, groups)
        self._bind(binding, binding.initial_state(list(named.values())), named, owner)
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        """Compiled programs can't be pickled, and plain pickle can't load a uint32 tensor."""
        named = self._named(self.parameters())
        agreement = self.binding.agreement if self.binding.is_agreed else None
        return {
            "attributes": (self.owner, self.options, self.model),
            "binding": (named, self.options, self.binding.groups, agreement),
            "saved": checkpoint.to_bytes(self.state_dict()),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        """The owner may hold this engine, and so not be whole yet."""
        self.owner, self.options, self.model = pickled["attributes"]
        binding, named = Binding(*pickled["binding"]), pickled["binding"][0]
        initial = binding.initial_state(list(named.values()))
        saved = checkpoint.from_bytes(pickled["saved"])
        self._bind(binding, checkpoint.load(saved, initial, binding), named, optimizer=None)
        self._start()

    @torch.no_grad()
    def clip(
        self,
        scaling: Scaling = UNSCALED,
        loss: Tensor | float | None = None,
        *,
        fused: Fused | None = None,
    ) -> Result:
        """Unscale and clip the gradients in place, and say whether to step.

        An error leaves the gradients and the state as they were.

        Args:
            fused: the optimizers that step next. The factor and the verdict may be left to them.
        """
        check_not_traced()
        parameters = self.parameters()
        binding, state = self.binding, self.state
        gradients = binding.collect(parameters, state.float64)
        if gradients.shape_only is not None:
            return Result(gradients.shape_only)
        if fused is not None and not fused.takes(gradients):
            fused = None
        self._check(parameters, gradients, scaling, fused)
        if (gradients.device, gradients.float64) != (state.device, state.float64):  # it has moved
            state = state.settled().to(gradients.device)._replace(float64=gradients.float64)

        # To skip, the host must wait for the verdict, unless a fused step can take it unread.
        may_skip = self._may_skip(scaling)
        fused_skips = fused is not None and not is_host(gradients.device) and fused.can_skip()
        must_read = self.options.error_if_nonfinite or (may_skip and not fused_skips)

        # Measure and combine, and then decide.
        inputs = self._measure(parameters, gradients, scaling, loss)
        answer, state = self._decide(inputs, state, gradients, must_read)
        verdict = None
        if must_read or answer.is_on_host or self._may_stall(state):
            verdict = self._read(answer, gradients)
            state = state.settled()
        is_skipped = verdict is not None and bool(verdict.skipped)
        stall = self._stall_error(state, gradients, inputs.norms) if is_skipped else None

        # Apply.
        grad_scale = None
        if not binding.clips_by_norm:
            state = self._clip_otherwise_(parameters, gradients, answer, state, scaling)
        elif not is_skipped:
            if fused is not None and fused.folds(gradients) and self._has_one_factor():
                grad_scale = as_grad_scale(answer.factor, gradients)
            if grad_scale is None:
                gradients.scale_(answer.factor)
        self._unscale_aside_(parameters, scaling)

        loss = loss if inputs.loss is None else inputs.loss
        if self.buffers is not None and not self.buffers.is_idle():
            # The wrapper sets the state back for each further call of a closure.
            is_same_step = self.state.step_count == self._earlier_count
            outcome = _outcome(answer, verdict, loss)
            self.buffers.settle(outcome, scaling.has_scaler, is_same_step)
        self._earlier_count = self.state.step_count
        self.state, self.has_stepped = state, True
        if self.options.log_every and state.step_count % self.options.log_every == 0:
            log_line(rank(), state.step_count, self.metrics())
        has_all_gradients = sum(len(kind.slots) for kind in gradients.kinds) == len(parameters)
        figures = Figures(answer, verdict, inputs.norms.values, loss, has_all_gradients, stall)
        found_inf = answer.unread("skipped").float() if may_skip and verdict is None else None
        return Result(answer.norm(gradients), not is_skipped, grad_scale, found_inf, figures)

    def parameters(self) -> list[Tensor]:
        """Those that the owner has now. The state follows them if they have changed."""
        by_id = parameters_by_id(self.owner)
        if list(by_id) != self.binding.ids:
            self._follow(parameters_by_name(self.owner, self.model))
        return list(by_id.values())

    @torch.no_grad()
    def norm(self) -> Tensor:
        """That of the gradients as they are. No state moves."""
        parameters = self.parameters()
        gradients = self.binding.collect(parameters, self.state.float64)
        return total_norm(gradients, self.binding.policy.order)

    def on_any_rank(self, holds: bool) -> bool:
        """All ranks must ask together."""
        parameters = self.parameters()
        return any(self.binding.peers(parameters).exchange(holds).values())

    def share_overflow(self, scaling: Scaling) -> Scaling:
        """A scaler has seen only this rank's gradients. All ranks must call this together."""
        if scaling.found_inf is None:
            return scaling
        parameters = self.parameters()
        return scaling._replace(found_inf=self.binding.peers(parameters).largest(scaling.found_inf))

    def metrics(self, may_lag: bool = False) -> dict[str, Tensor]:
        state = self.state if may_lag else self.state.decided()
        metrics = state.metrics(self.binding.general is not None, self.options.has_optimizer)
        if "clip_scale" in metrics and self.is_sgd():
            metrics["step_scale"] = metrics["clip_scale"]
        return metrics

    def leaf_norms(self) -> dict[str, Tensor]:
        state, general = self.state.decided(), self.binding.general
        names, norms = self.binding.part_names, state.core.clip_state.leaf_grad_norms
        with running_on(state.device, state.float64):
            if general is not None:
                like = general.tree([jnp.zeros(())] * len(general.names))
                by_name = leaf_norms(state.general, like)
                names, norms = list(by_name), jnp.array(list(by_name.values()))
            if norms is None:
                raise ValueError(
                    "The clipper doesn't keep the leaves' norms. Pass it track_leaves=True."
                )
            return dict(zip(names, state.in_torch(norms), strict=False))

    def check_can_grow(self) -> None:
        if self.binding.has_history_by_part(self.state):
            raise ValueError(
                "The transformation keeps a history for each parameter, so none can be added. "
                "List them all from the start; those without a gradient cost nothing."
            )

    def state_dict(self) -> dict[str, Any]:
        self.parameters()
        return checkpoint.save(self.state.decided(), self.binding, self.binding.names)

    def load(self, saved: Mapping[str, Any]) -> EngineState:
        """A state to put in place. A `state_dict` that doesn't fit is refused."""
        float64 = any_float64(self.parameters()) or self.state.float64  # after model.double()
        return checkpoint.load(saved, self.state.settled()._replace(float64=float64), self.binding)

    def bad_weights(self) -> list[str]:
        """Those that train, and are not finite. This waits for the device."""
        named = self._named(self.parameters())
        return not_finite({name: p for name, p in named.items() if p.requires_grad})

    def is_sgd(self) -> bool:
        groups = getattr(self.owner, "param_groups", ())
        return bool(groups) and all(group.keys() >= _SGD_SETTINGS for group in groups)

    def _check(
        self, parameters: list[Tensor], gradients: Gradients, scaling: Scaling, fused: Fused | None
    ) -> None:
        binding = self.binding
        binding.policy.check_limits_unchanged()
        if gradients.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A CUDA graph can't capture a clipper that keeps a state: replays would not move "
                "it. Capture bridge.clip_grad_norm_ with the plain optimizer instead."
            )
        if self._in_backward is not None:
            self._in_backward.check(dict(binding.measured(list(self._named(parameters).items()))))
            self._in_backward = None
        if binding.general is not None:
            binding.general.check(gradients)
        elif not binding.clips_by_norm:
            elementwise.check(binding, parameters, gradients.float64)
        if scaling.scale is not None and torch.float16 in gradients.dtypes:
            # Only a fused step unscales in float32.
            is_folded = fused is not None and fused.folds(gradients) and self._has_one_factor()
            if not is_folded or gradients.shared_slots():
                raise ValueError(
                    "float16 gradients can't be unscaled: keep the weights in float32."
                )

    def _measure(
        self,
        parameters: list[Tensor],
        gradients: Gradients,
        scaling: Scaling,
        loss: Tensor | float | None,
    ) -> Inputs:
        """Gradients that are spread over ranks combine their norms here too."""
        binding, groups = self.binding, self.binding.groups
        agreement = binding.agree(parameters)
        judged_loss = aside_norms = None
        if binding.policy.loss_rule is not None:
            judged_loss = mean_loss(loss, gradients.norms_device, groups.pipeline is not None)
        if binding.sets_aside and self.options.has_optimizer:
            aside = collect(binding.aside(parameters), groups, float64=gradients.float64)
            aside_norms = aside.norms(EUCLIDEAN, loss_scale=scaling.scale).values
        norms = gradients.norms(
            binding.policy.order,
            agreement.by_part,
            loss_scale=scaling.scale,
            stage_sizes=agreement.stage_sizes(),
        )
        return Inputs(norms, judged_loss, scaling.scale, scaling.found_inf, aside_norms)

    def _decide(
        self, inputs: Inputs, state: EngineState, gradients: Gradients, must_read: bool
    ) -> tuple[Answer, EngineState]:
        """Where XLA would make the host wait, a fixed limit does without, and the state follows.

        The two may round differently, so nothing that differs between ranks may choose here.
        """
        binding = self.binding
        device = gradients.device
        spares_a_wait = can_decide_in_torch(device) and not decides_on(device) and not must_read
        if binding.fixed_limit is not None and spares_a_wait:
            answer = binding.fixed_limit.answer(inputs, gradients)
            return answer, state._replace(behind=binding.decider).after(answer, inputs)
        state = state.decided()
        answer, core = binding.decider(inputs, state.core, device, gradients.float64)
        return answer, state._replace(core=core).after(answer)

    def _may_skip(self, scaling: Scaling) -> bool:
        policy = self.binding.policy
        may_be_bad = policy.skip_rule is not None or scaling.has_scaler or not policy.is_trusted
        return self.options.has_optimizer and may_be_bad

    def _may_stall(self, state: EngineState) -> bool:
        most = self.options.skipping.max_in_a_row
        return most is not None and state.streak + len(state.late) >= most

    def _read(self, answer: Answer, gradients: Gradients) -> Verdict:
        verdict = answer.read()
        if self.options.error_if_nonfinite:
            check_finite(verdict, gradients, self.binding.policy.order, self.binding.own_part_names)
        if verdict.bad_limit:
            raise ValueError("The schedule or rule gave a negative or NaN limit.")
        return verdict

    def _stall_error(
        self, state: EngineState, gradients: Gradients, norms: PartNorms
    ) -> RuntimeError | None:
        binding, most = self.binding, self.options.skipping.max_in_a_row
        if most is None or state.streak < most:
            return None
        if binding.agreement.by_part:  # and so of all ranks
            detail = blame_parts(binding.part_names, norms.values)
        else:
            detail = blame_own(gradients, binding.policy.order, binding.own_part_names)
        return streak_error(state.streak, state.read(), detail, self.bad_weights())

    def _has_one_factor(self) -> bool:
        policy = self.binding.policy
        is_global = not (policy.groups or policy.grouping.tells_parts_apart)
        return self.binding.clips_by_norm and is_global

    def _clip_otherwise_(
        self,
        parameters: list[Tensor],
        gradients: Gradients,
        answer: Answer,
        state: EngineState,
        scaling: Scaling,
    ) -> EngineState:
        """By value, by unit, or on the general path."""
        binding = self.binding
        if scaling.scale is not None or binding.policy.groups:
            gradients.unscale_(answer.factor)  # it also clips the groups that go by norm
        if binding.general is not None:
            general = binding.general.apply_(gradients, state.general, state.core)
            return state._replace(general=general)
        if not (binding.agreement.reports_norm or scaling.has_scaler):
            gradients.clamp_(answer.limits[0])  # with no second read, to see what that did
            return state
        core = elementwise.apply_(binding, parameters, gradients, answer, state.core)
        return state._replace(core=core)

    def _unscale_aside_(self, parameters: list[Tensor], scaling: Scaling) -> None:
        if scaling.scale is not None and self.binding.sets_aside:
            aside, inverse = self.binding.aside(parameters), 1 / scaling.scale.reshape(1)
            gradients = Gradients(aside, [p.grad for p in aside], self.state.float64)
            gradients.scale_(Factor(inverse, torch.ones_like(inverse)))

    def _start(self) -> None:
        self.has_stepped = False
        self._earlier_count = None
        self.buffers = None if self.model is None else Buffers(self.model)

    def _bind(
        self, binding: Binding, state: EngineState, named: dict[str, Tensor], optimizer: object
    ) -> None:
        in_backward = None
        if self.options.reports_norm or binding.policy.skip_rule is not None:
            in_backward = InBackward(dict(binding.measured(list(named.items()))), optimizer)
        self.binding, self.state, self._in_backward = binding, state, in_backward
        # A module may rename a tensor. An optimizer's are not held, and so are freed if replaced.
        is_held = isinstance(self.owner, nn.Module | dict)
        self._held = {name: p if is_held else None for name, p in named.items()}

    def _follow(self, named: dict[str, Tensor]) -> None:
        """Move the state to parameters that were replaced, renamed, reordered or added to."""
        self.state = self.state.decided()
        old, is_as_many = self.binding, len(named) == len(self.binding.names)
        if not is_as_many:
            self.check_can_grow()
        new = Binding(named, self.options, old.groups.following(old.ids, named.values()))
        initial = new.initial_state(list(named.values()))
        renamed = new_names(self._held, named) if is_as_many else []
        if is_as_many and new.general is None:
            state = checkpoint.load(checkpoint.save(self.state, old, renamed), initial, new)
        else:
            state = self.state.with_leaves_of(initial)
        if is_as_many and new.general and old.general:  # its state has the keys that it began with
            keys = dict(zip(renamed, old.general.names, strict=True))
            new.general.names = [keys[name] for name in new.names]
        self._bind(new, state, named, self.owner)

    def _named(self, parameters: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.binding.names, parameters, strict=True))


def _outcome(answer: Answer, verdict: Verdict | None, loss: Tensor | float | None) -> Outcome:
    """Flags only move from the host to a device, since the other way would be a wait."""
    skipped, for_loss, norm = map(answer.unread, ("skipped", "skipped_for_loss", "grad_norm"))
    may_be_overflow = ~norm.isfinite() & (for_loss == 0)
    if isinstance(loss, Tensor):
        device = loss.device if norm.is_cpu else norm.device
        is_loss_finite = upload(plain(loss).isfinite().all(), device)
        may_be_overflow = upload(may_be_overflow, device) & is_loss_finite
    elif loss is not None:
        may_be_overflow &= math.isfinite(loss)
    is_known_taken = verdict is not None and not verdict.skipped
    return Outcome(upload(skipped != 0, may_be_overflow.device), may_be_overflow, is_known_taken)
