"""What users are told."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from funclip._base.checks import check_fields
from funclip._incidents.suspects import Spread, Suspect, suspects_from_json
from funclip._incidents.trial import Cause

# From the mildest to the worst. An incident has the worst kind that any of its steps had.
Kind = Literal["drift", "spike", "throttled", "loss_rise", "nonfinite", "stalled"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Incident:
    """A stretch of steps that one cause hurt. `str` gives the line that is logged.

    Attributes:
        step: where it began, from 1.
        kind: "spike", "loss_rise", "drift", "nonfinite", "stalled" or "throttled".
        grad_norm: the peak of the norm before clipping; in a collapse, its low.
        usual_norm: the median of the norms before it, or NaN if there were too few.
        layers: up to five names, of those to look at first.
        length: how many steps it has lasted.
        run: under `vmap`, which run.
        prefix: with several optimizers or clippers, that of this one's metrics.
        account: what happened, and what was done about it.
        peak_step: where it was worst.
        loss: the peak of the loss, or None if that isn't known.
        usual_loss: the median of the losses before it, or None.
        recovered: whether the harm has stopped.
        advice: what to do, if the evidence decides that.
        examples: under `track_examples`, up to five with the largest gradients, worst first.
        spread: whether the norm came from a "few" examples or from "all", where that shows.
        best_loss: the lowest that the usual loss had been, or None.
        loss_after: the level that the loss came back to, or None.
        repeats: how often the harm came again, after it had stopped.
        skipped_for_loss: how many of its steps were.
        rate_growth: the learning rate over the usual one, if it had tripled; and else 1.
        update_growth: the same for `update_ratio`.
        action: the part of the account on what was done to its worst step.
        where: the part on the layers.
        cause: "data" or "steps", if a trial of healing has shown it; and else None.
        healing: what the last such trial found and did.

    Notes:
        - It is logged again if its kind or its advice changes, or it has lasted four times as long.
        - For a spike or a rise, `layers` are those that grew most. For a NaN they are those that
          have one, last first, since a NaN spreads backwards. JAX sorts a dict's keys, so there
          only numbered layers have an order. With `param_to_pgs`, layers are named only under
          `track_leaves=True`. Of layers without a gradient, all are listed.
    """

    step: int
    kind: Kind
    grad_norm: float
    usual_norm: float
    layers: list[str]
    length: int = 1
    run: int | None = None
    prefix: str = ""
    account: str = ""
    peak_step: int | None = None
    loss: float | None = None
    usual_loss: float | None = None
    recovered: bool = False
    advice: str = ""
    examples: tuple[Suspect, ...] = ()
    spread: Spread | None = None
    best_loss: float | None = None
    loss_after: float | None = None
    repeats: int = 0
    skipped_for_loss: int = 0
    rate_growth: float = 1.0
    update_growth: float = 1.0
    action: str = ""
    where: str = ""
    cause: Cause | None = None
    healing: str = ""

    def __str__(self) -> str:
        where = f"step {self.step}" + (f", for {self.length} steps" if self.length > 1 else "")
        where += "" if self.run is None else f", in run {self.run}"
        where += f", of {self.prefix.removesuffix('/')!r}" if self.prefix else ""
        ending = "It passed." if self.recovered else ""
        if self.loss_after is not None:
            ending = f"The loss came back to {self.loss_after:.3g}."
        sentences = self.account, self.healing, ending, self.advice
        return f"funclip: {self.kind} at {where}: {' '.join(filter(None, sentences))}"

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"examples": list(map(vars, self.examples))}

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        """Raises a TypeError or a KeyError if that is no incident."""
        self = cls(**saved | {"examples": tuple(suspects_from_json(saved["examples"]))})
        if self.kind not in KINDS:
            raise TypeError(f"kind is {self.kind!r}")
        return check_fields(
            self, kind=str, layers=list, examples=tuple, spread=str | None, cause=str | None
        )
