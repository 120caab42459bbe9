"""The rule of `stabilize`, for both frameworks. docs/choosing.md has the study behind it."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funclip._base.checks import check_non_negative, check_number
from funclip._base.states import NormWindow
from funclip._steps.limits import PreviewRule, Rule, StepRule, select
from funclip._steps.preview import Preview
from funclip._transforms.moving_in import has_inherited, inherited_limit, own_norms
from funclip._transforms.rules import window_percentile

Bound: TypeAlias = ArrayLike | Literal["auto"]

MAX_STEP, WINDOW = 0.005, 32
_HEADROOM, _FIRST_SHARE, _SLOW_STEPS = 1.5, 0.01, 20
_NORMALIZED_FLOOR = 0.3
# SGD's cap is above 1 only where 1 would stall the run: the norms are large, and the rate small.
_LARGE_NORM, _SHORT_STEP = 4.0, 0.03


@dataclass(frozen=True, eq=False)
class StableLimit:
    min_norm: Any
    max_norm: Any
    max_step: Any

    def __post_init__(self) -> None:
        if not _is_auto(self.min_norm):
            check_non_negative("min_norm", self.min_norm)
        if not _is_auto(self.max_norm) and self.max_norm is not None:
            check_number("max_norm", self.max_norm, 'positive, "auto" or None', lambda x: x > 0)
            if not _is_auto(self.min_norm) and not isinstance(self.min_norm, jax.core.Tracer):
                wanted = f"at least min_norm, {self.min_norm}"
                check_number("max_norm", self.max_norm, wanted, lambda x: x >= self.min_norm)
        if self.max_step is not None:
            wanted = "positive and finite, or None"
            check_number("max_step", self.max_step, wanted, lambda x: 0 < x < math.inf)

    def as_rule(self) -> Rule:
        kind = PreviewRule if self.max_step is None else StepRule
        return kind(lambda like: NormWindow.empty(WINDOW, like), self.update)

    def update(
        self, norm: Array, window: NormWindow, params: None, *, preview: Preview, **_: object
    ) -> tuple[Array, NormWindow]:
        inherits, own = has_inherited(window), own_norms(window, norm)
        # Recorded as capped, since the largest entry is the next cap. SGD's cap needs no memory.
        cap = self._cap(window, norm.dtype)
        recorded = jnp.where(preview.proportional, norm, jnp.minimum(norm, cap))
        pushed = select(norm > 0, window.push(recorded, WINDOW), window)
        usual = window_percentile(select(inherits, own, pushed).recent_norms, 50)
        kept, own = inherited_limit(window, own, usual, preview.moment_scale, _HEADROOM)

        floor = jnp.where(preview.normalizes, _NORMALIZED_FLOOR, 1).astype(norm.dtype)
        if _is_auto(self.max_norm):
            lifted = jnp.minimum((usual / _LARGE_NORM) ** 2, preview.norm_for(_SHORT_STEP, norm))
            cap = jnp.where(preview.proportional, jnp.maximum(lifted, 1), cap)
            floor, cap = select(inherits, (kept, kept), (floor, cap))
        if not _is_auto(self.min_norm):
            floor = jnp.asarray(self.min_norm, norm.dtype)
            cap = jnp.maximum(cap, floor)

        to_go = jnp.where(inherits, 0, 1 - window.filled.astype(norm.dtype) / _SLOW_STEPS)
        slow = jnp.minimum(norm, usual) * _FIRST_SHARE**to_go
        limit = _HEADROOM * jnp.where(to_go > 0, slow, usual)
        if self.max_step is not None:
            length = jnp.asarray(self.max_step, norm.dtype) * jnp.asarray(preview.room, norm.dtype)
            limit = jnp.minimum(limit, preview.norm_for(length, norm))
        limit = jnp.minimum(jnp.maximum(limit, floor), cap)
        return limit, select(inherits, select(norm > 0, own, window), pushed)

    def _cap(self, window: NormWindow, dtype: Any) -> Array:
        if not _is_auto(self.max_norm):
            return jnp.asarray(math.inf if self.max_norm is None else self.max_norm, dtype)
        # A history above 1 is from before the cap, and the optimizer's moments remember it.
        return jnp.maximum(jnp.asarray(window.recent_norms, dtype).max(), 1)


def _is_auto(bound: object) -> bool:
    return isinstance(bound, str) and bound == "auto"
