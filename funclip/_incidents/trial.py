"""What healing found when it tried earlier weights, and what it did. A row of a run can hold it."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

Cause = Literal["data", "steps"]


class Trial(NamedTuple):
    first_step: int  # of the harm
    last_bad_step: int  # on which the earlier weights failed too, or 0
    copy_step: int  # of those weights
    earlier_loss: float
    present_loss: float
    skipped: int
    rate_cut: int = 1  # what the rate was divided by
    went_back: bool = False
    took_data: bool = False  # as the new data
    gave_up: bool = False

    @property
    def cause(self) -> Cause | None:
        if self.last_bad_step:
            return "data"
        return "steps" if self.went_back else None

    def metrics(self) -> dict[str, float]:
        return dict(zip(COLUMNS, map(float, self), strict=True))

    @classmethod
    def in_row(cls, metrics: Mapping[str, Any]) -> Self | None:
        if not metrics.get(COLUMNS[0], 0) > 0:
            return None
        kinds = cls.__annotations__.values()
        return cls(*(kind(metrics[name]) for kind, name in zip(kinds, COLUMNS, strict=True)))

    def __str__(self) -> str:
        weights = f"The weights of step {self.copy_step}"
        shard = f"{weights} failed on steps {self.first_step} to {self.last_bad_step} too"
        losses = (
            f"a loss of {self.earlier_loss:.3g} on the same data, against {self.present_loss:.3g}"
        )
        if self.took_data:
            return f"{shard}. That data is now taken as usual; the wait cost {self.skipped} steps."
        if self.last_bad_step:
            ending = f" Then they had {losses}, so went back to them." if self.went_back else ""
            return f"{shard}, so the data did the harm. Skipped {self.skipped} steps.{ending}"
        if not self.went_back:
            return f"{weights} have {losses}, which shows no cause. Skipped {self.skipped} steps."
        action = "halved the rate" if self.rate_cut == 2 else f"divided the rate by {self.rate_cut}"
        if self.gave_up:
            action = "gave up: a far lower rate has not helped, so look at the model"
        finding = f"{weights} have {losses}, so the steps since did the harm."
        return f"{finding} Went back to them, and {action}."


COLUMNS = tuple(f"trial_{name}" for name in Trial._fields)
