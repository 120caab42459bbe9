"""Brings what a History is given to its run, without waiting for a device."""

import copy
import logging
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from funclip._files import containers, logs
from funclip._files.record import Record
from funclip._incidents.incident import Incident
from funclip._recording.entries import Copy, Entry
from funclip._run.names import prefixes
from funclip._run.run import Run
from funclip._run.scan import Scan, Unwarned
from funclip._run.table import Cells

_IN_FLIGHT = 256  # calls whose values may stay on the device
_UNWRITTEN = 64  # steps, likewise, if there is a record


class Feed:
    _scan: Scan | None  # while it is not reading
    _new_scan: Scan  # to begin with
    _unwarned: Unwarned

    def __init__(self, run: Run, folder: Path | None = None) -> None:
        is_writer = folder is not None and jax.process_index() == 0
        self._record = Record(folder, self.settle) if folder and is_writer else None
        self._in_flight: deque[Entry] = deque()
        self._load = 0  # of those, towards _IN_FLIGHT
        self._take(run)

    def add(self, entry: Entry) -> None:
        self._check_runs(entry.runs is not None)
        self._in_flight.append(entry)
        self._load += self._weight(entry)
        if self._load > _IN_FLIGHT:
            self.settle(keep=max(_IN_FLIGHT // 2, self._weight(entry)))

    def add_frame(self, frame: Any) -> None:
        self._check_runs(False)
        new = logs.as_run(logs.gather(containers.frame_lines(frame)), given={})
        self.settle()
        if not len(new):
            return
        steps = new.steps.view + (0 if new.chosen["step"] else self._next_step - 1)
        self._append(steps, None, new.metrics.read(0, len(new)), new.leaves.read())
        self.run.chosen = new.chosen | self.run.chosen
        self.run.given_up += new.given_up
        self.run.source = ["In a DataFrame a NaN counts as a blank. To see those, load the file."]
        self._write()

    def settle(self, keep: int = 0) -> Run:
        """Bring entries to the host. Only there does it show which of their rows were steps."""
        if not self._in_flight:
            return self.run
        while self._in_flight and self._load > keep:
            entry = self._in_flight[0]
            count = entry.count_of_steps * (entry.runs or 1)
            metrics = _on_host(entry.metrics, count)
            leaves = _on_host(entry.leaves, count)
            self._in_flight.popleft()  # after the wait, which Ctrl-C may interrupt
            self._load -= self._weight(entry)
            if count:
                self._append(self._steps_of(entry, metrics), entry.runs, metrics, leaves)
        self._write()
        return self.run

    def incidents(self, warn: bool = False) -> list[Incident]:
        run = self.settle()
        # A scan that Ctrl-C stops halfway through a step is not kept.
        scan = self._scan or copy.deepcopy(self._new_scan)
        self._scan = None
        incidents = scan.read(run, self._unwarned if warn else None)
        self._scan = scan
        self._warn_from(len(run))
        return incidents

    def to_store(self) -> Run:
        """With its incidents only if the rows alone wouldn't give them."""
        run = self.settle()
        return run if run.incidents is None else replace(run, incidents=self.incidents())

    def _take(self, run: Run) -> None:
        self.run = run
        self._scan = None
        self._new_scan = Scan(run)
        self._warn_from(len(run))
        self._next_step = 1
        self._latest: dict[str, int] = {}  # by its prefix, the last step of each clipper
        if len(run):
            self._note_latest(run.metrics.read(len(run) - min(len(run), _IN_FLIGHT)))

    def _warn_from(self, row: int) -> None:
        self._unwarned = Unwarned(lambda: row)

    def _check_runs(self, has_runs: bool) -> None:
        had_runs = self._in_flight[-1].runs if self._in_flight else len(self.run.runs.view)
        if (self._in_flight or len(self.run)) and has_runs != bool(had_runs):
            raise ValueError("Pass run_axis always or never.")

    def _weight(self, entry: Entry) -> int:
        return (
            1 if self._record is None else max(1, entry.count_of_steps) * _IN_FLIGHT // _UNWRITTEN
        )

    def _steps_of(self, entry: Entry, metrics: Cells) -> np.ndarray:
        if entry.steps is not None:
            return entry.steps
        is_micro = _micro_steps(metrics)[: entry.count_of_steps]
        first = self._next_step if entry.first_step is None else entry.first_step
        return first + np.r_[0, np.cumsum(~is_micro[:-1])]

    def _append(self, steps: np.ndarray, runs: int | None, metrics: Cells, leaves: Cells) -> None:
        first = int(steps[0])
        if self._record is not None and not len(self.run) and not self.run.given_up:
            self._resume(self._record.own_earlier_run(), first, has_runs=runs is not None)
        elif any(first < self._latest.get(x, first) for x in prefixes(metrics.names)):
            self._go_back_to(first)
        indices = None if runs is None else np.arange(runs).repeat(len(steps))
        rows = self.run.append(np.tile(steps, runs or 1), indices)
        self.run.metrics.add_cells(metrics := metrics._replace(rows=rows))
        self.run.leaves.add_cells(leaves._replace(rows=rows[leaves.rows]))
        self._note_latest(metrics)

    def _note_latest(self, metrics: Cells) -> None:
        """A row of evaluation may have any number, and doesn't set the next step back."""
        steps = self.run.steps.view[metrics.rows]
        is_amid_a_step = _micro_steps(metrics)[-1:].any()
        self._next_step = max(self._next_step, int(steps.max(initial=0)) + (not is_amid_a_step))
        for prefix in prefixes(metrics.names):
            has_norm = metrics.recorded[metrics.names.index(f"{prefix}grad_norm")]
            if has_norm.any():
                self._latest[prefix] = int(steps[has_norm][-1])

    def _resume(self, earlier: Run | None, step: int, has_runs: bool) -> None:
        is_alike = earlier and bool(len(earlier.runs.view)) == has_runs
        if earlier and is_alike and earlier.steps.view[0] < step:
            self._take(replace(earlier, incidents=None, rl=self.run.rl))
            if earlier.steps.view.max() >= step:
                self._go_back_to(step)

    def _go_back_to(self, step: int) -> None:
        self._write()
        incidents = (self._scan or self._new_scan).read(self.run)
        logging.getLogger("funclip").warning(
            "funclip: the History went back from step %d to %d. The rows between are set aside.",
            self.run.steps.view.max(),
            step,
        )
        known = None if self.run.incidents is None else incidents
        first_new_row = self._unwarned[None, ""]
        self._take(replace(self.run, incidents=known).cut(step, incidents))
        self._warn_from(min(first_new_row, len(self.run)))

    def _write(self) -> None:
        if self._record is not None and len(self.run):
            self._record.write(self.run)


def _on_host(copies: list[Copy], count: int) -> Cells:
    names = [name for x in copies for name in x.names]
    values = np.concatenate([np.zeros((0, count), "f"), *(x.on_host() for x in copies)])
    return Cells(names, np.arange(count), values, np.ones(values.shape, bool))


def _micro_steps(metrics: Cells) -> np.ndarray:
    """The rows on which no clipper ran, as while gradients accumulate."""
    flags = [f"{prefix}stale" for prefix in prefixes(metrics.names)]
    if not flags or not set(flags) <= set(metrics.names):
        return np.zeros(len(metrics.rows), bool)
    return (metrics.values[[metrics.names.index(flag) for flag in flags]] == 1).all(0)
