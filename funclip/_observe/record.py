"""What is kept of a torch run: each step's figures, and the layers' norms of some steps."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from funclip._incidents.incident import Incident
from funclip._incidents.reading import Reading
from funclip._observe.history_file import Saved
from funclip._observe.rows_file import RowsFile
from funclip._observe.table import Cells

MOST_STEPS, MOST_LAYER_ROWS = 2**22, 4096
_EVEN_ROWS = 1024  # of the layers, spread over the run
_AROUND, _LAST_INCIDENTS = 8, 150  # steps on either side, of so many incidents
_COLUMNS = (
    *("loss", "grad_norm", "clip_threshold", "clip_scale", "skipped"),
    *("learning_rate", "has_loss"),
)
_NAN_IF_UNKNOWN = "clip_threshold", "clip_scale", "learning_rate"


class Record:
    def __init__(self, steps: RowsFile | None = None, layers: RowsFile | None = None) -> None:
        self.steps = RowsFile(_COLUMNS) if steps is None else steps
        self.layers = RowsFile([]) if layers is None else layers
        self._passed_over: deque[Reading] = deque(maxlen=_AROUND)
        self._last_kept = self._keep_until = 0  # steps

    def add(self, now: Reading, limit: float) -> None:
        loss = math.nan if now.loss is None else now.loss
        figures = loss, now.grad_norm, limit, now.clip_scale, now.skipped
        self.steps.append(now.step, (*figures, now.learning_rate, now.loss is not None))
        if len(self.steps) > MOST_STEPS:
            self.steps.keep(slice(-MOST_STEPS // 2, None))

    def add_layers(
        self, now: Reading, is_onset: bool, is_peak: bool, incidents: Callable[[], list[Incident]]
    ) -> None:
        """They are kept if an incident has just been found or is at its peak, and now and then."""
        if now.names is not self.layers.columns:
            self._follow(now.names)
        if is_onset:
            self._keep_until = now.step + _AROUND
            while self._passed_over:
                earlier = self._passed_over.popleft()
                self.layers.append(earlier.step, earlier.norms)
        spacing = _spacing(now.step)
        is_due = now.step // spacing != self._last_kept // spacing
        if not (is_due or is_peak or now.step <= self._keep_until):
            self._passed_over.append(now)
            return
        self.layers.append(now.step, now.norms)
        self._last_kept = now.step
        if len(self.layers) > MOST_LAYER_ROWS - _AROUND:
            self._thin_out(spacing, incidents()[-_LAST_INCIDENTS:])

    def led_to(self, step: int, grad_norm: float) -> bool:
        """Whether this is a record of the run that had this norm on this step."""
        norms = self.steps.values()[self.steps.steps() == step, _COLUMNS.index("grad_norm")]
        with np.errstate(over="ignore"):
            return np.array_equal(norms[-1:], np.array([grad_norm], "f"), equal_nan=True)

    def until(self, step: int) -> "Record":
        for rows in (self.steps, self.layers):
            rows.keep(rows.steps() <= step)
        return Record(self.steps, self.layers)

    def saved(self, incidents: list[Incident]) -> Saved:
        steps, by_name = _last_of_each_step(self.steps)
        has_loss = by_name.pop("has_loss") == 1
        recorded = {name: np.ones(len(steps), bool) for name in by_name} | {"loss": has_loss}
        recorded |= {name: ~np.isnan(by_name[name]) for name in _NAN_IF_UNKNOWN}
        values, masks = (np.array(list(x.values())) for x in (by_name, recorded))
        metrics = Cells(list(by_name), np.arange(len(steps)), values, masks)

        layer_steps, by_layer = _last_of_each_step(self.layers)
        is_known = np.isin(layer_steps, steps)
        norms = np.array(list(by_layer.values()), "f").reshape(len(by_layer), len(layer_steps))
        rows, norms = steps.searchsorted(layer_steps[is_known]), norms[:, is_known]
        leaves = Cells(list(by_layer), rows, norms, np.ones(norms.shape, bool))
        return Saved(steps, None, metrics, leaves, incidents)

    def _follow(self, names: Sequence[str]) -> None:
        """To parameters that have changed. Those that are new had no gradient before."""
        old = self.layers
        if list(names) == list(old.columns):
            old.columns = names
            return
        self.layers, place = RowsFile(names), {name: i for i, name in enumerate(old.columns)}
        padded = np.pad(old.values(), ((0, 0), (0, 1)))
        for step, norms in zip(old.steps().tolist(), padded, strict=True):
            self.layers.append(step, norms[[place.get(name, -1) for name in names]])
        self._passed_over.clear()

    def _thin_out(self, spacing: int, incidents: list[Incident]) -> None:
        steps = self.layers.steps()
        is_kept = np.isin(steps, [incident.peak_step or 0 for incident in incidents])
        for incident in incidents:
            is_kept |= abs(steps - incident.step) <= _AROUND
        is_kept[np.unique(steps // spacing, return_index=True)[1]] = True
        self.layers.keep(is_kept)


def joined(parts: dict[str, Saved]) -> Saved:
    """The records of several optimizers, by their prefixes, as one."""
    if list(parts) == [""]:
        return parts[""]
    steps = np.unique(np.concatenate([part.steps for part in parts.values()]))

    def side_by_side(tables: list[Cells]) -> Cells:
        names, places = [], []
        for (prefix, part), cells in zip(parts.items(), tables, strict=True):
            names += [prefix + name for name in cells.names]
            places.append(steps.searchsorted(part.steps[cells.rows]))
        rows = np.unique(np.concatenate(places))
        spread = [
            cells._replace(rows=rows.searchsorted(own)).dense(len(rows))
            for cells, own in zip(tables, places, strict=True)
        ]
        values = np.concatenate([cells.values for cells in spread])
        return Cells(names, rows, values, np.concatenate([cells.recorded for cells in spread]))

    incidents = [replace(x, prefix=k) for k, part in parts.items() for x in part.incidents or ()]
    metrics = side_by_side([part.metrics for part in parts.values()])
    return Saved(steps, None, metrics, side_by_side([x.leaves for x in parts.values()]), incidents)


def _spacing(step: int) -> int:
    """A power of two, so that the rows which a wider one keeps have all been kept so far."""
    return 1 << (step // _EVEN_ROWS).bit_length()


def _last_of_each_step(rows: RowsFile) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    steps, from_the_end = np.unique(rows.steps()[::-1], return_index=True)
    return steps, dict(zip(rows.columns, rows.values()[::-1][from_the_end].T, strict=True))
