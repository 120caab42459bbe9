"""Record metrics over a run, without waiting for the device."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np

from funclip._observe import history_file
from funclip._observe.incidents import Incident
from funclip._observe.recorded import Scan
from funclip._observe.table import Block, Table, copy_blocks

_Block, _Table = Block, Table  # as stored Histories name them


class History:
    """Collects `metrics` and `leaf_norms` from JAX or torch, for `incidents`, pandas and the plots.

    Examples:
        >>> history = funclip.History()
        >>> history.record({"grad_norm": torch.tensor(5.0)})
        >>> history.record({"grad_norm": jnp.array([3.0, 4.0])})  # two steps, as from lax.scan
        >>> history.columns()
        {'step': array([1, 2, 3]), 'grad_norm': array([5., 3., 4.], dtype=float32)}
    """

    _runs: tuple[()] | list[int] = ()  # the run of each entry of `_steps`, if there are several
    _scan: Scan | None = None

    def __init__(self) -> None:
        self._metrics, self._leaves = Table(), Table()
        self._steps: list[Sequence[int]] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def record(
        self,
        metrics: Mapping[str, Any],
        leaf_norms: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        run_axis: int | None = None,
    ) -> None:
        """Add one step of scalars, or several steps as vectors of one length.

        Add the loss, or any other number, as further keys. `step` numbers the first of these steps,
        and by default follows the last, from 1. A key "step" numbers each. Under `vmap` over seeds,
        `run_axis` is the axis that counts the runs, and all the others count steps, as nested loops
        do. `columns` then has "run", and `run` picks one.
        """
        if not isinstance(metrics, Mapping) or not metrics.keys() - {"step"}:
            raise ValueError('metrics must be a dict, with values besides "step".')
        metrics = dict(metrics)
        if (numbers := metrics.pop("step", None)) is not None and step is not None:
            raise ValueError('Give the step as an argument or as the key "step", not as both.')
        values = [*metrics.values(), *(leaf_norms or {}).values()]
        shapes = {tuple(getattr(x, "shape", None) or np.shape(x)) for x in values}
        shape, has_runs = list(next(iter(shapes))), run_axis is not None
        if run_axis is not None and not -len(shape) <= run_axis < len(shape):
            raise ValueError(f"run_axis {run_axis} doesn't fit values of shape {tuple(shape)}.")
        if len(shapes) > 1 or (len(shape) > 1 and not has_runs):
            raise ValueError(
                f"Values must be all scalars or all vectors alike, not {shapes}. For several runs "
                "at once, pass run_axis."
            )
        if (self._steps and has_runs != bool(self._runs)) or (has_runs and "run" in metrics):
            raise ValueError('Pass run_axis always or never, and with it no key "run".')
        axis = 0 if run_axis is None else run_axis % len(shape)
        if has_runs and np.shape(numbers) == tuple(shape):
            numbers = np.take(numbers, 0, axis)
        runs = shape.pop(axis) if has_runs else 1
        steps = self._numbered(step if numbers is None else numbers, count := math.prod(shape))
        copies = [copy_blocks(x or {}, self._length, axis) for x in (metrics, leaf_norms)]
        for table, blocks in zip((self._metrics, self._leaves), copies, strict=True):
            table.add(blocks)
        self._steps += [steps] * runs
        self._length += count * runs
        if has_runs:
            self._runs = self._runs or []
            self._runs += range(runs)

    def _numbered(self, given: Any, count: int) -> Sequence[int]:
        if given is None:
            given = next((steps[-1] for steps in reversed(self._steps) if steps), 0) + 1
        if not np.ndim(given):
            return range(int(given), int(given) + count)
        if len(steps := np.ravel(given).astype(int).tolist()) != count:
            raise ValueError(f'"step" has {len(steps)} entries, for {count} steps.')
        return steps

    def incidents(self, *, warn: bool = False) -> list[Incident]:
        """The spikes, NaNs, stalls and throttles so far, of every run, oldest first.

        This waits for the device. Layers are named if `leaf_norms` were recorded.

        Args:
            warn: also log what has happened since the last call, as the torch wrapper does.

        Examples:
            >>> history = funclip.History()
            >>> history.record({"grad_norm": jnp.ones(20).at[11].set(400)})
            >>> print(*history.incidents())
            funclip: spike at step 12: the gradient norm was 400, and is usually 1.
        """
        scan = self._scan = self._scan or Scan()
        metrics, leaves = (x.read(self._length, scan.rows) for x in (self._metrics, self._leaves))
        runs: Any = self._runs or [None] * len(self._steps)
        scan.read(self._steps[scan.records :], runs[scan.records :], metrics, leaves, warn)
        return scan.incidents()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy `.npz` file, under this very name. A failure leaves an old file whole."""
        tables = [x.read(self._length) for x in (self._metrics, self._leaves)]
        history_file.write(path, self._index(), tables)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "History":
        """Read what `save` wrote. A damaged file is a `ValueError`."""
        (index, tables), self = history_file.read(path), cls()
        self._length, steps = len(index["step"]), iter(index["step"].tolist())
        runs = [(run, len(list(rows))) for run, rows in groupby(index.get("run", []))]
        self._steps = [[next(steps) for _ in range(count)] for _, count in runs]
        self._steps = self._steps or list(filter(None, [list(steps)]))
        self._runs = [int(run) for run, _ in runs]
        for table, saved in zip((self._metrics, self._leaves), tables, strict=True):
            table.fill(*saved)
        return self

    def run(self, index: int) -> "History":
        """The history of one of the runs that were recorded with `run_axis`."""
        if index not in self._runs:
            raise ValueError(f"There is no run {index!r}, only {sorted(set(self._runs))}.")
        one, rows = History(), self.columns()["run"] == index
        one._steps = [steps for steps, n in zip(self._steps, self._runs, strict=True) if n == index]
        one._length = int(rows.sum())
        for target, source in ((one._metrics, self._metrics), (one._leaves, self._leaves)):
            target.add(source.among(rows))
        return one

    def columns(self, missing: float = np.nan) -> dict[str, np.ndarray]:
        """The steps and each metric, for `pandas.DataFrame`. `missing` fills the gaps."""
        return self._index() | self._metrics.columns(self._length, missing)

    def _index(self) -> dict[str, np.ndarray]:
        runs = {"run": np.repeat(self._runs, list(map(len, self._steps)))} if self._runs else {}
        return {"step": np.fromiter(chain(*self._steps), int), **runs}

    def leaf_columns(self) -> dict[str, np.ndarray]:
        """Each leaf's norm at each step, and zero where none was recorded."""
        return self._leaves.columns(self._length, missing=0)
