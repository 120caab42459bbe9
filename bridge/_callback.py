"""What the trainers' callbacks share. They clip just ahead of the trainer's own optimizer."""

from typing import Any, Self

import optax
import torch
from torch import Tensor, nn

from funclip._base.trees import PyTree
from funclip._steps.limits import Limit
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.stable_limit import MAX_STEP, Bound, StableLimit
from funclip.bridge._binding import Binding
from funclip.bridge._callers import is_unscaled
from funclip.bridge._fused import Fused
from funclip.bridge._inner import check_wrappable
from funclip.bridge._parameters import optimizer_parameters
from funclip.bridge._ranks.groups import NO_GROUPS
from funclip.bridge._settings import Settings
from funclip.bridge._wrapper import OptimizerWrapper

HIDDEN = "keeps the gradients to itself, so funclip can't clip them. Use its own clipping."


class Callback:
    def __init__(
        self,
        transformation: optax.GradientTransformation,
        *,
        skip_nonfinite: bool = False,
        skip_above: Limit | None = None,
        skip_loss_above: Limit | None = None,
        max_consecutive_skips: int | None = None,
        log_every: int | None = None,
        restart_on_mismatch: bool = False,
    ) -> None:
        settings = Settings.of(transformation, NO_GROUPS, log_every, restart_on_mismatch)
        self._settings = settings.skipping(
            skip_nonfinite, skip_above, skip_loss_above, max_consecutive_skips
        )
        self._bindings: list[Binding] = []  # one for each optimizer
        self._losses: list[Tensor] = []  # of the backward passes since the last step

    @classmethod
    def stabilize(
        cls,
        *,
        min_norm: Bound = "auto",
        max_norm: Bound | None = "auto",
        max_step: float | None = MAX_STEP,
        layer_axes: PyTree = None,
        track_leaves: bool = False,
        float64: bool = False,
        **options: Any,
    ) -> Self:
        """The callback that does what `funclip.bridge.stabilize` does, and takes its arguments."""
        rule = StableLimit(min_norm, max_norm, max_step).as_rule()
        clipper = clip_by_global_norm(
            rule, layer_axes=layer_axes, track_leaves=track_leaves, float64=float64
        )
        return cls(clipper, skip_nonfinite=True, **options)

    def metrics(self) -> dict[str, Tensor]:
        """What the last step did. With several optimizers, each key is led by a position."""
        return self._merged([binding.metrics() for binding in self._bindings])

    def leaf_norms(self) -> dict[str, Tensor]:
        """Each gradient's last norm before clipping, by name. Needs `track_leaves=True`."""
        return self._merged([binding.leaf_norms() for binding in self._bindings])

    def _merged(self, found: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        if not found:
            raise ValueError("Training has not started, so nothing is measured yet.")
        prefixes = [f"{i}/" for i in range(len(found))] if len(found) > 1 else [""]
        return {
            p + k: x for p, values in zip(prefixes, found, strict=True) for k, x in values.items()
        }

    def _bind(self, model: nn.Module, optimizers: list[Any], saved: list[Any] | None) -> None:
        for optimizer in optimizers:
            check_wrappable(optimizer)
            if isinstance(optimizer, OptimizerWrapper):
                raise ValueError("The optimizer clips already. Use the wrapper or the callback.")
        bindings = [Binding(optimizer_parameters(o, model), self._settings) for o in optimizers]
        for binding, state in zip(bindings, saved or [], strict=saved is not None):
            binding.stage(state)()
        self._bindings = bindings

    def _clip(
        self, index: int, model: nn.Module, optimizer: Any, scaler: Any, weight: float = 1
    ) -> None:
        """Skips a step by dropping its gradients: optimizers pass over a parameter without one.

        The step's loss is the sum of `_losses`, times `weight`.
        """
        losses, self._losses = self._losses, []
        loss = torch.stack(losses).sum() * weight if losses else None
        binding = self._bindings[index] = self._bindings[index].following_groups(optimizer, model)
        found_inf = None
        if scaler is not None and scaler.is_enabled():
            if not is_unscaled(scaler, optimizer):
                scaler.unscale_(optimizer)
            found_inf = torch.zeros((), device=binding.device)  # the norm shows an overflow
        if not binding.has_stepped and not binding.has_gradients():
            raise RuntimeError(f"No parameter has a gradient. This training engine {HIDDEN}")
        if not binding.clip_(Fused([]), found_inf=found_inf, loss=loss, stepper=optimizer)[1]:
            for parameter in binding.parameters:
                parameter.grad = None
