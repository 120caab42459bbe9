"""An optimizer that clips before it steps, with the signature of torchrec's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np
import optax
import torch
import torch.distributed as dist
from torch import Tensor, nn

from funclip._base.trees import PyTree
from funclip._observe.incidents import Incident
from funclip._steps.limits import Limit
from funclip._transforms.fixed import clip_by_global_norm, clip_by_value
from funclip.bridge._compat.engines import (
    check_no_trainer_clips,
    check_not_under_zero,
    tell_accelerate_of_overflow,
)
from funclip.bridge._compat.torch_amp import (
    SCALER_ATTRIBUTES,
    Scaling,
    UnscalesItself,
    current_scaling,
    is_stepped_on_overflow,
    tell_scaler,
)
from funclip.bridge._compat.torchrec import is_keyed
from funclip.bridge._functional import as_limit, clip_grad_value_
from funclip.bridge._grads.gradients import plain
from funclip.bridge._optim import carrier
from funclip.bridge._optim.checks import check_wrappable
from funclip.bridge._optim.closures import InnerStep
from funclip.bridge._optim.early import fingerprint, is_unchanged
from funclip.bridge._optim.several import Several
from funclip.bridge._optim.stand_in import OptimizerWrapper
from funclip.bridge._ranks.groups import Groups, ParamToGroups
from funclip.bridge._state.history import History
from funclip.bridge._step.binding import Binding
from funclip.bridge._step.buffers import Buffers
from funclip.bridge._step.fused import Fused
from funclip.bridge._step.settings import MAX_SKIPS, Settings, stabilizing_clipper
from funclip.bridge._step.stateful import StatefulStep
from funclip.bridge._step.step import TORCH_EPS

Arguments = ParamSpec("Arguments")


class GradientClipping(Enum):
    """torchrec's kinds of clipping: `NORM` for the global norm, `VALUE`, and `NONE`."""

    NORM = "norm"
    VALUE = "value"
    NONE = "none"


def _noting_arguments(
    init: Callable[Concatenate[Any, Arguments], None],
) -> Callable[Concatenate[Any, Arguments], None]:
    """The defaults are torchrec's, and real values, so they can't show what a caller left out."""

    @wraps(init)
    def noting(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self._given = set(inspect.signature(init).bind(self, *args, **kwargs).arguments)
        init(self, *args, **kwargs)

    return noting


class GradientClippingOptimizer(OptimizerWrapper, UnscalesItself):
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
        model: names the parameters. Its buffers, such as BatchNorm's, are then kept finite too.
        incidents: warn of spikes, NaNs, stalls and throttles, and keep them for `incidents()`.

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

    @_noting_arguments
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
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        is_list = isinstance(optimizer, list | tuple)
        inner: Any = Several(optimizer) if is_list else optimizer  # type: ignore[arg-type]
        self._parts: list[Any] = inner.optimizers if is_list else [inner]
        check_wrappable(self._parts[0])
        super().__init__(inner)
        self._mode = None if isinstance(clipping, optax.GradientTransformation) else _mode(clipping)
        _check_no_limit_is_ignored(self._mode, self._given)
        self._limit: Any = as_limit("max_gradient", max_gradient)
        if isinstance(max_gradient, Tensor | np.ndarray):  # a view, so that a change is seen
            self._limit = max_gradient.reshape(())
        tx = clipping if self._mode is None else _preset(self._mode, self._limit, norm_type)

        raises_on_skips = "max_consecutive_skips" in self._given and max_consecutive_skips
        skip_limits = skip_above, skip_loss_above
        asks_to_skip = skip_nonfinite or raises_on_skips or any(x is not None for x in skip_limits)
        clips = self._mode is not GradientClipping.NONE
        skips_unasked = clips and skip_nonfinite is None and not asks_to_skip
        # With torchrec's settings alone, a checkpoint stays that of the bare optimizer.
        self._has_history = self._mode is None or bool(asks_to_skip)

        groups = Groups(param_to_pgs, pipeline_group)
        settings = Settings.of(tx, groups, log_every, restart_on_mismatch).skipping(
            bool(asks_to_skip or skips_unasked), *skip_limits, max_consecutive_skips
        )
        is_watched = track_grad_norm or incidents or settings.log_every > 0
        measures = self._has_history or is_watched or self._mode is GradientClipping.NORM
        settings = replace(
            settings, measures=measures, incidents=incidents, warns_of_skips=skips_unasked
        )
        self._bound, self._model = Binding(inner, settings, model=model), model
        self._attach()
        self._inner_step, self._fused = InnerStep(self._parts), Fused(self._parts)
        self._last_norm: Tensor | None = None
        self._loss_scale: Tensor | None = None
        self._early: tuple[Tensor, bool] | None = None  # what clip_grad_norm_ left, and its verdict
        self._entry, self._has_checked = None, False
        if self._has_history and is_keyed(inner):
            self._entry = carrier.KeyedEntry(self._bound, inner)
        self._make_room()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_bound" in state:  # it was pickled with the parameters alone
            self._attach()

    def _attach(self) -> None:
        self._bound.owner, self._bound.model = self._optimizer, self._model
        self._bound.buffers = None if self._model is None else Buffers(self._model)

    @property
    def last_total_grad_norm(self) -> Tensor | None:
        """The last step's unscaled norm before clipping, or None if none was measured."""
        return self._last_norm

    @torch.compiler.disable
    def compute_total_grad_norm(self) -> tuple[Tensor, list[Tensor]]:
        """The norm, and this rank's gradients that aren't empty, shards first. Nothing changes."""
        parameters, shards = self._bound.follow(), self._bound.settings.groups.shards_of
        kinds = [*dict.fromkeys(filter(None, (shards.get(id(p)) for p in parameters))), ()]
        ordered = sorted(parameters, key=lambda p: kinds.index(shards.get(id(p), ())))
        grads = [plain(p.grad) for p in ordered if p.grad is not None]
        return self._bound.norm(), [grad for grad in grads if grad.numel()]

    @torch.compiler.disable
    def clip_grad_norm_(self, *, value: Tensor | float | None = None) -> Tensor:
        """Clip now, and return the norm. Under a scaler, call its `unscale_` first.

        If the gradients then stay as they are, `step` doesn't clip them again. The step is judged
        now, so `skip_loss_above` needs the loss here, as `value`.
        """
        self._last_norm, should_step = StatefulStep(self._bound).run(value)
        self._early, self._loss_scale = (fingerprint(self._bound), should_step), None
        return self._last_norm

    @torch.compiler.disable
    def metrics(self) -> dict[str, Tensor]:
        """What the last step did, as scalar tensors. See `funclip.metrics`."""
        if not self._bound.settings.measures and self._last_norm is None:
            raise ValueError("Nothing is measured. Pass track_grad_norm=True.")
        scale = {} if self._loss_scale is None else {"loss_scale": self._loss_scale.clone()}
        return self._bound.metrics() | scale

    def leaf_norms(self) -> dict[str, Tensor]:
        """Each gradient's last norm before clipping, by name. Needs `track_leaves=True`."""
        return self._bound.leaf_norms()

    def incidents(self) -> list[Incident]:
        """The last 1,000 spikes, NaNs, stalls and throttles, oldest first."""
        return self._bound.incidents()

    def _check_skips(self, most: int) -> None:
        self._bound.check_skips(most)

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Clip and step. A closure's gradients are clipped each time that it is called.

        Further arguments go to the inner optimizer's `step`, but for `skip_loss_above`'s `value`.
        """
        value = None if self._bound.settings.loss_rule is None else kwargs.pop("value", None)
        if not self._has_checked:  # what is around us shows at the first step
            check_not_under_zero()
            if self._mode is not GradientClipping.NONE or self._bound.settings.measures:
                check_no_trainer_clips()
        if isinstance(self._optimizer, Several):
            self._optimizer.pass_on_momentum()

        start: History | None = None

        def clip(loss: Any) -> bool:
            # An optimizer may call its closure several times, yet takes one step.
            nonlocal start
            if start is not None:
                self._bound.history = replace(start)
            elif closure is not None:
                self._bound.follow()
                start = replace(self._bound.history)
            return self._clip(loss if value is None else value)

        try:
            result, stepped = self._inner_step(clip, closure, (args, kwargs))
            self._fused.release()  # not in a `finally`, which Ctrl-C could interrupt in its turn
        except BaseException:
            self._fused.release()
            for name in SCALER_ATTRIBUTES:  # a scaler would multiply its next scale by this one
                vars(self).pop(name, None)
            raise
        self._has_checked |= stepped
        return result

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._bound.history.check_can_grow(self._bound.policy)
        super().add_param_group(param_group)

    @torch.compiler.disable
    def _clip(self, loss: Any) -> bool:
        """Whether to go on with the step."""
        binding, early, self._early = self._bound, self._early, None
        scaling = current_scaling(self, self._parts)
        if early is not None and is_unchanged(binding, early[0]):
            if scaling.scale is not None:
                raise RuntimeError("Scaled gradients were clipped. Call scaler.unscale_ first.")
            should_step = early[1] and not scaling.found_inf
        else:
            should_step = self._clip_now(loss, scaling)
        binding.look_for_incidents(is_scaled=scaling.found_inf is not None)
        if scaling.found_inf is not None and self._last_norm is not None:
            tell_scaler(self._last_norm)
            overflowed = not should_step and (scaling.found_inf or not self._last_norm.isfinite())
            if overflowed and not all(map(is_stepped_on_overflow, self._parts)):
                tell_accelerate_of_overflow()
        return should_step

    def _clip_now(self, loss: Any, scaling: Scaling) -> bool:
        binding, self._last_norm = self._bound, None
        parameters = binding.follow()
        if all(p.is_meta for p in parameters):
            return True
        reports = binding.agreed_plan(parameters).measures or scaling.found_inf is not None
        if not reports and binding.settings.skip_rule is None:
            if self._mode is GradientClipping.VALUE:
                clip_grad_value_(parameters, self._limit)
            return True
        self._loss_scale, making_state = scaling.scale, self._may_be_making_state()
        if making_state and loss is None and binding.settings.loss_rule and binding.norm() == 0:
            return True  # a checkpointer has no loss to give
        step = StatefulStep(binding, scaling, self._fused, only_clamps=not reports)
        norm, should_step = step.run(loss, ignore_zero=making_state)
        self._last_norm = norm if reports else None
        return should_step

    def _may_be_making_state(self) -> bool:
        """Checkpointers step on zeros to make an optimizer's state. No history may learn that."""
        if self._entry is not None:  # torchrec's init_state
            return not self._bound.has_stepped
        # torch.distributed.checkpoint sets every rate to zero, on the host.
        rates = (group.get("lr", 1) for group in self._optimizer.param_groups)
        return self._has_history and all(getattr(x, "is_cpu", True) and x == 0 for x in rates)

    def _make_room(self) -> None:
        if self._has_history and self._entry is None:
            carrier.make_room(self._optimizer)

    def _save(self) -> dict[str, Any]:
        self._make_room()
        with self._entry.hidden() if self._entry else nullcontext():
            saved = self._optimizer.state_dict()
        ours = self._bound.state_dict() if self._has_history else None
        return carrier.attach(saved, ours, is_keyed(self))

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        bare, ours, is_dropped = carrier.detach(state_dict)
        commit = None if ours is None else self._bound.prepare_load(ours)
        with self._entry.hidden() if self._entry else nullcontext():
            self._optimizer.load_state_dict(bare)
        if commit is not None:
            commit()
        self._make_room()
        if is_dropped:
            self._bound.forget()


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
        **options: for `GradientClippingOptimizer`, such as `model` and `pipeline_group`. Here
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


def _mode(clipping: object) -> GradientClipping:
    try:
        return GradientClipping(getattr(clipping, "value", clipping))  # torchrec's enum will do
    except ValueError:
        raise ValueError(
            f"clipping must be a GradientClipping or an optax transformation, got {clipping!r}."
        ) from None


def _check_no_limit_is_ignored(mode: GradientClipping | None, given: set[str]) -> None:
    if mode is None and given & {"max_gradient", "norm_type"}:
        raise ValueError("max_gradient and norm_type don't apply: set them in `clipping`.")
    if "max_gradient" in given and "clipping" not in given:
        raise ValueError(
            "max_gradient is given without `clipping`, which is NONE, so nothing would be clipped. "
            "Pass clipping=GradientClipping.NORM."
        )


def _preset(
    mode: GradientClipping, limit: float, norm_type: float | str
) -> optax.GradientTransformation:
    if mode is GradientClipping.VALUE:
        return clip_by_value(limit, norm_type=norm_type)
    limit = limit if mode is GradientClipping.NORM else torch.inf
    return clip_by_global_norm(limit, norm_type=norm_type, eps=TORCH_EPS)
