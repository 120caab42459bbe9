"""From readings to incidents. `History`, the torch wrapper and the callbacks all ask here."""

import logging
import math
from collections import deque
from dataclasses import replace

from funclip._incidents import episode, words
from funclip._incidents.episode import OFTEN, Examples
from funclip._incidents.incident import KINDS, Incident
from funclip._incidents.layers import LayerPast
from funclip._incidents.past import RECENT, Harm, Past
from funclip._incidents.pinned import PinnedNorms
from funclip._incidents.reading import Reading
from funclip._incidents.series import FEW, WINDOW
from funclip._incidents.standing import Standing
from funclip._incidents.streaks import BRIEF, LONG

KEPT = 1000


class Detector:
    """Reads the steps of one run in order. Its memory is bounded, unless `kept` is None."""

    def __init__(
        self, run: int | None = None, prefix: str = "", rl: bool = False, kept: int | None = KEPT
    ) -> None:
        self.run = run
        self.prefix = prefix
        self.count = 0  # of all incidents, kept or not
        self.past = Past(rl)
        self.ended = deque[Incident](maxlen=kept)
        self.open: Incident | None = None  # the latest, while more harm may still join it
        self.calm = 0  # readings since its last harm
        self.last_warning: Incident | None = None
        self._layers = LayerPast()
        self.standing = Standing(self._layers)
        self._pinned = PinnedNorms()

    def incidents(self) -> list[Incident]:
        every = [*self.ended, *self.standing.incidents, *filter(None, [self.open])]
        return sorted(every, key=lambda incident: incident.step)[-(self.ended.maxlen or 0) :]

    @property
    def last_step(self) -> int | None:
        return self.past.last.step if self.past.recent else None

    def is_at_a_peak(self) -> bool:
        """Whether the last reading was an incident's worst so far."""
        return self.open is not None and self.open.peak_step == self.last_step

    def read(self, now: Reading, warn: bool, examples: Examples = None) -> list[Incident]:
        """The incidents that begin with it. `examples` is called only on a step that was hurt."""
        harm = self.past.read(now)
        self._layers.add(now, is_ordinary=harm is None)
        new = self.standing.read(now, math.exp(self.past.norms.usual), self.past.rl)
        new = list(map(self._own, new))
        self.standing.incidents += new
        to_warn_of = list(new)
        if harm is None:
            self._follow_recovery()
        else:
            is_new = not self._joins(harm)
            incident = self._follow_harm(harm, is_new, examples)
            if is_new:
                new.append(incident)
            if warn and self._is_news(incident):
                self.last_warning = incident
                to_warn_of.append(incident)
        self.count += len(new)
        if warn:
            for incident in to_warn_of:
                logging.getLogger("funclip").warning("%s", incident)
            self._pinned.read(now.grad_norm)
        return new

    def _joins(self, harm: Harm) -> bool:
        """Whether it is a part of the open incident."""
        if (last := self.open) is None:
            return False
        # Each trial has an incident of its own, so that a cause is never that of other harm.
        if last.healing and self.calm >= FEW:
            return False
        if self.calm < FEW or harm.since < last.step + last.length:
            return True
        is_graver = KINDS.index(harm.kind) > KINDS.index(last.kind)
        if len(self.ended) >= OFTEN - 1:
            return not (is_graver and harm.kind in ("nonfinite", "stalled"))
        is_an_aftershock = harm.since < last.step + 2 * last.length
        is_wavering = harm.kind in ("loss_rise", "drift") and self.calm < WINDOW
        return (is_an_aftershock or is_wavering) and not is_graver

    def _follow_harm(self, harm: Harm, is_new: bool, examples: Examples) -> Incident:
        if self.open is None or is_new:
            self._close()
            incident = self._own(episode.begun(harm, self.past))
        else:
            incident = replace(self.open, repeats=self.open.repeats + (self.calm >= BRIEF))
        incident = episode.worsened(incident, harm, self.past, self._layers, examples)
        earlier = range(1, min(OFTEN, len(self.ended) + 1))
        rises = sum(self.ended[-n].kind == "loss_rise" for n in earlier)
        advice = episode.advice(incident, self.past, is_new, rises)
        self.open = words.described(replace(incident, advice=advice))
        self.calm = 0
        if harm.kind not in ("nonfinite", "stalled") and self.past.has_stayed(incident.peak_step):
            self.past = self.past.from_here()
            self.calm = WINDOW  # so that it doesn't count as recovered
        return self.open

    def _follow_recovery(self) -> None:
        self.calm += 1
        if self.open is not None and FEW <= self.calm <= WINDOW:
            level = None if self.open.usual_loss is None else self.past.losses.level
            self.open = replace(self.open, recovered=True, loss_after=level)
        elif self.calm == RECENT:
            self._close()

    def _close(self) -> None:
        if self.open is not None:
            self.ended.append(self.open)
        self.open = None
        self.last_warning = None

    def _own(self, incident: Incident) -> Incident:
        return replace(incident, run=self.run, prefix=self.prefix)

    def _is_news(self, incident: Incident) -> bool:
        if (last := self.last_warning) is None:
            return True
        has_new_advice = bool(incident.advice) and incident.advice != last.advice
        has_lasted = incident.length >= max(4 * last.length, LONG)
        return incident.kind != last.kind or has_new_advice or has_lasted
