"""A run's past, and the rules by which a step stands out from it. docs/debugging.md states them."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from funclip._incidents.reading import Reading

WINDOW, LEAST = 64, 5  # readings
_DOUBT = 16  # readings, after which margins are still twice as wide as in the end
_FIRST_STEPS = 32  # in which a norm may still be falling from a high start
_STEP_NOISES, _LEVEL_NOISES = 4.0, 3.0

# Factors on the norm.
_SPIKE, _OVER_OTHER_JUMPS = 6.0, 3.0
_CLIMB, _CLIMB_WHILE_LEARNING, _COLLAPSE = 10.0, 100.0, 100.0
_TOO_STEEP = 1e6  # times the loss
_LONGER_UPDATE = 3.0

_RISE = 0.15  # of the loss
_PROGRESS_SHARE = 0.1  # of what the run has gained, which a rise must undo too
_LEAP = 3  # times the margin of a rise

# The first rewards dwarf all that came before, and show how large a step may be.
_FIRST_REWARDS_STEPS, _FIRST_REWARD, _LATER_REWARD = 500, 1e6, 30.0
_IDLE_NORM, _ZERO_LOSS = 3e-3, 1e-3
_LARGEST_ENTROPY_BONUS, _LARGEST_IDLE_KL = 0.5, 3e-5


class Signs(NamedTuple):
    """How one reading stands out."""

    norm_is_high: bool = False
    norm_has_climbed: bool = False
    norm_has_collapsed: bool = False
    loss_is_high: bool = False
    loss_has_leapt: bool = False
    loss_has_crept_up: bool = False
    update_is_long: bool = False


@dataclass
class Series:
    """The recent values of one number. Each statistic is NaN until there are enough."""

    ordinary: list[float] = field(default_factory=list)  # without those of an incident
    latest: list[float] = field(default_factory=list)  # with them
    count: int = 0
    usual: float = math.nan
    level: float = math.nan  # where it is now, without the noise of single steps

    def add(self, value: float, is_ordinary: bool) -> None:
        self.latest, self.count = [*self.latest[1 - WINDOW :], value], self.count + 1
        if is_ordinary:
            self.ordinary = [*self.ordinary[1 - WINDOW :], value]
        if self.count >= LEAST:
            self.usual = median(self.ordinary)
            self.level = median(self.latest[-self.level_length :])

    @property
    def level_length(self) -> int:
        """Early on a run moves quickly, and a log may have few lines in all."""
        return min(max(LEAST, self.count // 8), WINDOW // 2)

    def noise(self) -> float:
        """From differences, so that a trend doesn't count."""
        return median([abs(b - a) for a, b in pairwise(self.ordinary)])

    @property
    def doubt(self) -> float:
        """A few values may well lie closer together than the next ones will."""
        return 1 + _DOUBT / max(self.count, 1)


@dataclass
class Past:
    """Plain numbers, which a checkpoint can hold. NaN stands for what isn't known yet.

    Norms are kept as logarithms, so that their noise is a ratio.
    """

    norms: Series = field(default_factory=Series)
    losses: Series = field(default_factory=Series)
    update_ratios: Series = field(default_factory=Series)
    learning_rates: list[float] = field(default_factory=list)
    steps: int = 0
    has_sparse_rewards: bool = False
    first_loss: float = math.nan
    best_loss: float = math.nan
    longest_update: float = math.nan
    largest_norm: float = math.nan
    first_level: float = math.nan  # of the norm
    lowest_level: float = math.nan
    # The loss when it last moved, and the range of the norm's level since then.
    plateau_loss: float = math.nan
    plateau_low: float = math.nan
    plateau_high: float = math.nan

    def signs(self, now: Reading) -> Signs:
        norm, level = now.log_norm, self.norms.level
        if self.has_sparse_rewards:
            most = _FIRST_REWARD if self.steps < _FIRST_REWARDS_STEPS else _LATER_REWARD
            # A policy's norm fades between rewards. Only a cliff after steady rewards counts.
            were_dense = self.largest_norm - self.first_level < math.log(_LATER_REWARD)
            has_collapsed = were_dense and self._has_moved(self.norms.usual - level, _COLLAPSE)
            is_high = norm - self.largest_norm > math.log(most)
            return Signs(norm_is_high=is_high, norm_has_collapsed=has_collapsed)
        climbs_in_vain = now.loss is not None and self._has_moved(level - self.plateau_low, _CLIMB)
        has_climbed = self._has_moved(level - self.lowest_level, _CLIMB_WHILE_LEARNING)
        excess = math.nan if now.loss is None else now.loss - self.losses.usual
        is_high = self._is_a_rise(excess, _STEP_NOISES)
        longer = _LONGER_UPDATE * self.update_ratios.doubt
        return Signs(
            norm_is_high=self._is_a_spike(norm),
            norm_has_climbed=has_climbed or climbs_in_vain,
            norm_has_collapsed=self._has_moved(self.plateau_high - level, _COLLAPSE),
            loss_is_high=is_high,
            loss_has_leapt=is_high and self._is_a_leap(excess),
            loss_has_crept_up=self._is_a_rise(self.losses.level - self.best_loss, _LEVEL_NOISES),
            update_is_long=now.update_ratio > longer * self.longest_update,
        )

    def has_ramped_up_to(self, now: Reading) -> bool:
        """Whether the last norms had already come most of the way to this high one."""
        before = median(self.norms.latest[-3:]) - self.norms.usual
        return before > max(math.log(2), (now.log_norm - self.norms.usual) / 2)

    def is_still_above(self, usual_norm: float, usual_loss: float, now: Reading) -> bool:
        """Whether the run, though nothing stands out now, has not come back to where it was."""
        if self.has_sparse_rewards:
            return False
        excess = median(self.losses.latest[-LEAST:]) - usual_loss
        has_high_loss = excess > _RISE / 3 * abs(usual_loss) and excess > self.losses.noise()
        return has_high_loss or self._has_moved(now.log_norm - math.log(usual_norm), _SPIKE / 2)

    def began_too_steep(self) -> bool:
        """Whether the norm has been out of all proportion to the loss from the first step on."""
        is_a_fit = self.first_loss > 0 and not self.has_sparse_rewards
        return is_a_fit and self.lowest_level > math.log(_TOO_STEEP * self.first_loss)

    def may_be_idle(self) -> bool:
        """Whether a gradient of zero is to be expected."""
        return self.has_sparse_rewards or self.losses.level < _ZERO_LOSS * self.first_loss

    def add(self, now: Reading, stride: int, is_ordinary: bool) -> None:
        """`stride` is the number of steps that the reading stands for."""
        self.steps += stride
        if not math.isnan(norm := now.log_norm):
            self.norms.add(norm, is_ordinary)
        # A loss that was skipped is that of bad data, and says nothing of where the run stands.
        if now.loss is not None and math.isfinite(now.loss) and not now.skipped_for_loss:
            self.losses.add(now.loss, is_ordinary)
        if 0 < now.update_ratio < math.inf:
            self.update_ratios.add(now.update_ratio, is_ordinary)
        if not math.isnan(now.learning_rate):
            self.learning_rates = [*self.learning_rates[1 - WINDOW :], now.learning_rate]
        self._look_at_the_start()
        if is_ordinary:
            self._follow_levels(now)

    def start_from_here(self) -> None:
        """The run has settled somewhere else, which is now what is usual."""
        for series in (self.norms, self.losses, self.update_ratios):
            series.ordinary, series.usual = series.latest, median(series.latest)
        self.first_level = self.lowest_level = self.plateau_low = self.plateau_high = math.nan
        self.best_loss = self.longest_update = math.nan

    def _is_a_spike(self, norm: float) -> bool:
        usual = self.norms.usual
        if not self._has_moved(norm - usual, _SPIKE, _STEP_NOISES):
            return False
        # Where the tail is heavy, large jumps keep coming.
        jump = max((b - max(a, usual) for a, b in pairwise(self.norms.ordinary)), default=0)
        return norm - usual > jump + self.norms.doubt * math.log(_OVER_OTHER_JUMPS)

    def _has_moved(self, distance: float, factor: float, noises: float = _LEVEL_NOISES) -> bool:
        return distance > math.log(factor) and distance > noises * self.norms.noise()

    def _is_a_rise(self, excess: float, noises: float) -> bool:
        gained = self.first_loss - min(self.losses.usual, self.best_loss)
        is_large = excess > _RISE * abs(self.losses.usual) and excess > _PROGRESS_SHARE * gained
        return is_large and excess > noises * self.losses.doubt * self.losses.noise()

    def _is_a_leap(self, excess: float) -> bool:
        is_worse_than_untrained = self.losses.usual + excess > self.first_loss
        return is_worse_than_untrained and self._is_a_rise(excess / _LEAP, _STEP_NOISES)

    def _look_at_the_start(self) -> None:
        """A policy's loss starts near zero, and says nothing of how well the run goes."""
        if self.losses.count == LEAST:
            first, self.first_loss = self.losses.latest[0], self.losses.level
            rises_from_zero = 0 <= first < min(_ZERO_LOSS, self.first_loss / 2)
            least = min(first, self.first_loss)
            is_a_regularizer = -_LARGEST_ENTROPY_BONUS < least < _LARGEST_IDLE_KL
            self.has_sparse_rewards = rises_from_zero or is_a_regularizer
        elif self.norms.count == LEAST and not self.losses.count:
            self.has_sparse_rewards = self.norms.level < math.log(_IDLE_NORM)

    def _follow_levels(self, now: Reading) -> None:
        norm, loss = self.norms.level, self.losses.level
        if now.loss is not None:
            has_moved = not abs(loss - self.plateau_loss) <= _RISE * abs(self.plateau_loss)
        else:  # a slow fall of the norm may be convergence, so only a cliff counts
            has_moved = self.norms.count % WINDOW == 0
        if has_moved or self.steps < _FIRST_STEPS:
            self.plateau_loss, self.plateau_low, self.plateau_high = loss, norm, norm
        self.plateau_low = _least(self.plateau_low, norm)
        self.plateau_high = _most(self.plateau_high, norm)
        self.lowest_level = _least(self.lowest_level, norm)
        if math.isnan(self.first_level) and self.steps >= _FIRST_STEPS:
            self.first_level = self.lowest_level
        self.largest_norm = _most(self.largest_norm, now.log_norm)
        self.best_loss = _least(self.best_loss, loss)
        self.longest_update = _most(self.longest_update, self.update_ratios.level)


def median(values: list[float]) -> float:
    """NaN of none."""
    return statistics.median(values) if values else math.nan


def _least(known: float, new: float) -> float:
    return new if math.isnan(known) else min(known, new)


def _most(known: float, new: float) -> float:
    return new if math.isnan(known) else max(known, new)
