"""A History as an `.npz` file, without pickle. docs/checkpoints.md gives the formats."""

import os
from itertools import chain
from typing import Any

import numpy as np

from funclip._files import findings
from funclip._files.replacing import replacing
from funclip._run.run import Run
from funclip._run.table import Cells

Arrays = dict[str, Any]


def write(path: str | os.PathLike[str], run: Run) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, **as_arrays(run))


def read(path: str | os.PathLike[str]) -> Run:
    with open(path, "rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                return from_arrays(dict(archive))
        except Exception as error:  # zipfile, zlib and NumPy raise many kinds
            raise ValueError(f"{os.fspath(path)!r} is damaged, or no History: {error}") from error


def as_arrays(run: Run) -> Arrays:
    leaves = run.leaves.read()
    arrays: Arrays = {"format": 3, "step": run.steps.view, "leaf_rows": leaves.rows}
    arrays["findings"] = findings.as_json(run)
    if len(run.runs.view):
        arrays["run"] = run.runs.view
    for table, cells in (("metric", run.metrics.read(0, len(run))), ("leaf", leaves)):
        arrays[f"{table}_names"] = np.array(cells.names, str)
        arrays[f"{table}_values"] = cells.values.T
        arrays[f"{table}_recorded"] = cells.recorded.T
    for n, given_up in enumerate(run.given_up):
        if given_up.rows is not None:
            arrays |= {f"given_up_{n}/{key}": x for key, x in as_arrays(given_up.rows).items()}
    return arrays


def from_arrays(arrays: Arrays) -> Run:
    if (number := arrays["format"]) not in (1, 2, 3):
        raise ValueError(f"it has format {number}, and we read 1 to 3")
    run = Run() if number == 1 else findings.with_findings(Run(), str(arrays["findings"]))
    for key in arrays.keys() & {"step", "run"}:
        if arrays[key].shape != (len(arrays["step"]),) or arrays[key].dtype.kind != "i":
            raise ValueError(f"{key!r} doesn't fit")
    rows = run.append(arrays["step"], arrays.get("run"))
    leaf_rows = arrays.get("leaf_rows", rows)
    if not np.array_equal(leaf_rows, np.intersect1d(leaf_rows, rows)):
        raise ValueError("'leaf_rows' doesn't fit")
    run.metrics.add_cells(_cells(arrays, "metric", rows))
    run.leaves.add_cells(_cells(arrays, "leaf", leaf_rows))
    for n, given_up in enumerate(run.given_up):
        prefix = f"given_up_{n}/"
        if own := {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}:
            given_up.rows = from_arrays(own)
    return run


def from_attributes(pickled: dict[str, Any]) -> Run:
    """Up to 0.2, pickle stored a History's own attributes."""
    by_call = pickled["_steps"]
    runs = np.repeat(pickled["_runs"], list(map(len, by_call))) if pickled.get("_runs") else None
    run = Run()
    run.append(np.fromiter(chain(*by_call), int), runs)
    for table, stored in ((run.metrics, pickled["_metrics"]), (run.leaves, pickled["_leaves"])):
        table.declare(list(chain(*stored.name_lists)))
        for row, names, values in sorted(stored.settled + stored.in_flight, key=lambda x: x.row):
            values = np.array(values.cpu() if hasattr(values, "cpu") else values)
            values = values.reshape(len(names), -1)
            table.add(names, row + np.arange(values.shape[1]), values)
    return run


def _cells(arrays: Arrays, table: str, rows: np.ndarray) -> Cells:
    names, values, recorded = (arrays[f"{table}_{x}"] for x in ("names", "values", "recorded"))
    kinds = "".join(x.dtype.kind for x in (names, values, recorded))
    if kinds != "Ufb" or not values.shape == recorded.shape == (len(rows), *names.shape):
        raise ValueError(f"the {table} arrays don't fit together")
    return Cells(names.tolist(), rows, values.T, recorded.T)
