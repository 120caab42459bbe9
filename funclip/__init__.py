"""Gradient clipping that tells you what it did. For torch, see `funclip.bridge`."""

from funclip import _fork  # noqa: F401  (it must see a fork that comes before the bridge's import)
from funclip._adaptive import adagc, autoclip, zclip
from funclip._blame import check_skips, leaf_norms, leaf_report
from funclip._combine import global_norm
from funclip._embedding import EmbeddingMonitor, embedding_input_stats
from funclip._fixed import clip_by_global_norm, clip_by_leaf_norm, clip_by_value
from funclip._guard import guard
from funclip._history import History
from funclip._logging import log_grad_norm
from funclip._loss_scale import LossScale, scale_loss
from funclip._metrics import metrics
from funclip._penalty import gradient_penalty
from funclip._plots import plot_leaf_norms, plot_norms
from funclip._skip import spike_limit
from funclip._state import ClipState
from funclip._units import adaptive_grad_clip

__all__ = [
    "ClipState",
    "EmbeddingMonitor",
    "History",
    "LossScale",
    "adagc",
    "adaptive_grad_clip",
    "autoclip",
    "check_skips",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_value",
    "embedding_input_stats",
    "global_norm",
    "gradient_penalty",
    "guard",
    "leaf_norms",
    "leaf_report",
    "log_grad_norm",
    "metrics",
    "plot_leaf_norms",
    "plot_norms",
    "scale_loss",
    "spike_limit",
    "zclip",
]
