"""What the trainers' callbacks share. They clip just ahead of the trainer's own optimizer."""

from dataclasses import replace
from typing import Any, Self

import optax
import torch
from torch import Tensor, nn

from funclip._base.trees import PyTree
from funclip._observe.incidents import Incident
from funclip._steps.limits import Limit
from funclip.bridge._compat.engines import HIDDEN
from funclip.bridge._compat.torch_amp import Scaling, is_unscaled
from funclip.bridge._optim.checks import check_wrappable, is_other_step
from funclip.bridge._optim.stand_in import OptimizerWrapper
from funclip.bridge._ranks.groups import NO_GROUPS
from funclip.bridge._state.recent import Recent
from funclip.bridge._step.binding import Binding
from funclip.bridge._step.buffers import Buffers
from funclip.bridge._step.settings import MAX_SKIPS, Settings, stabilizing_clipper
from funclip.bridge._step.stateful import StatefulStep
from funclip.bridge._step.watch import Watch


class Callback:
    def __init__(
        self,
        transformation: optax.GradientTransformation,
        *,
        skip_nonfinite: bool | None = None,
        skip_above: Limit | None = None,
        skip_loss_above: Limit | None = None,
        max_consecutive_skips: int | None = MAX_SKIPS,
        log_every: int | None = None,
        restart_on_mismatch: bool = False,
        incidents: bool = False,
    ) -> None:
        settings = Settings.of(transformation, NO_GROUPS, log_every, restart_on_mismatch)
        settings = replace(settings, incidents=incidents, warns_of_skips=skip_nonfinite is None)
        self._settings = settings.skipping(
            skip_nonfinite is not False, skip_above, skip_loss_above, max_consecutive_skips
        )
        self._bindings: list[Binding] = []  # one for each optimizer
        self._losses: list[Tensor] = []  # of the backward passes that led to this step
        self._has_used_losses = False

    @classmethod
    def stabilize(
        cls,
        max_norm: Limit = 1.0,
        *,
        layer_axes: PyTree = None,
        track_leaves: bool = False,
        float64: bool = False,
        **options: Any,
    ) -> Self:
        """The callback that does what `funclip.bridge.stabilize` does, and takes its arguments."""
        clipper = stabilizing_clipper(max_norm, layer_axes, track_leaves, float64)
        options.setdefault("incidents", True)
        return cls(clipper, skip_nonfinite=True, **options)

    def metrics(self) -> dict[str, Tensor]:
        """What the last step did. With several optimizers, each key is led by a position."""
        return self._merged([binding.metrics() for binding in self._bindings])

    def leaf_norms(self) -> dict[str, Tensor]:
        """Each gradient's last norm before clipping, by name. Needs `track_leaves=True`."""
        return self._merged([binding.leaf_norms() for binding in self._bindings])

    def incidents(self) -> list[Incident]:
        """The spikes, NaNs, stalls and throttles of this run, at the trainer's steps."""
        self._check_started()
        found = [incident for binding in self._bindings for incident in binding.incidents()]
        return sorted(found, key=lambda incident: incident.step)

    def _check_skips(self, most: int) -> None:
        for binding in self._bindings:
            binding.check_skips(most)

    def _log_line(self, is_written: bool) -> dict[str, Tensor]:
        pairs = zip(self._recent, self._bindings, strict=True)
        return self._merged([x.metrics() | ago.metrics(x.history, is_written) for ago, x in pairs])

    def _finish(self) -> None:
        """Warn of what is still unread, and let go of the model's buffers."""
        for binding in self._bindings:
            binding.buffers = None
            if binding.watch is not None:
                binding.watch.look(lag=0)

    def _check_started(self) -> None:
        if not self._bindings:
            raise ValueError("Training has not started, so nothing is measured yet.")

    def _merged(self, found: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        self._check_started()
        prefixes = [f"{i}/" for i in range(len(found))] if len(found) > 1 else [""]
        return {
            p + k: x for p, values in zip(prefixes, found, strict=True) for k, x in values.items()
        }

    def _bind(self, model: nn.Module, optimizers: list[Any], saved: list[Any] | None) -> None:
        for optimizer in optimizers:
            check_wrappable(optimizer)
            if isinstance(optimizer, OptimizerWrapper):
                raise ValueError("The optimizer clips already. Use the wrapper or the callback.")
            if isinstance(optimizer, torch.optim.LBFGS) or any(map(is_other_step, dir(optimizer))):
                raise ValueError(
                    f"{type(optimizer).__name__} moves the weights between several passes, which a "
                    "callback can't clip or undo. Give the trainer bridge.stabilize(optimizer), "
                    "and step it with a closure."
                )
        if saved is not None and len(saved) != len(optimizers):
            raise ValueError(f"The state is for {len(saved)} optimizers, not {len(optimizers)}.")
        bindings = [Binding(optimizer, self._settings, model=model) for optimizer in optimizers]
        for binding, state in zip(bindings, saved or [], strict=False):
            binding.prepare_load(state)()
        buffers = Buffers(model)
        for i, binding in enumerate(bindings):
            binding.buffers = buffers
            if binding.watch is not None and len(bindings) > 1:
                binding.watch = Watch(prefix=f"{i}/")
        self._bindings, self._losses = bindings, []
        self._recent = [Recent(binding.history) for binding in bindings]

    def _note_loss(self, loss: Tensor) -> None:
        """Several optimizers may step on one loss, so it is kept until the next comes."""
        earlier = [] if self._has_used_losses else self._losses
        self._losses, self._has_used_losses = [*earlier, loss.detach().float()], False

    def _clip(self, index: int, number: int, scaler: Any, weight: float = 1) -> Tensor | None:
        """The norm. Skips a step by dropping its gradients: optimizers pass over such parameters.

        The step's loss is the sum of `_losses`, times `weight`.
        """
        if not _is_active(binding := self._bindings[index]):
            return None
        loss = torch.stack(self._losses).sum() * weight if self._losses else None
        optimizer, scaling, self._has_used_losses = binding.owner, Scaling(), True
        if scaler is not None and scaler.is_enabled():
            if not is_unscaled(scaler, optimizer):
                scaler.unscale_(optimizer)
            scaling = Scaling(found_inf=torch.zeros(()))  # the norm shows an overflow
        norm, should_step = StatefulStep(binding, scaling).run(loss, number=number)
        binding.look_for_incidents(is_scaled=scaling.found_inf is not None)
        self._recent[index].add(norm)
        for parameter in () if should_step else binding.follow():
            parameter.grad = None
        return norm

    def _check_gradients_arrive(self) -> None:
        if any(map(_is_active, self._bindings)):
            return
        if not any(p.requires_grad for binding in self._bindings for p in binding.follow()):
            raise RuntimeError("All the optimizer's parameters are frozen, so none can train.")
        raise RuntimeError(f"No parameter has a gradient. This training engine {HIDDEN}")


def _is_active(binding: Binding) -> bool:
    """Whether it has had a gradient yet, on any rank. All must ask together."""
    if binding.has_stepped:
        return True
    parameters = binding.follow()
    here = any(p.grad is not None for p in parameters)
    return any(binding.peers(parameters).exchange(here).values())
