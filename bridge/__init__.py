"""funclip for torch: the same decision, in XLA, on gradients that torch changes in place."""

import sys

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        'funclip.bridge needs torch. Install it with "pip install torch", or install funclip with '
        "its [torch] extra.",
        name="torch",
    ) from error

from funclip.bridge import _engine
from funclip.bridge._clipper import Clipper
from funclip.bridge._functional import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from funclip.bridge._monitor import monitor_embeddings
from funclip.bridge._optimizer import GradientClipping, GradientClippingOptimizer, stabilize
from funclip.bridge._penalty import gradient_penalty
from funclip.bridge._per_example.backward import clipped_backward

__all__ = [
    "Clipper",
    "GradientClipping",
    "GradientClippingOptimizer",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "clipped_backward",
    "get_total_norm",
    "gradient_penalty",
    "monitor_embeddings",
    "stabilize",
]

# A model that was pickled whole under an earlier release names the module of a hook of ours.
sys.modules[f"{__name__}._step"] = _engine
sys.modules[f"{__name__}._step.buffers"] = _engine.buffers
