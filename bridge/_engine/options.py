"""What a user chose for a `Clipper`, a wrapper or a callback."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import cloudpickle
import optax

from funclip._base.checks import check_size
from funclip._base.trees import PyTree
from funclip._files.record import as_folder
from funclip._incidents.incident import Incident
from funclip._steps.limits import Limit, Rule
from funclip._steps.policy import skip_rules
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.stabilize import keeping_recent_norms
from funclip.bridge._suspects.hooks import Source

MAX_SKIPS = 100
NOT_UNDER_RL = "heal goes by the loss, which in reinforcement learning tells nothing of progress."
TORCH_EPS = 1e-6  # what torch adds to the norm before it divides


class Skipping(NamedTuple):
    """When to skip a step. Without rules none is, unless a loss scaler has found an overflow."""

    skip_rule: Rule | None = None
    loss_rule: Rule | None = None
    max_in_a_row: int | None = None
    is_unasked: bool = False  # on by default, so that the user may not know of it

    @classmethod
    def of(
        cls,
        nonfinite: bool | None,
        above: Limit | None,
        loss_above: Limit | None,
        max_in_a_row: int | None,
    ) -> Self:
        if max_in_a_row is not None:
            check_size("max_consecutive_skips", max_in_a_row, 1)
        has_limits = above is not None or loss_above is not None
        is_unasked = nonfinite is None and not has_limits
        if not (nonfinite or has_limits or is_unasked):
            return cls()
        return cls(*skip_rules(above, loss_above), max_in_a_row, is_unasked)


@dataclass(frozen=True)
class Options:
    transformation: optax.GradientTransformation
    log_every: int
    restart_on_mismatch: bool
    error_if_nonfinite: bool = False
    has_optimizer: bool = False  # whether a step follows, which a verdict can stop
    skipping: Skipping = Skipping()  # noqa: RUF009
    reports_norm: bool = True  # whether the norm is wanted for more than a verdict
    incidents: bool = False
    track_examples: bool = False
    examples_from: Source = "calls"
    rl: bool | None = None
    on_incident: Callable[[Incident], object] | None = None
    heal: bool = False

    def __post_init__(self) -> None:
        for name in ("track_examples", "on_incident", "heal"):
            if getattr(self, name) and not self.incidents:
                raise ValueError(f"{name} needs incidents=True.")
        if self.heal and self.rl:
            raise ValueError(NOT_UNDER_RL)
        if not (self.on_incident is None or callable(self.on_incident)):
            raise TypeError(f"on_incident must be a function, got {self.on_incident!r}.")
        if not isinstance(self.transformation, optax.GradientTransformation):
            raise TypeError(
                "transformation must be an optax transformation, such as "
                f"funclip.clip_by_global_norm(1.0), got {self.transformation!r}."
            )

    def __getstate__(self) -> bytes:
        """Transformations are closures, which plain pickle refuses."""
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


def record_folder(record: object, may_watch: bool) -> Path | None:
    if (folder := as_folder(record)) is not None and not may_watch:
        raise ValueError("A record needs incidents=True.")
    return folder


def stabilizing_clipper(
    max_norm: Limit, layer_axes: PyTree, track_leaves: bool, float64: bool
) -> optax.GradientTransformation:
    return clip_by_global_norm(
        keeping_recent_norms(max_norm),
        eps=TORCH_EPS,
        layer_axes=layer_axes,
        track_leaves=track_leaves,
        float64=float64,
    )
