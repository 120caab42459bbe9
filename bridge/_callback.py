"""What the trainers' callbacks share. They clip just ahead of the trainer's own optimizer."""

import logging
import os
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import optax
import torch
from torch import Tensor, nn

from funclip._base.trees import PyTree
from funclip._files.record import IN_A_TRAINERS_FOLDER
from funclip._incidents.incident import Incident
from funclip._observe.log_lines import log_interval
from funclip._run.names import matches
from funclip._steps.limits import Limit
from funclip.bridge._compat.torch_amp import UNSCALED, Scaling, is_unscaled
from funclip.bridge._compat.trainers import HIDDEN
from funclip.bridge._distributed.collectives import mean_over_ranks, rank
from funclip.bridge._engine.engine import Engine, Result
from funclip.bridge._engine.fused import Fused
from funclip.bridge._engine.options import (
    MAX_SKIPS,
    Options,
    Skipping,
    record_folder,
    stabilizing_clipper,
)
from funclip.bridge._grads.devices import is_host, upload
from funclip.bridge._grads.gradients import plain
from funclip.bridge._healing.driver import check_can_go_back
from funclip.bridge._optimizer.stand_in import OptimizerWrapper, check_wrappable
from funclip.bridge._watch.accounts import Accounts
from funclip.bridge._watch.watch import Watch

# Of each clipper and group. The others follow from these, or seldom move.
_LOGGED = "grad_norm", "clip_threshold", "skip_threshold", "loss_threshold", "rate_factor"


class Callback(Accounts):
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
        incidents: bool = True,
        record: bool | str | os.PathLike[str] = True,
        track_examples: bool = False,
        rl: bool | None = None,
        on_incident: Callable[[Incident], object] | None = None,
        heal: bool = False,
    ) -> None:
        self._folder = None if record is True else record_folder(record, may_watch=incidents)
        self._uses_trainers_folder = record is True and incidents
        self._options = Options(
            transformation,
            log_interval("log_every", log_every),
            restart_on_mismatch,
            has_optimizer=True,
            skipping=Skipping.of(
                skip_nonfinite, skip_above, skip_loss_above, max_consecutive_skips
            ),
            incidents=incidents,
            track_examples=track_examples,
            examples_from="batches",
            rl=rl,
            on_incident=on_incident,
            heal=heal,
        )
        self._watches = []
        self._stepping = ExitStack()  # what must be undone once the optimizer has stepped
        self._step_is_next = True  # so no other callback can look at the gradients first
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
        """The callback that does what `funclip.bridge.stabilize` does, and takes its arguments.

        Notes:
            - `rl` is on by default if the trainer has reward functions, or once it logs a "reward".
              `on_incident` is called on every rank at the same step, ahead of that step's save.
            - A skipped step never reaches the optimizer, but the trainer's schedule moves on.
            - DeepSpeed, FSDP1, XLA devices and any engine that leaves no `.grad` are refused. For
              `param_to_pgs`, a pipeline, LBFGS or a sharpness-aware optimizer, give the trainer a
              wrapped optimizer instead, and turn its own clipping off.
        """
        clipper = stabilizing_clipper(max_norm, layer_axes, track_leaves, float64)
        return cls(clipper, skip_nonfinite=True, **options)

    def metrics(self) -> dict[str, Tensor]:
        """What the last step did. With several optimizers, each key is led by a position."""
        return {
            watch.prefix + name: x
            for watch in self._started()
            for name, x in watch.metrics().items()
        }

    @property
    def _engines(self) -> list[Engine]:
        return [watch.engine for watch in self._watches]

    @property
    def _judges_loss(self) -> bool:
        return self._options.skipping.loss_rule is not None

    @property
    def _needs_loss(self) -> bool:
        return self._judges_loss or self._options.incidents

    def _log_line(self, is_written: bool) -> dict[str, Tensor]:
        """One that isn't written never waits, and so its limits and counts may lag."""
        line: dict[str, Tensor] = {}
        for watch, recent in zip(self._watches, self._recent, strict=True):
            every = watch.metrics(may_lag=not is_written)
            logged = {k: x for k, x in every.items() if k.rpartition("/")[2] in _LOGGED}
            line |= {watch.prefix + k: x for k, x in (logged | recent.metrics(is_written)).items()}
        return line

    def _end_step(self) -> None:
        for watch in self._watches:
            watch.end_step()

    def _begin_pass(self) -> None:
        if (healer := self._watches[0].healer) is not None:
            healer.begin_pass()

    def _end_pass(self) -> None:
        if self._watches and (healer := self._watches[0].healer) is not None:
            healer.end_pass()

    def _note_logged(self, names: Collection[str]) -> None:
        if matches("reward", names):
            for watch in self._watches:
                watch.note_reward()

    def _finish(self) -> None:
        for watch in self._watches:
            watch.finish()

    def _bind(
        self,
        model: nn.Module,
        optimizers: list[Any],
        saved: list[Any] | None,
        trainers_folder: str | os.PathLike[str] | None,
    ) -> None:
        for optimizer in optimizers:
            _check_optimizer(optimizer)
        if saved is not None and len(saved) != len(optimizers):
            raise ValueError(f"The state is for {len(saved)} optimizers, not {len(optimizers)}.")
        if self._options.track_examples and len(optimizers) > 1:
            raise ValueError("track_examples can't tell whose a pass is, with several optimizers.")
        if self._options.heal and len(optimizers) > 1:
            raise ValueError("heal can't tell whose the loss is, with several optimizers.")
        folder = self._record_folder(trainers_folder)
        group = uuid.uuid4().hex
        watches = []
        for n, optimizer in enumerate(optimizers):
            prefix = f"{n}/" if len(optimizers) > 1 else ""
            own = folder / f"optimizer-{prefix}" if folder and prefix else folder
            watches.append(Watch(Engine(optimizer, self._options, model=model), own, prefix, group))
        for watch, state_dict in zip(watches, saved or [], strict=False):
            watch.restore(watch.load(state_dict))
        self._watches = watches
        self._losses = []
        self._recent = list(map(_Recent, watches))

    def _index_of(self, optimizer: Any, optimizers: list[Any]) -> int:
        """Of its engine. One that has replaced another of the trainer's `optimizers` takes over."""
        owners = [engine.owner for engine in self._engines]
        if optimizer in owners:
            return owners.index(optimizer)
        if optimizer not in optimizers or len(optimizers) != len(owners):
            raise RuntimeError(
                f"Training began with {len(owners)} optimizers, and this one has taken the place "
                "of none. Configure them all from the start; one need not step until later."
            )
        _check_optimizer(optimizer)
        if self._options.heal:
            check_can_go_back(optimizer)
        newcomers = [x for x in optimizers if x not in owners]
        vacancies = [i for i, owner in enumerate(owners) if owner not in optimizers]
        index = vacancies[newcomers.index(optimizer)]
        self._engines[index].owner = optimizer
        return index

    def _record_folder(self, trainers_folder: str | os.PathLike[str] | None) -> Path | None:
        if not self._uses_trainers_folder or trainers_folder is None:
            return self._folder
        if "://" not in os.fspath(trainers_folder):
            return Path(trainers_folder, IN_A_TRAINERS_FOLDER)
        if rank() == 0:
            logging.getLogger("funclip").warning(
                "funclip: the trainer's folder is remote, so no record is written. Pass record= a "
                "local folder, or False."
            )
        return None

    def _note_loss(self, loss: Tensor) -> None:
        """Several optimizers may step on one loss, so it is kept until the next comes."""
        earlier = [] if self._has_used_losses else self._losses
        self._losses, self._has_used_losses = [*earlier, plain(loss.detach()).float().mean()], False

    def _clip(
        self, index: int, step: int, scaler: torch.amp.GradScaler | None, weight: float = 1
    ) -> Result | None:
        """None until there are gradients. The step's loss is the sum of `_losses`, times `weight`.

        To skip, the caller must keep the step from the optimizer. It is not enough to drop the
        gradients: many optimizers would still count the step, and some raise.
        """
        watch = self._watches[index]
        engine = watch.engine
        if not _has_had_gradients(engine):
            return None
        loss = torch.stack(self._losses).sum() * weight if self._losses else None
        if loss is not None and not (self._judges_loss or self._options.heal):  # those do it too
            loss = mean_over_ranks(loss)  # bad data may reach one rank alone
        self._has_used_losses = True
        scaling = _unscale_(scaler, engine.owner)
        # The host has no wait to spare, so there the weights stay the trainer's own to the bit.
        fused = None if is_host(engine.state.device) else Fused([engine.owner], self._step_is_next)
        result = watch.clip(scaling, loss, fused=fused, step=step)
        if fused is not None:
            self._stepping.enter_context(fused.lent(result.grad_scale, result.found_inf))
        loss_scale = None
        if scaler is not None and self._options.incidents:
            loss_scale = scaler.scale(torch.ones((), device=engine.state.device))
        watch.look(scaling, loss_scale)
        self._recent[index].add(result.norm)
        return result

    def _check_gradients_arrive(self, model: nn.Module) -> None:
        if any(map(_has_had_gradients, self._engines)):
            return
        if not any(p.requires_grad for p in model.parameters()):
            raise RuntimeError("All the model's parameters are frozen, so none can train.")
        raise RuntimeError(
            "None of the optimizer's parameters has a gradient. If they aren't frozen, then this "
            f"training engine or optimizer {HIDDEN}"
        )


class _Recent:
    """What happened since a trainer's last log line. Nothing here waits for a device."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._counts = watch.counts()
        self._last: dict[str, Tensor] = {}
        self._peak = torch.tensor(torch.nan)

    def add(self, norm: Tensor) -> None:
        self._last = {"grad_norm": norm}
        finite = norm.nan_to_num(torch.nan, torch.nan)  # the others show as skips
        self._peak = torch.fmax(finite, self._peak)

    def metrics(self, restart: bool) -> dict[str, Tensor]:
        counts, peak = self._watch.counts(may_lag=not restart), self._peak
        steps, clips, skips = (counts - self._counts.to(counts.device)).float()
        if restart:
            self._counts, self._peak = counts, torch.tensor(torch.nan)
        rate = clips / steps.clamp(min=1)
        line = {"grad_norm_max": peak, "recent_skips": skips, "recent_clip_rate": rate}
        if self._watch.engine.options.incidents:
            line["incidents"] = upload(np.array(self._watch.count_so_far(), "f"), counts.device)
        return line | self._last


def several_passes_error(optimizer: Any) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__} moves the weights between several passes, which a callback "
        "can't clip or undo. Give the trainer bridge.stabilize(optimizer), and step it with a "
        "closure."
    )


def _check_optimizer(optimizer: Any) -> None:
    check_wrappable(optimizer)
    if isinstance(optimizer, OptimizerWrapper):
        raise ValueError("The optimizer clips already. Use the wrapper or the callback.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise several_passes_error(optimizer)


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
