"""funclip in Lightning."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning import pytorch as pl
from torch.optim.optimizer import register_optimizer_step_pre_hook

from funclip.bridge._callback import Callback, several_passes_error
from funclip.bridge._compat.trainers import (
    AFTER_CLOSURE,
    HIDDEN,
    check_gradient_clip_val,
    check_versions,
    is_writing_logs,
    patch,
    unpatch,
)
from funclip.bridge._grads.parameters import parameters_by_id
from funclip.bridge._optimizer.inner import Snapshot, is_from_torch
from funclip.bridge._suspects.batches import Batch

__all__ = ["ClipCallback"]


class _Skipped(Exception):
    """Leaves the optimizer's step from within its closure."""


class ClipCallback(Callback, pl.Callback):
    """Clips, skips and logs in a `Trainer`. Leave `gradient_clip_val` unset.

    The metrics go to the Trainer's loggers, the state into its checkpoints, and the record into
    its `log_dir`. Each optimizer is clipped by itself, where `gradient_clip_val` would act: after
    every `on_before_optimizer_step`. The arguments are those of `GradientClippingOptimizer`;
    `record=False` writes no record.
    """

    _saved: list[Any] | None = None  # Lightning restores callbacks before it makes optimizers
    _trainer_id: int | None = None
    _backward_passes = 0  # since the last step
    _is_in_batch = _is_stepping = _batch_has_backward = _batch_has_step = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        check_versions(trainer)
        check_gradient_clip_val(trainer.gradient_clip_val)
        if stage == "fit" and isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise ValueError(f"DeepSpeed {HIDDEN}")

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._saved = None  # a checkpoint that was loaded to validate is not the next fit's

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._options.heal and not pl_module.automatic_optimization:
            raise ValueError("heal needs automatic optimization. Step bridge.stabilize yourself.")
        earlier = self._watches
        self._bind(pl_module, trainer.optimizers, vars(self).pop("_saved", None), trainer.log_dir)
        # A second call of `fit` counts its steps on.
        if trainer.ckpt_path is None and trainer.global_step and self._trainer_id == id(trainer):
            for watch, its_earlier in zip(self._watches, earlier, strict=False):
                watch.go_on_from(its_earlier)
        self._trainer_id = id(trainer)
        self._logged: set[str] = set()
        self._has_one_pass = list[Any]()  # the optimizers that have shown so
        plugin = trainer.precision_plugin
        patch(plugin, "optimizer_step", self._optimizer_step)
        patch(plugin, AFTER_CLOSURE, self._after_closure)
        patch(plugin, "clip_gradients", _refuse_to_clip)
        self._step_hook = register_optimizer_step_pre_hook(self._check_lightning_steps)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._is_in_batch = True
        self._batch_has_backward = self._batch_has_step = False
        if (tracker := self._watches[0].tracker) is not None:
            tracker.hooks.begin(Batch.of(batch))
        self._begin_pass()

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_pass()

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        self._backward_passes, self._batch_has_backward = self._backward_passes + 1, True
        if self._needs_loss:
            scaler = _scaler(trainer)
            loss = loss.detach().float()
            self._note_loss(loss if scaler is None else loss / scaler.scale(torch.ones_like(loss)))

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        self._is_in_batch = False
        self._end_pass()
        if self._batch_has_step:
            logged_by_module = trainer.callback_metrics.keys() - self._logged
            line = self._log_line(is_writing_logs(trainer))
            line = {name: x for name, x in line.items() if name not in logged_by_module}
            self._logged |= line.keys()
            pl_module.log_dict(line)
            self._note_logged(logged_by_module)
            self._end_step()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._let_go(trainer)
        self._finish()

    def on_exception(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._let_go(trainer)

    def state_dict(self) -> dict[str, Any]:
        states = self._saved or [watch.state_dict() for watch in self._watches]
        return {"optimizers": states} if states else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not (isinstance(state_dict, Mapping) and isinstance(state_dict.get("optimizers"), list)):
            raise ValueError('The state is damaged: it must have a list under "optimizers".')
        self._saved = state_dict["optimizers"]

    def _optimizer_step(
        self,
        step: Callable[..., Any],
        optimizer: Any,
        model: pl.LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        is_known = is_from_torch(optimizer) or optimizer in self._has_one_pass
        before = None if is_known else Snapshot(optimizer, on_host=True)
        losses: list[Any] = []

        def only_pass() -> Any:
            if losses or (before is not None and before.has_moved()):
                if before is not None:
                    before.restore()
                raise several_passes_error(optimizer)
            losses.append(closure())
            return losses[0]

        self._is_stepping = True
        try:
            with self._watches[0].stepping(), self._stepping:
                result = step(optimizer, model=model, closure=only_pass, **kwargs)
        except _Skipped:
            if (scaler := _scaler(model.trainer)) is not None:
                scaler.update()
            return losses[0]
        finally:
            self._is_stepping = False
        if not is_known:
            self._has_one_pass.append(optimizer)
        return result

    def _after_closure(
        self, run_hooks: Callable[..., None], model: pl.LightningModule, optimizer: Any
    ) -> None:
        run_hooks(model, optimizer)
        trainer = model.trainer
        scaler = _scaler(trainer)
        passes = self._backward_passes
        self._backward_passes = 0
        # Under a scaler, Lightning drops the whole step if the last training_step gave None.
        has_loss = self._batch_has_backward if scaler else passes
        if model.automatic_optimization and not has_loss:
            self._losses = []
            return
        index = self._index_of(optimizer, trainer.optimizers)
        if passes:
            self._check_gradients_arrive(model)
        # Lightning has divided each loss by this many, even where an epoch ends on fewer.
        weight = trainer.accumulate_grad_batches / max(len(self._losses), 1)
        result = self._clip(index, trainer.global_step + 1, scaler, weight)
        self._batch_has_step = True
        if result is not None and not result.should_step:
            raise _Skipped

    def _check_lightning_steps(self, optimizer: Any, *_: Any) -> None:
        """torch calls this ahead of every optimizer's step."""
        if self._is_stepping or not self._is_in_batch:
            return
        stepped = parameters_by_id(optimizer).keys()
        if any(stepped & parameters_by_id(engine.owner).keys() for engine in self._engines):
            raise RuntimeError(
                f"{type(optimizer).__name__} is stepping without Lightning, and so unclipped. Call "
                "`step` on what self.optimizers() returns, or give the trainer "
                "bridge.stabilize(optimizer) in place of the callback."
            )

    def _let_go(self, trainer: pl.Trainer) -> None:
        self._is_in_batch = False
        self._end_pass()
        unpatch(trainer.precision_plugin)
        if (hook := vars(self).pop("_step_hook", None)) is not None:
            hook.remove()


def _scaler(trainer: pl.Trainer) -> torch.amp.GradScaler | None:
    return getattr(trainer.precision_plugin, "scaler", None)


def _refuse_to_clip(_: object, optimizer: Any, clip_val: float = 0, *__: Any, **___: Any) -> None:
    if clip_val > 0:
        raise ValueError("The module calls clip_gradients, which hides every spike. Take it out.")
