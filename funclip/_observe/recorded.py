"""What the rows of a History mean: which are steps, of which clipper, and the readings of those."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from funclip._incidents.detector import Detector
from funclip._incidents.incident import Incident
from funclip._incidents.reading import Reading
from funclip._incidents.suspects import Suspect
from funclip._observe.table import Cells

_NEVER_NAN = "learning_rate", "skipped", "clip_rate", "recent_skips"
_OF_OTHER_ROWS = "eval_", "val_", "train_runtime"
_READ = (
    *("grad_norm", "grad_norm_max", "clip_threshold", "clip_scale", "step_scale", "update_ratio"),
    *("skipped", "skipped_loss", "recent_skips", "recent_clip_rate", "loss_scale"),
)


class Rows(NamedTuple):
    """Those of a History, from some row on."""

    steps: np.ndarray
    runs: np.ndarray | None
    metrics: Cells  # dense
    leaves: Cells


class Run(NamedTuple):
    """All that a report needs of a History."""

    rows: Rows
    incidents: list[Incident]
    suspects: list[Suspect]


class Steps(NamedTuple):
    """One clipper's, in one run. A column is masked where it wasn't recorded."""

    run: int | None
    prefix: str
    rows: np.ndarray
    columns: dict[str, np.ma.MaskedArray]

    def get(self, name: str) -> np.ndarray:
        """NaN where there is none."""
        if name not in self.columns:
            return np.full(len(self.rows), np.nan)
        return np.ma.filled(self.columns[name].astype(float), np.nan)

    def strides(self) -> np.ndarray:
        """How many steps each row stands for. A trainer's log line stands for several."""
        if "recent_skips" not in self.columns:
            return np.ones(len(self.rows))
        steps = self.get("step")
        gaps = np.diff(steps)
        return np.r_[min([steps[0], *gaps[:1]]), gaps].clip(1)

    def count_skips(self) -> np.ndarray:
        skips = self.get("recent_skips" if "recent_skips" in self.columns else "skipped")
        return np.nan_to_num(skips)

    def count_clips(self) -> np.ndarray:
        if "recent_clip_rate" in self.columns:
            return np.nan_to_num(self.get("recent_clip_rate")) * self.strides()
        return ((self.get("clip_scale") < 1) & (self.get("skipped") != 1)).astype(float)


def prefixes(keys: Sequence[str]) -> list[str]:
    """Of the clippers. A group's keys lie under those of its clipper."""
    found = [key.removesuffix("grad_norm") for key in keys if f"/{key}".endswith("/grad_norm")]
    return [x for x in found if not any(x != other and x.startswith(other) for other in found)]


def blanks(names: Sequence[str], values: np.ndarray) -> np.ndarray:
    """The NaNs that are only empty cells, as pandas gives them for a row of evaluation."""
    is_nan = np.isnan(values)
    if not is_nan.any():
        return is_nan
    lacks_a_count = is_nan[[name in _NEVER_NAN for name in names]].any(0)
    is_other_row = (~is_nan[[name.startswith(_OF_OTHER_ROWS) for name in names]]).any(0)
    has_no_loss = is_nan[[name == "loss" for name in names]].all(0)
    return is_nan & (lacks_a_count | (is_other_row & has_no_loss))


def micro_steps(names: Sequence[str], values: np.ndarray) -> np.ndarray:
    """The rows on which no clipper ran, as while gradients accumulate."""
    flags = [f"{prefix}stale" for prefix in prefixes(names)]
    if not flags or not set(flags) <= set(names):
        return np.zeros(values.shape[1], bool)
    return (values[[names.index(flag) for flag in flags]] == 1).all(0)


def steps_in(rows: Rows, only: str | None = None) -> list[Steps]:
    """Of each clipper, or of `only` one prefix. Without any norm, the rows that have a loss."""
    names, numbers, values, recorded = rows.metrics
    table = dict(zip(names, np.ma.masked_array(values, ~recorded), strict=True))
    found = []
    clippers = prefixes(names) or [""]
    for prefix in clippers if only is None else [only]:
        columns = {name: table[prefix + name] for name in _READ if prefix + name in table}
        for name in ("learning_rate", "epoch"):
            if (column := table.get(prefix + name, table.get(name))) is not None:
                columns[name] = column
        # One loss for several clippers would otherwise give each of them the same incident.
        keys = [f"{prefix}loss", "loss" if prefix == clippers[0] else "", f"{prefix}judged_loss"]
        loss = next((table[key] for key in keys if key and key in table), None)
        if (leading := columns.get("grad_norm", loss)) is None:
            continue
        is_step = ~np.ma.getmaskarray(leading)
        owner = next((x for x in clippers if prefix.startswith(x)), prefix)  # of a group
        if (stale := table.get(f"{owner}stale")) is not None:
            is_step &= stale.filled(0) == 0
        for run in [None] if rows.runs is None else np.unique(rows.runs).tolist():
            in_run = np.ones(len(numbers), bool) if run is None else rows.runs == run
            if not (in_run & is_step).any():
                continue
            of_run = {name: x[in_run & is_step] for name, x in columns.items()}
            of_run["step"] = np.ma.masked_array(rows.steps[in_run & is_step])
            if loss is not None:
                of_run["loss"] = _of_each_step(loss[in_run], rows.steps[in_run], is_step[in_run])
            found.append(Steps(run, prefix, numbers[in_run & is_step], of_run))
    return found


def _of_each_step(loss: np.ma.MaskedArray, steps: np.ndarray, is_step: np.ndarray) -> Any:
    """The mean over a step's micro-steps, or the loss that another row of that step has."""
    follows_a_step = np.r_[False, is_step[:-1]]
    # The user may give several steps one number.
    is_another = is_step & follows_a_step
    group = np.cumsum(np.r_[True, np.diff(steps) != 0] | is_another)
    counts = np.bincount(group, ~np.ma.getmaskarray(loss))[group[is_step]]
    sums = np.bincount(group, loss.filled(0))[group[is_step]]
    return np.ma.masked_array(sums / np.maximum(counts, 1), counts == 0)


def layers_of(leaves: Cells, prefix: str) -> Cells:
    """A clipper's own, with zeros where nothing was recorded."""
    own = [i for i, name in enumerate(leaves.names) if name.startswith(prefix)]
    own = own or list(range(len(leaves.names)))
    values = np.where(leaves.recorded[own], leaves.values[own], 0)
    return Cells([leaves.names[i] for i in own], leaves.rows, values, leaves.recorded[own])


def readings(steps: Steps, leaves: Cells, last_step: int | None) -> Iterator[tuple[int, Reading]]:
    """Each with its row."""
    names, rows, norms, _ = layers_of(leaves, steps.prefix)
    by_row = {row: x for row, x in zip(rows.tolist(), norms.T, strict=True) if x.any()}
    columns = zip(*(x.tolist() for x in steps.columns.values()), strict=True)
    for row, values in zip(steps.rows.tolist(), columns, strict=True):
        metrics = {k: x for k, x in zip(steps.columns, values, strict=True) if x is not None}
        now = _reading(metrics, stride=metrics["step"] - (last_step or 0))
        yield row, now._replace(names=names, norms=by_row[row].copy()) if row in by_row else now
        last_step = now.step


def _reading(metrics: dict[str, Any], stride: int) -> Reading:
    # A trainer's log line stands for all the steps since the one before, and shows no scaler.
    is_plain_log = "clip_scale" not in metrics and bool(metrics.keys() & {"epoch", "learning_rate"})
    is_log_line = is_plain_log or "recent_skips" in metrics
    norm, scale = metrics.get("grad_norm", math.nan), metrics.get("clip_scale", math.nan)
    skipped = metrics.get("skipped") == 1
    if "recent_skips" in metrics:
        skipped = metrics["recent_skips"] >= max(1, stride)
    if (peak := metrics.get("grad_norm_max", math.nan)) >= 0 and not peak <= norm:
        norm, scale = peak, math.nan
    return Reading(
        metrics["step"],
        norm,
        metrics.get("loss"),
        has_norm="grad_norm" in metrics,
        clip_scale=scale,
        skipped=skipped,
        skipped_for_loss=metrics.get("skipped_loss") == 1,
        may_overflow=is_log_line or metrics.get("loss_scale", 1) > 1,
        step_scale=metrics.get("step_scale", 1),
        update_ratio=metrics.get("update_ratio", math.nan),
        learning_rate=metrics.get("learning_rate", math.nan),
    )


class Scan:
    """A detector for each run and clipper, and how many rows they have read."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._detectors: dict[tuple[int | None, str], Detector] = {}

    def incidents(self) -> list[Incident]:
        return [x for detector in self._detectors.values() for x in detector.incidents()]

    def read(self, rows: Rows, warned: dict[tuple[int | None, str], int], warn: bool) -> None:
        """`warned` has the first row that is still to be warned of, and is kept up to date."""
        for steps in steps_in(rows):
            key = steps.run, steps.prefix
            if key not in self._detectors:
                self._detectors[key] = Detector(*key, kept=None)
            detector = self._detectors[key]
            for row, now in readings(steps, rows.leaves, detector.last_step):
                is_new = row >= warned.get(key, 0)
                warned[key] = row + 1 if is_new else warned[key]
                detector.read(now, warn and is_new)
                self.rows = max(self.rows, row + 1)
