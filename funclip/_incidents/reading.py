"""What the detector of incidents is told of one step."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np


class Reading(NamedTuple):
    """It may be a trainer's log line, and then stands for all the steps since the one before."""

    step: int
    grad_norm: float
    loss: float | None = None
    has_norm: bool = True  # some logs have only the loss
    clip_scale: float = math.nan
    skipped: bool = False
    skipped_for_loss: bool = False
    may_overflow: bool = False  # as a loss scaler does now and then, by design
    step_scale: float = 1.0  # how far clipping shortened the optimizer's step
    update_ratio: float = math.nan
    learning_rate: float = math.nan
    keeps_buffers: bool = False  # whether the model's running statistics are kept finite
    names: Sequence[str] = ()
    norms: np.ndarray = np.zeros(0)  # of those layers
    frozen: Container[str] = ()  # the layers that should have no gradient

    @property
    def log_norm(self) -> float:
        """NaN unless the norm is positive and finite."""
        return math.log(self.grad_norm) if 0 < self.grad_norm < math.inf else math.nan

    @property
    def has_bad_norm(self) -> bool:
        return self.has_norm and not math.isfinite(self.grad_norm)

    @property
    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)
