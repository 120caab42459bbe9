"""A run's metrics, step by step."""

import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from funclip._base.checks import check_size
from funclip._files import find, npz
from funclip._files.record import as_folder
from funclip._incidents.incident import Incident
from funclip._incidents.suspects import Suspect
from funclip._recording.entries import as_entry
from funclip._recording.feed import Feed
from funclip._report import render
from funclip._run.run import Run
from funclip._run.steps import steps_in
from funclip._run.table import ColumnsOnDemand

if TYPE_CHECKING:
    import pandas

_DENSE_ENOUGH = 8  # rows for each that has the leaves' norms


class History:
    """A table of a run's `metrics` and `leaf_norms`, from JAX or torch. A notebook shows the run.

    `history["loss"]` is a column, and `history[-1]` a row. A slice or a mask of the rows is a
    History too, and `pandas.DataFrame(history)` has them all.

    Args:
        record: a folder to keep the run in as it goes, for `load` and `funclip report`. One that
            is there is set aside, unless the first `step` that you record is later than its first:
            then this is a resume, and carries it on.
        rl: the run is reinforcement learning: its loss tells nothing of progress, and rare large
            steps are the signal. By default it is if it has a column "reward".

    Notes:
        - It leaves the values of at most 256 calls of `record` on the device. With a folder, it
          waits for the calls before the last once they hold 64 steps, and writes at each read.
        - A torch run's record has each step's loss, norm, limit, factor and learning rate. It has
          the layers' norms of the first thousand steps, of ever fewer after those, and of the
          steps around incidents. A JAX run's has all that was recorded, in float32.

    Examples:
        >>> history = funclip.History()
        >>> history.record({"grad_norm": torch.tensor(5.0)})
        >>> history.record({"grad_norm": jnp.array([3.0, 4.0])})  # two steps, as from lax.scan
        >>> history.columns()
        {'step': array([1, 2, 3]), 'grad_norm': array([5., 3., 4.], dtype=float32)}
    """

    def __init__(
        self, record: str | os.PathLike[str] | None = None, *, rl: bool | None = None
    ) -> None:
        self._feed = Feed(Run(rl=rl), folder := as_folder(record))
        if folder is not None:
            weakref.finalize(self, self._feed.settle)  # a plain loop doesn't say when it is done

    def record(
        self,
        metrics: "Mapping[str, Any] | pandas.DataFrame",
        leaf_norms: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        run_axis: int | None = None,
        nested: bool = False,
    ) -> None:
        """Add one step of scalars, or several steps as vectors of one length. This doesn't wait.

        Args:
            metrics: with the "loss", and any other numbers. Nulls, text and lists are passed over.
                A DataFrame is read as `load` reads a log, but for this: pandas makes a NaN of each
                empty cell, so there a NaN is a blank, and only inf or the text "nan" is not finite.
            leaf_norms: each layer's norm.
            step: the number of the first of these steps; a key "step" numbers each. By default
                they follow the last, and the micro-steps of one step share its number. If it goes
                back, as after a rollback, the rows from that step on move to `given_up`.
            run_axis: under `vmap` over seeds, the axis that counts the runs. All the others count
                steps, as nested loops do. There is then a column "run", and `run` picks one.
            nested: all axes count steps, as those of a scan within a scan do.
        """
        if hasattr(metrics, "itertuples"):
            if leaf_norms or step is not None or run_axis is not None:
                raise ValueError("A DataFrame comes alone, with its steps in a column.")
            self._feed.add_frame(metrics)
            return
        if not isinstance(metrics, Mapping) or not metrics.keys() - {"step"}:
            raise ValueError('metrics must be a dict, with values besides "step".')
        if run_axis is not None and "run" in metrics:
            raise ValueError('With run_axis there can be no key "run".')
        self._feed.add(as_entry(metrics, leaf_norms or {}, step, run_axis, nested))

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
        run = self._feed.settle()
        if len(run) and not any(name.endswith(("loss", "grad_norm")) for name in run.names()):
            names = list(run.names())
            raise ValueError(f'The history has no "grad_norm" and no "loss", only {names}.')
        return self._feed.incidents(warn)

    def suspects(self, top: int = 20) -> list[Suspect]:
        """The worst examples of a torch run that had `track_examples`, worst first."""
        check_size("top", top, 1)
        return self._feed.settle().suspects[:top]

    def given_up(self) -> list["History"]:
        """The steps that each rollback or resume went back over, with their incidents.

        A record keeps those in folders of their own, which the report names, and `load` reads.
        """
        return [self._of(x.rows) for x in self._feed.settle().given_up if x.rows is not None]

    def columns(self, missing: float = np.nan) -> dict[str, np.ndarray]:
        """The steps and each metric. `missing` fills the gaps."""
        return self._columns(missing, start=0)

    def leaf_columns(self) -> dict[str, np.ndarray]:
        """Each leaf's norm at each step, and zero where none was recorded.

        Where few steps have any, as in a long torch run, a column is made as you look it up.
        """
        run = self._feed.settle()
        cells = run.leaves.read()
        cells.values[~cells.recorded] = 0
        columns = ColumnsOnDemand(cells, len(run))
        return dict(columns) if len(run) <= _DENSE_ENOUGH * len(cells.rows) else columns

    def run(self, index: int) -> "History":
        """The history of one of the runs that were recorded with `run_axis`."""
        run = self._feed.settle()
        if index not in (runs := run.runs.view):
            raise ValueError(f"There is no run {index!r}, only {np.unique(runs).tolist()}.")
        return self._of(replace(run.among(runs == index), runs=Run().runs, incidents=None))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy `.npz` file, under this very name. A failure leaves an old file whole.

        It writes all of the run. To keep a long one as it goes, make the History with `record=`.
        """
        npz.write(path, self._feed.to_store())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        loss: str | None = None,
        grad_norm: str | None = None,
        step: str | None = None,
        rl: bool | None = None,
    ) -> "History":
        """Read a record, what `save` wrote, or another tool's log; or a folder that has one.

        A log is CSV, JSON lines, TensorBoard's event files or a `trainer_state.json`. `loss`,
        `grad_norm` and `step` each name a column, where the usual names won't do, and `rl` is as
        for a new History. Whatever can't be read is a `ValueError` that says why.
        """
        runs = find.read(Path(path), find.named(loss=loss, grad_norm=grad_norm, step=step))
        if len(runs) > 1:
            raise ValueError(
                f"{os.fspath(path)!r} has several runs: {list(runs)}. Give the path of one, or for "
                'an export name its column in full, as in loss="run - train/loss".'
            )
        return cls._of(find.as_rl(next(iter(runs.values())), rl))

    def __len__(self) -> int:
        return len(self._feed.settle())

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
            return self._columns(np.nan, start=0, only=key)[key]
        if isinstance(key, int | np.integer):
            return next(self._dicts(start=range(len(self))[key]))
        is_mask = not isinstance(key, slice) and np.asarray(key).dtype == bool
        if not is_mask and not (isinstance(key, slice) and (key.step or 1) > 0):
            raise TypeError("Index a History by a name, a position, a forward slice or a mask.")
        is_kept = np.zeros(len(self), bool)
        is_kept[np.asarray(key) if is_mask else key] = True
        return self._of(self._with_incidents().among(is_kept))

    def __contains__(self, name: object) -> bool:
        return name in self._columns(np.nan, start=len(self))

    def __iter__(self) -> Iterator[dict[str, float]]:
        return self._dicts(start=0)

    def __repr__(self) -> str:
        run = self._feed.settle()
        return f"<History of {len(run):,} rows: {', '.join(map(repr, run.metrics.names))}>"

    def _repr_html_(self) -> str | None:
        run = self._with_incidents()
        return render.as_html({"": run}) if steps_in(run) else None

    def __getstate__(self) -> dict[str, Any]:
        return npz.as_arrays(self._feed.to_store())

    def __setstate__(self, state: dict[str, Any]) -> None:
        read = npz.from_arrays if "format" in state else npz.from_attributes
        self._feed = Feed(read(state))

    @classmethod
    def _of(cls, run: Run) -> "History":
        self = cls()
        self._feed = Feed(run)
        return self

    def _with_incidents(self) -> Run:
        return replace(self._feed.settle(), incidents=self._feed.incidents())

    def _columns(
        self, missing: float, start: int, only: str | None = None
    ) -> dict[str, np.ndarray]:
        run = self._feed.settle()
        columns = {"step": run.steps.view[start:].copy()}
        if len(run.runs.view):
            columns["run"] = run.runs.view[start:].copy()
        names = {name: column for name, column in run.names().items() if only in (None, name)}
        return columns | {name: run.column(x, start).filled(missing) for name, x in names.items()}

    def _dicts(self, start: int) -> Iterator[dict[str, float]]:
        columns = self._columns(np.nan, start)
        for row in zip(*columns.values(), strict=True):
            yield {name: x.item() for name, x in zip(columns, row, strict=True)}
