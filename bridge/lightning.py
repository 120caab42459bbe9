"""funclip in Lightning."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import pytorch as pl

from funclip.bridge._callback import Callback
from funclip.bridge._compat.trainers import HIDDEN, check_gradient_clip_val, is_writing_logs
from funclip.bridge._suspects.batches import Batch

__all__ = ["ClipCallback"]


class ClipCallback(Callback, pl.Callback):
    """Clips, skips and logs in a `Trainer`. Leave `gradient_clip_val` unset.

    The metrics go to the Trainer's loggers, the state into its checkpoints, and the record into
    its `log_dir`. Each optimizer is clipped by itself. The arguments are those of
    `GradientClippingOptimizer`; `record=False` writes no record.
    """

    _saved: list[Any] | None = None  # Lightning restores callbacks before it makes optimizers
    _backward_passes = 0  # since the last step
    _batch_has_backward = _batch_has_step = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        check_gradient_clip_val(trainer.gradient_clip_val)
        if stage == "fit" and isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise ValueError(f"DeepSpeed {HIDDEN}")

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._saved = None  # a checkpoint that was loaded to validate is not the next fit's

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._bind(pl_module, trainer.optimizers, vars(self).pop("_saved", None), trainer.log_dir)
        self._logged: set[str] = set()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._batch_has_backward = self._batch_has_step = False
        if (tracker := self._engines[0].tracker) is not None:
            tracker.hooks.begin(Batch.of(batch))

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        self._backward_passes, self._batch_has_backward = self._backward_passes + 1, True
        if self._needs_loss:
            scaler, loss = getattr(trainer.precision_plugin, "scaler", None), loss.detach().float()
            self._note_loss(loss if scaler is None else loss / scaler.scale(torch.ones_like(loss)))

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        passes, self._backward_passes = self._backward_passes, 0
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Under a scaler, Lightning drops the whole step if the last training_step gave None.
        has_loss = self._batch_has_backward if scaler else passes
        if pl_module.automatic_optimization and not has_loss:
            self._losses = []
            return
        if passes:
            self._check_gradients_arrive()
        # Lightning has divided each loss by this many, even where an epoch ends on fewer.
        weight = trainer.accumulate_grad_batches / max(len(self._losses), 1)
        self._clip(trainer.optimizers.index(optimizer), trainer.global_step + 1, scaler, weight)
        self._batch_has_step = True

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._batch_has_step:
            logged_by_module = trainer.callback_metrics.keys() - self._logged
            line = self._log_line(is_writing_logs(trainer))
            line = {name: x for name, x in line.items() if name not in logged_by_module}
            self._logged |= line.keys()
            pl_module.log_dict(line)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish()

    def state_dict(self) -> dict[str, Any]:
        states = self._saved or [engine.state_dict() for engine in self._engines]
        return {"optimizers": states} if states else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not (isinstance(state_dict, Mapping) and isinstance(state_dict.get("optimizers"), list)):
            raise ValueError('The state is damaged: it must have a list under "optimizers".')
        self._saved = state_dict["optimizers"]
