"""A History as an `.npz` file, without pickle. docs/checkpoints.md gives the formats."""

import json
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from funclip._incidents.incident import Incident
from funclip._incidents.suspects import Suspect, suspects_from_json
from funclip._observe.entries import Copy
from funclip._observe.files import replacing
from funclip._observe.table import Cells

Arrays = dict[str, Any]


class Saved(NamedTuple):
    """All that a History holds."""

    steps: np.ndarray
    runs: np.ndarray | None
    metrics: Cells  # dense
    leaves: Cells
    incidents: list[Incident] | None  # if the rows alone wouldn't give them
    suspects: Sequence[Suspect] = ()

    def among(self, is_kept: np.ndarray) -> "Saved":
        steps, incidents = self.steps[is_kept], self.incidents
        if incidents is not None:
            ranked = np.sort(steps)
            spans = [ranked.searchsorted([x.step, x.step + x.length]) for x in incidents]
            incidents = [x for x, (start, end) in zip(incidents, spans, strict=True) if start < end]
        runs = None if self.runs is None else self.runs[is_kept]
        tables = self.metrics.among(is_kept), self.leaves.among(is_kept)
        return Saved(steps, runs, *tables, incidents, [x for x in self.suspects if x.step in steps])


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, **as_arrays(saved))


def read(path: str | os.PathLike[str]) -> Saved:
    with open(path, "rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                return from_arrays(dict(archive))
        except Exception as error:  # zipfile, zlib and NumPy raise many kinds
            raise ValueError(f"{os.fspath(path)!r} is damaged, or no History: {error}") from error


def as_arrays(saved: Saved) -> Arrays:
    """In the oldest format that holds all of it."""
    arrays: Arrays = {"format": 1, "step": saved.steps}
    arrays |= {} if saved.runs is None else {"run": saved.runs}
    leaves = saved.leaves
    if saved.incidents is None:
        leaves = leaves.dense(len(saved.steps))
    else:
        arrays |= {"format": 2, "leaf_rows": leaves.rows}
        arrays["findings"] = findings_as_json(saved.incidents, saved.suspects)
    for table, (names, _, values, recorded) in (("metric", saved.metrics), ("leaf", leaves)):
        arrays[f"{table}_names"] = np.array(names, str)
        arrays[f"{table}_values"], arrays[f"{table}_recorded"] = values.T, recorded.T
    return arrays


def from_arrays(arrays: Arrays) -> Saved:
    arrays = dict(arrays)
    if (number := arrays.pop("format")) not in (1, 2):
        raise ValueError(f"it has format {number}, and we read 1 and 2")
    rows = leaf_rows = np.arange(len(arrays["step"]))
    findings: tuple[list[Incident] | None, list[Suspect]] = None, []
    if number == 2:
        findings = findings_from_json(str(arrays.pop("findings")))
        leaf_rows = arrays.pop("leaf_rows")
        if not np.array_equal(leaf_rows, np.intersect1d(leaf_rows, rows)):
            raise ValueError("'leaf_rows' doesn't fit")
    metrics, leaves = _pop_cells(arrays, "metric", rows), _pop_cells(arrays, "leaf", leaf_rows)
    for key, x in arrays.items():
        if key not in ("step", "run") or x.shape != rows.shape or x.dtype.kind != "i":
            raise ValueError(f"{key!r} doesn't fit")
    return Saved(arrays["step"], arrays.get("run"), metrics, leaves, *findings)


def findings_as_json(incidents: Sequence[Incident], suspects: Sequence[Suspect]) -> str:
    return json.dumps(
        {"incidents": [x.to_json() for x in incidents], "suspects": list(map(vars, suspects))}
    )


def findings_from_json(text: str | bytes) -> tuple[list[Incident], list[Suspect]]:
    saved = json.loads(text)
    return list(map(Incident.from_json, saved["incidents"])), suspects_from_json(saved["suspects"])


def from_attributes(pickled: dict[str, Any]) -> Saved:
    """Up to 0.2, pickle stored a History's own attributes."""
    by_call, runs, count = pickled["_steps"], pickled.get("_runs"), pickled["_length"]

    def cells(table: Any) -> Cells:
        names = list(dict.fromkeys(chain(*table.name_lists)))
        blocks = [(x.row, x.names, Copy(*x[1:]).on_host()) for x in table.settled + table.in_flight]
        dtype = np.result_type(np.float32, *{values.dtype for *_, values in blocks})
        whole = np.full((len(names), count), np.nan, dtype)
        index = {name: i for i, name in enumerate(names)}
        recorded = np.zeros(whole.shape, bool)
        for row, its_names, values in blocks:
            places = [index[name] for name in its_names], slice(row, row + values.shape[1])
            whole[places], recorded[places] = values, True
        return Cells(names, np.arange(count), whole, recorded)

    steps = np.fromiter(chain(*by_call), int)
    runs = np.repeat(runs, list(map(len, by_call))) if runs else None
    return Saved(steps, runs, cells(pickled["_metrics"]), cells(pickled["_leaves"]), None)


def _pop_cells(arrays: Arrays, table: str, rows: np.ndarray) -> Cells:
    names, values, recorded = (arrays.pop(f"{table}_{x}") for x in ("names", "values", "recorded"))
    kinds = "".join(x.dtype.kind for x in (names, values, recorded))
    if kinds != "Ufb" or not values.shape == recorded.shape == (len(rows), *names.shape):
        raise ValueError(f"the {table} arrays don't fit together")
    return Cells(names.tolist(), rows, values.T, recorded.T)
