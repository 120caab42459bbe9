"""An optimizer that clips before it steps, with the signature of torchrec's."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import optax
import torch
import torch.distributed as dist
from torch import Tensor

from funclip._base.checks import check_size
from funclip._observe.log_lines import log_interval
from funclip._steps.limits import Limit, as_rule
from funclip._transforms.fixed import clip_by_global_norm, clip_by_value
from funclip.bridge._binding import Binding, Settings
from funclip.bridge._functional import TORCH_EPS, as_limit, clip_grad_value_
from funclip.bridge._fused import Fused
from funclip.bridge._parameters import optimizer_parameters
from funclip.bridge._ranks.groups import Groups, ParamToGroups
from funclip.bridge._wrapper import OptimizerWrapper

STATE_KEY = "funclip"
_SCALER_ATTRIBUTES = "grad_scale", "found_inf"


class GradientClipping(Enum):
    NORM = "norm"
    VALUE = "value"
    NONE = "none"


class GradientClippingOptimizer(OptimizerWrapper):
    """Wraps any optimizer, so that `step` unscales, clips, and skips bad steps.

    Under a `torch.amp.GradScaler`, just call `scaler.step(optimizer)`.

    Args:
        optimizer: any `torch.optim.Optimizer`, torchrec's keyed ones included.
        clipping: a `GradientClipping`, or a transformation as for `Clipper`.
        max_gradient: the limit for NORM and VALUE. A transformation has its own.
        norm_type: the order of the norm, likewise.
        enable_global_grad_clip: use `param_to_pgs`. DTensors are always clipped globally.
        param_to_pgs: for each plain parameter that is a shard, the groups that it is split over.
        track_grad_norm: measure the norm under VALUE and NONE too.
        pipeline_group: a group with one rank of each pipeline stage.
        skip_nonfinite: skip a step whose norm is NaN or inf, even without a scaler.
        skip_above: skip those, and spikes too: a number, a schedule or a rule.
        max_consecutive_skips: skip non-finite steps, and raise after this many in a row.
        log_every: log every so many steps. 0 is off; by default `FUNCLIP_LOG_GRAD_NORM` decides.

    Example:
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
        optimizer: torch.optim.Optimizer,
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
        max_consecutive_skips: int | None = None,
        log_every: int | None = None,
    ) -> None:
        super().__init__(optimizer)
        every = log_interval("log_every", log_every)
        self._limit = as_limit("max_gradient", max_gradient)
        self._mode = None if isinstance(clipping, optax.GradientTransformation) else _mode(clipping)
        if self._mode is None and (max_gradient, norm_type) != (0.1, 2.0):
            raise ValueError("max_gradient and norm_type don't apply: set them in `clipping`.")
        if param_to_pgs and not enable_global_grad_clip:
            warnings.warn(
                "param_to_pgs is ignored without enable_global_grad_clip=True, so each rank clips "
                "its shards by their local norm.",
                stacklevel=2,
            )
            param_to_pgs = {parameter: [] for parameter in param_to_pgs}
        if max_consecutive_skips is not None:
            check_size("max_consecutive_skips", max_consecutive_skips, 1)
        if skip_above is None and (skip_nonfinite or max_consecutive_skips is not None):
            skip_above = torch.inf
        # With torchrec's settings alone, a checkpoint stays that of the bare optimizer.
        self._has_history = self._mode is None or skip_above is not None
        watched = track_grad_norm or every > 0 or self._mode is GradientClipping.NORM
        settings = Settings(
            clipping if self._mode is None else _preset(self._mode, self._limit, norm_type),
            Groups(param_to_pgs, pipeline_group),
            every,
            skip_rule=None if skip_above is None else as_rule("skip_above", skip_above),
            max_skips=max_consecutive_skips,
            measures=self._has_history or watched,
            steps=True,
        )
        self._bound = Binding(optimizer_parameters(optimizer), settings)
        self._fused = Fused([optimizer])
        self._loss_scale: Tensor | None = None
        self._last_norm: Tensor | None = None
        self._early: _Early | None = None

    @property
    def last_total_grad_norm(self) -> Tensor | None:
        """The last step's unscaled norm before clipping, or None if none was measured."""
        return self._last_norm

    @torch.compiler.disable
    def clip_grad_norm_(self) -> Tensor:
        """Clip now, and return the norm. Under a scaler, call its `unscale_` first.

        If the gradients then stay as they are, `step` doesn't clip them again.
        """
        self._last_norm, go_on = self._binding().clip_(Fused([]))
        self._early, self._loss_scale = _Early(self._bound.parameters, go_on), None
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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip and step. A closure's gradients are clipped each time that it is called."""

        def clipping_closure() -> Any:
            loss = None if closure is None else closure()
            if not self._clip():
                raise _Skipped(loss)
            return loss

        try:
            if closure is not None:
                return self._optimizer.step(clipping_closure)
            clipping_closure()
            return self._optimizer.step()
        except _Skipped as skipped:
            return skipped.args[0]
        finally:
            self._fused.release()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._binding().check_can_grow()
        super().add_param_group(param_group)

    @torch.compiler.disable
    def _clip(self) -> bool:
        """Whether to go on with the step."""
        binding, early, self._early = self._binding(), self._early, None
        parameters, scale, found_inf = binding.parameters, *map(vars(self).get, _SCALER_ATTRIBUTES)
        # One rank may have no gradients to see a change in, yet must join the others' collectives.
        if early is not None and all(binding.peers().exchange(early.covers(parameters)).values()):
            if scale is not None:
                raise RuntimeError("Scaled gradients were clipped. Call scaler.unscale_ first.")
            return early.go_on and not found_inf
        self._last_norm = None
        if all(p.is_meta for p in parameters):
            return True
        if found_inf is not None:  # a plain 0 if there are no gradients
            found_inf = torch.as_tensor(found_inf)
        if binding.agreed_plan().measures or found_inf is not None:
            self._loss_scale = None if scale is None else scale.reshape(()).clone()
            self._last_norm, go_on = binding.clip_(self._fused, self._loss_scale, found_inf)
            return go_on
        if self._mode is GradientClipping.VALUE:
            clip_grad_value_(parameters, self._limit)
        return True

    def _binding(self) -> Binding:
        """For the parameters that the optimizer has now: trainers add and swap them."""
        now = [id(p) for group in self._optimizer.param_groups for p in group["params"]]
        if now != list(map(id, self._bound.parameters)):
            self._bound = self._bound.following(optimizer_parameters(self._optimizer))
        return self._bound

    def _save(self) -> dict[str, Any]:
        saved = self._optimizer.state_dict()
        return {**saved, STATE_KEY: self._binding().state_dict()} if self._has_history else saved

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        commit = (
            None if (saved := state_dict.get(STATE_KEY)) is None else self._binding().stage(saved)
        )
        self._optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != STATE_KEY})
        if commit:
            commit()


class _Early:
    """The verdict on gradients that were clipped ahead of `step`."""

    def __init__(self, parameters: list[Tensor], go_on: bool) -> None:
        grads = [p.grad for p in parameters if p.grad is not None]
        self.go_on, self._seen = go_on, [(weakref.ref(g), g._version) for g in grads]

    def covers(self, parameters: list[Tensor]) -> bool:
        now = [(id(g), g._version) for p in parameters if (g := p.grad) is not None]
        return now == [(id(ref()), version) for ref, version in self._seen]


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
