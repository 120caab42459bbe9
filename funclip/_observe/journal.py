"""Follows a live run: finds its incidents, keeps its record, and carries both over a resume."""

import json
import logging
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from funclip._incidents.detector import Detector, Examples
from funclip._incidents.reading import Reading
from funclip._incidents.suspects import Ranking, Suspect, suspects_from_json
from funclip._observe.history_file import Saved
from funclip._observe.record import Record
from funclip._observe.record_folder import Writer, read_record

_WRITTEN_EVERY = 50  # steps

# Who has each folder. A notebook may still hold the optimizer of an earlier run.
_holders: "weakref.WeakValueDictionary[Path, Journal]" = weakref.WeakValueDictionary()


class Bookmark(NamedTuple):
    """Where a run was when a checkpoint was made."""

    detector: Detector
    step: int
    grad_norm: float
    folder: str | None
    suspects: list[Suspect]


class Journal:
    """Nothing that happens to the disk makes it raise.

    Args:
        folder: for the record. One that is there already is set aside, unless the run resumes it.
        prefix: tells this optimizer's incidents from those of others.
    """

    def __init__(self, folder: Path | None, prefix: str) -> None:
        self.folder, self.detector, self._record = folder, Detector(prefix=prefix), Record()
        self._writer = None if folder is None else Writer(folder, carries_on=False)
        self._last: tuple[int, float] | None = None  # a step, and its norm
        self.ranking, self._unwritten = Ranking(), 0
        self._has_taken_folder = self._has_warned = False

    def add(self, now: Reading, limit: float, is_leader: bool, examples: Examples = None) -> None:
        """Only the leader among the ranks warns and writes."""
        detector, count = self.detector, self.detector.count
        detector.read(now, is_leader, examples)
        is_onset, self._last = detector.count > count, (now.step, now.grad_norm)
        self._record.add(now, limit)
        if len(now.names):
            self._record.add_layers(now, is_onset, detector.is_at_a_peak(), detector.incidents)
        self._unwritten += is_leader
        if self._unwritten >= _WRITTEN_EVERY or is_onset or not self._has_taken_folder:
            self.write()

    def add_suspects(self, suspects: list[Suspect], is_leader: bool) -> None:
        """Those of other ranks."""
        before = self.ranking.suspects
        self.ranking.merge(suspects)
        self._unwritten += is_leader and self._has_taken_folder and self.ranking.suspects != before

    def write(self) -> None:
        if self._writer is None or not self._unwritten:
            return
        self._unwritten, folder = 0, self._writer.folder
        if not self._has_taken_folder:
            if (former := _holders.get(folder)) is not None:
                former.write()
            _holders[folder], self._has_taken_folder = self, True
        try:
            if _holders.get(folder) is not self:
                raise OSError("another optimizer has begun to record there")
            self._writer.write(self._record, self.detector.incidents(), self.ranking.suspects)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("funclip").warning(
                    "funclip: the record can't be written to %r (%s). Training goes on, and "
                    "history() has all of it.",
                    str(folder),
                    error,
                )

    def saved(self) -> Saved:
        self.write()
        saved = self._record.saved(self.detector.incidents())
        return saved._replace(suspects=self.ranking.suspects)

    def bookmark(self) -> str | None:
        """As JSON, for a checkpoint. The folder then has every step that led to it."""
        if self._last is None:
            return None
        self.write()
        (step, norm), folder = self._last, self.folder and str(self.folder)
        suspects = list(map(vars, self.ranking.suspects))
        place = {"step": step, "grad_norm": norm, "folder": folder}
        return json.dumps(place | self.detector.to_json() | {"suspects": suspects})

    def parse(self, text: object) -> Bookmark:
        detector = Detector(prefix=self.detector.prefix)
        try:
            saved = json.loads(text)  # type: ignore[arg-type]
            detector.load_json(saved)
            folder = saved["folder"] and str(saved["folder"])
            place = int(saved["step"]), float(saved["grad_norm"]), folder
            return Bookmark(detector, *place, suspects_from_json(saved["suspects"]))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f'The state is damaged: its "incidents" ({error!r}).') from error

    def go_to(self, bookmark: Bookmark | None) -> None:
        """None starts anew. The folder stays as it is until the run takes a step."""
        self.write()
        record, is_in_folder = self._record_before(bookmark) if bookmark else (Record(), False)
        self.detector = bookmark.detector if bookmark else Detector(prefix=self.detector.prefix)
        self._record, self._last = record, bookmark and (bookmark.step, bookmark.grad_norm)
        self._writer = self._writer and Writer(self._writer.folder, carries_on=is_in_folder)
        self.ranking, self._has_taken_folder = Ranking(bookmark.suspects if bookmark else ()), False

    def _record_before(self, bookmark: Bookmark) -> tuple[Record, bool]:
        """The steps that led to it, and whether our folder has them."""
        _, step, norm, former, _ = bookmark
        folder = self._writer.folder if self._writer else None
        if folder is not None and (holder := _holders.get(folder)) is not None:
            holder.write()
        in_folder = _read_if_it_led_to(folder, step, norm)
        if self._record.led_to(step, norm):
            return self._record.until(step), in_folder is not None
        # Lightning makes a new folder on each resume.
        record = in_folder or _read_if_it_led_to(Path(former) if former else None, step, norm)
        return (record or Record()).until(step), in_folder is not None


def _read_if_it_led_to(folder: Path | None, step: int, norm: float) -> Record | None:
    with suppress(OSError, ValueError):
        if folder is not None and (record := read_record(folder)).led_to(step, norm):
            return record
    return None
