"""Follows a torch run: finds its incidents, keeps its record, and carries both over a resume."""

import json
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from funclip._files.record import Record, read_if_sound
from funclip._incidents import saved as saving
from funclip._incidents.detector import KEPT, Detector
from funclip._incidents.episode import Examples
from funclip._incidents.incident import Incident
from funclip._incidents.reading import Reading
from funclip._incidents.suspects import Ranking, Suspect, suspects_from_json
from funclip._run.run import Run

_WRITTEN_EVERY = 50  # steps
# The layers' norms are kept for all the first steps, then ever more seldom, and around incidents.
_FIRST_STEPS = 1024
_AROUND = 8


class Bookmark(NamedTuple):
    """Where a run was when a checkpoint was made."""

    detector: Detector
    step: int
    grad_norm: float
    folder: str | None
    suspects: list[Suspect]
    rate_factor: float
    held: int


class Journal:
    """`prefix` tells this optimizer's incidents from those of the others in its `group`."""

    _last: tuple[int, float] | None  # a step, and its norm

    def __init__(
        self, folder: Path | None, prefix: str = "", group: str = "", rl: bool = False
    ) -> None:
        self._record = None if folder is None else Record(folder, self.write, group)
        self.detector = Detector(prefix=prefix, rl=rl)
        self._unwritten = 0  # steps, or other news
        self._begin(Run(), None)

    def add(
        self, metrics: Mapping[str, float], now: Reading, is_leader: bool, examples: Examples = None
    ) -> list[Incident]:
        """The incidents that begin with `now`, the reading of those `metrics`.

        Only the leading rank warns and writes.
        """
        new = self.detector.read(now, is_leader, examples)
        is_onset = bool(new)
        self._last = now.step, metrics["grad_norm"]
        row = self._run.append(np.array([now.step]))
        with np.errstate(over="ignore"):
            self._run.metrics.add(list(metrics), row, np.array([list(metrics.values())], "f").T)
        if len(now.names):
            self._add_layers(row, now, is_onset)
        self._unwritten += is_leader
        if self._unwritten >= _WRITTEN_EVERY or is_onset or now.trial or not self._has_written:
            self.write()
        return new

    def add_suspects(self, suspects: list[Suspect], is_leader: bool) -> None:
        """Those of other ranks."""
        before = self.ranking.suspects
        self.ranking.merge(suspects)
        if is_leader and self._has_written and self.ranking.suspects != before:
            self._unwritten += 1

    def write(self) -> None:
        if self._record is not None and self._unwritten:
            self._unwritten = 0
            self._has_written = True
            self._record.write(self._found())

    def run(self) -> Run:
        """A copy, which later steps leave as it is."""
        self.write()
        run = self._found()
        copy = run.cut(np.iinfo(int).max, [])
        return replace(copy, incidents=run.incidents, suspects=run.suspects)

    def bookmark(self) -> str | None:
        """As JSON, for a checkpoint. The folder then has every step that led to it."""
        if self._last is None:
            return None
        self.write()
        step, norm = self._last
        folder = self._record and str(self._record.folder)
        suspects = list(map(vars, self.ranking.suspects))
        place = {"step": step, "grad_norm": norm, "folder": folder}
        place |= {"rate_factor": self.rate_factor, "held": self.held}
        return json.dumps(place | saving.to_json(self.detector) | {"suspects": suspects})

    def parse(self, text: object) -> Bookmark:
        detector = self._new_detector()
        try:
            saved = json.loads(text)  # type: ignore[arg-type]
            saving.load_json(detector, saved)
            folder = saved["folder"] and str(saved["folder"])
            place = int(saved["step"]), float(saved["grad_norm"]), folder
            healing = float(saved.get("rate_factor", 1)), int(saved.get("held", 0))
            return Bookmark(detector, *place, suspects_from_json(saved["suspects"]), *healing)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f'The state is damaged: its "incidents" ({error!r}).') from error

    def go_to(self, bookmark: Bookmark | None) -> None:
        """None starts anew. The folder stays as it is until the run takes a step."""
        self.write()
        run = self._before(bookmark) if bookmark else Run()
        self.detector = bookmark.detector if bookmark else self._new_detector()
        self._begin(run, bookmark)

    def _new_detector(self) -> Detector:
        return Detector(prefix=self.detector.prefix, rl=self.detector.past.rl)

    def _begin(self, run: Run, bookmark: Bookmark | None) -> None:
        self._run = run
        self._last = bookmark and (bookmark.step, bookmark.grad_norm)
        self.ranking = Ranking(bookmark.suspects if bookmark else ())
        self.rate_factor = bookmark.rate_factor if bookmark else 1.0  # of healing
        self.held = bookmark.held if bookmark else 0  # steps that it kept from the clipper
        self._has_written = False
        self._passed_over = deque[tuple[np.ndarray, Reading]](maxlen=_AROUND)
        self._last_kept = self._keep_until = 0  # steps

    def _found(self) -> Run:
        self._run.incidents = self.detector.incidents()
        self._run.rl = self.detector.past.rl or None
        self._run.suspects = self.ranking.suspects
        return self._run

    def _before(self, bookmark: Bookmark) -> Run:
        """The steps that led to it: in memory, in our folder, or in the one that it was made in."""
        step = bookmark.step

        def led_to_it(run: Run | None) -> Run | None:
            return run if run and run.has(step, "grad_norm", bookmark.grad_norm) else None

        own = led_to_it(self._found())
        if not own and self._record is not None:
            own = led_to_it(self._record.earlier_run())
        if own:
            return own.cut(step + 1, own.incidents or [])
        if bookmark.folder is None:
            return Run()
        # Lightning makes a new folder on each resume; and the steps may have been set aside.
        home = Path(bookmark.folder)
        for folder in (home, *sorted(home.glob("earlier-*"))):
            if former := led_to_it(read_if_sound(folder)):
                run = former.cut(step + 1, former.incidents or [])
                for given_up in run.given_up:
                    given_up.folder = str(home / given_up.folder if given_up.folder else folder)
                return run
        return Run()

    def _add_layers(self, row: np.ndarray, now: Reading, is_onset: bool) -> None:
        self._passed_over.append((row, now))
        keeps_around = is_onset and self.detector.count <= KEPT
        if keeps_around:
            self._keep_until = now.step + _AROUND
        spacing = 1 << (now.step // _FIRST_STEPS).bit_length()
        is_due = now.step // spacing != self._last_kept // spacing or now.step <= self._keep_until
        if not (is_due or is_onset or self.detector.is_at_a_peak()):
            return
        for its_row, its in self._passed_over if keeps_around else [(row, now)]:
            with np.errstate(over="ignore"):
                self._run.leaves.add(its.names, its_row, its.norms.astype("f")[:, None])
        self._passed_over.clear()
        self._last_kept = now.step
