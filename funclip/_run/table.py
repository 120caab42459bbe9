"""Named numbers, row by row. A row need not have every name, and a blank takes no memory."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np


class Growing:
    """An array that can be extended along its first axis. A view of it never changes."""

    def __init__(self, values: np.ndarray) -> None:
        self.view = self._room = values

    def extend(self, values: np.ndarray) -> None:
        size = len(self.view)
        end = size + len(values)
        dtype = np.promote_types(values.dtype, self._room.dtype)
        if end > len(self._room) or dtype != self._room.dtype:
            self._room = np.empty((end + size // 2, *values.shape[1:]), dtype)
            self._room[:size] = self.view
        self._room[size:end] = values
        self.view = self._room[:end]


class Cells(NamedTuple):
    """Some rows of a table."""

    names: Sequence[str]
    rows: np.ndarray
    values: np.ndarray  # names by rows
    recorded: np.ndarray


class Table:
    """Kept as sheets without blanks, one for each list of names that came together."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}  # with their positions
        self._sheets: dict[tuple[str, ...], tuple[Growing, Growing]] = {}

    def add(self, names: Sequence[str], rows: np.ndarray, values: np.ndarray) -> None:
        """`values` are names by rows. The rows come after any that have these names."""
        if (sheet := self._sheets.get(key := tuple(names))) is not None:
            sheet[0].extend(rows)
            sheet[1].extend(values.T)
        elif names:
            self._sheets[key] = Growing(rows), Growing(values.T)
            self.declare(names)

    def add_cells(self, cells: Cells) -> None:
        has_any = np.asarray(cells.recorded.any(1))
        self.declare(list(compress(cells.names, has_any)))
        is_full = np.asarray(cells.recorded.all(1))
        full = list(compress(cells.names, is_full))
        self.add(full, cells.rows, cells.values[is_full])
        for i in np.flatnonzero(~is_full & has_any).tolist():
            held = cells.recorded[i]
            self.add([cells.names[i]], cells.rows[held], cells.values[i, held][None])

    def declare(self, names: Sequence[str]) -> None:
        for name in names:
            self.names.setdefault(name, len(self.names))

    def read(self, start: int = 0, stop: int | None = None, only: str | None = None) -> Cells:
        """All rows from `start` to `stop`; or without a `stop`, those that have any value."""
        names = list(self.names) if only is None else [only]
        sheets = []
        for its_names, rows, values in self._views():
            span = slice(*rows.searchsorted([start, np.iinfo(int).max if stop is None else stop]))
            if only is None:
                sheets.append(([self.names[x] for x in its_names], rows[span], values[span]))
            elif only in its_names:
                sheets.append(([0], rows[span], values[span, its_names.index(only), None]))
        if stop is None:
            wanted = np.unique(np.concatenate([np.zeros(0, int), *(x for _, x, _ in sheets)]))
        else:
            wanted = np.arange(start, stop)
        dtype = np.result_type(np.float32, *{values.dtype for _, _, values in sheets})
        table = np.full((len(names), len(wanted)), np.nan, dtype)
        recorded = np.zeros(table.shape, bool)
        for places, rows, values in sheets:
            cells = np.ix_(np.array(places), wanted.searchsorted(rows))
            table[cells] = values.T
            recorded[cells] = True
        return Cells(names, wanted, table, recorded)

    def among(self, is_kept: np.ndarray) -> "Table":
        """A table of these rows alone."""
        new_rows = np.cumsum(is_kept) - 1
        table = Table()
        table.declare(list(self.names))
        for names, rows, values in self._views():
            held = is_kept[rows]
            table.add(names, new_rows[rows[held]], values[held].T)
        return table

    def _views(self) -> Iterator[tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
        return ((names, rows.view, values.view) for names, (rows, values) in self._sheets.items())


class ColumnsOnDemand(dict[str, np.ndarray]):  # pandas takes no other mapping for columns
    """Columns of `count` rows that are mostly zeros. Each is made when it is looked up."""

    items = Mapping.items  # type: ignore[assignment]
    values = Mapping.values  # type: ignore[assignment]
    get = Mapping.get  # type: ignore[assignment]

    def __init__(self, cells: Cells, count: int) -> None:
        super().__init__(zip(cells.names, cells.values, strict=True))
        self._rows = cells.rows
        self._count = count

    def __getitem__(self, name: str) -> np.ndarray:
        values = super().__getitem__(name)
        column = np.zeros(self._count, values.dtype)
        column[self._rows] = values
        return column

    def __iter__(self) -> Iterator[str]:
        """Without this, a copy would take the values as they are stored."""
        return super().__iter__()

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return dict, (list(self.items()),)
