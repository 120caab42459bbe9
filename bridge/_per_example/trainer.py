"""Per-example clipping in the Hugging Face Trainer."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import LabelSmoother

from funclip._per_example.choices import auto_limit, check_options
from funclip.bridge._compat.trainer_kinds import (
    check_can_clip_examples,
    check_one_document_a_row,
    has_only_trl_s_fused_loss,
)
from funclip.bridge._compat.trainers import check_versions, patch, unpatch
from funclip.bridge._per_example.backward import Report, weighted_backward
from funclip.bridge._per_example.splitting import LossTerms

_IGNORED = -100  # a label that doesn't count
_RECENT = 256  # examples, for the median of "auto"


class PerExampleClipping:
    """A mixin for `transformers.Trainer` and TRL's `SFTTrainer`, which clips each example.

    Put it first: `class MyTrainer(PerExampleClipping, SFTTrainer)`. With an infinite limit the
    weights are the trainer's own. Under a `ClipCallback` with `track_examples`, the suspects have
    the exact norms.

    Args:
        max_norm: the limit on the gradient of one example's own mean loss, whatever the batch.
            "auto" is as for `clipped_backward`, over this rank's last 256 examples.

    Attributes:
        example_report: of the last micro-batch.

    Notes:
        - It trains on the loss that the trainer computes, be that the model's or your own. That
          must be linear in one set of terms: those of a `.mean()`, or of torch's `cross_entropy`,
          `nll_loss`, `mse_loss`, `l1_loss`, `smooth_l1_loss`, `huber_loss` or binary cross-entropy.
          An example's own loss is the weighted mean of its terms. Any other loss is refused.
        - The batch must have labels, with a row for each example.
    """

    max_norm: float | Literal["auto"] = "auto"
    example_report: Report | None = None
    label_smoother: Any
    _loss_terms: LossTerms | None = None  # during a training step

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(PerExampleClipping)]:
            raise TypeError("Put PerExampleClipping ahead of the trainer, or it would do nothing.")

    def __init__(
        self: Any, *args: Any, max_norm: float | Literal["auto"] | None = None, **kwargs: Any
    ) -> None:
        self.max_norm = self.max_norm if max_norm is None else max_norm
        check_options(self.max_norm, "sum")
        check_versions(self)
        super().__init__(*args, **kwargs)
        check_can_clip_examples(self)
        self._recent_norms = deque[float](maxlen=_RECENT)
        if type(self.label_smoother) is LabelSmoother:
            self.label_smoother = _LabelSmoother(**vars(self.label_smoother))
        self.add_callback(_CheckClipped(self))

    def compute_loss(
        self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor | tuple[Tensor, Any]:
        wants_outputs = args[0] if args else kwargs.get("return_outputs", False)
        if self._loss_terms is None or not has_only_trl_s_fused_loss(self):
            return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        # TRL fuses the head into a kernel that hides its products. This is that loss without it.
        outputs = model(**{**inputs, "use_cache": False})
        loss = outputs.loss
        tokens_in_step = args[1] if len(args) > 1 else kwargs.get("num_items_in_batch")
        if tokens_in_step is not None:
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            tokens = (inputs["labels"][:, 1:] != _IGNORED).sum()
            loss = loss.where(tokens > 0, 0) * (ranks * tokens / tokens_in_step.clamp(min=1))
        return (loss, outputs) if wants_outputs else loss

    @contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        own = super().compute_loss_context_manager()  # type: ignore[misc]
        with own, self._loss_terms or nullcontext():
            yield

    def training_step(self: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The trainer's own, but for the call of `backward`."""
        labels = [inputs[name] for name in ("labels", *self.label_names) if name in inputs]
        if not labels:
            raise ValueError(
                "PerExampleClipping counts the examples by the batch's labels, and finds none. "
                "Name them in TrainingArguments(label_names=...)."
            )
        check_one_document_a_row(inputs, "PerExampleClipping")
        examples = len(labels[0])

        def backward(_: Callable[..., None], loss: Tensor, **__: Any) -> None:
            losses, weights = self._loss_terms.split(loss, examples)
            weights = weights / self.accelerator.gradient_accumulation_steps
            self.example_report = weighted_backward(
                losses, model, self._limit, weights, self.accelerator.scaler, needs_one=False
            )

        self._loss_terms = LossTerms()
        self.example_report = None
        patch(self.accelerator, "backward", backward)
        try:
            return super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]
        finally:
            unpatch(self.accelerator)
            self._loss_terms = None

    def _limit(self: Any, norms: np.ndarray) -> float:
        if self.max_norm != "auto":
            return self.max_norm
        self._recent_norms.extend(norms[np.isfinite(norms) & (norms > 0)].tolist())
        return auto_limit(np.array(self._recent_norms), np)


class _CheckClipped(TrainerCallback):
    def __init__(self, trainer: PerExampleClipping) -> None:
        self._trainer = trainer

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._trainer.example_report is None:
            raise RuntimeError(
                "This step has passed PerExampleClipping by. A training_step of your own must "
                "call super().training_step, or lie beneath the mixin and use accelerator.backward."
            )


class _LabelSmoother(LabelSmoother):
    """The Trainer's own adds up two sums. This is the same loss, as one."""

    def __call__(
        self,
        model_output: Any,
        labels: Tensor,
        shift_labels: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
        if shift_labels:
            labels = F.pad(labels[..., 1:], (0, 1), value=self.ignore_index)
        total = F.cross_entropy(
            logits.flatten(0, -2).float(),
            labels.flatten(),
            ignore_index=self.ignore_index,
            reduction="sum",
            label_smoothing=self.epsilon,
        )
        if num_items_in_batch is None:
            num_items_in_batch = (labels != self.ignore_index).sum()
        return total / num_items_in_batch
