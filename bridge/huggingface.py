"""funclip in the Hugging Face Trainer."""

import base64
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from funclip.bridge._callback import Callback
from funclip.bridge._compat.trainer_data import INDICES, send_indices_along
from funclip.bridge._compat.trainers import (
    GRAD_NORM,
    HIDDEN,
    calling,
    check_max_grad_norm,
    patch,
    unpatch,
)
from funclip.bridge._engine.checkpoint import from_bytes, to_bytes
from funclip.bridge._per_example.trainer import PerExampleClipping
from funclip.bridge._suspects.batches import Batch

__all__ = ["ClipCallback", "PerExampleClipping"]
_TOKENS = "num_items_in_batch"


class ClipCallback(Callback, TrainerCallback):
    """Clips, skips and logs in a `Trainer`, which keeps its own optimizer. Set `max_grad_norm=0`.

    The metrics join the Trainer's logs, the state its checkpoints, and the record its `output_dir`.
    The arguments are those of `GradientClippingOptimizer`; `record=False` writes no record.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        check_max_grad_norm(args.max_grad_norm)
        if (trainer := calling("Trainer", "transformers")) is None:
            raise RuntimeError("This callback needs a transformers.Trainer to call it.")
        self._trainer = trainer
        if trainer.is_deepspeed_enabled:
            raise ValueError(f"DeepSpeed {HIDDEN}")
        has_norms = isinstance(trainer, PerExampleClipping)
        self._options = replace(self._options, examples_from="norms" if has_norms else "batches")
        packed = state.stateful_callbacks.get("funclip")
        saved = None if packed is None else [_unpacked(packed)]
        self._bind(objects["model"], [objects["optimizer"].optimizer], saved, args.output_dir)
        watch = self._engines[0].watch
        self._incidents_logged = 0 if watch is None else watch.count_so_far()
        patch(trainer, "log", self._log)
        patch(trainer, GRAD_NORM, self._grad_norm)
        patch(state, "save_to_json", self._save)
        if self._options.track_examples:
            send_indices_along(objects["train_dataloader"], trainer)
        if self._needs_loss:
            patch(trainer, "training_step", self._training_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._check_gradients_arrive()
        norm = self._clip(0, state.global_step + 1, objects["optimizer"].scaler)
        if (promised := vars(self).pop("_norm", None)) is not None:
            promised.copy_(norm)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        state.stateful_callbacks["funclip"] = self._packed()
        unpatch(vars(self).pop("_trainer"))
        unpatch(state)
        self._finish()

    def _log(self, log: Callable[..., None], logs: Any, *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # a training step's, and not an evaluation's
            logs.update(self._new_incidents())
            logs.update({name: x.item() for name, x in self._log_line(True).items()})
        log(logs, *args, **kwargs)

    def _new_incidents(self) -> dict[str, str]:
        """Those found since the last log line, briefly: the Trainer hides a long text."""
        if not self._options.incidents:
            return {}
        detector = self._engines[0].journal().detector
        new, self._incidents_logged = detector.count - self._incidents_logged, detector.count
        latest = detector.incidents()[-new:][-3:] if new > 0 else []
        text = "; ".join(f"{incident.kind} at step {incident.step}" for incident in latest)
        return {"incident": text} if text else {}

    def _grad_norm(self, *_: Any, **__: Any) -> Tensor:
        """The Trainer asks just before we measure. Spare it a pass, and fill this in then."""
        self._norm = torch.zeros((), device=self._engines[0].state.device)
        return self._norm

    def _training_step(
        self, step: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if (tracker := self._engines[0].tracker) is not None:
            tracker.hooks.begin(self._batch(inputs, args[0] if args else kwargs.get(_TOKENS)))
        self._note_loss(loss := step(model, inputs, *args, **kwargs))  # a share of the step's loss
        if tracker is not None and (report := getattr(self._trainer, "example_report", None)):
            tracker.hooks.add_exact(report.grad_norms)
        return loss

    def _batch(self, inputs: Any, tokens_in_step: Tensor | int | None) -> Batch:
        indices = inputs.pop(INDICES, None)
        batch = Batch.of(inputs)
        if indices is not None:  # if the model has another number of rows, it can't be followed
            batch.indices, batch.size = indices, len(indices)
        if tokens_in_step is not None and getattr(inputs.get("labels"), "ndim", 0) > 1:
            batch.loss_terms = tokens_in_step
        else:  # the last step of an epoch may have fewer micro-batches
            batch.weight = self._trainer.current_gradient_accumulation_steps
        return batch

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._trainer.state.stateful_callbacks["funclip"] = self._packed()
        save(*args, **kwargs)

    def _packed(self) -> str:
        return base64.b64encode(to_bytes(self._engines[0].state_dict())).decode()


def _unpacked(packed: Any) -> dict[str, Any]:
    try:
        return from_bytes(base64.b64decode(packed))
    except TypeError as error:
        raise ValueError(f"The clipper's state is damaged: {error}") from error
