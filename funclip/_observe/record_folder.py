"""A record on disk. docs/checkpoints.md gives the format."""

from itertools import count
from pathlib import Path

from funclip._incidents.incident import Incident
from funclip._incidents.suspects import Suspect
from funclip._observe.files import replacing
from funclip._observe.history_file import Saved, findings_as_json, findings_from_json
from funclip._observe.record import Record
from funclip._observe.rows_file import RowsFile

IN_A_TRAINERS_FOLDER = "funclip-record"  # a folder "funclip" could hide the package
STEPS, _LAYERS, _FINDINGS = "steps.rows", "layers.rows", "findings.json"


class Writer:
    """Keeps a folder up to date with one record.

    Args:
        carries_on: whether the record that the folder has is of the same run. If not, it is moved
            to "earlier-1" or the like.
    """

    def __init__(self, folder: Path, carries_on: bool) -> None:
        self.folder, self._must_make_room = folder.resolve(), not carries_on
        self._findings: tuple[list[Incident], list[Suspect]] | None = None  # as they were written

    def write(self, record: Record, incidents: list[Incident], suspects: list[Suspect]) -> None:
        """If this fails, the next call makes up for it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._must_make_room:
            _set_aside(self.folder)
            self._must_make_room = False
        record.steps.write(self.folder / STEPS)
        if (incidents, suspects) != self._findings:
            with replacing(self.folder / _FINDINGS) as file:
                file.write(findings_as_json(incidents, suspects).encode())
            self._findings = incidents, suspects
        record.layers.write(self.folder / _LAYERS)


def read_record(folder: Path) -> Record:
    """A job may have been killed before it wrote anything but the steps."""
    steps = RowsFile.read(folder / STEPS)
    if list(steps.columns) != list(Record().steps.columns):
        raise ValueError(f"{str(folder / STEPS)!r} is damaged: its columns are {steps.columns}.")
    has_layers = (folder / _LAYERS).exists()
    return Record(steps, RowsFile.read(folder / _LAYERS) if has_layers else None)


def read(folder: Path) -> Saved:
    path = folder / _FINDINGS
    try:
        incidents, suspects = findings_from_json(path.read_bytes()) if path.exists() else ([], [])
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{str(path)!r} is damaged: {error}") from error
    return read_record(folder).saved(incidents)._replace(suspects=suspects)


def _set_aside(folder: Path) -> None:
    if files := [folder / x for x in (STEPS, _LAYERS, _FINDINGS) if (folder / x).exists()]:
        earlier = next(x for n in count(1) if not (x := folder / f"earlier-{n}").exists())
        earlier.mkdir()
        for file in files:
            file.rename(earlier / file.name)
