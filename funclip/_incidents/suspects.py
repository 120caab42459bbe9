"""The examples whose gradients stood out. Only their positions are kept, never their data."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from funclip._base.checks import check_fields
from funclip._incidents.layers import NAMED
from funclip._incidents.series import FEW, WINDOW, median

KEPT = 100
_ALL_ARE_LARGE, _STANDS_OUT, _ENOUGH_TO_TELL = 2.0, 5.0, 4

Spread = Literal["few", "all"]


@dataclass(frozen=True)
class Suspect:
    """An example with a large gradient.

    Attributes:
        step: the optimizer's, from 1.
        rank: the process that had it.
        micro_batch: which of that step's batches, in the order that the model saw them, from 0.
        row: in that micro-batch, from 0.
        index: in the data set, or None where that can't be known.
        ratio: an estimate of its gradient's norm, over that of a usual example. It is inf for an
            example that is not finite.
    """

    step: int
    rank: int
    micro_batch: int
    row: int
    index: int | None
    ratio: float

    def __str__(self) -> str:
        return f"{self.place} ({self.size})"

    @property
    def place(self) -> str:
        if self.index is not None:
            return f"row {self.index} of the data set"
        rank = f" on rank {self.rank}" if self.rank else ""
        return f"row {self.row} of micro-batch {self.micro_batch} of step {self.step}{rank}"

    @property
    def size(self) -> str:
        if self.ratio == math.inf:
            return "not finite"
        return f"{self.ratio:{',.0f' if 10 <= self.ratio < 1e6 else '.2g'}} times the usual"


def suspects_from_json(saved: Any) -> list[Suspect]:
    """From `vars` of each. Raises a TypeError if those are no suspects."""
    return [check_fields(Suspect(**fields)) for fields in saved]


def worst(suspects: Iterable[Suspect], most: int) -> list[Suspect]:
    """Worst first. A row of the data set counts once, however many epochs have seen it."""
    by_example: dict[object, Suspect] = {}
    for x in sorted(suspects, key=lambda x: (-x.ratio, x.step, x.rank, x.micro_batch, x.row)):
        by_example.setdefault(
            (x.step, x.rank, x.micro_batch, x.row) if x.index is None else x.index, x
        )
    return list(by_example.values())[:most]


class Lineup(NamedTuple):
    """One step's examples."""

    worst: list[Suspect]
    typical: float  # the median ratio
    size: int

    def spread(self) -> Spread | None:
        """Whether the step's norm came from a few examples or from all, if that shows."""
        if self.size < _ENOUGH_TO_TELL:
            return None
        largest = self.worst[0].ratio if self.worst else 0
        # In a small batch the median is noisy, so the worst is set against it as well.
        bar = max(_STANDS_OUT, self.typical) * self.typical if self.typical > 1 else _STANDS_OUT
        if largest >= bar:
            return "few"
        return "all" if self.typical >= _ALL_ARE_LARGE else None


class Ranking:
    """Compares one rank's examples with the usual one, and keeps the run's worst."""

    def __init__(self, suspects: Iterable[Suspect] = ()) -> None:
        self.suspects = list(suspects)
        self._medians: deque[float] = deque(maxlen=WINDOW)  # of the recent steps

    def add(
        self,
        step: int,
        rank: int,
        figures: Sequence[np.ndarray],
        indices: Sequence[Sequence[int] | None],
    ) -> Lineup:
        """The arguments have an entry for each micro-batch. A figure of zero isn't counted."""
        every = np.concatenate(figures).astype(float)
        every[np.isnan(every)] = math.inf
        counted = every[(every > 0) & (every < math.inf)]
        typical = median(counted.tolist())
        earlier = list(self._medians)
        if math.isfinite(typical):
            self._medians.append(typical)
        usual = median(earlier if len(earlier) >= FEW else list(self._medians))
        ratios = every / (1 if math.isnan(usual) else usual)
        if len(every) > 1 and np.isinf(every).all():  # then it is the weights, not the data
            return Lineup([], math.inf, len(every))

        starts = np.cumsum([0, *map(len, figures)])
        bar = self.suspects[-1].ratio if len(self.suspects) == KEPT else 0
        largest: list[Suspect] = []
        for place in np.argsort(-ratios, kind="stable")[:KEPT].tolist():
            if not ratios[place] > (0 if len(largest) < NAMED else bar):
                break
            batch = int(starts.searchsorted(place, "right")) - 1
            row, rows = place - int(starts[batch]), indices[batch]
            index = None if rows is None else rows[row]
            largest.append(Suspect(step, rank, batch, row, index, float(ratios[place])))
        self.merge([x for x in largest if x.ratio > bar])
        return Lineup(largest[:NAMED], typical / usual, len(every))

    def merge(self, suspects: Sequence[Suspect]) -> None:
        if suspects:
            self.suspects = worst([*self.suspects, *suspects], KEPT)
