"""What the trainers' callbacks share. They clip just ahead of the trainer's own optimizer."""

from typing import Any, Self

import optax
import torch
from torch import Tensor, nn

from funclip._base.trees import PyTree
from funclip._observe.incidents import Incident
from funclip._observe.log_lines import log_interval
from funclip._steps.limits import Limit
from funclip.bridge._compat.torch_amp import UNSCALED, Scaling, is_unscaled
from funclip.bridge._compat.trainers import HIDDEN
from funclip.bridge._engine.engine import Engine
from funclip.bridge._engine.options import MAX_SKIPS, Options, Skipping, stabilizing_clipper
from funclip.bridge._optimizer.stand_in import OptimizerWrapper, check_wrappable, is_other_step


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
        self._options = Options(
            transformation,
            log_interval("log_every", log_every),
            restart_on_mismatch,
            has_optimizer=True,
            skipping=Skipping.of(
                skip_nonfinite, skip_above, skip_loss_above, max_consecutive_skips
            ),
            incidents=incidents,
        )
        self._engines: list[Engine] = []  # one for each optimizer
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
        return self._merged([engine.metrics() for engine in self._engines])

    def leaf_norms(self) -> dict[str, Tensor]:
        """Each gradient's last norm before clipping, by name. Needs `track_leaves=True`."""
        return self._merged([engine.leaf_norms() for engine in self._engines])

    def incidents(self) -> list[Incident]:
        """The spikes, NaNs, stalls and throttles of this run, at the trainer's steps."""
        self._check_started()
        incidents = [incident for engine in self._engines for incident in engine.incidents()]
        return sorted(incidents, key=lambda incident: incident.step)

    def _check_skips(self, most: int) -> None:
        for engine in self._engines:
            engine.check_skips(most)

    @property
    def _judges_loss(self) -> bool:
        return self._options.skipping.loss_rule is not None

    def _log_line(self, is_written: bool) -> dict[str, Tensor]:
        pairs = zip(self._engines, self._recent, strict=True)
        return self._merged([x.metrics() | recent.metrics(is_written) for x, recent in pairs])

    def _finish(self) -> None:
        """Warn of what is still unread, and let go of the model's buffers."""
        for engine in self._engines:
            engine.buffers = None
            if self._options.incidents:
                engine.incidents()

    def _check_started(self) -> None:
        if not self._engines:
            raise ValueError("Training has not started, so nothing is measured yet.")

    def _merged(self, by_engine: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        self._check_started()
        pairs = zip(_prefixes(len(by_engine)), by_engine, strict=True)
        return {prefix + name: x for prefix, values in pairs for name, x in values.items()}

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
        engines = [
            Engine(optimizer, self._options, model=model, prefix=prefix)
            for optimizer, prefix in zip(optimizers, _prefixes(len(optimizers)), strict=True)
        ]
        for engine, state_dict in zip(engines, saved or [], strict=False):
            engine.state = engine.load(state_dict)
        self._engines, self._losses = engines, []
        self._recent = list(map(_Recent, engines))

    def _note_loss(self, loss: Tensor) -> None:
        """Several optimizers may step on one loss, so it is kept until the next comes."""
        earlier = [] if self._has_used_losses else self._losses
        self._losses, self._has_used_losses = [*earlier, loss.detach().float()], False

    def _clip(
        self, index: int, step: int, scaler: torch.amp.GradScaler | None, weight: float = 1
    ) -> Tensor | None:
        """The norm. Skips a step by dropping its gradients: optimizers pass over such parameters.

        The step's loss is the sum of `_losses`, times `weight`.
        """
        engine = self._engines[index]
        if not _has_had_gradients(engine):
            return None
        loss = torch.stack(self._losses).sum() * weight if self._losses else None
        self._has_used_losses = True
        scaling = _unscale_(scaler, engine.owner)
        result = engine.clip(scaling, loss, step=step)
        engine.look_for_incidents(scaling)
        self._recent[index].add(result.norm)
        if not result.should_step:
            for parameter in engine.parameters():
                parameter.grad = None
        return result.norm

    def _check_gradients_arrive(self) -> None:
        if any(map(_has_had_gradients, self._engines)):
            return
        if not any(p.requires_grad for engine in self._engines for p in engine.parameters()):
            raise RuntimeError("All the optimizer's parameters are frozen, so none can train.")
        raise RuntimeError(f"No parameter has a gradient. This training engine {HIDDEN}")


class _Recent:
    """What happened since a trainer's last log line. Nothing here waits for a device."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._counts, self._peak = engine.state.counts(), torch.tensor(torch.nan)

    def add(self, norm: Tensor) -> None:
        finite = norm.nan_to_num(torch.nan, torch.nan)  # the others show as skips
        self._peak = torch.fmax(finite, self._peak)

    def metrics(self, restart: bool) -> dict[str, Tensor]:
        counts, peak = self._engine.state.counts(), self._peak
        steps, clips, skips = (counts - self._counts.to(counts.device)).float()
        if restart:
            self._counts, self._peak = counts, torch.tensor(torch.nan)
        rate = clips / steps.clamp(min=1)
        return {"grad_norm_max": peak, "recent_skips": skips, "recent_clip_rate": rate}


def _prefixes(count: int) -> list[str]:
    return [f"{i}/" for i in range(count)] if count > 1 else [""] * count


def _unscale_(scaler: torch.amp.GradScaler | None, optimizer: Any) -> Scaling:
    if scaler is None or not scaler.is_enabled():
        return UNSCALED
    if not is_unscaled(scaler, optimizer):
        scaler.unscale_(optimizer)
    return Scaling(found_inf=torch.zeros(()))  # the norm shows an overflow


def _has_had_gradients(engine: Engine) -> bool:
    """On any rank. All must ask together."""
    if engine.has_stepped:
        return True
    return engine.on_any_rank(any(p.grad is not None for p in engine.parameters()))
