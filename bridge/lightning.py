"""funclip in Lightning."""

from typing import Any

import torch
from lightning import pytorch as pl

from funclip.bridge._callback import HIDDEN, Callback

__all__ = ["ClipCallback"]


class ClipCallback(Callback, pl.Callback):
    """Clips, skips and logs in a `Trainer`. Leave `gradient_clip_val` unset.

    The metrics go to the Trainer's loggers, and the state into its checkpoints. Each optimizer is
    clipped by itself. The arguments are those of `GradientClippingOptimizer`.
    """

    _saved: list[Any] | None = None  # Lightning restores callbacks before it makes optimizers
    _has_backward = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if trainer.gradient_clip_val:
            raise ValueError("gradient_clip_val is set, so Lightning would clip too. Unset it.")
        if stage == "fit" and isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise ValueError(f"DeepSpeed {HIDDEN}")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._bind(pl_module, trainer.optimizers, vars(self).pop("_saved", None))

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        if self._settings.loss_rule is not None:
            scaler, loss = getattr(trainer.precision_plugin, "scaler", None), loss.detach().float()
            self._losses.append(
                loss if scaler is None else loss / scaler.scale(torch.ones_like(loss))
            )

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_backward = True

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        if pl_module.automatic_optimization and not self._has_backward:
            return  # training_step gave None, and Lightning will leave the scaler alone
        self._has_backward = False
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Lightning has divided each loss by this many, even where an epoch ends on fewer.
        weight = trainer.accumulate_grad_batches / max(len(self._losses), 1)
        self._clip(trainer.optimizers.index(optimizer), pl_module, optimizer, scaler, weight)
        pl_module.log_dict(self.metrics())

    def state_dict(self) -> dict[str, Any]:
        states = self._saved or [binding.state_dict() for binding in self._bindings]
        return {"optimizers": states} if states else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["optimizers"]
