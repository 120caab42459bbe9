"""Gradient clipping that tells you what it did. For torch, see `funclip.bridge`."""

from funclip import _moved  # noqa: F401
from funclip._base import fork as _fork  # noqa: F401  (it must see forks before the bridge loads)
from funclip._base.states import ClipState
from funclip._embedding import EmbeddingMonitor, embedding_input_stats
from funclip._healing.healer import Healer
from funclip._observe.blame import check_skips, leaf_norms, leaf_report
from funclip._observe.log_lines import log_grad_norm
from funclip._observe.metrics import metrics
from funclip._per_example.clipped_grad import clipped_grad
from funclip._plots import plot_norms, plot_run
from funclip._recording.history import History
from funclip._steps.combine import global_norm
from funclip._steps.scaling import LossScale
from funclip._transforms.adaptive import adagc, autoclip, zclip
from funclip._transforms.fixed import clip_by_global_norm, clip_by_leaf_norm, clip_by_value
from funclip._transforms.groups import clip_by_group
from funclip._transforms.guard import guard
from funclip._transforms.loss_scale import scale_loss
from funclip._transforms.migrate import migrate_state
from funclip._transforms.penalty import gradient_penalty
from funclip._transforms.spikes import spike_limit
from funclip._transforms.stabilize import stabilize
from funclip._transforms.units import adaptive_grad_clip

__all__ = [
    "ClipState",
    "EmbeddingMonitor",
    "Healer",
    "History",
    "LossScale",
    "adagc",
    "adaptive_grad_clip",
    "autoclip",
    "check_skips",
    "clip_by_global_norm",
    "clip_by_group",
    "clip_by_leaf_norm",
    "clip_by_value",
    "clipped_grad",
    "embedding_input_stats",
    "global_norm",
    "gradient_penalty",
    "guard",
    "leaf_norms",
    "leaf_report",
    "log_grad_norm",
    "metrics",
    "migrate_state",
    "plot_norms",
    "plot_run",
    "scale_loss",
    "spike_limit",
    "stabilize",
    "zclip",
]
__version__ = "0.4.0"
