"""Gradient clipping that tells you what it did. For torch, see `funclip.bridge`."""

from funclip._combine import global_norm
from funclip._fixed import clip_by_global_norm, clip_by_leaf_norm, clip_by_value
from funclip._metrics import metrics
from funclip._state import ClipState

__all__ = [
    "ClipState",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_value",
    "global_norm",
    "metrics",
]
