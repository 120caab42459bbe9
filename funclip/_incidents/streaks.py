"""Readings in a row of which something holds."""

from typing import Self

# In steps.
BRIEF = 25  # more than a loss scaler needs to find its scale
LONG = 100  # more than a robust spike_limit skips of a bad shard


class Streak:
    def __init__(self) -> None:
        self.readings = 0
        self.first = 0
        self.last = 0

    def follow(self, step: int, holds: bool) -> Self:
        if not self.readings:
            self.first = step
        self.last = step
        self.readings = self.readings + 1 if holds else 0
        return self

    def has_lasted(self, steps: int, readings: int) -> bool:
        return self.readings >= readings and self.last - self.first + 1 >= steps

    def __str__(self) -> str:
        steps = f"step {self.first} to {self.last}"
        has_every_step = self.readings > self.last - self.first
        return f"from {steps}" if has_every_step else f"in {self.readings} log lines, from {steps},"
