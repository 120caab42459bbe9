"""The one type that holds a run, be it of JAX, of torch or from a file."""

from dataclasses import dataclass, field, replace

import numpy as np

from funclip._incidents.incident import Incident
from funclip._incidents.suspects import Suspect
from funclip._run.names import matches, prefixes, sure_match
from funclip._run.table import Growing, Table


def _numbers() -> Growing:
    return Growing(np.zeros(0, np.int64))


@dataclass
class GivenUp:
    """Steps that a run went back over."""

    first_step: int
    last_step: int
    incidents: list[Incident]
    folder: str = ""  # of the record that has them, from that of this run
    rows: "Run | None" = None  # unless only that folder has them


@dataclass(eq=False)
class Run:
    steps: Growing = field(default_factory=_numbers)
    runs: Growing = field(default_factory=_numbers)  # under `vmap`; otherwise it stays empty
    metrics: Table = field(default_factory=Table)
    leaves: Table = field(default_factory=Table)
    incidents: list[Incident] | None = None  # unless they are to be found from the rows
    suspects: list[Suspect] = field(default_factory=list)
    given_up: list[GivenUp] = field(default_factory=list)
    chosen: dict[str, str] = field(default_factory=dict)  # the column for "loss", and so on
    source: list[str] = field(default_factory=list)  # sentences on how it was read
    rl: bool | None = None  # if the user has said

    def __len__(self) -> int:
        return len(self.steps.view)

    def append(self, steps: np.ndarray, runs: np.ndarray | None = None) -> np.ndarray:
        """New rows, for the tables to fill."""
        rows = np.arange(len(self), len(self) + len(steps))
        self.steps.extend(steps)
        if runs is not None:
            self.runs.extend(runs)
        return rows

    def names(self) -> dict[str, str]:
        """For each name that a metric goes by, its column."""
        own = self.metrics.names
        names = {name: name for name in own}
        for meaning in ["loss"] if prefixes(own) else ["loss", "grad_norm"]:
            if meaning not in own and (column := sure_match(meaning, own)):
                names[meaning] = column
        return names | {meaning: x for meaning, x in self.chosen.items() if meaning != "step"}

    def reward(self) -> str | None:
        """The column that states one."""
        return next(iter(matches("reward", self.metrics.names)), None)

    def is_rl(self) -> bool:
        return self.reward() is not None if self.rl is None else self.rl

    def column(self, name: str, start: int = 0) -> np.ma.MaskedArray:
        cells = self.metrics.read(start, len(self), only=name)
        return np.ma.masked_array(cells.values[0], ~cells.recorded[0])

    def among(self, is_kept: np.ndarray) -> "Run":
        """A run of these rows alone, with what was found in them."""
        steps = self.steps.view[is_kept]
        ranked = np.sort(steps)

        def has_any(first: int, count: int) -> bool:
            return bool(ranked.searchsorted(first) < ranked.searchsorted(first + count))

        return Run(
            Growing(steps),
            Growing(self.runs.view[is_kept]) if len(self.runs.view) else _numbers(),
            self.metrics.among(is_kept),
            self.leaves.among(is_kept),
            self.incidents and [x for x in self.incidents if has_any(x.step, x.length)],
            [x for x in self.suspects if has_any(x.step, 1)],
            chosen=self.chosen,
            rl=self.rl,
        )

    def cut(self, step: int, incidents: list[Incident]) -> "Run":
        """The run before `step`. It keeps the rest as given up, with its part of `incidents`."""
        is_kept = self.steps.view < step
        kept = replace(self.among(is_kept), given_up=list(self.given_up), source=self.source)
        if not is_kept.all():
            kept.given_up.append(replace(self, incidents=incidents).among(~is_kept).as_given_up())
        return kept

    def as_given_up(self) -> GivenUp:
        steps = self.steps.view
        return GivenUp(int(steps.min()), int(steps.max()), self.incidents or [], rows=self)

    def has(self, step: int, name: str, value: float) -> bool:
        """Whether it had this value on this step, and so is the run that someone remembers."""
        last = self.column(name)[self.steps.view == step].compressed()[-1:]
        with np.errstate(over="ignore"):
            return np.array_equal(last.astype("f"), np.array([value], "f"), equal_nan=True)


def side_by_side(parts: dict[str, Run]) -> Run:
    """The runs of several optimizers, by their prefixes, as one."""
    if list(parts) == [""]:
        return parts[""]
    joined = Run(incidents=[], rl=any(part.rl for part in parts.values()) or None)
    joined.append(np.unique(np.concatenate([part.steps.view for part in parts.values()])))
    for prefix, part in parts.items():
        rows = joined.steps.view.searchsorted(part.steps.view)
        for table, own in ((joined.metrics, part.metrics), (joined.leaves, part.leaves)):
            cells = own.read()
            names = [prefix + name for name in cells.names]
            table.add_cells(cells._replace(names=names, rows=rows[cells.rows]))
        joined.given_up += part.given_up
    if any(part.incidents is None for part in parts.values()):
        return replace(joined, incidents=None)
    found = [replace(x, prefix=key) for key, part in parts.items() for x in part.incidents or ()]
    return replace(joined, incidents=found)
