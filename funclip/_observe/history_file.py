"""A History as an `.npz` file, without pickle. docs/debugging.md gives the format."""

import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from funclip._observe.table import Contents

_FORMAT = 1
_TABLES = [(f"{x}_names", f"{x}_values", f"{x}_recorded") for x in ("metric", "leaf")]
Index = dict[str, np.ndarray]  # each row's "step", and perhaps its "run"


def write(path: str | os.PathLike[str], index: Index, tables: list[Contents]) -> None:
    arrays: dict[str, Any] = {"format": _FORMAT, **index}
    for keys, (names, *cells) in zip(_TABLES, tables, strict=True):
        arrays |= zip(keys, (np.array(names, str), *(x.T for x in cells)), strict=True)
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.npz")
    try:
        with draft.open("xb") as file:
            np.savez_compressed(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[Index, list[Contents]]:
    with open(path, "rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                return _checked(dict(archive))
        except Exception as error:  # zipfile, zlib and NumPy raise many kinds
            raise ValueError(f"{os.fspath(path)!r} is damaged, or no History: {error}") from error


def _checked(arrays: dict[str, np.ndarray]) -> tuple[Index, list[Contents]]:
    if (number := arrays.pop("format")) != _FORMAT:
        raise ValueError(f"it has format {number}, and we read {_FORMAT}")
    rows, tables = len(arrays["step"]), []
    for keys in _TABLES:
        names, values, recorded = map(arrays.pop, keys)
        kinds = "".join(x.dtype.kind for x in (names, values, recorded))
        if kinds != "Ufb" or not values.shape == recorded.shape == (rows, *names.shape):
            raise ValueError(f"{keys} don't fit together")
        tables.append((names.tolist(), values.T, recorded.T))
    for key, x in arrays.items():
        if key not in ("step", "run") or x.shape != (rows,) or x.dtype.kind != "i":
            raise ValueError(f"{key!r} doesn't fit")
    return arrays, tables
