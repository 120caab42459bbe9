"""Named numbers, row by row. A row need not have every name."""

from bisect import bisect_right
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

_JOINED = 2**12  # values; blocks are joined up to this size, to spare memory and loops


class Block(NamedTuple):
    row: int
    names: tuple[str, ...]
    values: np.ndarray  # a vector for each name, from `row` on


class Cells(NamedTuple):
    """The part of a table that has any values."""

    names: list[str]
    rows: np.ndarray
    values: np.ndarray  # names by rows
    recorded: np.ndarray

    def dense(self, count: int, start: int = 0) -> "Cells":
        """With all the `count` rows from `start` on."""
        if len(self.rows) == count:
            return self
        values = np.full((len(self.names), count), np.nan, self.values.dtype)
        recorded = np.zeros(values.shape, bool)
        values[:, self.rows - start], recorded[:, self.rows - start] = self.values, self.recorded
        return Cells(self.names, np.arange(start, start + count), values, recorded)

    def among(self, is_kept: np.ndarray) -> "Cells":
        """Of a table that has only these of its rows."""
        held, new_rows = is_kept[self.rows], np.cumsum(is_kept) - 1
        return Cells(
            self.names, new_rows[self.rows[held]], self.values[:, held], self.recorded[:, held]
        )


class Table:
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._name_lists: dict[tuple[str, ...], tuple[str, ...]] = {}  # so that each is kept once

    def add(self, cells: Cells) -> None:
        """Rows that come after all those that it has."""
        names, rows, values, recorded = cells
        breaks = (recorded[:, 1:] != recorded[:, :-1]).any(0) | (np.diff(rows) != 1)
        for start, end in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows)]):
            if (held := np.flatnonzero(recorded[:, start:end].any(1))).size:
                its_names = names if held.size == len(names) else [names[i] for i in held]
                self._append(Block(int(rows[start]), tuple(its_names), values[held, start:end]))

    def read(self, start: int = 0) -> Cells:
        """From row `start` on."""
        first = max(0, bisect_right(self._blocks, start, key=lambda block: block.row) - 1)
        blocks = [
            Block(max(row, start), names, values[:, max(0, start - row) :])
            for row, names, values in self._blocks[first:]
        ]
        index = {name: i for i, name in enumerate(self.names())}
        # By identity, since to hash a thousand names for each block is slow.
        places = {id(names): [index[name] for name in names] for names in self._name_lists}
        widths = [block.values.shape[1] for block in blocks]
        dtype = np.result_type(np.float32, *{block.values.dtype for block in blocks})
        table = np.full((len(index), sum(widths)), np.nan, dtype)
        recorded, rows, column = np.zeros(table.shape, bool), np.zeros(sum(widths), int), 0
        for (row, names, values), width in zip(blocks, widths, strict=True):
            span = slice(column, column := column + width)
            table[places[id(names)], span], recorded[places[id(names)], span] = values, True
            rows[span] = range(row, row + width)
        return Cells(list(index), rows, table, recorded)

    def names(self) -> list[str]:
        return list(dict.fromkeys(chain(*self._name_lists)))

    def _append(self, block: Block) -> None:
        block = block._replace(names=self._name_lists.setdefault(block.names, block.names))
        if self._blocks:
            row, names, values = self._blocks[-1]
            is_next = names is block.names and row + values.shape[1] == block.row
            if is_next and values.size < _JOINED:
                self._blocks[-1] = Block(row, names, np.concatenate([values, block.values], 1))
                return
        self._blocks.append(block)
