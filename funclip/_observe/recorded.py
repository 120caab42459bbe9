"""From the rows of a History to the detector's readings."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

from funclip._observe.incidents import Detector, Incident, Reading
from funclip._observe.table import Contents


class Scan:
    """A detector for each run and clipper, and how far they have read."""

    def __init__(self) -> None:
        self.rows = self.records = 0
        self._detectors: dict[tuple[int | None, str], Detector] = {}

    def incidents(self) -> list[Incident]:
        incidents = [x for detector in self._detectors.values() for x in detector.incidents()]
        return sorted(incidents, key=lambda incident: incident.step)

    def read(
        self,
        steps: Sequence[Sequence[int]],
        runs: Sequence[Any],
        metrics: Contents,
        leaves: Contents,
        warn: bool,
    ) -> None:
        (keys, values, recorded), (names, norms, has_norms) = metrics, leaves
        rows = [(step, run) for some, run in zip(steps, runs, strict=True) for step in some]
        if rows and not _prefixes(keys):
            raise ValueError(f'The history has no "grad_norm", only {keys}. Record `metrics`.')
        for prefix in _prefixes(keys):
            own = [key.removeprefix(prefix) if key.startswith(prefix) else "" for key in keys]
            columns = [i for i, name in enumerate(names) if name.startswith(prefix)]
            columns = columns or list(range(len(names)))
            layers, by_row = [names[i] for i in columns], norms[columns].T.copy()
            by_row[~has_norms[columns].T] = 0
            for row, (step, run) in enumerate(rows):
                of_row = dict(compress(zip(own, values[:, row].tolist()), recorded[:, row]))  # noqa: B905
                if "grad_norm" not in of_row or of_row.get("stale"):
                    continue
                now = _reading(step, of_row)
                if by_row[row].any():
                    now = now._replace(names=layers, norms=by_row[row])
                if (run, prefix) not in self._detectors:
                    self._detectors[run, prefix] = Detector(run, prefix, kept=None)
                self._detectors[run, prefix].read(now, warn)
        self.rows, self.records = self.rows + len(rows), self.records + len(steps)


def _prefixes(keys: list[str]) -> list[str]:
    """Of the clippers. A group's keys lie under those of its clipper."""
    prefixes = [key.removesuffix("grad_norm") for key in keys if f"/{key}".endswith("/grad_norm")]
    return [
        x for x in prefixes if not any(x != other and x.startswith(other) for other in prefixes)
    ]


def _reading(step: int, metrics: dict[str, float]) -> Reading:
    now = Reading(
        step,
        metrics["grad_norm"],
        metrics.get("clip_scale", math.nan),
        skipped=metrics.get("skipped") == 1,
        is_scaled=metrics.get("loss_scale", 1) > 1,
        step_scale=metrics.get("step_scale", 1),
    )
    # A trainer's log line stands for all the steps since the one before.
    if (peak := metrics.get("grad_norm_max", 0)) > now.grad_norm:
        return now._replace(grad_norm=peak, clip_scale=math.nan, skipped=False)
    return now
