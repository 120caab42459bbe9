"""Per-example clipping in the Hugging Face Trainer."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from transformers import Trainer

from funclip._per_example.choices import auto_limit, check_options
from funclip.bridge._compat.trainers import patch, unpatch
from funclip.bridge._per_example.backward import Report, weighted_backward

_IGNORED, _RECENT = -100, 256  # a label that doesn't count; examples, for the median of "auto"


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
    """

    max_norm: float | Literal["auto"] = "auto"
    example_report: Report | None = None

    def __init__(
        self, *args: Any, max_norm: float | Literal["auto"] | None = None, **kwargs: Any
    ) -> None:
        self.max_norm = self.max_norm if max_norm is None else max_norm
        check_options(self.max_norm, "sum")
        super().__init__(*args, **kwargs)
        self._recent_norms: deque[float] = deque(maxlen=_RECENT)
        self._divisor_kind = 0  # as last seen, for a batch whose loss is NaN

    def example_losses(self: Any, outputs: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's own mean loss, and how many terms of the batch's mean are its own.

        This knows cross-entropy, by token or by example, and the heads for regression and for
        several labels. Override it for another loss.
        """
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if logits is None or labels is None:
            raise ValueError('PerExampleClipping needs "labels", and "logits" among the outputs.')
        model = self.accelerator.unwrap_model(self.model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's
        logits, labels = logits.float(), labels.to(logits.device)
        if labels.is_floating_point():
            kind = getattr(getattr(model, "config", None), "problem_type", None)
            has_several = kind == "multi_label_classification"
            error = F.binary_cross_entropy_with_logits if has_several else F.mse_loss
            errors = error(logits.view_as(labels), labels.float(), reduction="none")
            return errors.reshape(len(labels), -1).mean(1), labels.new_ones(len(labels))
        if labels.ndim > 1 and type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
            labels = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        smoothing = self.args.label_smoothing_factor
        each = F.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), reduction="none", label_smoothing=smoothing
        )
        counts = (labels != _IGNORED).reshape(len(labels), -1).sum(1)
        return each.view(len(labels), -1).sum(1) / counts.clamp(min=1), counts

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # TRL's own fuses the head into a kernel, which gives no logits and hides its products.
        if model.training and getattr(self.args, "loss_type", None) is not None:
            return Trainer.compute_loss(self, model, inputs, *args, **kwargs)
        return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def training_step(self: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The trainer's own, but for the call of `backward`."""
        if self.is_deepspeed_enabled or getattr(self.args, "loss_type", None) == "dft":
            raise ValueError('PerExampleClipping works with neither DeepSpeed nor loss_type="dft".')
        labels, outputs = inputs.get("labels"), list[Any]()

        def backward(_: Callable[..., None], loss: Tensor, **__: Any) -> None:
            if len(outputs) != 1:
                raise ValueError("PerExampleClipping needs a loss from one call of the model.")
            losses, counts = self.example_losses(outputs.pop(), labels)
            loss.detach_()  # which frees what only the trainer's loss had saved
            weights = self._weights(losses, counts, loss, num_items_in_batch)
            scaler = self.accelerator.scaler
            self.example_report = weighted_backward(
                losses, model, self._limit, weights, scaler, needs_one=False
            )

        patch(self.accelerator, "backward", backward)
        try:
            with model.register_forward_hook(lambda *call: outputs.append(call[-1])):
                return super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]
        finally:
            unpatch(self.accelerator)

    def _weights(self: Any, losses: Tensor, counts: Tensor, loss: Tensor, items: Any) -> np.ndarray:
        """Of each example in the trainer's `loss`. Models differ in what they divide by."""
        terms, own = counts.numpy(force=True).astype(float), losses.numpy(force=True).astype(float)
        accumulated, ranks = (
            self.current_gradient_accumulation_steps,
            self.accelerator.num_processes,
        )
        bases = [terms.sum()] if items is None else [float(items), terms.sum()]
        outer = [accumulated, 1] if items is None else [1 / ranks, 1, accumulated]
        divisors = [max(base, 1) * factor for base, factor in product(bases, outer)]
        total, expected = float(own[terms > 0] @ terms[terms > 0]), float(loss)
        if math.isfinite(total) and math.isfinite(expected) and total:
            errors = [
                abs(total / divisor - expected) / abs(total / divisor) for divisor in divisors
            ]
            is_half = any(p.itemsize == 2 for p in self.model.parameters())
            if min(errors) > (2e-2 if is_half else 1e-4):
                raise ValueError(
                    f"The trainer's loss, {expected:.6g}, is no mean of the examples' losses. For "
                    "a loss of your own, override example_losses. One that mixes the examples, as "
                    "load balancing does, can't be clipped."
                )
            self._divisor_kind = int(np.argmin(errors))
        return terms / divisors[self._divisor_kind] / self.accelerator.gradient_accumulation_steps

    def _limit(self, norms: np.ndarray) -> float:
        if self.max_norm != "auto":
            return self.max_norm
        self._recent_norms.extend(norms[np.isfinite(norms) & (norms > 0)].tolist())
        return auto_limit(np.array(self._recent_norms), np)
