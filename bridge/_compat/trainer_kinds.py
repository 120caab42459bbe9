"""Which Hugging Face trainer this is, and whether a row of its batches is one example.

Classes go by package and name, so that TRL need not be imported.
"""

import sys
from collections.abc import Mapping
from typing import Any

from funclip.bridge._compat.torch_autograd import is_compiled

TRAINER = "transformers.Trainer"
SFT = "trl.SFTTrainer"
_KTO = "trl.KTOTrainer"
_WITHOUT = "ClipCallback works without it."


def is_a(instance: object, name: str) -> bool:
    return name in map(_name, type(instance).__mro__)


def defined_by(trainer: object, method: str) -> list[str]:
    """The classes that define it, the one that is called first."""
    return [_name(cls) for cls in type(trainer).__mro__ if method in vars(cls)]


def check_can_track(trainer: Any) -> None:
    _check_rows_are_examples(trainer, "track_examples", (SFT, _KTO))


def check_can_clip_examples(trainer: Any) -> None:
    _check_rows_are_examples(trainer, "PerExampleClipping", (SFT,))
    if trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1:
        raise ValueError("PerExampleClipping can't see into DeepSpeed or DataParallel. Use DDP.")
    if getattr(trainer.args, "loss_type", None) == "chunked_nll":  # the default in some versions
        raise ValueError('PerExampleClipping can\'t see into a chunked loss. Pass loss_type="nll".')


def check_one_document_a_row(inputs: Mapping[str, Any], feature: str) -> None:
    """A flattened batch counts positions from zero again in each document."""
    positions = inputs.get("position_ids")
    if positions is None or positions.ndim != 2:
        return
    starts = positions == 0
    mask = inputs.get("attention_mask")
    if mask is not None and mask.ndim == 2:  # padding may have any position
        starts = starts & (mask != 0)
    if (starts.sum(-1) > 1).any():
        raise _flattened_error(feature)


def has_only_trl_s_fused_loss(trainer: Any) -> bool:
    """Whether the loss beneath ours is SFTTrainer's plain cross-entropy, by its fused head."""
    owners = defined_by(trainer, "compute_loss")
    if owners[owners.index("funclip.PerExampleClipping") + 1] != SFT:
        return False
    has_fused_head = hasattr(sys.modules["trl.trainer.sft_trainer"], "add_fused_lm_head")
    if not has_fused_head:
        return False
    is_other_loss = trainer.args.loss_type != "nll" or trainer.aux_loss_enabled
    return not (is_other_loss or trainer.compute_loss_func or trainer.label_smoother)


def _check_rows_are_examples(trainer: Any, feature: str, known: tuple[str, ...]) -> None:
    names = map(_name, type(trainer).__mro__)
    from_trl = next((name for name in names if name.startswith("trl.")), None)
    if from_trl not in (None, *known):
        raise ValueError(
            f"{feature} needs one row for each example, where {from_trl} may have pairs or groups. "
            f"Of TRL's trainers it follows only {' and '.join(known)}. {_WITHOUT}"
        )
    is_flattening = is_a(trainer.data_collator, "transformers.DataCollatorWithFlattening")
    if is_flattening or getattr(trainer, "padding_free", False):
        raise _flattened_error(feature)
    will_compile = trainer.accelerator.state.dynamo_plugin.backend != "NO"
    if will_compile or any(map(is_compiled, trainer.model.modules())):
        raise ValueError(
            f"{feature} can't see into a compiled model. Turn torch_compile off; {_WITHOUT}"
        )


def _flattened_error(feature: str) -> ValueError:
    return ValueError(
        f"{feature} needs one row for each example, but this batch is flattened: its documents "
        f"share a row. Turn packing and padding_free off; {_WITHOUT}"
    )


def _name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
