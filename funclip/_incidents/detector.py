"""From readings to incidents. `History`, the torch wrapper and the callbacks all ask here."""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from funclip._incidents import standing
from funclip._incidents.episode import CALM, Episode
from funclip._incidents.incident import Incident, Kind
from funclip._incidents.layers import LayerPast, crowds_out_the_rest
from funclip._incidents.past import WINDOW, Past, Series, Signs, median
from funclip._incidents.pinned import PinnedNorms
from funclip._incidents.reading import Reading
from funclip._incidents.suspects import Lineup, suspects_from_json

KEPT = 1000
_IN_A_ROW = 3  # readings
_RECENT = 300  # readings, in which a fourth incident takes in those that follow it
_SETTLED = 200  # readings without a new peak
# In steps.
_STALLED_SKIPS = 25  # more than a loss scaler needs to find its scale
_STALLED_SKIPS_FOR_LOSS = 100  # more than a robust spike_limit skips of a bad shard
_STALLED_ZEROS, _STALLED_ZEROS_IF_IDLE, _COLLAPSED = 50, 1000, 50
_SLOWED, _CROWDED, _SLOWED_SCALE = 100, 10, 0.1
_REPEATED = 100
_LEADING = "high_loss", "skips", "long_update"  # streaks that lead up to an incident

Examples = Callable[[], Lineup] | None


@dataclass
class _Streak:
    """Readings in a row of which something holds."""

    step: int
    last_step: int
    readings: int = 0

    def has_lasted(self, steps: int, readings: int = _IN_A_ROW) -> bool:
        return self.last_step - self.step + 1 >= steps and self.readings >= readings


@dataclass
class _Memory:
    """What a checkpoint carries, beside the incidents."""

    past: Past = field(default_factory=Past)
    episode: Episode | None = None
    streaks: dict[str, _Streak] = field(default_factory=dict)
    standing: dict[str, Incident] = field(default_factory=dict)  # while they hold
    told: list[str] = field(default_factory=list)  # the standing faults that were
    idle_layers: list[str] = field(default_factory=list)  # that have been told of
    last_step: int | None = None
    readings: int = 0
    recent_ends: list[int] = field(default_factory=list)  # of episodes, as counts of readings


class Detector:
    """Reads the steps of one run in order. Its memory is bounded, unless `kept` is None."""

    def __init__(self, run: int | None = None, prefix: str = "", kept: int | None = KEPT) -> None:
        self.run, self.prefix = run, prefix
        self.count = 0  # of all incidents, kept or not
        self._memory, self._layers, self._pinned = _Memory(), LayerPast(), PinnedNorms()
        self._ended: deque[Incident] = deque(maxlen=kept)
        self._last_warning: Incident | None = None

    def incidents(self) -> list[Incident]:
        going = list(self._memory.standing.values())
        if (episode := self._memory.episode) and episode.kind:
            going.append(episode.incident(self.run, self.prefix))
        incidents = sorted([*self._ended, *going], key=lambda incident: incident.step)
        return incidents[-(self._ended.maxlen or 0) :]

    @property
    def last_step(self) -> int | None:
        return self._memory.last_step

    def is_at_a_peak(self) -> bool:
        """Whether the last reading was an incident's worst so far."""
        episode = self._memory.episode
        return episode is not None and episode.peak_step == self._memory.last_step

    def read(self, now: Reading, warn: bool, examples: Examples = None) -> None:
        """`examples` is called only if this step begins an incident, or worsens or renews one."""
        memory, past = self._memory, self._memory.past
        stride = 1 if memory.last_step is None else max(1, now.step - memory.last_step)
        memory.last_step, memory.readings = now.step, memory.readings + 1

        signs = past.signs(now)
        if self._layers.has_spike(now, must_be_alone=past.has_sparse_rewards):
            signs = signs._replace(norm_is_high=True)
        is_skipped = now.skipped or (now.has_bad_norm and now.may_overflow)
        self._follow_streaks(
            now.step,
            high_loss=signs.loss_is_high or now.skipped_for_loss,
            long_update=signs.update_is_long,
            collapse=signs.norm_has_collapsed,
            skips=is_skipped,
            zeros=now.grad_norm == 0 and not is_skipped,
            slowed=now.step_scale < _SLOWED_SCALE or (is_skipped and "slowed" in memory.streaks),
            crowded=crowds_out_the_rest(now),
            too_steep=past.began_too_steep(),
        )
        self._follow_episode(now, signs, examples)
        past.add(now, stride, is_ordinary=not any(signs))
        self._layers.add(now, is_ordinary=not any(signs))
        standing_faults = self._follow_standing_faults(now)
        if warn:
            self._warn(standing_faults)
            self._pinned.read(now.grad_norm)

    def to_json(self) -> dict[str, Any]:
        ended = [incident.to_json() for incident in self._ended]
        return {"count": self.count, "incidents": ended, "memory": asdict(self._memory)}

    def load_json(self, saved: Any) -> None:
        """Into a new detector. It raises a TypeError or a KeyError if that is damaged."""
        memory, past = dict(saved["memory"]), saved["memory"]["past"]
        series = {name: Series(**past[name]) for name in ("norms", "losses", "update_ratios")}
        memory["past"] = Past(**past | series)
        if going := memory["episode"]:
            memory["episode"] = Episode(
                **going | {"examples": suspects_from_json(going["examples"])}
            )
        memory["streaks"] = {name: _Streak(**x) for name, x in memory["streaks"].items()}
        memory["standing"] = {name: Incident.from_json(x) for name, x in memory["standing"].items()}
        self._memory, self.count = _Memory(**memory), int(saved["count"])
        self._ended.extend(map(Incident.from_json, saved["incidents"]))
        if (episode := self._memory.episode) and episode.kind:
            self._last_warning = episode.incident(self.run, self.prefix)

    def _follow_streaks(self, step: int, **conditions: bool) -> None:
        old, self._memory.streaks = self._memory.streaks, {}
        for name, holds in conditions.items():
            if holds:
                streak = self._memory.streaks[name] = old.get(name) or _Streak(step, step)
                streak.last_step, streak.readings = step, streak.readings + 1

    def _has_lasted(self, name: str, steps: int = 1, readings: int = _IN_A_ROW) -> bool:
        streak = self._memory.streaks.get(name)
        return streak is not None and streak.has_lasted(steps, readings)

    def _kind(self, now: Reading, signs: Signs, so_far: Kind | None) -> Kind | None:
        """What this reading makes of an episode, if it is enough to make one."""
        past = self._memory.past
        zeros = _STALLED_ZEROS_IF_IDLE if past.may_be_idle() else _STALLED_ZEROS
        is_a_bad_shard = now.skipped_for_loss and not (now.has_bad_loss or now.has_bad_norm)
        skips = _STALLED_SKIPS_FOR_LOSS if is_a_bad_shard else _STALLED_SKIPS
        if self._has_lasted("skips", skips, readings=2) or self._has_lasted("zeros", zeros):
            return "stalled"
        if now.has_bad_loss or (now.has_bad_norm and not now.may_overflow):
            return "nonfinite"
        if self._has_lasted("high_loss") or signs.loss_has_crept_up:
            return "loss_rise"
        if signs.norm_is_high:
            return "drift" if so_far == "drift" or past.has_ramped_up_to(now) else "spike"
        if signs.loss_has_leapt and so_far != "spike":
            return "loss_rise"
        has_drifted = self._has_lasted("collapse", _COLLAPSED) or self._has_lasted("long_update")
        return "drift" if has_drifted or signs.norm_has_climbed else None

    def _follow_episode(self, now: Reading, signs: Signs, examples: Examples) -> None:
        memory, past = self._memory, self._memory.past
        is_still = "skips" in memory.streaks or "zeros" in memory.streaks
        is_stuck = is_still or now.has_bad_norm or now.has_bad_loss
        if any(signs) or is_stuck:
            self._add_to_episode(now, signs, examples)
        elif (episode := memory.episode) is None:
            return
        elif episode.kind is None:
            self._end_episode()
        elif past.is_still_above(episode.usual_norm, episode.usual_loss, now):
            episode.since_peak, episode.is_back = episode.since_peak + 1, False
        else:
            episode.calm += 1
            episode.is_back = episode.calm >= CALM
            if episode.calm >= self._patience(episode):
                self._end_episode()
        if memory.episode and memory.episode.since_peak >= _SETTLED and not is_stuck:
            self._end_episode()
            past.start_from_here()

    def _add_to_episode(self, now: Reading, signs: Signs, examples: Examples) -> None:
        memory, past, episode = self._memory, self._memory.past, self._memory.episode
        kind = self._kind(now, signs, episode.kind if episode else None)
        # A noisy loss just before is no part of what comes out of the blue.
        is_sudden = kind in ("spike", "nonfinite") or (kind is not None and signs.loss_has_leapt)
        is_sudden &= not (self._has_lasted("high_loss") or self._has_lasted("skips"))
        if episode is None or episode.is_outdone_by(kind) or (is_sudden and episode.kind is None):
            self._end_episode()
            leading = [] if is_sudden else [name for name in _LEADING if name in memory.streaks]
            starts = [memory.streaks[name].step for name in leading]
            usual = math.exp(past.norms.usual), past.losses.usual, median(past.learning_rates)
            episode = memory.episode = Episode(min([now.step, *starts]), memory.readings, *usual)
        is_back_again = episode.calm >= CALM
        # One noisy loss, or a scaler's overflow, doesn't make a run's recovery start over.
        if kind is not None or episode.calm < CALM:
            episode.add(now, signs, past.longest_update)
        episode.since_peak += 1
        if kind is None:
            return
        is_new, is_at_peak = episode.kind is None, episode.norm_step == now.step
        is_first_nan = now.has_bad_norm and is_at_peak
        if is_first_nan or (not episode.layers and (is_new or is_at_peak)):
            episode.layers, episode.where = self._layers.blame(now)
        if examples is not None and (is_new or is_at_peak or is_back_again):
            episode.add_examples(examples())
        episode.worsen(kind)
        self.count += is_new

    def _patience(self, episode: Episode) -> int:
        """How many calm readings end it. A long one has aftershocks, and spikes may keep coming."""
        memory = self._memory
        keeps_coming = sum(episode.first_reading - x < _RECENT for x in memory.recent_ends) > 2
        return _RECENT // 2 if keeps_coming else min(max(CALM, 2 * episode.hurt), WINDOW)

    def _end_episode(self) -> None:
        memory = self._memory
        if memory.episode is not None and memory.episode.kind is not None:
            self._ended.append(memory.episode.incident(self.run, self.prefix))
            memory.recent_ends = [*memory.recent_ends[-2:], memory.readings]
        memory.episode = self._last_warning = None

    def _follow_standing_faults(self, now: Reading) -> list[Incident]:
        """Those that are new."""
        memory, usual, new = self._memory, math.exp(self._memory.past.norms.usual), []
        faults: dict[str, tuple[int, Callable[[int, Reading, float], Incident]]] = {
            "crowded": (_CROWDED, standing.crowded_out),
            "too_steep": (_CROWDED, standing.too_steep),
            "slowed": (_SLOWED, standing.slowed_sgd),
        }
        for name, incident in list(memory.standing.items()):
            if name in memory.streaks:
                memory.standing[name] = replace(incident, length=now.step - incident.step + 1)
            else:
                self._ended.append(replace(memory.standing.pop(name), recovered=True))
        for name, (steps, describe) in faults.items():
            # All three say that clipping chokes the run, and the first that holds says why.
            if memory.standing or name in memory.told or not self._has_lasted(name, steps):
                continue
            if not math.isnan(now.log_norm):
                start = memory.streaks[name].step
                memory.standing[name] = self._own(describe(start, now, usual), now)
                memory.told.append(name)
                new.append(memory.standing[name])
                self._take_over_from(start)
        if memory.readings % 10 == 0 and not memory.past.has_sparse_rewards:
            idle = {k: x for k, x in self._layers.idle(now).items() if k not in memory.idle_layers}
            if idle:
                memory.idle_layers += idle
                new.append(self._own(standing.idle_layers(idle, now, usual), now))
                self._ended.append(new[-1])
        self.count += len(new)
        return new

    def _take_over_from(self, step: int) -> None:
        """A spike that began with a standing fault was only its first sign."""
        episode = self._memory.episode
        if episode is not None and episode.kind == "spike" and episode.step == step:
            self._memory.episode, self._last_warning, self.count = None, None, self.count - 1
            self._memory.past.start_from_here()
            self._layers = LayerPast()

    def _own(self, incident: Incident, now: Reading) -> Incident:
        length = now.step - incident.step + 1
        return replace(
            incident, run=self.run, prefix=self.prefix, length=length, peak_step=now.step
        )

    def _warn(self, standing_faults: list[Incident]) -> None:
        """Of an episode at once; again if it gets far worse, or has lasted four times as long."""
        for incident in standing_faults:
            logging.getLogger("funclip").warning("%s", incident)
        episode, last = self._memory.episode, self._last_warning
        if episode is None or episode.kind is None or episode.last_step != self.last_step:
            return
        is_due = (
            last is None
            or episode.kind != last.kind
            or episode.norm > 1000 * last.grad_norm
            or episode.last_step - episode.step + 1 >= max(4 * last.length, _REPEATED)
        )
        if is_due:
            self._last_warning = episode.incident(self.run, self.prefix)
            logging.getLogger("funclip").warning("%s", self._last_warning)
