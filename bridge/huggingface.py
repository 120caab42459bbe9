"""funclip in the Hugging Face Trainer."""

import base64
import math
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from funclip.bridge._callback import HIDDEN, Callback
from funclip.bridge._callers import caller
from funclip.bridge._checkpoint import from_bytes, to_bytes

__all__ = ["ClipCallback"]


class ClipCallback(Callback, TrainerCallback):
    """Clips, skips and logs in a `Trainer`, which keeps its own optimizer. Set `max_grad_norm=0`.

    The metrics join the Trainer's logs, and the state its checkpoints. The arguments are those of
    `GradientClippingOptimizer`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if 0 < (args.max_grad_norm or 0) < math.inf:
            raise ValueError(
                f"max_grad_norm is {args.max_grad_norm}, so the Trainer would clip first, and hide "
                "every spike. Pass max_grad_norm=0 to TrainingArguments."
            )
        if (frame := caller(Trainer)) is None:
            raise RuntimeError("This callback needs a transformers.Trainer to call it.")
        trainer = frame.f_locals["self"]
        if trainer.is_deepspeed_enabled:
            raise ValueError(f"DeepSpeed {HIDDEN}")
        packed = state.stateful_callbacks.get("funclip")
        saved = [from_bytes(base64.b64decode(packed))] if isinstance(packed, str) else None
        self._bind(objects["model"], [objects["optimizer"].optimizer], saved)
        state.stateful_callbacks["funclip"] = _WhenSaved(self._packed)
        # Callbacks can't add to the logs before TensorBoard's reads them, or spare the Trainer
        # its own measurement. Its methods can.
        if not isinstance(trainer.log, _Log):
            trainer.log = _Log(trainer.log)
        trainer.log.callback, trainer._get_grad_norm = self, _no_norm
        if self._settings.loss_rule is not None:  # nor are they shown each step's loss
            original = getattr(trainer.training_step, "original", trainer.training_step)
            trainer.training_step = _TrainingStep(original, self)
        self._trainer, self._losses = trainer, []

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        accelerated = objects["optimizer"]
        self._clip(0, objects["model"], accelerated.optimizer, accelerated.scaler)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        state.stateful_callbacks["funclip"] = self._packed()
        trainer = vars(self).pop("_trainer")
        trainer.log = trainer.log.original
        del trainer._get_grad_norm
        if self._settings.loss_rule is not None:
            trainer.training_step = trainer.training_step.original

    def _packed(self) -> str:
        return base64.b64encode(to_bytes(self._bindings[0].state_dict())).decode()


class _Log:
    callback: ClipCallback

    def __init__(self, original: Callable[..., None]) -> None:
        self.original = original

    def __call__(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # a training step's, and not an evaluation's
            logs.update({name: x.item() for name, x in self.callback.metrics().items()})
        self.original(logs, *args, **kwargs)


class _TrainingStep:
    def __init__(self, original: Callable[..., Any], callback: ClipCallback) -> None:
        self.original, self.callback = original, callback

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.original(*args, **kwargs)  # already divided by the number of micro-batches
        self.callback._losses.append(loss.detach().float())
        return loss


class _WhenSaved:
    """The Trainer deep-copies its state to save it, and so gets ours as it is at that moment."""

    def __init__(self, packed: Callable[[], str]) -> None:
        self.packed = packed

    def __deepcopy__(self, memo: object) -> str:
        return self.packed()


def _no_norm(model: object, grad_norm: object = None) -> None:
    return None
