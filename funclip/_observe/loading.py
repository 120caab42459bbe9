"""Tell what a path holds, and read that."""

import json
import os
from pathlib import Path
from typing import Any

from funclip._observe import history_file, record_folder
from funclip._observe.history_file import Saved
from funclip._observe.record import joined
from funclip._observe.record_folder import IN_A_TRAINERS_FOLDER, STEPS

_STATE = "trainer_state.json"
LogRows = list[dict[str, Any]]


def read(path: str | os.PathLike[str]) -> Saved | LogRows:
    if Path(path).is_dir():
        return _read_folder(Path(path))
    with open(path, "rb") as file:
        is_zip = file.read(2) == b"PK"
    return history_file.read(path) if is_zip else _read_log(Path(path))


def _read_folder(folder: Path) -> Saved | LogRows:
    for home in (folder, folder / IN_A_TRAINERS_FOLDER):
        if (home / STEPS).exists():
            return record_folder.read(home)
        several = [x.parent for x in sorted(home.glob(f"optimizer-*/{STEPS}"))]
        if several:
            parts = {f"{x.name.partition('-')[2]}/": record_folder.read(x) for x in several}
            return joined(parts)
    checkpoints = {
        int(number): file
        for file in folder.glob(f"checkpoint-*/{_STATE}")
        if (number := file.parent.name.partition("-")[2]).isdecimal()
    }
    if (folder / _STATE).exists():
        return _read_log(folder / _STATE)
    if checkpoints:
        return _read_log(checkpoints[max(checkpoints)])
    raise FileNotFoundError(f"{str(folder)!r} has no record of funclip's, and no {_STATE}.")


def _read_log(path: Path) -> LogRows:
    """Of a Hugging Face Trainer's state, or of its `log_history` alone."""
    try:
        state = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{str(path)!r} is damaged, or is neither a saved History nor a {_STATE}: {error}"
        ) from error
    rows = state.get("log_history") if isinstance(state, dict) else state
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise ValueError(f'{str(path)!r} has no "log_history", with a dict for each log line.')
    return [row for row in rows if row.keys() - {"step"}]
