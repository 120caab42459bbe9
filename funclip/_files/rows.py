"""A file of numbered rows that is appended to. docs/checkpoints.md gives the format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from funclip._files.replacing import replacing
from funclip._run.table import Cells

_BLANK = 0x7FC0B1A4  # the bits of a NaN that no arithmetic gives


class Rows(NamedTuple):
    format: int
    cells: Cells  # whose `rows` are the file's numbers


class RowsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._names: Sequence[str] | None = None  # those that the file has
        self._size = 0  # of what has been written whole

    def must_rewrite(self, names: Sequence[str]) -> bool:
        return names != self._names or not self._path.exists()

    def write(self, cells: Cells) -> None:
        """New rows; or all of them, if it `must_rewrite`. After a failure, give them again."""
        rows = np.zeros(len(cells.rows), _dtype(2, len(cells.names)))
        rows["number"] = cells.rows
        with np.errstate(over="ignore"):
            rows["values"] = cells.values.T
        rows["values"].view("<u4")[~cells.recorded.T] = _BLANK
        rows["check"] = _checksums(rows)
        if self.must_rewrite(cells.names):
            header = json.dumps({"format": 2, "columns": cells.names}).encode() + b"\n"
            with replacing(self._path) as file:
                file.writelines([header, rows.tobytes()])
            self._names = cells.names
            self._size = len(header) + rows.nbytes
            return
        with self._path.open("r+b") as appended:
            appended.seek(self._size)
            appended.write(rows.tobytes())
        self._size += rows.nbytes


def read(path: Path) -> Rows:
    """A row that a killed job left half written is passed over."""
    with path.open("rb") as file:
        line = file.readline()
        data = file.read()
    try:
        header = json.loads(line)
        number = header["format"]
        if number not in (1, 2):
            raise ValueError(f"it has format {number}, and we read 1 and 2")
        names = list(map(str, header["columns"]))
        dtype = _dtype(number, len(names))
        rows = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        if number == 2:
            is_bad = rows["check"] != _checksums(rows)
        else:
            is_bad = (rows["number"] < 1) | (rows["number"] >= 2**32)
        if is_bad.any():
            raise ValueError(f"row {is_bad.argmax() + 1} is not as it was written")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{str(path)!r} is damaged, or no record: {error}") from error
    values = rows["values"].T
    return Rows(number, Cells(names, rows["number"].copy(), values, values.view("<u4") != _BLANK))


def _dtype(number: int, columns: int) -> np.dtype:
    check = [("check", "<u4")] if number == 2 else []
    return np.dtype([("number", "<i8"), ("values", "<f4", (columns,)), *check])


def _checksums(rows: np.ndarray) -> np.ndarray:
    """Inverted, so that a stretch of zeros doesn't pass."""
    words = rows.view("<u4").reshape(len(rows), rows.itemsize // 4)
    return ~words[:, :-1].sum(1, np.uint32)
