"""Gradient clipping that tells you what it did. For torch, see `funclip.bridge`."""

from funclip._combine import global_norm
from funclip._fixed import clip_by_global_norm, clip_by_leaf_norm, clip_by_value
from funclip._guard import guard
from funclip._loss_scale import LossScale, scale_loss
from funclip._metrics import check_skips, metrics
from funclip._penalty import gradient_penalty
from funclip._skip import spike_limit
from funclip._state import ClipState

__all__ = [
    "ClipState",
    "LossScale",
    "check_skips",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_value",
    "global_norm",
    "gradient_penalty",
    "guard",
    "metrics",
    "scale_loss",
    "spike_limit",
]
