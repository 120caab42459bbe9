"""A run's metrics, step by step."""

import logging
import os
from array import array
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, overload

import numpy as np

from funclip._base.checks import check_size
from funclip._incidents.incident import Incident
from funclip._incidents.suspects import Suspect
from funclip._observe import history_file, loading, report
from funclip._observe.entries import Copy, Entry, as_entry
from funclip._observe.history_file import Saved
from funclip._observe.recorded import Rows, Run, Scan, blanks, micro_steps, prefixes, steps_in
from funclip._observe.table import Block, Cells, Table

_Block, _Table = Block, Table  # as stored Histories name them
_IN_FLIGHT = 256  # calls of `record` whose values may stay on the device


class History:
    """A table of a run's `metrics` and `leaf_norms`, from JAX or torch. A notebook shows the run.

    `history["loss"]` is a column, and `history[-1]` a row. A slice or a mask of the rows is a
    History too, and `pandas.DataFrame(history)` has them all.

    Notes:
        - `record` takes `funclip.metrics`, a torch wrapper's `metrics()`, or a row of a Trainer's
          `log_history`. It leaves the values of at most 256 calls on the device.
        - A torch run's record has each step's loss, norm, limit, factor and learning rate, in 36
          bytes. At 4 million steps the older half goes. It has the layers' norms of at most 4,096
          steps: a thousand spread over the run, and those around the last 150 incidents.

    Examples:
        >>> history = funclip.History()
        >>> history.record({"grad_norm": torch.tensor(5.0)})
        >>> history.record({"grad_norm": jnp.array([3.0, 4.0])})  # two steps, as from lax.scan
        >>> history.columns()
        {'step': array([1, 2, 3]), 'grad_norm': array([5., 3., 4.], dtype=float32)}
    """

    def __init__(self) -> None:
        self._in_flight: deque[Entry] = deque()
        self._steps, self._runs = array("q"), array("q")  # the second is empty for a single run
        self._metrics, self._leaves = Table(), Table()
        self._next_step = 1
        self._latest: dict[str, int] = {}  # by its prefix, the last step of each clipper
        # Incidents that came with the first rows, from whoever saw more than those hold.
        self._known: list[Incident] = []
        self._known_rows = 0
        self._suspects: list[Suspect] = []
        self._scan: Scan | None = None
        self._warned: dict[tuple[int | None, str], int] = {}

    def record(
        self,
        metrics: Mapping[str, Any],
        leaf_norms: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        run_axis: int | None = None,
    ) -> None:
        """Add one step of scalars, or several steps as vectors of one length. This doesn't wait.

        Args:
            metrics: with the "loss", and any other numbers. Nulls, text and lists are passed over.
            leaf_norms: each layer's norm.
            step: the number of the first of these steps; a key "step" numbers each. By default
                they follow the last, and the micro-steps of one step share its number. If it goes
                back, as after a rollback, the rows from that step on give way.
            run_axis: under `vmap` over seeds, the axis that counts the runs. All the others count
                steps, as nested loops do. There is then a column "run", and `run` picks one.
        """
        if not isinstance(metrics, Mapping) or not metrics.keys() - {"step"}:
            raise ValueError('metrics must be a dict, with values besides "step".')
        entry, has_runs = as_entry(metrics, leaf_norms or {}, step, run_axis), run_axis is not None
        had_runs = self._in_flight[-1].runs is not None if self._in_flight else bool(self._runs)
        is_empty = not (self._in_flight or self._steps)
        if (has_runs != had_runs and not is_empty) or (has_runs and "run" in metrics):
            raise ValueError('Pass run_axis always or never, and with it no key "run".')
        self._in_flight.append(entry)
        if len(self._in_flight) > _IN_FLIGHT:
            self._settle(keep=_IN_FLIGHT // 2)

    def incidents(self, *, warn: bool = False) -> list[Incident]:
        """What has hurt the run so far, or any of the runs, oldest first.

        This waits for the device. Layers are named if `leaf_norms` were recorded.

        Args:
            warn: also log what has happened since the last call, as the torch wrapper does.

        Examples:
            >>> history = funclip.History()
            >>> history.record({"grad_norm": jnp.ones(20).at[19].set(400)})
            >>> print(*history.incidents())
            funclip: spike at step 20: the gradient norm was 400, and is usually 1.
        """
        if len(self) and not self._has_steps():
            names = self._metrics.names()
            raise ValueError(f'The history has no "grad_norm", only {names}. Record `metrics`.')
        # A scan that Ctrl-C stops halfway through a step is not kept.
        scan, self._scan = self._scan or Scan(self._known_rows), None
        scan.read(self._rows(scan.rows), self._warned, warn)
        self._scan = scan
        return sorted(self._known + scan.incidents(), key=lambda incident: incident.step)

    def suspects(self, top: int = 20) -> list[Suspect]:
        """The worst examples of a torch run that had `track_examples`, worst first."""
        check_size("top", top, 1)
        self._settle()
        return self._suspects[:top]

    def columns(self, missing: float = np.nan) -> dict[str, np.ndarray]:
        """The steps and each metric. `missing` fills the gaps."""
        steps, runs, metrics, _ = self._rows(with_leaves=False)
        index = {"step": steps} if runs is None else {"step": steps, "run": runs}
        return index | _filled(metrics, missing)

    def leaf_columns(self) -> dict[str, np.ndarray]:
        """Each leaf's norm at each step, and zero where none was recorded."""
        count = len(self)
        return _filled(self._leaves.read().dense(count), missing=0)

    def run(self, index: int) -> "History":
        """The history of one of the runs that were recorded with `run_axis`."""
        saved = self._saved()
        if index not in self._runs:
            raise ValueError(f"There is no run {index!r}, only {sorted(set(self._runs))}.")
        return self._of(
            saved.among(np.array(self._runs) == index)._replace(runs=None, incidents=None)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy `.npz` file, under this very name. A failure leaves an old file whole."""
        history_file.write(path, self._saved())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "History":
        """Read what `save` wrote, a folder with a torch run's record, or a `trainer_state.json`.

        A trainer's own folder will do for either of the last two. A damaged file is a `ValueError`.
        """
        found = loading.read(path)
        if isinstance(found, Saved):
            return cls._of(found)
        self = cls()
        for number, row in enumerate(found, 1):
            try:
                self.record(row)
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(f"Row {number} of {os.fspath(path)!r}: {error}") from error
        return self

    def __len__(self) -> int:
        self._settle()
        return len(self._steps)

    @overload
    def __getitem__(self, key: str) -> np.ndarray: ...
    @overload
    def __getitem__(self, key: int) -> dict[str, float]: ...
    @overload
    def __getitem__(self, key: slice | np.ndarray) -> "History": ...
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self:
                raise KeyError(f"There is no column {key!r}, only {list(self.columns())}.")
            return self.columns()[key]
        if isinstance(key, int | np.integer):
            return next(self._dicts(start=range(len(self))[key]))
        is_mask = not isinstance(key, slice) and np.asarray(key).dtype == bool
        if not is_mask and not (isinstance(key, slice) and (key.step or 1) > 0):
            raise TypeError("Index a History by a name, a position, a forward slice or a mask.")
        is_kept = np.zeros(len(self), bool)
        is_kept[np.asarray(key) if is_mask else key] = True
        incidents = self.incidents() if self._has_steps() else None
        return self._of(self._saved()._replace(incidents=incidents).among(is_kept))

    def __contains__(self, name: object) -> bool:
        self._settle()
        return name in ("step", *["run"] * bool(self._runs), *self._metrics.names())

    def __iter__(self) -> Iterator[dict[str, float]]:
        return self._dicts(start=0)

    def __repr__(self) -> str:
        self._settle()
        return f"<History of {len(self):,} rows: {', '.join(map(repr, self._metrics.names()))}>"

    def _repr_html_(self) -> str | None:
        run = self._run()
        return report.as_html({"": run}) if steps_in(run.rows) else None

    def __getstate__(self) -> dict[str, Any]:
        return history_file.as_arrays(self._saved())

    def __setstate__(self, state: dict[str, Any]) -> None:
        History.__init__(self)
        read = history_file.from_arrays if "format" in state else history_file.from_attributes
        self._fill(read(state))

    @classmethod
    def _of(cls, saved: Saved) -> "History":
        self = cls()
        self._fill(saved)
        return self

    def _has_steps(self) -> bool:
        return "loss" in self or bool(prefixes(self._metrics.names()))

    def _run(self) -> Run:
        """For the plots and the report."""
        return Run(self._rows(), self.incidents() if self._has_steps() else [], self.suspects())

    def _rows(self, start: int = 0, with_leaves: bool = True) -> Rows:
        count = len(self) - start
        runs = np.array(self._runs[start:], int) if self._runs else None
        leaves = self._leaves.read(start if with_leaves else len(self))
        metrics = self._metrics.read(start).dense(count, start)
        return Rows(np.array(self._steps[start:], int), runs, metrics, leaves)

    def _dicts(self, start: int) -> Iterator[dict[str, float]]:
        steps, runs, metrics, _ = self._rows(start, with_leaves=False)
        for row, step in enumerate(steps.tolist()):
            index = {"step": step} if runs is None else {"step": step, "run": int(runs[row])}
            yield index | dict(zip(metrics.names, metrics.values[:, row].tolist(), strict=True))

    def _saved(self) -> Saved:
        self._settle()
        return Saved(*self._rows(), self.incidents() if self._known_rows else None, self._suspects)

    def _fill(self, saved: Saved) -> None:
        """In place of the rows that it has."""
        self._steps = array("q", saved.steps.tolist())
        self._runs = array("q", [] if saved.runs is None else saved.runs.tolist())
        self._metrics, self._leaves, self._scan, self._latest = Table(), Table(), None, {}
        self._metrics.add(saved.metrics)
        self._leaves.add(saved.leaves)
        self._known, self._suspects = saved.incidents or [], list(saved.suspects)
        self._known_rows = 0 if saved.incidents is None else len(self._steps)
        self._warned = {key: min(row, len(self._steps)) for key, row in self._warned.items()}
        self._next_step = 1
        self._note_latest(saved.metrics, saved.steps)

    def _settle(self, keep: int = 0) -> None:
        """Bring entries to the host. Only there does it show which of their rows were steps."""
        while len(self._in_flight) > keep:
            entry = self._in_flight[0]
            count = entry.count_of_steps * (entry.runs or 1)
            metrics, leaves = _on_host(entry.metrics, count), _on_host(entry.leaves, count)
            metrics = metrics._replace(recorded=~blanks(metrics.names, metrics.values))
            self._in_flight.popleft()  # after the wait, which Ctrl-C may interrupt
            if count:
                self._append(entry, metrics, leaves)

    def _append(self, entry: Entry, metrics: Cells, leaves: Cells) -> None:
        steps = entry.steps
        if steps is None:
            is_micro = micro_steps(metrics.names, metrics.values)[: entry.count_of_steps]
            first = self._next_step if entry.first_step is None else entry.first_step
            steps = (first + np.r_[0, np.cumsum(~is_micro[:-1])]).tolist()
        if any(steps[0] < self._latest.get(prefix, steps[0]) for prefix in _clippers(metrics)):
            self._go_back_to(steps[0])
        start, of_all_runs = len(self._steps), steps * (entry.runs or 1)
        self._metrics.add(metrics._replace(rows=metrics.rows + start))
        self._leaves.add(leaves._replace(rows=leaves.rows + start))
        self._steps.extend(of_all_runs)
        self._runs.extend(np.repeat(range(entry.runs or 0), len(steps)).tolist())
        self._note_latest(metrics, np.array(of_all_runs))

    def _note_latest(self, metrics: Cells, steps: np.ndarray) -> None:
        if not len(steps):
            return
        is_amid_a_step = micro_steps(metrics.names, metrics.values[:, -1:]).any()
        self._next_step = int(steps[-1]) + (not is_amid_a_step)
        for prefix in _clippers(metrics):
            has_norm = metrics.recorded[metrics.names.index(f"{prefix}grad_norm")]
            self._latest[prefix] = int(steps[metrics.rows[has_norm][-1]])

    def _go_back_to(self, step: int) -> None:
        later, self._in_flight = self._in_flight, deque()
        logging.getLogger("funclip").warning(
            "funclip: the History went back from step %d to %d, and the rows between gave way.",
            self._steps[-1],
            step,
        )
        saved = self._saved()
        self._fill(saved.among(saved.steps < step))
        self._in_flight = later


def _on_host(copies: list[Copy], count: int) -> Cells:
    names = [name for copy in copies for name in copy.names]
    values = np.concatenate([np.zeros((0, count), "f"), *(copy.on_host() for copy in copies)])
    return Cells(names, np.arange(count), values, np.ones(values.shape, bool))


def _clippers(metrics: Cells) -> list[str]:
    """The prefixes of those that have a norm in these rows."""
    return prefixes([metrics.names[i] for i in np.flatnonzero(metrics.recorded.any(1))])


def _filled(cells: Cells, missing: float) -> dict[str, np.ndarray]:
    cells.values[~cells.recorded] = missing
    return dict(zip(cells.names, cells.values, strict=True))
