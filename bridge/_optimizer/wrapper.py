"""An optimizer that clips before it steps, with the signature of torchrec's."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import optax
import torch
import torch.distributed as dist
from torch import Tensor, nn

from funclip._base.order import EUCLIDEAN
from funclip._base.trees import PyTree
from funclip._incidents.incident import Incident
from funclip._observe.log_lines import log_interval
from funclip._steps.limits import Limit
from funclip.bridge._compat.torch_amp import (
    SCALER_ATTRIBUTES,
    Scaling,
    UnscalesItself,
    current_scaling,
    is_stepped_on_overflow,
    make_scaler_back_off_if,
    scale_of_backward,
)
from funclip.bridge._compat.torchrec import is_keyed
from funclip.bridge._compat.trainers import (
    check_no_trainer_clips,
    check_not_under_zero,
    tell_accelerate_of_overflow,
)
from funclip.bridge._distributed.gradients import collect
from funclip.bridge._distributed.groups import Groups, ParamToGroups
from funclip.bridge._engine.engine import Engine
from funclip.bridge._engine.fixed import total_norm
from funclip.bridge._engine.fused import Fused
from funclip.bridge._engine.options import (
    MAX_SKIPS,
    Options,
    Skipping,
    record_folder,
    stabilizing_clipper,
)
from funclip.bridge._engine.state import EngineState
from funclip.bridge._functional import clip_grad_value_
from funclip.bridge._grads.devices import upload
from funclip.bridge._grads.gradients import Gradients, plain
from funclip.bridge._optimizer import carrier
from funclip.bridge._optimizer.inner import InnerOptimizers
from funclip.bridge._optimizer.settings import (
    GradientClipping,
    as_loss,
    as_mode,
    as_transformation,
    is_a_loss,
    noting_arguments,
)
from funclip.bridge._optimizer.several import Several
from funclip.bridge._optimizer.stand_in import OptimizerWrapper, check_wrappable
from funclip.bridge._watch.accounts import Accounts
from funclip.bridge._watch.watch import Watch


class _ClippedEarly(NamedTuple):
    """By `clip_grad_norm_`, ahead of the step."""

    should_step: bool
    local_norms: Tensor  # afterwards. They show a later change, even one made through `.data`.


class GradientClippingOptimizer(OptimizerWrapper, UnscalesItself, Accounts):
    """Wraps any optimizer, so that `step` unscales, clips, and skips bad steps.

    Under a `torch.amp.GradScaler`, just call `scaler.step(optimizer)`.

    Args:
        optimizer: any optimizer, torchrec's keyed ones included; or a list of them, which then
            share one norm, and step all or none.
        clipping: a `GradientClipping`, or a transformation as for `Clipper`.
        max_gradient: the limit for NORM and VALUE. A transformation has its own.
        norm_type: the order of the norm, likewise.
        enable_global_grad_clip: has no effect. The norm is always that of all ranks' shards.
        param_to_pgs: for each plain parameter that is a shard, the groups that it is split over.
        track_grad_norm: measure the norm under VALUE and NONE too.
        pipeline_group: a group with one rank of each pipeline stage.
        skip_nonfinite: skip a step whose norm is NaN or inf. By default it does, if it clips.
        skip_above: skip those, and spikes too: a number, a schedule or a rule.
        skip_loss_above: the same for the loss. Give it as `step(value=loss)`, or return it from
            the closure. Its mean over all ranks counts.
        max_consecutive_skips: raise after this many skipped steps in a row. None never does.
        log_every: log every so many steps. 0 is off; by default `FUNCLIP_LOG_GRAD_NORM` decides.
        restart_on_mismatch: load another clipper's checkpoint, and start anew what doesn't fit.
        model: names the parameters. A skipped step then leaves no trace in BatchNorm's statistics.
        incidents: warn when the run is hurt, and keep `incidents()` and `history()`.
        record: a folder to keep those in too, for `History.load` and `funclip report`.
        track_examples: estimate each example's gradient, for `suspects()`. It needs the `model`.
        rl: the run is reinforcement learning: its loss tells nothing of progress, and rare large
            steps are the signal.
        on_incident: is given each `Incident` as it begins, at the end of a `step`. Ranks call it at
            the same step only if they all give `step` the same loss, or none.
        heal: when the loss rises, find the cause by experiment, and skip the data, or go back and
            lower the rate. It needs the `model` and the loss. See "Healing" in the manual.

    Notes:
        - It shares the inner optimizer's groups, state and attributes. A group can't be added if
          the transformation keeps a history for each parameter.
        - A list is one optimizer to schedulers, scalers and checkpoints, with their groups in
          order. A closure is then called once, and a scheduler that cycles the momentum reaches
          Adam's first beta too. No parameter may be in two of them, and LBFGS is refused.
        - Under LBFGS or a sharpness-aware optimizer, one bad pass skips the step: the weights and
          the state are put back from a copy. To learn whether it needs that, an optimizer that
          isn't torch's own is copied to the host for its first step with a closure. If the inner
          `step` never mentions its closure, the wrapper calls it first.
        - Refused, since gradients would go unclipped or be clipped twice: an inner `step` that
          replaces the gradients, or hands its closure to code that never calls it; another method
          that steps, such as `second_step`; Opacus's `DPOptimizer` inside, and not around;
          DeepSpeed's ZeRO; a trainer that clips too; a `guard` as the transformation; a tensor
          limit that changes; and parameters that step in the backward pass, unless `clip_by_group`
          sets them aside.
        - With `model`, a skip undoes what the passes since the last step did to torch's BatchNorm
          and InstanceNorm layers, as does a pass that makes their statistics NaN or inf. A loss
          scaler's overflow alone undoes nothing, as in torch's own loop. Other buffers of the
          `state_dict` get back, on a skip, the values that stopped being finite. This keeps two
          copies of those buffers.
        - What you load, reset or write outside the model's calls stays, unless you write a NaN, or
          write through `.data` once a step's passes have begun. If the passes are inside a compiled
          function, and not a compiled model, a write through `.data` is never seen, and a finite
          trace stays in InstanceNorm and in a buffer that you wrote for that step.
        - Nothing is put into the model. While one with such buffers or `track_examples` is in use,
          `nn.Module.__call__` and torch's methods that load and reset buffers are wrapped.
        - For `skip_loss_above` every rank must step, and waits for the mean over the default group.
          Pipeline stages that have no loss pass none.
        - Histories for each parameter are saved by name, if the optimizer has names, and else by
          position. A bare optimizer's checkpoint leaves the history as it is, so delete the key
          "funclip" to drop one. Pickle stores the transformation's code, and can't store process
          groups: use `state_dict` on disk.
        - Rank 0 writes the `record` every 50 steps, at each incident and checkpoint, and at exit.
          If the disk is full it warns once, and goes on. A new run, or a resume from an earlier
          step, moves the old record to `earlier-1`. A second job in the folder writes to `job-2`.
        - It has every public method of torchrec 1.8's wrapper. Unlike that one it clips after a
          closure and returns its loss, clips shards by value, passes on `add_param_group`, passes
          over `meta` parameters, reports a norm of 0 where there is no gradient, and refuses
          `max_gradient` without `clipping`.

    Examples:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> optimizer = bridge.GradientClippingOptimizer(
        ...     torch.optim.AdamW(model.parameters()), bridge.GradientClipping.NORM, 1.0
        ... )
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> optimizer.step()
        >>> optimizer.last_total_grad_norm
        tensor(5.)
    """

    _given: set[str]  # the names of the arguments that the caller gave

    @noting_arguments
    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        clipping: GradientClipping | optax.GradientTransformation = GradientClipping.NONE,
        max_gradient: float = 0.1,
        norm_type: float | str = 2.0,
        enable_global_grad_clip: bool = False,
        param_to_pgs: ParamToGroups | None = None,
        track_grad_norm: bool = False,
        *,
        pipeline_group: "dist.ProcessGroup | None" = None,
        skip_nonfinite: bool | None = None,
        skip_above: Limit | None = None,
        skip_loss_above: Limit | None = None,
        max_consecutive_skips: int | None = MAX_SKIPS,
        log_every: int | None = None,
        restart_on_mismatch: bool = False,
        model: nn.Module | None = None,
        incidents: bool = False,
        record: str | os.PathLike[str] | None = None,
        track_examples: bool = False,
        rl: bool = False,
        on_incident: Callable[[Incident], object] | None = None,
        heal: bool = False,
    ) -> None:
        if "incidents" not in self._given:
            incidents = bool(record) or track_examples or heal or on_incident is not None
        folder = record_folder(record, may_watch=incidents)
        if track_examples and model is None:
            raise ValueError("track_examples needs the model. Pass model=model.")
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        inner: Any = Several(optimizer) if isinstance(optimizer, list | tuple) else optimizer
        self._optimizers = inner.optimizers if isinstance(inner, Several) else [inner]
        check_wrappable(self._optimizers[0])
        super().__init__(inner)

        self._mode, self._max_gradient = as_mode(clipping, self._given), max_gradient
        if self._mode is not None:
            clipping = as_transformation(self._mode, max_gradient, norm_type)
        if "max_consecutive_skips" in self._given and max_consecutive_skips:
            skip_nonfinite = True  # whoever counts skips wants them
        elif self._mode is GradientClipping.NONE and skip_nonfinite is None:
            skip_nonfinite = False
        skipping = Skipping.of(skip_nonfinite, skip_above, skip_loss_above, max_consecutive_skips)

        # With torchrec's settings alone, a checkpoint stays that of the bare optimizer.
        asks_to_skip = skipping.skip_rule is not None and not skipping.is_unasked
        self._has_history = self._mode is None or asks_to_skip or heal or folder is not None
        log_every = log_interval("log_every", log_every)
        is_watched = track_grad_norm or incidents or log_every > 0
        options = Options(
            clipping,
            log_every,
            restart_on_mismatch,
            has_optimizer=True,
            skipping=skipping,
            reports_norm=self._has_history or is_watched or self._mode is GradientClipping.NORM,
            incidents=incidents,
            track_examples=track_examples,
            rl=rl,
            on_incident=on_incident,
            heal=heal,
        )
        groups = Groups(param_to_pgs, pipeline_group)
        self._engine = Engine(inner, options, groups, model)
        self._watch = Watch(self._engine, folder)
        self._watches = [self._watch]
        self._inner, self._fused = InnerOptimizers(self._optimizers), Fused(self._optimizers)
        self._last_norm: Tensor | None = None
        self._loss_scale: Tensor | None = None
        self._clipped_early: _ClippedEarly | None = None
        self._has_checked_callers = False
        self._keyed_entry = None
        if self._has_history and is_keyed(inner):
            self._keyed_entry = carrier.KeyedEntry(self._watch, inner)
        self._make_room()

    @property
    def last_total_grad_norm(self) -> Tensor | None:
        """The last step's unscaled norm before clipping, or None if none was measured."""
        return self._last_norm

    @torch.compiler.disable
    def compute_total_grad_norm(self) -> tuple[Tensor, list[Tensor]]:
        """The norm, and this rank's gradients that aren't empty, shards first. Nothing changes."""
        parameters, shards = self._engine.parameters(), self._engine.binding.groups.shards_of
        kinds = [*dict.fromkeys(filter(None, (shards.get(id(p)) for p in parameters))), ()]
        ordered = sorted(parameters, key=lambda p: kinds.index(shards.get(id(p), ())))
        grads = [plain(p.grad) for p in ordered if p.grad is not None]
        return self._engine.norm(), [grad for grad in grads if grad.numel()]

    @torch.compiler.disable
    def clip_grad_norm_(self, *, value: Tensor | float | None = None) -> Tensor:
        """Clip now, and return the norm. Under a scaler, call its `unscale_` first.

        If the gradients then stay as they are, `step` doesn't clip them again. The step is judged
        now, so give the loss here, as `value`.

        Notes:
            - To see that they have stayed so costs two more reads of the gradients, and a wait on a
              GPU.
        """
        result = self._watch.clip(loss=as_loss(value))
        self._last_norm, self._loss_scale = result.norm, None
        self._clipped_early = _ClippedEarly(result.should_step, self._local_norms())
        return result.norm

    @torch.compiler.disable
    def metrics(self) -> dict[str, Tensor]:
        """What the last step did, as scalar tensors. See `funclip.metrics`."""
        if not self._engine.options.reports_norm and self._last_norm is None:
            raise ValueError("Nothing is measured. Pass track_grad_norm=True.")
        scale = {} if self._loss_scale is None else {"loss_scale": self._loss_scale.clone()}
        return self._watch.metrics() | scale

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._watch.tracker is not None:  # a GAN's critic has passes that it doesn't step on
            self._watch.tracker.hooks.take()
        super().zero_grad(*args, **kwargs)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *args: Any,
        value: Tensor | float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Clip and step. A closure's gradients are clipped each time that it is called.

        `value` is the step's loss, without any loss scale; by default, what the closure returns.
        Further arguments go to the inner optimizer's `step`.
        """
        engine, value = self._engine, as_loss(value)
        if not self._has_checked_callers:
            check_not_under_zero()
            if self._mode is not GradientClipping.NONE or engine.options.reports_norm:
                check_no_trainer_clips()
        if isinstance(self._optimizer, Several):
            self._optimizer.pass_on_momentum()

        state_before: EngineState | None = None

        def clip_and_judge(loss: Any) -> bool:
            # An optimizer may call its closure several times, yet takes one step.
            nonlocal state_before
            if state_before is not None:
                engine.state = state_before
            elif closure is not None:
                engine.parameters()  # the state moves if the closure has replaced any
                state_before = engine.state
            needs_loss = engine.options.skipping.loss_rule is not None
            loss = loss if needs_loss or is_a_loss(loss) else None  # a closure may return anything
            return self._clip_and_judge(loss if value is None else value)

        try:
            with self._watch.stepping():
                result, has_stepped = self._inner.step_if(clip_and_judge, closure, (args, kwargs))
            self._fused.release()  # not in a `finally`, which Ctrl-C could interrupt in its turn
        except BaseException:
            self._fused.release()
            for name in SCALER_ATTRIBUTES:  # a scaler would multiply its next scale by this one
                vars(self).pop(name, None)
            raise
        self._has_checked_callers |= has_stepped
        self._watch.end_step()
        return result

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._engine.check_can_grow()
        super().add_param_group(param_group)

    @torch.compiler.disable
    def _clip_and_judge(self, loss: Any) -> bool:
        """Whether to go on with the step."""
        scaling = self._engine.share_overflow(current_scaling(self, self._optimizers))
        early, self._clipped_early = self._clipped_early, None
        if early is None or self._have_changed_since(early):
            should_step = self._run_engine(loss, scaling)
        elif scaling.scale is not None:
            raise RuntimeError("Scaled gradients were clipped. Call scaler.unscale_ first.")
        else:  # it was judged before any scaler showed itself
            should_step = early.should_step and not self._has_overflowed(scaling)
        needs_scale = scaling.has_scaler and self._engine.options.incidents
        self._watch.look(scaling, scale_of_backward() if needs_scale else None)

        if (overflowed := self._has_overflowed(scaling)) is not None:
            make_scaler_back_off_if(overflowed)
            bare_ones_would_step = all(map(is_stepped_on_overflow, self._optimizers))
            if not should_step and overflowed and not bare_ones_would_step:
                tell_accelerate_of_overflow()
        return should_step

    def _has_overflowed(self, scaling: Scaling) -> Tensor | None:
        """The same on all ranks. None without a scaler."""
        if scaling.found_inf is None or self._last_norm is None:
            return None
        return (
            upload(scaling.found_inf, self._last_norm.device) != 0
        ) | ~self._last_norm.isfinite()

    def _run_engine(self, loss: Any, scaling: Scaling) -> bool:
        engine, self._last_norm = self._engine, None
        parameters = engine.parameters()
        if all(p.is_meta for p in parameters):
            return True
        agreement = engine.binding.agree(parameters)  # a collective, on the first step
        reports_norm = agreement.reports_norm or scaling.has_scaler
        if not reports_norm and engine.options.skipping.skip_rule is None:
            if self._mode is GradientClipping.VALUE:
                clip_grad_value_(parameters, self._max_gradient)
            return True
        self._loss_scale = scaling.scale
        if not scaling.has_scaler and self._may_be_making_state():
            with torch.no_grad():
                norm = total_norm(collect(parameters, engine.binding.groups), EUCLIDEAN)
            if norm == 0:
                self._last_norm = norm
                return True
        result = self._watch.clip(scaling, loss, fused=self._fused)
        self._fused.lend(result.grad_scale, result.found_inf)
        self._last_norm = result.norm if reports_norm else None
        return result.should_step

    def _may_be_making_state(self) -> bool:
        """Checkpointers step on zeros to make an optimizer's state. No history may learn that."""
        if self._keyed_entry is not None:  # torchrec's init_state
            return not self._engine.has_stepped
        # torch.distributed.checkpoint sets every rate to zero, on the host.
        rates = (group.get("lr", 1) for group in self._optimizer.param_groups)
        return self._has_history and all(getattr(x, "is_cpu", True) and x == 0 for x in rates)

    @torch.no_grad()
    def _local_norms(self) -> Tensor:
        parameters = self._engine.parameters()
        gradients = Gradients(parameters, [p.grad for p in parameters], self._engine.state.float64)
        return gradients.norms(EUCLIDEAN, by_part=True).values

    def _have_changed_since(self, early: _ClippedEarly) -> bool:
        """On any rank. One may have no gradients to see a change in, yet must join the others."""
        now, then = self._local_norms(), early.local_norms
        is_same = now.shape == then.shape and torch.allclose(
            now, then.to(now), 0, 0, equal_nan=True
        )
        return self._engine.on_any_rank(not is_same)

    def _make_room(self) -> None:
        if self._has_history and self._keyed_entry is None:
            carrier.make_room(self._optimizer)

    def _save(self) -> dict[str, Any]:
        self._make_room()
        with self._keyed_entry.hidden() if self._keyed_entry else nullcontext():
            saved = self._optimizer.state_dict()
        history = self._watch.state_dict() if self._has_history else None
        return carrier.attach(saved, history, is_keyed(self))

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        """Either half may be refused, so the engine's is checked first and put in place last."""
        saved = carrier.detach(state_dict)
        loaded = None if saved.history is None else self._watch.load(saved.history)
        with self._keyed_entry.hidden() if self._keyed_entry else nullcontext():
            self._optimizer.load_state_dict(saved.bare)
        if loaded is not None:
            self._watch.restore(loaded)
        if saved.was_deleted:
            self._watch.forget()
        self._make_room()


def stabilize(
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    max_norm: Limit = 1.0,
    *,
    layer_axes: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
    **options: Any,
) -> GradientClippingOptimizer:
    """Wrap an optimizer, to clip the global norm to `max_norm` and skip non-finite steps.

    On all other steps the weights are those of `torch.nn.utils.clip_grad_norm_` ahead of `step`.

    Args:
        optimizer: an optimizer, or a list of them.
        max_norm: a number, a schedule or a rule.
        layer_axes: as for `funclip.clip_by_global_norm`.
        track_leaves: likewise.
        float64: likewise.
        **options: for `GradientClippingOptimizer`, such as `model` and `record`. Here
            `incidents` is on, unless you pass False.

    Examples:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()))
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> optimizer.step()
        >>> optimizer.metrics()["grad_norm"]
        tensor(5.)
    """
    if isinstance(optimizer, optax.GradientTransformation):
        raise TypeError("optimizer must be torch's. For optax, use funclip.stabilize.")
    if isinstance(optimizer, OptimizerWrapper):
        raise ValueError("The optimizer clips already. Give stabilize the plain one.")
    clipper = stabilizing_clipper(max_norm, layer_axes, track_leaves, float64)
    options.setdefault("incidents", True)
    return GradientClippingOptimizer(optimizer, clipper, skip_nonfinite=True, **options)
