"""When a run was hurt, and where. `History`, the torch wrapper and the callbacks all ask here."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from funclip._observe.past import Past
from funclip._observe.pinned import PinnedNorms

Kind = Literal["nonfinite", "spike", "stalled", "throttled"]

KEPT = 1000
_STALLED_SKIPS = 25  # more than a loss scaler needs to find its scale
_STALLED_ZEROS = 50
_THROTTLED_STEPS, _THROTTLED_SCALE = 100, 0.1
RUNNING_STATISTICS = (
    "Running statistics, as in BatchNorm, may still be spoiled: in torch pass model=, and for "
    'flax\'s batch_stats see "Running statistics" in the manual.'
)


@dataclass(frozen=True)
class Incident:
    """Steps in a row that one cause hurt. `str` gives the line that is logged.

    Attributes:
        step: where it began, from 1.
        kind: "nonfinite", "spike", "stalled" or "throttled".
        grad_norm: the norm before clipping, on the step that made it an incident.
        usual_norm: the median of the recent norms, or NaN if there were none.
        layers: up to five names, of those that changed most against their own past.
        length: how many steps it has lasted.
        run: under `vmap`, which run.
        prefix: with several optimizers or clippers, that of this one's metrics.
        account: what happened, and what was done about it.
    """

    step: int
    kind: Kind
    grad_norm: float
    usual_norm: float
    layers: list[str]
    length: int = 1
    run: int | None = None
    prefix: str = ""
    account: str = ""

    def __str__(self) -> str:
        where = f"step {self.step}" + (f", for {self.length} steps" if self.length > 1 else "")
        where += "" if self.run is None else f", in run {self.run}"
        where += f", of {self.prefix.removesuffix('/')!r}" if self.prefix else ""
        return f"funclip: {self.kind} at {where}: {self.account}"


class Reading(NamedTuple):
    """What is known of one step."""

    step: int
    grad_norm: float
    clip_scale: float = math.nan
    skipped: bool = False
    is_scaled: bool = False  # by a loss scaler, which overflows now and then by design
    step_scale: float = 1.0  # how far clipping shortened the optimizer's step
    keeps_buffers: bool = False  # whether the model's running statistics are kept finite
    names: Sequence[str] = ()
    norms: np.ndarray = np.zeros(0)  # of those layers


@dataclass
class _Streak:
    step: int
    length: int = 0
    incident: Incident | None = None  # once it has lasted long enough to be one
    warned_at: int = 0


class Detector:
    """Reads the steps of one run in order. Its memory is bounded, unless `kept` is None."""

    def __init__(self, run: int | None = None, prefix: str = "", kept: int | None = KEPT) -> None:
        self.run, self.prefix, self.past = run, prefix, Past()
        self._pinned = PinnedNorms()
        self._going: dict[Kind, _Streak] = {}
        self._found: deque[_Streak] = deque(maxlen=kept)

    def incidents(self) -> list[Incident]:
        incidents = [replace(x.incident, length=x.length) for x in self._found if x.incident]
        return sorted(incidents, key=lambda incident: incident.step)

    def read(self, now: Reading, warn: bool) -> None:
        is_finite = math.isfinite(now.grad_norm)
        is_still = now.skipped or now.grad_norm == 0 or (now.is_scaled and not is_finite)
        # Each kind that holds on this step, and how many such steps make an incident.
        holding: dict[Kind, int] = {}
        if not is_finite and not now.is_scaled:
            holding["nonfinite"] = 1
        if is_finite and self.past.is_spike(now.grad_norm, now.names, now.norms):
            holding["spike"] = 1
        if is_still:
            holding["stalled"] = _STALLED_ZEROS if now.grad_norm == 0 else _STALLED_SKIPS
        elif now.step_scale < _THROTTLED_SCALE:
            holding["throttled"] = _THROTTLED_STEPS
        self._going = {kind: self._going.get(kind) or _Streak(now.step) for kind in holding}
        for kind, streak in self._going.items():
            streak.length += 1
            if streak.incident is None and streak.length >= holding[kind]:
                streak.incident = self._incident(kind, streak.step, now)
                self._found.append(streak)
        if warn:
            self._warn()
            self._pinned.read(now.grad_norm)
        if is_finite and now.grad_norm > 0:
            self.past.add(now.grad_norm, now.names, now.norms)

    def _warn(self) -> None:
        """At once, and again whenever it has lasted four times as long. A stall speaks for all."""
        stall = self._going.get("stalled")
        for streak in [stall] if stall and stall.incident else self._going.values():
            is_due = not streak.warned_at or streak.length >= max(4 * streak.warned_at, 16)
            if streak.incident and is_due:
                streak.warned_at, incident = streak.length, streak.incident
                logging.getLogger("funclip").warning("%s", replace(incident, length=streak.length))

    def _incident(self, kind: Kind, step: int, now: Reading) -> Incident:
        usual, layers, where = self.past.usual_norm(), list[str](), ""
        if now.grad_norm != 0:
            layers, where = self.past.culprits(now.names, now.norms, by_size=kind == "throttled")
        account = f"{_what(kind, now, usual)} {where}".strip()
        if kind == "nonfinite" and now.skipped and not now.keeps_buffers:
            account += f" {RUNNING_STATISTICS}"
        return Incident(step, kind, now.grad_norm, usual, layers, 1, self.run, self.prefix, account)


def _what(kind: Kind, now: Reading, usual: float) -> str:
    norm = f"the gradient norm was {now.grad_norm:.3g}"
    norm += "." if math.isnan(usual) else f", and is usually {usual:.3g}."
    if kind == "throttled":
        roomy = float(f"{2 * usual:.2g}")
        return (
            f"{norm} Clipping keeps cutting it, now to {now.step_scale:.2g} of that, which slows "
            f"this optimizer. Set max_norm={roomy:g}, or take the loss's mean in place of its sum."
        )
    if kind == "stalled" and now.grad_norm == 0 and not now.skipped:
        return "there is no gradient. Check that backward runs, and reaches these parameters."
    if kind == "stalled":
        return f"every step is skipped, so training has stopped. On the last, {norm}"
    if now.skipped:
        return f"{norm} The step was skipped."
    if kind == "nonfinite":
        return f"{norm} The step was not skipped, so the weights may be spoiled."
    if now.clip_scale < 1:
        return f"{norm} It was clipped to {now.grad_norm * now.clip_scale:.3g}."
    return f"{norm} It was not clipped." if now.clip_scale == 1 else norm
