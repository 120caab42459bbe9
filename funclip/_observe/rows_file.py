"""Numbered rows in memory, and in a file that is only appended to while they are.

The file is a line of JSON with the columns' names, and then for each row an int64 step and a
float32 for each column. A row that a killed job left half written is passed over.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from funclip._observe.files import replacing

_FORMAT = 1


class RowsFile:
    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns
        self._dtype = np.dtype([("step", "<i8"), ("values", "<f4", (len(columns),))])
        self._bytes = bytearray()
        self._written: int | None = None  # how many of them the file has; None if it has others

    def __len__(self) -> int:
        return len(self._bytes) // self._dtype.itemsize

    def append(self, step: int, values: Sequence[float] | np.ndarray) -> None:
        with np.errstate(over="ignore"):
            self._bytes += np.array((step, values), self._dtype).tobytes()

    def steps(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype)["step"].copy()

    def values(self) -> np.ndarray:
        """Rows by columns."""
        return np.frombuffer(self._bytes, self._dtype)["values"].copy()

    def keep(self, rows: np.ndarray | slice) -> None:
        self._bytes = bytearray(np.frombuffer(self._bytes, self._dtype)[rows].tobytes())
        self._written = None

    def write(self, path: Path) -> None:
        """If this fails, the next call makes up for it."""
        header = json.dumps({"format": _FORMAT, "columns": list(self.columns)}).encode() + b"\n"
        if self._written is None or not path.exists():
            with replacing(path) as file:
                file.writelines([header, self._bytes])
        elif self._written < len(self._bytes):
            with path.open("r+b") as appended:
                appended.seek(len(header) + self._written)
                appended.write(self._bytes[self._written :])
        self._written = len(self._bytes)

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            line, data = file.readline(), bytearray(file.read())
        try:
            header = json.loads(line)
            if header["format"] != _FORMAT:
                raise ValueError(f"it has format {header['format']}, and we read {_FORMAT}")
            self = cls(list(map(str, header["columns"])))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{str(path)!r} is damaged, or no record: {error}") from error
        del data[len(data) - len(data) % self._dtype.itemsize :]
        self._bytes = data
        return self
