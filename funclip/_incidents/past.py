"""What harm a reading shows, given a run's past. docs/debugging.md states all these rules."""

import math
from collections import deque
from itertools import islice
from typing import NamedTuple

from funclip._incidents.incident import Kind
from funclip._incidents.reading import Reading
from funclip._incidents.series import FEW, WINDOW, Margins, Series
from funclip._incidents.streaks import BRIEF, LONG, Streak

RECENT = 4 * WINDOW  # readings
_LOSS = Margins(leap=0.45, shift=0.1, leap_noises=7)  # shares of its size
_NORM = Margins(leap=math.log(6), shift=math.log(10), leap_noises=3.5)
_COLLAPSE = 2  # times the margin of a shift
_SOLVED = 0.01  # of the first loss
_BLOW_UP = math.log(30)  # under `rl`
_FIRST_REWARD_STEPS = 500


class Harm(NamedTuple):
    kind: Kind
    since: int  # the step of its first sign
    finding: str = ""  # for a stall


class Past:
    """Norms and update ratios are kept as logarithms, so that their noise is a ratio."""

    def __init__(self, rl: bool) -> None:
        self.rl = rl
        self.recent = deque[tuple[Reading, bool]](maxlen=RECENT)  # each, and if it was ordinary
        self.losses = Series(_LOSS)
        self.norms = Series(_NORM)
        self.updates = Series(_NORM)
        self.rates = Series(_NORM)
        self.large_step = -math.inf  # under `rl`, the norm of one that has a reward
        self.first_reward: int | None = None  # the step that was taken for that
        self._largest_step = -math.inf
        self._rewards: set[float] = set()
        self._is_exact = False  # the loss is 0, and yet there is a gradient
        self._skips = Streak()
        self._zero_norms = Streak()
        self._zero_losses = Streak()

    def read(self, now: Reading, is_ordinary: bool | None = None) -> Harm | None:
        """`is_ordinary` is given for a reading that was judged once before."""
        loss = self._loss(now)
        norm = _log(now.grad_norm)
        update = _log(now.update_ratio)
        values = (self.losses, loss), (self.norms, norm), (self.updates, update)
        for series, value in values:
            if not math.isnan(value):
                series.see(value)
        harm = self._stall(now) or self._harm(now, loss, norm, update)
        if is_ordinary is None:
            is_ordinary = harm is None
        if is_ordinary:
            for series, value in (*values, (self.rates, _log(now.learning_rate))):
                if not math.isnan(value):
                    series.keep(value)
        self.recent.append((now, is_ordinary))
        return harm

    @property
    def last(self) -> Reading:
        return self.recent[-1][0]

    def has_stayed(self, peak_step: int | None) -> bool:
        """Whether none of the recent readings was worse than those before."""
        return len(self.recent) == RECENT and self.recent[0][0].step > (peak_step or 0)

    def from_here(self) -> "Past":
        """The run has settled somewhere else, which is now what is usual."""
        past = Past(self.rl)
        for reading, _ in list(self.recent)[-WINDOW:]:
            past.read(reading, is_ordinary=True)
        past.large_step = max(past.large_step, _log(self.last.grad_norm)) if self.rl else -math.inf
        return past

    def since(self, step: int) -> list[Reading]:
        """The recent readings from that step on."""
        return [reading for reading, _ in self.recent if reading.step >= step]

    def loss_unit(self) -> float:
        """Near zero a share of the loss is next to nothing, so what was gained counts too."""
        return max(abs(self.losses.usual), self.losses.first - self.losses.lowest)

    def loss_bar(self) -> float:
        """Over which its level has shifted."""
        return self.losses.lowest + self.losses.shift_margin(self.loss_unit())

    def has_loss_leapt(self, loss: float) -> bool:
        return loss > self.losses.usual + self.losses.leap_margin(self.loss_unit())

    def _loss(self, now: Reading) -> float:
        """NaN unless it says where the run stands. An exact zero often stands for a NaN."""
        if self.rl or not now.loss or now.has_bad_loss or now.skipped_for_loss:
            return math.nan
        return now.loss

    def _is_solved(self) -> bool:
        """Whether the loss has come so near to zero that gradients may vanish."""
        return abs(self.losses.low) < _SOLVED * self.losses.start or self._is_exact

    def _stall(self, now: Reading) -> Harm | None:
        is_lost = (now.skipped or now.has_bad_norm) and not now.is_in_trial
        last_norm = self.last.grad_norm if self.recent else now.grad_norm
        has_live_norm = not math.isnan(_log(now.grad_norm)) and now.grad_norm != last_norm
        is_idle = now.grad_norm == 0 and not is_lost
        is_zero = now.loss == 0 and not self.rl
        self._is_exact = is_zero and has_live_norm
        skips = self._skips.follow(now.step, is_lost)
        zero_norms = self._zero_norms.follow(now.step, is_idle and not self._is_solved())
        zero_losses = self._zero_losses.follow(now.step, is_zero and not self._is_solved())
        is_a_bad_shard = now.skipped_for_loss and not now.is_nonfinite
        if skips.has_lasted(LONG if is_a_bad_shard else BRIEF, readings=2):
            return Harm(
                "stalled",
                skips.first,
                f"{skips} training stood still: each step was skipped or lost.",
            )
        if zero_losses.has_lasted(FEW, readings=FEW):
            finding = f"{zero_losses} the loss was exactly 0, as a Trainer logs a NaN."
            return Harm("stalled", zero_losses.first, finding)
        if zero_norms.has_lasted(_FIRST_REWARD_STEPS if self.rl else LONG, readings=BRIEF):
            return Harm("stalled", zero_norms.first, f"{zero_norms} there was no gradient.")
        return None

    def _harm(self, now: Reading, loss: float, norm: float, update: float) -> Harm | None:
        """The gravest. Any comparison with a NaN is false."""
        losses, norms, updates = self.losses, self.norms, self.updates
        if now.is_nonfinite:
            return Harm("nonfinite", now.step)
        if now.skipped_for_loss:
            return Harm("loss_rise", now.step)
        loss_bar = self.loss_bar()
        if loss > loss_bar and losses.level > loss_bar:
            return Harm("loss_rise", self._start_above(loss_bar, now))
        of_norm = self._blow_up(now, norm) if self.rl else self._high_norm(now, norm)
        if of_norm is not None:
            return of_norm
        if self.has_loss_leapt(loss):
            return Harm("loss_rise", now.step)
        if _is_high(updates, update) and not self.rl:
            return Harm("drift", now.step)
        norm_floor = norms.usual - _COLLAPSE * norms.shift_margin()
        is_sparse = self._largest_step > norms.usual + _BLOW_UP
        if norms.level < norm_floor and not (is_sparse or self._is_solved()):
            return Harm("drift", now.step)
        return None

    def _high_norm(self, now: Reading, norm: float) -> Harm | None:
        norms = self.norms
        if not _is_high(norms, norm) or (
            self._is_solved() and norm <= max(norms.start, norms.first)
        ):
            return None
        has_ramped_up = norms.level > (norms.usual + norm) / 2
        return Harm("drift" if has_ramped_up else "spike", now.step)

    def _blow_up(self, now: Reading, norm: float) -> Harm | None:
        """Rare large steps are the signal, so a norm is held against those."""
        is_unrewarded = now.step < _FIRST_REWARD_STEPS and len(self._rewards) < 2
        if len(self._rewards) < 2 and not math.isnan(now.reward):
            self._rewards.add(now.reward)
        if math.isnan(norm):
            return None
        excess = norm - self.large_step
        if excess > _BLOW_UP and len(self.recent) > FEW // 2 and excess < math.inf:
            # The first reward dwarfs all that came before, and looks like any other leap.
            if is_unrewarded and self.first_reward is None and excess < 4 * _BLOW_UP:
                self.first_reward = now.step
            else:
                return Harm("spike", self._lone_first_reward() or now.step)
        self._largest_step = max(self._largest_step, self.large_step, norm)
        # Slowly, or each step of a blow-up would raise the bar for the next.
        self.large_step = min(self._largest_step, self.large_step + _BLOW_UP / WINDOW)
        if is_unrewarded or len(self.recent) < FEW or self.large_step == -math.inf:
            self.large_step = self._largest_step
        return None

    def _lone_first_reward(self) -> int | None:
        """If nothing like it has come since, it was no reward, but the start of the blow-up."""
        readings = self.since(self.first_reward) if self.first_reward else []
        large = [x.step for x in readings if _log(x.grad_norm) > self.large_step - _BLOW_UP]
        return self.first_reward if large == [self.first_reward] else None

    def _start_above(self, bar: float, now: Reading) -> int:
        """The level follows the loss by a few steps."""
        earlier = (reading for reading, _ in islice(reversed(self.recent), FEW - 1))
        return min((x.step for x in earlier if self._loss(x) > bar), default=now.step)


def _is_high(series: Series, value: float) -> bool:
    if value <= series.highest:  # the run has lived with that, and was well
        return False
    has_leapt = value > series.usual + series.leap_margin()
    return has_leapt or min(value, series.level) > series.usual + series.shift_margin()


def _log(value: float | None) -> float:
    """NaN unless it is positive and finite."""
    return math.log(value) if value is not None and 0 < value < math.inf else math.nan
