"""From a run's rows to the detector's readings, and so to its incidents."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from funclip._incidents.detector import Detector
from funclip._incidents.incident import Incident
from funclip._incidents.reading import Reading
from funclip._incidents.trial import Trial
from funclip._run.run import Run
from funclip._run.steps import Steps, steps_in
from funclip._run.table import Cells

_AT_ONCE = 2**14  # rows that are Python's numbers at one time
Unwarned = defaultdict[tuple[int | None, str], int]  # by run and prefix, the first such row


def reading(metrics: Mapping[str, Any], stride: int = 1) -> Reading:
    """Of one row, which comes `stride` steps after the last."""
    # A trainer's log line stands for all the steps since the one before, and shows no scaler.
    is_plain_log = "clip_scale" not in metrics and bool(metrics.keys() & {"epoch", "learning_rate"})
    is_log_line = is_plain_log or "recent_skips" in metrics
    norm = metrics.get("grad_norm")
    scale = metrics.get("clip_scale", math.nan)
    skipped = metrics.get("skipped") == 1
    if "recent_skips" in metrics:
        skipped = metrics["recent_skips"] >= max(1, stride)
    if (peak := metrics.get("grad_norm_max", math.nan)) >= 0 and not peak <= (norm or 0):
        norm = peak
        scale = math.nan
    loss_scale = metrics.get("loss_scale", math.nan)
    has_scaler = metrics.get("has_scaler", is_log_line or loss_scale > 1)
    is_of_other_weights = metrics.get("on_earlier_weights") == 1
    return Reading(
        metrics["step"],
        None if is_of_other_weights else norm,
        None if is_of_other_weights else metrics.get("loss"),
        update_ratio=metrics.get("update_ratio"),
        learning_rate=metrics.get("learning_rate", math.nan),
        reward=metrics.get("reward", math.nan),
        clip_scale=scale,
        clip_threshold=metrics.get("clip_threshold", math.nan),
        step_scale=metrics.get("step_scale", 1),
        loss_scale=loss_scale,
        skipped=skipped,
        skipped_for_loss=metrics.get("skipped_loss") == 1,
        may_overflow=bool(has_scaler) and not loss_scale < 1,
        is_in_trial="on_earlier_weights" in metrics,
        trial=Trial.in_row(metrics),
    )


class Scan:
    """A detector for each run and clipper. Of a run that has incidents, only new rows are read."""

    def __init__(self, run: Run) -> None:
        self._known = run.incidents or []
        self._first_row = 0 if run.incidents is None else len(run)
        self._rows = self._first_row  # that have been read
        self._detectors: dict[tuple[int | None, str], Detector] = {}

    def read(self, run: Run, unwarned: Unwarned | None = None) -> list[Incident]:
        """All so far. It warns of the `unwarned` rows, if those are given, and moves them on."""
        if any(x.past.rl != run.is_rl() for x in self._detectors.values()):  # a reward has come
            self._rows = self._first_row
            self._detectors = {}
        leaves = run.leaves.read(self._rows)
        for steps in steps_in(run, start=self._rows):
            key = steps.run, steps.prefix
            if key not in self._detectors:
                self._detectors[key] = Detector(*key, run.is_rl(), kept=None)
            detector = self._detectors[key]
            for row, now in _readings(steps, leaves, detector.last_step):
                is_new = unwarned is not None and row >= unwarned[key]
                if unwarned is not None and is_new:
                    unwarned[key] = row + 1
                detector.read(now, is_new)
            self._rows = max(self._rows, int(steps.rows[-1]) + 1)
        found = [x for detector in self._detectors.values() for x in detector.incidents()]
        return sorted(self._known + found, key=lambda incident: incident.step)


def _readings(steps: Steps, leaves: Cells, last_step: int | None) -> Iterator[tuple[int, Reading]]:
    """Each with its row."""
    own = [i for i, name in enumerate(leaves.names) if name.startswith(steps.prefix)]
    own = own or list(range(len(leaves.names)))
    names = [leaves.names[i] for i in own]
    norms = np.where(leaves.recorded[own], leaves.values[own], 0)
    by_row = {row: x for row, x in zip(leaves.rows.tolist(), norms.T, strict=True) if x.any()}
    for start in range(0, len(steps.rows), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        columns = zip(*(x[part].tolist() for x in steps.columns.values()), strict=True)
        for row, values in zip(steps.rows[part].tolist(), columns, strict=True):
            metrics = {k: x for k, x in zip(steps.columns, values, strict=True) if x is not None}
            now = reading(metrics, stride=metrics["step"] - (last_step or 0))
            yield row, now._replace(names=names, norms=by_row[row].copy()) if row in by_row else now
            last_step = now.step
