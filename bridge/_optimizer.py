"""An optimizer that clips before it steps, with the signature of torchrec's."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum
from typing import Any

import optax
import torch
import torch.distributed as dist
from torch import Tensor

from funclip._base.trees import PyTree
from funclip._steps.limits import Limit
from funclip._transforms.fixed import clip_by_global_norm, clip_by_value
from funclip._transforms.stable_limit import MAX_STEP, Bound, StableLimit
from funclip.bridge import _carrier
from funclip.bridge._binding import Binding
from funclip.bridge._callers import scaler_findings
from funclip.bridge._functional import as_limit, clip_grad_value_
from funclip.bridge._fused import Fused
from funclip.bridge._inner import (
    Several,
    Step,
    check_wrappable,
    is_keyed,
    warn_of_updates_in_backward,
)
from funclip.bridge._memory.gradients import plain
from funclip.bridge._parameters import optimizer_parameters
from funclip.bridge._ranks.groups import Groups, ParamToGroups
from funclip.bridge._runner import TORCH_EPS
from funclip.bridge._settings import Settings
from funclip.bridge._wrapper import OptimizerWrapper


class GradientClipping(Enum):
    """torchrec's kinds of clipping: `NORM` for the global norm, `VALUE`, and `NONE`."""

    NORM = "norm"
    VALUE = "value"
    NONE = "none"


class GradientClippingOptimizer(OptimizerWrapper):
    """Wraps any optimizer, so that `step` unscales, clips, and skips bad steps.

    Under a `torch.amp.GradScaler`, just call `scaler.step(optimizer)`.

    Args:
        optimizer: any optimizer, torchrec's keyed ones included; or a list of them, which then
            share one norm, and step all or none.
        clipping: a `GradientClipping`, or a transformation as for `Clipper`.
        max_gradient: the limit for NORM and VALUE. A transformation has its own.
        norm_type: the order of the norm, likewise.
        enable_global_grad_clip: use `param_to_pgs`. DTensors are always clipped globally.
        param_to_pgs: for each plain parameter that is a shard, the groups that it is split over.
        track_grad_norm: measure the norm under VALUE and NONE too.
        pipeline_group: a group with one rank of each pipeline stage.
        skip_nonfinite: skip a step whose norm is NaN or inf, even without a scaler.
        skip_above: skip those, and spikes too: a number, a schedule or a rule.
        skip_loss_above: the same for the loss. Give it as `step(value=loss)`, or return it from
            the closure. Its mean over all ranks counts.
        max_consecutive_skips: skip non-finite steps, and raise after this many in a row.
        log_every: log every so many steps. 0 is off; by default `FUNCLIP_LOG_GRAD_NORM` decides.
        restart_on_mismatch: load another clipper's checkpoint, and start anew what doesn't fit.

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

    # GradScaler then leaves the gradients scaled, and hands us `grad_scale` and `found_inf`.
    _step_supports_amp_scaling = True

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
        skip_nonfinite: bool = False,
        skip_above: Limit | None = None,
        skip_loss_above: Limit | None = None,
        max_consecutive_skips: int | None = None,
        log_every: int | None = None,
        restart_on_mismatch: bool = False,
    ) -> None:
        is_list = isinstance(optimizer, list | tuple)
        inner: Any = Several(optimizer) if is_list else optimizer  # type: ignore[arg-type]
        self._parts: list[Any] = inner.optimizers if is_list else [inner]
        check_wrappable(self._parts[0])
        super().__init__(inner)
        self._limit = as_limit("max_gradient", max_gradient)
        self._mode = None if isinstance(clipping, optax.GradientTransformation) else _mode(clipping)
        if self._mode is None and (max_gradient, norm_type) != (0.1, 2.0):
            raise ValueError("max_gradient and norm_type don't apply: set them in `clipping`.")
        forgotten = "max_gradient" in self._arguments and not self._arguments & {1, "clipping"}
        if forgotten and self._mode is GradientClipping.NONE:
            warnings.warn(
                "max_gradient is given without `clipping`, which is NONE, so nothing is clipped. "
                "Pass clipping=GradientClipping.NORM.",
                stacklevel=2,
            )
        if param_to_pgs and not enable_global_grad_clip:
            warnings.warn(
                "param_to_pgs is ignored without enable_global_grad_clip=True, so each rank clips "
                "its shards by their local norm.",
                stacklevel=2,
            )
            param_to_pgs = {parameter: [] for parameter in param_to_pgs}
        tx = clipping if self._mode is None else _preset(self._mode, self._limit, norm_type)
        groups = Groups(param_to_pgs, pipeline_group)
        settings = Settings.of(tx, groups, log_every, restart_on_mismatch)
        settings = settings.skipping(
            skip_nonfinite, skip_above, skip_loss_above, max_consecutive_skips
        )
        # With torchrec's settings alone, a checkpoint stays that of the bare optimizer.
        self._has_history = self._mode is None or settings.skip_rule is not None
        watched = track_grad_norm or settings.log_every > 0 or self._mode is GradientClipping.NORM
        settings = replace(settings, measures=self._has_history or watched)
        self._bound = Binding(named := optimizer_parameters(inner), settings)
        self._steps, self._fused = list(map(Step, self._parts)), Fused(self._parts)
        self._last_norm: Tensor | None = None
        self._loss_scale: Tensor | None = None
        self._early: tuple[Tensor, bool] | None = None  # what clip_grad_norm_ left, and its verdict
        self._entry, self._has_checked = None, False
        if settings.measures or self._mode is GradientClipping.VALUE:
            warn_of_updates_in_backward(inner, named)
        if self._has_history and is_keyed(inner):
            self._entry = _carrier.KeyedEntry(self._binding, inner)

    @property
    def param_groups(self) -> Any:
        groups = self._optimizer.param_groups
        # A flattened distributed checkpoint restores only the keys that the live groups have.
        if self._has_history and self._entry is None and groups:
            groups[0].setdefault(_carrier.KEY, None)
        return groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self._optimizer.param_groups = groups

    @property
    def last_total_grad_norm(self) -> Tensor | None:
        """The last step's unscaled norm before clipping, or None if none was measured."""
        return self._last_norm

    @torch.compiler.disable
    def compute_total_grad_norm(self) -> tuple[Tensor, list[Tensor]]:
        """The norm, and this rank's gradients that aren't empty, shards first. Nothing changes."""
        binding = self._binding()
        shards = binding.settings.groups.shards_of
        kinds = [*dict.fromkeys(filter(None, (shards.get(id(p)) for p in binding.parameters))), ()]
        ordered = sorted(binding.parameters, key=lambda p: kinds.index(shards.get(id(p), ())))
        grads = [plain(p.grad) for p in ordered if p.grad is not None]
        return binding.norm(), [grad for grad in grads if grad.numel()]

    @torch.compiler.disable
    def clip_grad_norm_(self, *, value: Tensor | float | None = None) -> Tensor:
        """Clip now, and return the norm. Under a scaler, call its `unscale_` first.

        If the gradients then stay as they are, `step` doesn't clip them again. The step is judged
        now, so `skip_loss_above` needs the loss here, as `value`.
        """
        self._last_norm, go_on = self._binding().clip_(
            Fused([]), loss=value, stepper=self._optimizer
        )
        self._early, self._loss_scale = (self._bound.local_norms(), go_on), None
        return self._last_norm

    @torch.compiler.disable
    def metrics(self) -> dict[str, Tensor]:
        """What the last step did, as scalar tensors. See `funclip.metrics`."""
        if not self._bound.settings.measures and self._last_norm is None:
            raise ValueError("Nothing is measured. Pass track_grad_norm=True.")
        scale = {} if self._loss_scale is None else {"loss_scale": self._loss_scale.clone()}
        return self._binding().metrics() | scale

    def leaf_norms(self) -> dict[str, Tensor]:
        """Each gradient's last norm before clipping, by name. Needs `track_leaves=True`."""
        return self._binding().leaf_norms()

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Clip and step. A closure's gradients are clipped each time that it is called.

        Further arguments go to the inner optimizer's `step`, but for `skip_loss_above`'s `value`.
        """
        first, *others = self._steps
        value = None if self._bound.settings.loss_rule is None else kwargs.pop("value", None)
        clipped: list[list[Tensor | None]] = []

        def clipping_closure() -> Any:
            loss = None if closure is None else torch.enable_grad()(closure)()
            if not self._clip(loss if value is None else value):
                raise _Skipped(loss)
            clipped[:] = [self._watched_gradients()]
            return loss

        try:
            if closure is None or others or first.ignores_closure:
                loss = clipping_closure()
                results = [step(None, *args, **kwargs) for step in self._steps]
                result = results[0] if closure is None else loss
            else:
                result = first(clipping_closure, *args, **kwargs)
        except _Skipped as skipped:
            return skipped.args[0]
        finally:
            self._fused.release()
        if not clipped:
            raise RuntimeError(
                "The optimizer never called its closure, so it stepped on gradients that were not "
                "clipped. Run the backward pass yourself, and call step() without a closure."
            )
        pairs = zip(self._watched_gradients(), clipped[0], strict=False)
        self._has_checked = True
        if any(now is not None and now is not then for now, then in pairs):
            warnings.warn(
                "The optimizer replaced gradients inside its `step`, after they were clipped. If "
                "it makes them there, wrap the optimizer that it calls instead.",
                stacklevel=3,
            )
        return result

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._binding().check_can_grow()
        super().add_param_group(param_group)

    @torch.compiler.disable
    def _clip(self, loss: Any) -> bool:
        """Whether to go on with the step."""
        binding, early, self._early = self._binding(), self._early, None
        scale, found_inf = scaler_findings(self, self._parts)
        # One rank may have no gradients to see a change in, yet must join the others' collectives.
        if early is not None and all(
            binding.peers().exchange(binding.has_norms(early[0])).values()
        ):
            if scale is not None:
                raise RuntimeError("Scaled gradients were clipped. Call scaler.unscale_ first.")
            return early[1] and not found_inf
        self._last_norm = None
        if all(p.is_meta for p in binding.parameters):
            return True
        if binding.agreed_plan().measures or found_inf is not None:
            self._loss_scale = None if scale is None else scale.reshape(()).clone()
            making_state = self._may_be_making_state()
            if making_state and loss is None and binding.settings.loss_rule and binding.norm() == 0:
                return True  # a checkpointer has no loss to give
            findings = self._loss_scale, found_inf, making_state, loss, self._optimizer
            self._last_norm, go_on = binding.clip_(self._fused, *findings)
            return go_on
        if self._mode is GradientClipping.VALUE:
            clip_grad_value_(binding.parameters, self._limit)
        return True

    def _may_be_making_state(self) -> bool:
        """Checkpointers step on zeros to make an optimizer's state. No history may learn that."""
        if self._entry is not None:  # torchrec's init_state
            return not self._bound.has_stepped
        # torch.distributed.checkpoint sets every rate to zero, on the host.
        rates = (group.get("lr", 1) for group in self._optimizer.param_groups)
        return self._has_history and all(getattr(x, "is_cpu", True) and x == 0 for x in rates)

    def _watched_gradients(self) -> list[Tensor | None]:
        """The gradients, to see if the optimizer replaces them. One that does will at once."""
        # torchrec's tables make a new view each time that they are asked.
        parameters = () if self._has_checked else self._bound.parameters
        return [p.grad for p in parameters if type(p).grad is Tensor.grad]

    def _binding(self) -> Binding:
        self._bound = self._bound.following_groups(self._optimizer)
        return self._bound

    def _save(self) -> dict[str, Any]:
        with self._entry.hidden() if self._entry else nullcontext():
            saved = self._optimizer.state_dict()
        ours = self._binding().state_dict() if self._has_history else None
        return _carrier.attach(saved, ours, is_keyed(self))

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        bare, ours = _carrier.detach(state_dict)
        commit = None if ours is None else self._binding().stage(ours)
        with self._entry.hidden() if self._entry else nullcontext():
            self._optimizer.load_state_dict(bare)
        if commit:
            commit()
        else:
            self._binding().expect_old_run()


def stabilize(
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    min_norm: Bound = "auto",
    max_norm: Bound | None = "auto",
    max_step: float | None = MAX_STEP,
    layer_axes: PyTree = None,
    track_leaves: bool = False,
    float64: bool = False,
    **options: Any,
) -> GradientClippingOptimizer:
    """Wrap an optimizer with the limits of `funclip.stabilize`, and skip non-finite steps.

    The optimizer's kind is told by the settings of its parameter groups. One that has stepped
    before, or that loads a plain optimizer's `state_dict`, keeps the limit that it is used to.

    Args:
        optimizer: an optimizer, or a list of them.
        min_norm: as for `funclip.stabilize`.
        max_norm: likewise.
        max_step: likewise. It binds the groups that have the settings of `torch.optim.SGD`.
        layer_axes: as for `funclip.clip_by_global_norm`.
        track_leaves: likewise.
        float64: likewise.
        **options: for `GradientClippingOptimizer`, such as `log_every` and `pipeline_group`.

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
    rule = StableLimit(min_norm, max_norm, max_step).as_rule()
    clipper = clip_by_global_norm(
        rule, layer_axes=layer_axes, track_leaves=track_leaves, float64=float64
    )
    return GradientClippingOptimizer(optimizer, clipper, skip_nonfinite=True, **options)


class _Skipped(Exception):
    """Leaves the inner optimizer's step from within its closure, with the loss."""


def _mode(clipping: object) -> GradientClipping:
    try:
        return GradientClipping(getattr(clipping, "value", clipping))  # torchrec's enum will do
    except ValueError:
        raise ValueError(
            f"clipping must be a GradientClipping or an optax transformation, got {clipping!r}."
        ) from None


def _preset(
    mode: GradientClipping, limit: float, norm_type: float | str
) -> optax.GradientTransformation:
    if mode is GradientClipping.VALUE:
        return clip_by_value(limit, norm_type=norm_type)
    limit = limit if mode is GradientClipping.NORM else torch.inf
    return clip_by_global_norm(limit, norm_type=norm_type, eps=TORCH_EPS)
