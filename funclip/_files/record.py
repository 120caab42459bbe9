"""A record: a folder that follows a live run. docs/checkpoints.md gives the format."""

import logging
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from funclip._files import findings, rows
from funclip._files.replacing import replacing
from funclip._run.run import Run
from funclip._run.table import Cells

IN_A_TRAINERS_FOLDER = "funclip-record"  # a folder "funclip" could hide the package
STEPS, LAYERS, FINDINGS = "steps.rows", "layers.rows", "findings.json"
_RUN = "\0run"  # the column for a `vmap`'s runs, which no metric is called

# Who has each folder in this process. A notebook may still hold the optimizer of an earlier run.
_holders: "weakref.WeakValueDictionary[Path, Record]" = weakref.WeakValueDictionary()


class Record:
    """Keeps a folder up to date with a run. Nothing that happens to the disk makes it raise.

    Args:
        flush: a method of the owner, which has all that it holds written. It is called before
            another run in this process takes the folder.
        group: the same for the records of several optimizers that train together.
    """

    def __init__(self, folder: Path, flush: Callable[[], object], group: str = "") -> None:
        self.folder = self._home = folder.resolve()
        self._owners_flush = weakref.WeakMethod(flush)
        self._group = group
        self._lock: FileLock | None = None
        self._run: Run | None = None  # that the folder has
        self._is_displaced = self._has_warned = False

    def write(self, run: Run) -> None:
        """If this fails, the next call makes up for it."""
        try:
            self._claim()
            if run is not self._run:
                self._begin(run)
            self._append(run)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _warn("the record can't be written to %r (%s). Training goes on.", self, error)

    def earlier_run(self) -> Run | None:
        """What the folder has, with all that another run in this process has still to write."""
        if (holder := _holders.get(self.folder)) is not None:
            holder._flush()
        return read_if_sound(self.folder)

    def own_earlier_run(self) -> Run | None:
        """The same, unless that is the record of another job, which is still running."""
        with suppress(OSError):
            self._claim()
            return read_if_sound(self.folder)
        return None

    def _flush(self) -> None:
        if (flush := self._owners_flush()) is not None:
            flush()

    def _claim(self) -> None:
        """Take the folder over from an earlier run, or if another job has it, take one within."""
        if self._lock is not None:
            return
        if not self._is_displaced and (holder := _holders.get(self._home)) is not None:
            holder._flush()
            self._lock = holder._lock
            holder._lock = holder._run = None
            holder._is_displaced = True
        for n in count(2 if self._is_displaced else 1):
            if self._lock is not None:
                break
            self.folder = self._home if n == 1 else self._home / f"job-{n}"
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / ".lock", blocking=False, thread_local=False)
            with suppress(Timeout):
                self._lock = lock.acquire().lock
        _holders[self.folder] = self
        if self.folder != self._home:
            _warn("this run's record is in %r, since %s.", self, "another has the folder above")

    def _begin(self, run: Run) -> None:
        """Any record that the folder has is set aside, unless `run` holds all of it."""
        files = [path for x in (STEPS, LAYERS, FINDINGS) if (path := self.folder / x).exists()]
        if files and not _is_start_of(read_if_sound(self.folder), run):
            earlier = next(x for n in count(1) if not (x := self.folder / f"earlier-{n}").exists())
            earlier.mkdir()
            for file in files:
                file.rename(earlier / file.name)
            for given_up in run.given_up:
                given_up.folder = given_up.folder or earlier.name
        self._run = run
        self._steps = rows.RowsFile(self.folder / STEPS)
        self._layers = rows.RowsFile(self.folder / LAYERS)
        self._next_row = self._next_layers_row = 0
        self._findings: object = None  # as they were written

    def _append(self, run: Run) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        has_runs = len(run.runs.view) > 0
        names = [*run.metrics.names, *[_RUN] * has_runs]
        start = 0 if self._steps.must_rewrite(names) else self._next_row
        _, _, values, recorded = run.metrics.read(start, len(run))
        if has_runs:
            values = np.vstack([values, run.runs.view[start:]])
            recorded = np.vstack([recorded, np.ones(len(run) - start, bool)])
        self._steps.write(Cells(names, run.steps.view[start:], values, recorded))
        self._next_row = len(run)

        if (found := (run.incidents, run.suspects, run.rl)) != self._findings:
            with replacing(self.folder / FINDINGS) as file:
                file.write(findings.as_json(run, group=self._group).encode())
            self._findings = found

        start = 0 if self._layers.must_rewrite(list(run.leaves.names)) else self._next_layers_row
        layers = run.leaves.read(start)
        self._layers.write(layers)
        self._next_layers_row = int(layers.rows.max(initial=start - 1)) + 1


def as_folder(record: object) -> Path | None:
    if record is None or record is False:
        return None
    if not isinstance(record, str | os.PathLike):
        raise TypeError(f"record must be the path of a folder, got {record!r}.")
    if "://" in os.fspath(record) or Path(record).is_file():
        raise ValueError(f"record must be a folder that this machine has mounted, got {record!r}.")
    return Path(record).expanduser()


def read(folder: Path) -> Run:
    """A job may have been killed before it wrote anything but the steps."""
    run = Run()
    number, metrics = rows.read(folder / STEPS)
    metrics = _from_format_1(metrics, folder) if number == 1 else metrics
    runs = None
    if metrics.names[-1:] == [_RUN]:
        runs = metrics.values[-1].astype(int)
        metrics = Cells(metrics.names[:-1], metrics.rows, *(x[:-1] for x in metrics[2:]))
    run.metrics.add_cells(metrics._replace(rows=run.append(metrics.rows, runs)))
    if (folder / LAYERS).exists():
        number, layers = rows.read(folder / LAYERS)
        if number == 1:  # which goes by steps, and not by rows
            layers = _last_of_each(layers, among=run.steps.view)
            layers = layers._replace(rows=run.steps.view.searchsorted(layers.rows))
        run.leaves.add_cells(_last_of_each(layers, among=np.arange(len(run))))
    if not (path := folder / FINDINGS).exists():
        return run
    try:
        return findings.with_findings(run, path.read_bytes())
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{str(path)!r} is damaged: {error}") from error


def read_if_sound(folder: Path) -> Run | None:
    with suppress(OSError, ValueError):
        return read(folder)
    return None


def _from_format_1(cells: Cells, folder: Path) -> Cells:
    """Its last column says whether there was a loss, and a NaN is a blank in some others."""
    has_loss = cells.values[-1:]
    if cells.names[-1:] != ["has_loss"] or not np.isin(has_loss, (0, 1)).all():
        raise ValueError(f"{str(folder / STEPS)!r} is damaged: its columns are not ours.")
    names = cells.names[:-1]
    values = cells.values[:-1]
    recorded = ~np.isnan(values) | np.isin(names, ["grad_norm"])[:, None]
    recorded[names.index("loss")] = has_loss[0] == 1
    return _last_of_each(Cells(names, cells.rows, values, recorded), among=cells.rows)


def _last_of_each(cells: Cells, among: np.ndarray) -> Cells:
    """One row for each number that is `among` these."""
    numbers, from_the_end = np.unique(cells.rows[::-1], return_index=True)
    last = (len(cells.rows) - 1 - from_the_end)[np.isin(numbers, among)]
    return Cells(cells.names, cells.rows[last], cells.values[:, last], cells.recorded[:, last])


def _is_start_of(old: Run | None, run: Run) -> bool:
    if old is None or not np.array_equal(old.steps.view, run.steps.view[: len(old)]):
        return False
    with np.errstate(over="ignore"):
        pairs = ((old.column(x), run.column(x)[: len(old)].astype("f")) for x in old.metrics.names)
        return all(np.array_equal(a.data, b.data, equal_nan=True) for a, b in pairs)


def _warn(message: str, record: Record, cause: object) -> None:
    logging.getLogger("funclip").warning(f"funclip: {message}", str(record.folder), cause)
