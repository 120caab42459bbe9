"""What the detector of incidents is told of one step."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from funclip._incidents.trial import Trial


class Reading(NamedTuple):
    """It may be a trainer's log line, and then stands for all the steps since the one before."""

    step: int
    grad_norm: float | None = None  # some logs have only the loss
    loss: float | None = None
    update_ratio: float | None = None
    learning_rate: float = math.nan
    reward: float = math.nan
    clip_scale: float = math.nan
    clip_threshold: float = math.nan
    step_scale: float = 1.0  # how far clipping shortened the optimizer's step
    loss_scale: float = math.nan
    skipped: bool = False
    skipped_for_loss: bool = False
    may_overflow: bool = False  # as a loss scaler does now and then, by design
    keeps_buffers: bool = False  # whether the model's running statistics are kept finite
    names: Sequence[str] = ()
    norms: np.ndarray = np.zeros(0)  # of those layers
    frozen: Container[str] = ()  # the layers that should have no gradient
    bad_weights: Sequence[str] = ()  # those that are known not to be finite
    is_in_trial: bool = False  # of healing
    trial: Trial | None = None  # that ended on this step

    def __deepcopy__(self, _: object) -> "Reading":
        return self

    @property
    def has_bad_norm(self) -> bool:
        return self.grad_norm is not None and not math.isfinite(self.grad_norm)

    @property
    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)

    @property
    def is_nonfinite(self) -> bool:
        """Other than by a loss scaler's design."""
        return self.has_bad_loss or (self.has_bad_norm and not self.may_overflow)
