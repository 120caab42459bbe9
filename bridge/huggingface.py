"""funclip in the Hugging Face Trainer."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers import TrainerCallback

from funclip._incidents.layers import listing
from funclip.bridge._callback import Callback
from funclip.bridge._compat.trainer_data import INDICES, RowsKept, send_indices_along
from funclip.bridge._compat.trainer_kinds import check_can_track, check_one_document_a_row
from funclip.bridge._compat.trainers import (
    GRAD_NORM,
    HIDDEN,
    calling,
    check_max_grad_norm,
    check_versions,
    pass_over_step,
    patch,
    unpatch,
)
from funclip.bridge._engine.checkpoint import from_bytes, to_bytes
from funclip.bridge._grads.parameters import parameters_by_id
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
        check_versions(trainer)
        self._trainer = trainer
        self._stepping.close()  # if a run was interrupted in a step
        if trainer.is_deepspeed_enabled:
            raise ValueError(f"DeepSpeed {HIDDEN}")
        if self._options.track_examples:
            check_can_track(trainer)
        has_norms = isinstance(trainer, PerExampleClipping)
        self._options = replace(self._options, examples_from="norms" if has_norms else "batches")
        packed = state.stateful_callbacks.get("funclip")
        saved = None if packed is None else [_unpacked(packed)]
        self._bind(objects["model"], [_unwrapped(trainer.optimizer)], saved, args.output_dir)
        if getattr(trainer, "reward_funcs", None):  # it logs the first reward only later
            self._note_logged(["reward"])
        self._incidents_logged = self._watches[0].count_so_far()
        # The other callbacks see clipped gradients, as they do under max_grad_norm.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
        hooks = (type(x).on_pre_optimizer_step for x in handler.callbacks[1:])
        self._step_is_next = all(hook is TrainerCallback.on_pre_optimizer_step for hook in hooks)
        unpatch(trainer.optimizer)  # if a run was interrupted as it skipped
        patch(trainer, "log", self._log)
        if hasattr(trainer, GRAD_NORM):  # version 4 measures nothing when it doesn't clip
            patch(trainer, GRAD_NORM, self._grad_norm)
        patch(state, "save_to_json", self._save)
        if self._options.track_examples:
            send_indices_along(objects["train_dataloader"], trainer)
        if self._needs_loss:
            patch(trainer, "training_step", self._training_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        model = objects["model"]
        prepared = self._trainer.optimizer  # a callback may have replaced the one in `objects`
        optimizer = _unwrapped(prepared)
        index = self._index_of(optimizer, [optimizer])
        self._check_gradients_arrive(model)
        _check_same_gradients(model, optimizer)
        self._stepping.enter_context(self._watches[index].stepping())
        result = self._clip(index, state.global_step + 1, getattr(prepared, "scaler", None))
        assert result is not None
        if (promised := vars(self).pop("_norm", None)) is not None:
            promised.copy_(result.norm)
        if not result.should_step:
            patch(prepared, "step", self._skip_once)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._stepping.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._end_step()

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._note_logged(objects["logs"])

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        state.stateful_callbacks["funclip"] = self._packed()
        unpatch(vars(self).pop("_trainer"))
        unpatch(state)
        self._finish()

    def _skip_once(self, *_: Any, **__: Any) -> None:
        unpatch(self._trainer.optimizer)
        pass_over_step(self._trainer.optimizer)

    def _log(self, log: Callable[..., None], logs: Any, *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # a training step's, and not an evaluation's
            logs.update(self._new_incidents())
            logs.update({name: x.item() for name, x in self._log_line(True).items()})
        log(logs, *args, **kwargs)

    def _new_incidents(self) -> dict[str, str]:
        """Those found since the last log line, briefly: the Trainer hides a long text."""
        if not self._options.incidents:
            return {}
        incidents = self.incidents()
        new = self._watches[0].count_so_far() - self._incidents_logged
        self._incidents_logged += new
        latest = incidents[-new:][-3:] if new > 0 else []
        text = "; ".join(f"{incident.kind} at step {incident.step}" for incident in latest)
        return {"incident": text} if text else {}

    def _grad_norm(self, *_: Any, **__: Any) -> Tensor:
        """The Trainer asks just before we measure. Spare it a pass, and fill this in then."""
        self._norm = torch.zeros((), device=self._engines[0].state.device)
        return self._norm

    def _training_step(
        self, step: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        tokens_in_step = args[0] if args else kwargs.get(_TOKENS)
        is_tracked = self._options.track_examples
        self._begin_pass()
        try:
            with self._tracking(model, inputs, tokens_in_step) if is_tracked else nullcontext():
                loss = step(model, inputs, *args, **kwargs)
        finally:
            self._end_pass()
        self._note_loss(loss)  # a share of the step's loss
        return loss

    @contextmanager
    def _tracking(
        self, model: nn.Module, inputs: Any, tokens_in_step: Tensor | int | None
    ) -> Iterator[None]:
        tracker = self._tracker()
        batch = self._batch(inputs, tokens_in_step)
        tracker.hooks.begin(batch)
        rows = RowsKept(inputs)
        with model.register_forward_pre_hook(rows.see_call, with_kwargs=True):
            yield
        if not rows.are_kept():
            batch.indices = None
        if report := getattr(self._trainer, "example_report", None):
            tracker.hooks.add_exact(report.grad_norms)

    def _batch(self, inputs: Any, tokens_in_step: Tensor | int | None) -> Batch:
        check_one_document_a_row(inputs, "track_examples")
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
        return base64.b64encode(to_bytes(self._watches[0].state_dict())).decode()


def _unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _check_same_gradients(model: nn.Module, optimizer: Any) -> None:
    """The Trainer clips the model's gradients, and we clip the optimizer's."""
    theirs = {id(p): name for name, p in model.named_parameters() if p.grad is not None}
    ours = {key for key, p in parameters_by_id(optimizer).items() if p.grad is not None}
    if left_out := [name for key, name in theirs.items() if key not in ours]:
        raise ValueError(
            f"{listing(left_out)} had a gradient, which max_grad_norm counts, but the optimizer "
            "doesn't train that. Freeze it with requires_grad_(False)."
        )
    if not ours <= theirs.keys():
        raise ValueError(
            "The optimizer trains a parameter that isn't the model's, and that max_grad_norm "
            "leaves unclipped. Make it a part of the model."
        )


def _unpacked(packed: Any) -> dict[str, Any]:
    try:
        return from_bytes(base64.b64decode(packed))
    except TypeError as error:
        raise ValueError(f"The clipper's state is damaged: {error}") from error
