"""Which rows of a run are steps, and of which clipper."""

from typing import Any, NamedTuple

import numpy as np

from funclip._incidents.trial import COLUMNS as TRIAL
from funclip._run.names import prefixes
from funclip._run.run import Run

READ = (
    *("grad_norm", "grad_norm_max", "clip_threshold", "clip_scale", "step_scale", "update_ratio"),
    *("skipped", "skipped_loss", "recent_skips", "recent_clip_rate", "loss_scale", "has_scaler"),
    *("rate_factor", "on_earlier_weights", *TRIAL),
)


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


def steps_in(whole: Run, only: str | None = None, start: int = 0) -> list[Steps]:
    """Of each clipper, or of `only` one prefix. Without any norm, the rows that have a loss."""
    names = whole.names()
    numbers = whole.steps.view[start:]
    runs = whole.runs.view[start:]

    def first_of(*keys: str) -> np.ma.MaskedArray | None:
        return next((whole.column(names[key], start) for key in keys if key in names), None)

    found = []
    clippers = prefixes(names) or [""]
    for prefix in clippers if only is None else [only]:
        optional = {name: first_of(prefix + name) for name in READ}
        optional |= {name: first_of(prefix + name, name) for name in ("learning_rate", "epoch")}
        optional["reward"] = first_of(*filter(None, [whole.reward()]))
        columns = {name: x for name, x in optional.items() if x is not None}
        # One loss for several clippers would otherwise give each of them the same incident.
        shared = ["loss"] if prefix == clippers[0] else []
        loss = first_of(f"{prefix}loss", *shared, f"{prefix}judged_loss")
        if (leading := columns.get("grad_norm", loss)) is None:
            continue
        is_step = ~np.ma.getmaskarray(leading)
        if loss is not None and "step" in whole.chosen and len(clippers) == 1:
            is_step |= ~np.ma.getmaskarray(loss)  # a log may have its norm less often
        owner = next((x for x in clippers if prefix.startswith(x)), prefix)  # of a group
        if (stale := first_of(f"{owner}stale")) is not None:
            is_step &= stale.filled(0) == 0
        for run in np.unique(runs).tolist() or [None]:
            in_run = np.ones(len(numbers), bool) if run is None else runs == run
            if not (rows := np.flatnonzero(in_run & is_step)).size:
                continue
            of_run = {name: x[rows] for name, x in columns.items()}
            of_run["step"] = np.ma.masked_array(numbers[rows])
            if loss is not None:
                of_run["loss"] = _of_each_step(loss[in_run], numbers[in_run], is_step[in_run])
            found.append(Steps(run, prefix, start + rows, of_run))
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
