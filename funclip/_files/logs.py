"""From the lines of any tool's log to a run."""

import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from funclip._files.containers import Line
from funclip._run.names import matches, prefixes
from funclip._run.run import Run
from funclip._run.scan import Scan
from funclip._run.steps import READ

_BLANKS = "", "null", "none", "na", "n/a"
_MOST_RESUMES = 1000


class Column(NamedTuple):
    lines: np.ndarray
    values: np.ndarray
    first_text: tuple[int, Any] | None  # that is no number, with its line


Log = dict[str, Column]


def gather(lines: Iterable[Line]) -> Log:
    """The columns that have any number."""
    found = defaultdict[str, tuple[array, array]](lambda: (array("q"), array("d")))
    texts: dict[str, tuple[int, Any]] = {}
    for line, cells in lines:
        for name, cell in cells:
            if cell is None or cell == "":
                continue
            try:
                value = float(cell)
            except (TypeError, ValueError, OverflowError):
                if not (progress := re.fullmatch(r"(\d+)/\d+", str(cell))):  # step 10 of 438
                    if name not in texts and str(cell).strip().lower() not in _BLANKS:
                        texts[name] = line, cell
                    continue
                value = float(progress[1])
            numbers, values = found[name]
            numbers.append(line)
            values.append(value)
    found.pop("", None)  # the index that pandas writes
    return {k: Column(np.asarray(n), np.asarray(x), texts.get(k)) for k, (n, x) in found.items()}


def by_run(log: Log) -> dict[str, Log]:
    """W&B exports each run's columns as "run - name", beside their least and greatest."""
    runs = defaultdict[str, Log](dict)
    for name, column in log.items():
        run, _, own = name.rpartition(" - ")
        if not own.upper().endswith(("__MIN", "__MAX")):
            runs[run][own] = column
    shared = runs.pop("", {})
    is_export = bool(runs) and len(shared) <= 1
    return {run: shared | own for run, own in runs.items()} if is_export else {"": log}


def choose(names: Collection[str], given: Mapping[str, str]) -> dict[str, str]:
    """The column for each meaning that has one."""
    chosen = {}
    for meaning in ("step", "loss", "grad_norm", "learning_rate", "epoch"):
        found = [given[meaning]] if meaning in given else matches(meaning, names)
        if found and found[0] not in names:
            raise ValueError(f"There is no column of numbers {found[0]!r}, only {list(names)}.")
        if len(found) > 1 and meaning == "grad_norm" and len(prefixes(names)) == len(found):
            continue  # several clippers, and each is watched
        if len(found) > 1 and meaning in ("step", "loss", "grad_norm"):
            raise ValueError(
                f"Any of {found} could be the {meaning}. Choose one with "
                f"--{meaning.replace('_', '-')}, or {meaning}= in Python."
            )
        if found:
            chosen[meaning] = found[0]
    # Our own callback's metrics, to which a logger has added "train/" or the like.
    prefix = chosen.get("grad_norm", "").removesuffix("grad_norm")
    return {name: prefix + name for name in READ if prefix + name in names} | chosen


def as_run(log: Log, given: Mapping[str, str]) -> Run:
    chosen = choose(log, given)
    for name in (chosen[x] for x in ("step", "loss", "grad_norm") if x in chosen):
        if text := log[name].first_text:
            raise ValueError(f"Row {text[0]} has {text[1]!r} as its {name!r}, which is no number.")
    watched = [chosen[x] for x in ("loss", "grad_norm") if x in chosen]
    lines = np.unique(np.concatenate([np.zeros(0, int), *(x.lines for x in log.values())]))
    leading = log[watched[0]].lines if watched else lines  # those of the training steps
    lines, steps = _steps(log, chosen, lines, leading)

    # After a resume the steps go back.
    is_leading = np.isin(lines, leading)
    starts = np.flatnonzero(is_leading)[1:][np.diff(steps[is_leading]) < 0]
    if len(starts) > _MOST_RESUMES or len(starts) > max(2, len(leading) // 2):
        raise ValueError(
            f"{chosen['step']!r} goes back {len(starts):,} times. Sort the rows, or choose another "
            "column with --step, or step= in Python."
        )
    is_kept = np.ones(len(lines), bool)
    given_up = []
    metrics = {name: x for name, x in log.items() if name != chosen.get("step")}
    for start in starts:
        is_lost = is_kept[:start] & (steps[:start] >= steps[start])
        until_then = _merged(metrics, lines[:start][is_lost], steps[:start][is_lost], chosen)
        given_up.append(
            replace(until_then, incidents=Scan(until_then).read(until_then)).as_given_up()
        )
        is_kept[:start] &= ~is_lost
    return replace(_merged(metrics, lines[is_kept], steps[is_kept], chosen), given_up=given_up)


def _steps(
    log: Log, chosen: dict[str, str], lines: np.ndarray, leading: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lines that have a step, and those steps. It notes in `chosen` what they came from."""
    epochs = log.get(chosen.get("epoch", ""))
    if "step" not in chosen:
        if epochs is None or not _has_a_line_for_each(epochs, leading):
            chosen["step"] = ""
            return lines, leading.searchsorted(lines, "right")
        chosen["step"] = chosen.pop("epoch")
    lines, steps, _ = log[chosen["step"]]
    is_whole = (steps == np.round(steps)) & (abs(steps) < 2**53)
    if bad := [*np.setdiff1d(leading, lines)[:1], *lines[~is_whole][:1]]:
        raise ValueError(f"Row {bad[0]} has no whole number as its {chosen['step']!r}.")
    if epochs is not None and np.array_equal(epochs.lines, lines):  # steps may count within those
        restarts = (np.diff(steps) < 0) & (np.diff(epochs.values) >= 1)
        restarts &= steps[1:] <= steps[0]
        passed = np.where(restarts, steps[:-1] + (steps[0] == 0), 0)
        steps = steps + np.r_[0, np.cumsum(passed)]
    return lines, steps.astype(np.int64)


def _has_a_line_for_each(epochs: Column, leading: np.ndarray) -> bool:
    """Mostly: after a resume they go back, or one comes twice."""
    values = epochs.values[np.isin(epochs.lines, leading)]
    are_whole = len(values) == len(leading) and bool((values == np.round(values)).all())
    return are_whole and 2 * int(np.count_nonzero(np.diff(values) > 0)) >= len(values)


def _merged(log: Log, lines: np.ndarray, steps: np.ndarray, chosen: dict[str, str]) -> Run:
    """One row for each step. Several lines of one step, as of several ranks, give their mean."""
    numbers, row_of_line = np.unique(steps, return_inverse=True)
    run = Run(chosen=chosen)
    run.append(numbers)
    for name, column in log.items():
        is_kept = np.isin(column.lines, lines)
        own_rows = row_of_line[lines.searchsorted(column.lines[is_kept])]
        rows, places, counts = np.unique(own_rows, return_inverse=True, return_counts=True)
        run.metrics.add([name], rows, (np.bincount(places, column.values[is_kept]) / counts)[None])
    return run
