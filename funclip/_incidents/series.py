"""The one rule by which a number stands out from its past. docs/debugging.md states it."""

import bisect
import math
import statistics
from collections import deque
from typing import NamedTuple

WINDOW = 64  # readings
FEW = 5
_SHIFT_NOISES = 1.25


class Margins(NamedTuple):
    """The least changes that count."""

    leap: float  # of one value
    shift: float  # of the level
    leap_noises: float


class Series:
    """A number over time. Each statistic is NaN until there are enough values."""

    def __init__(self, margins: Margins) -> None:
        self._margins = margins
        self._latest = deque[float](maxlen=FEW)
        self._ordinary = _Window()
        self._rises = _Window()
        self.level = math.nan  # of the latest values, ordinary or not
        self.usual = math.nan
        self.noise = math.nan
        self.start = math.nan  # the first value
        self.first = math.nan  # what was usual at first, and the extremes of that
        self.lowest = math.nan
        self.highest = math.nan

    def see(self, value: float) -> None:
        """Before it is judged."""
        self._latest.append(value)
        if len(self._latest) == FEW:
            self.level = sorted(self._latest)[FEW // 2]

    @property
    def low(self) -> float:
        """The level, or the last value if that is lower."""
        return min(self._latest[-1], self.level) if self._latest else math.nan

    def keep(self, value: float) -> None:
        """After it has been judged ordinary."""
        ordinary = self._ordinary.values
        if ordinary:
            self._rises.add(value - ordinary[-1])
        else:
            self.start = self.lowest = value
        self._ordinary.add(value)
        if len(ordinary) < FEW:
            return
        self.usual = self._ordinary.quantile(0.5)
        # From differences, so that a trend doesn't count; and from the large ones, so that a heavy
        # tail does. A few values may well lie closer together than the next ones will.
        doubt = 1 + 8 / len(ordinary)
        self.noise = doubt * max(0, self._rises.quantile(0.95))
        self.lowest = min(self.usual, self.lowest)
        if math.isnan(self.first):
            self.first = self.usual
        if len(ordinary) == WINDOW:
            self.highest = max(self.usual, self.highest)

    def leap_margin(self, unit: float = 1.0) -> float:
        return max(self._margins.leap_noises * self.noise, self._margins.leap * unit)

    def shift_margin(self, unit: float = 1.0) -> float:
        return max(_SHIFT_NOISES * self.noise, self._margins.shift * unit)


class _Window:
    """The last values, in order of time and of size."""

    def __init__(self) -> None:
        self.values = deque[float]()
        self._sorted: list[float] = []

    def add(self, value: float) -> None:
        if len(self.values) == WINDOW:
            del self._sorted[bisect.bisect_left(self._sorted, self.values.popleft())]
        self.values.append(value)
        bisect.insort(self._sorted, value)

    def quantile(self, share: float) -> float:
        return self._sorted[int(share * (len(self._sorted) - 1) + 0.5)]


def median(values: list[float]) -> float:
    """NaN of none."""
    return statistics.median(values) if values else math.nan
