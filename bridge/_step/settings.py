"""What a user chose for a `Clipper`, a wrapper or a callback."""

from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle
import optax

from funclip._base.checks import check_size
from funclip._base.trees import PyTree
from funclip._observe.log_lines import log_interval
from funclip._steps.limits import Limit, Rule
from funclip._steps.policy import skip_rules
from funclip._transforms.fixed import clip_by_global_norm
from funclip._transforms.stabilize import keeping_recent_norms
from funclip.bridge._ranks.groups import Groups
from funclip.bridge._step.step import TORCH_EPS

MAX_SKIPS = 100
_FUNCTIONS = "transformation", "skip_rule", "loss_rule"


@dataclass(frozen=True)
class Settings:
    transformation: optax.GradientTransformation
    groups: Groups
    log_every: int
    restart_on_mismatch: bool
    error_if_nonfinite: bool = False
    skip_rule: Rule | None = None
    loss_rule: Rule | None = None
    max_skips: int | None = None
    measures: bool = True  # whether the norm is wanted for more than a verdict
    warns_of_skips: bool = False  # for a user who asked for neither skipping nor incidents
    incidents: bool = False
    can_skip: bool = False  # whether an optimizer's step follows, which a verdict can stop

    @classmethod
    def of(cls, transformation: Any, groups: Groups, log_every: int | None, restart: bool) -> Self:
        if not isinstance(transformation, optax.GradientTransformation):
            raise TypeError(
                "transformation must be an optax transformation, such as "
                f"funclip.clip_by_global_norm(1.0), got {transformation!r}."
            )
        return cls(transformation, groups, log_interval("log_every", log_every), restart)

    def skipping(
        self, nonfinite: bool, above: Limit | None, loss_above: Limit | None, max_skips: int | None
    ) -> Self:
        if max_skips is not None:
            check_size("max_consecutive_skips", max_skips, 1)
        if not nonfinite and above is None and loss_above is None:
            return replace(self, can_skip=True)  # a scaler still may
        return replace(self, **skip_rules(above, loss_above), max_skips=max_skips, can_skip=True)

    @property
    def raising(self) -> int:
        """Stands for the settings under which a step raises, for ranks to compare."""
        return self.error_if_nonfinite + 2 * (self.max_skips or 0)

    def __getstate__(self) -> dict[str, Any]:
        """Transformations are closures, which plain pickle refuses."""
        return vars(self) | {name: cloudpickle.dumps(getattr(self, name)) for name in _FUNCTIONS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: cloudpickle.loads(state[name]) for name in _FUNCTIONS})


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
