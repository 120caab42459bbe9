"""Tell what a path holds, and read that."""

import csv
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from funclip._files import containers, logs, npz, record
from funclip._files.containers import EVENTS, WHAT_IS_READ, Line
from funclip._run.run import Run, side_by_side
from funclip._run.steps import steps_in

_STATE = "trainer_state.json"
# Further down only by name, since a data set may lie there.
_LOGS = "*.csv", "*.jsonl", "*.log", "*log*.txt", "**/metrics.csv", "**/scalars.json"
Runs = dict[str, Run]  # by name, which is "" if there is only one


def named(**columns: str | None) -> dict[str, str]:
    return {meaning: name for meaning, name in columns.items() if name is not None}


def as_rl(run: Run, rl: bool | None) -> Run:
    """If the user says otherwise than the run, its incidents are to be found again."""
    if rl is None:
        return run
    return replace(run, rl=rl, incidents=run.incidents if rl == run.is_rl() else None)


def read(path: Path, given: Mapping[str, str]) -> Runs:
    """`given` has the columns that the user has named, by their meanings."""
    if path.is_dir():
        return _in_folder(path, given)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        return _ours(npz.read(path), path, given)
    if path.match(EVENTS):
        return _log(containers.event_lines([path]), path, given)
    return _log(containers.text_lines(path, given.values()), path, given)


def _ours(run: Run, path: Path, given: Mapping[str, str]) -> Runs:
    if "step" in given or not set(given.values()) <= run.metrics.names.keys():
        raise ValueError(f"{str(path)!r} has its own steps, and only {list(run.metrics.names)}.")
    if given:
        run = replace(run, chosen=run.chosen | dict(given), incidents=None)
    return {"": replace(run, source=[f"Read {str(path)!r}."])}


def _log(lines: Iterable[Line], path: Path, given: Mapping[str, str]) -> Runs:
    try:
        log = logs.gather(lines)
    except csv.Error as error:
        raise ValueError(f"{str(path)!r} is no table ({error}). {WHAT_IS_READ}") from error
    source = [f"Read {str(path)!r}."]
    if unread := log.pop(containers.UNREAD, None):
        places = ", ".join(map(str, unread.lines[:5])) + " and more" * (len(unread.lines) > 5)
        source.append(f"It has text or damage, which is passed over, at row {places}.")
    if not log and path.name != _STATE:
        raise ValueError(f"{str(path)!r} has no column of numbers. {WHAT_IS_READ}")
    parts = logs.by_run(log)
    # A column's full name in an export chooses its run too.
    owners = {name.rpartition(" - ")[0] for name in given.values()} & (parts.keys() - {""})
    runs = {}
    for name in owners or parts:
        own = {meaning: x.removeprefix(f"{name} - ") for meaning, x in given.items()}
        try:
            runs[name] = replace(logs.as_run(parts[name], own), source=list(source))
        except ValueError as error:
            raise ValueError(f"{str(path)!r}: {error}") from error
    return runs


def _in_folder(folder: Path, given: Mapping[str, str]) -> Runs:
    if records := _records_in(folder):
        return _latest_record(records, given)
    records = _records_in(folder / record.IN_A_TRAINERS_FOLDER)
    states = sorted(folder.glob(f"checkpoint-*/{_STATE}"), key=lambda x: (len(str(x)), x))
    states += folder.glob(_STATE)
    if not states:
        return _latest_record(records, given) if records else _other_logs(folder, given)
    # The latest file tells which run is meant. The last state or the record may have more of it.
    latest = max(states + records, key=_written)
    if latest in records:
        return _latest_record(records, given)
    runs = read(latest, given)
    if latest != states[-1] and _goes_on_from(last := read(states[-1], given), runs):
        runs = last
    if records and not given and _goes_on_from(ours := _latest_record(records, given), runs):
        runs = ours
    return runs


def _records_in(folder: Path) -> list[Path]:
    homes = "", "job-*/", "optimizer-*/", "optimizer-*/job-*/"
    return [file for home in homes for file in folder.glob(home + record.STEPS)]


def _latest_record(files: list[Path], given: Mapping[str, str]) -> Runs:
    folders = [file.parent for file in sorted(files, key=_written)]
    latest = folders[-1]
    by_prefix = {_prefix(x): x for x in folders if _prefix(x) and _group(x) == _group(latest)}
    parts = dict(sorted(by_prefix.items())) if _prefix(latest) else {"": latest}
    run = side_by_side({prefix: record.read(x) for prefix, x in parts.items()})
    runs = _ours(run, latest.parent if len(parts) > 1 else latest, given)
    if others := [str(x) for x in folders if x not in parts.values()]:
        runs[""].source.append(f"That is the latest; other runs have records in {others}.")
    if earlier := sorted(x.name for x in latest.glob("earlier-*")):
        runs[""].source.append(f"What it held before is in {', '.join(earlier)}.")
    return runs


def _other_logs(folder: Path, given: Mapping[str, str]) -> Runs:
    """Each record or log in it or beneath it that has a loss or a norm."""
    homes = {x.parent for x in folder.rglob(record.IN_A_TRAINERS_FOLDER) if _records_in(x)}
    files = {x for pattern in _LOGS for x in folder.glob(pattern) if x.is_file()}
    event_folders = {x.parent for x in folder.rglob(EVENTS)}
    others = [x for x in files | event_folders if homes.isdisjoint([x, *x.parents])]
    runs: Runs = {}
    errors = []
    for path in sorted([*homes, *others]):
        try:
            if path in event_folders - homes:
                found = _log(containers.event_lines(list(path.glob(EVENTS))), path, given)
            else:
                found = read(path, given)
        except ValueError as error:
            errors.append(error)
            continue
        own = path.relative_to(folder)
        runs |= {f"{own} {name}".strip(): x for name, x in found.items() if steps_in(x)}
    if errors and not runs:
        raise errors[0]
    if not runs:
        raise FileNotFoundError(
            f"{str(folder)!r} has no record, and no loss or norm in event files or in any of "
            f"{', '.join(_LOGS)}. Give the path of the log itself."
        )
    next(iter(runs.values())).source += [f"Passed over: {error}" for error in errors]
    return runs


def _goes_on_from(later: Runs, earlier: Runs) -> bool:
    if not (found := steps_in(earlier[""])):
        return True
    name = "grad_norm" if "grad_norm" in found[0].columns else "loss"
    return later[""].has(int(found[0].get("step")[-1]), name, found[0].get(name)[-1])


def _written(file: Path) -> int:
    return file.stat().st_mtime_ns


def _prefix(folder: Path) -> str:
    """Of the optimizer whose record this is, if there are several."""
    own = folder.parent if folder.name.startswith("job-") else folder
    return own.name.removeprefix("optimizer-") + "/" if own.name.startswith("optimizer-") else ""


def _group(folder: Path) -> str | None:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((folder / record.FINDINGS).read_bytes()).get("group")
    return None
