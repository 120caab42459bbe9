"""One incident while it lasts: its peaks, the evidence for its cause, and the words for both."""

import math
from dataclasses import dataclass, field

from funclip._incidents.incident import KINDS, RUNNING_STATISTICS, Incident, Kind, compared
from funclip._incidents.layers import times
from funclip._incidents.past import Signs
from funclip._incidents.reading import Reading
from funclip._incidents.suspects import NAMED, Lineup, Spread, Suspect, worst

CALM = 3  # readings, after which a run counts as recovered
_LONG_CALM = 10
_GRADUAL = 10  # steps, to the peak of the loss
_HIGHER_RATE = 3  # times the recent learning rate
_LOWER_RATE = "Try a lower learning rate."
_HAS_STOPPED = "every step is skipped or lost, so training has stopped."
_SKIP_BY_LOSS = "skip_loss_above=funclip.spike_limit(robust=True)"
_SPREADS: dict[Spread | None, str] = {
    "few": "It came from a few examples.",
    "all": "It came from all the examples.",
}


@dataclass
class Episode:
    """Plain values, which a checkpoint can hold. NaN stands for what isn't known."""

    step: int
    first_reading: int
    usual_norm: float
    usual_loss: float
    usual_rate: float
    kind: Kind | None = None  # until the signs have lasted long enough to mean something
    last_step: int = 0
    is_back: bool = False  # to where it was
    # Counts of readings.
    hurt: int = 0
    calm: int = 0  # since the last one that was hurt
    since_peak: int = 0
    returns: int = 0  # after it had seemed to be over

    norm: float = math.nan
    norm_step: int | None = None
    action: str = ""  # what was done on that step
    layers: list[str] = field(default_factory=list)
    where: str = ""
    first_loss: float = math.nan
    has_crept_up: bool = False
    loss: float = math.nan
    loss_step: int | None = None
    loss_rose: bool = False
    skips_for_loss: int = 0
    has_collapsed: bool = False
    has_no_gradient: bool = False
    spoils_buffers: bool = False
    rate_growth: float = 1.0
    update_growth: float = 1.0
    examples: list[Suspect] = field(default_factory=list)
    spread: Spread | None = None

    def add(self, now: Reading, signs: Signs, longest_update: float) -> None:
        """A reading that was hurt."""
        self.returns, self.is_back = self.returns + (self.calm >= CALM), False
        self.last_step, self.hurt, self.calm = now.step, self.hurt + 1, 0
        self.loss_rose |= signs.loss_is_high or signs.loss_has_crept_up or now.has_bad_loss
        self.skips_for_loss += now.skipped_for_loss
        self.has_collapsed |= signs.norm_has_collapsed and self.kind is None
        self.has_no_gradient = now.grad_norm == 0 and not now.skipped
        self.spoils_buffers |= now.has_bad_norm and now.skipped and not now.keeps_buffers
        self.has_crept_up |= signs.loss_has_crept_up and self.kind is None
        may_be_the_cause = self.hurt == 1 or self.rate_growth > 1
        if may_be_the_cause and now.learning_rate > _HIGHER_RATE * self.usual_rate > 0:
            self.rate_growth = max(self.rate_growth, now.learning_rate / self.usual_rate)
        if signs.update_is_long:
            self.update_growth = max(self.update_growth, now.update_ratio / longest_update)
        if now.has_norm and (self.norm_step is None or self._is_worse_norm(now.grad_norm)):
            self.norm, self.norm_step, self.since_peak = now.grad_norm, now.step, 0
            self.action = _action(now)
        if now.loss is not None and (self.loss_step is None or _is_worse(now.loss, self.loss)):
            self.first_loss = now.loss if self.loss_step is None else self.first_loss
            self.loss, self.loss_step, self.since_peak = now.loss, now.step, 0

    def add_examples(self, lineup: Lineup) -> None:
        """The first that tell few from all decide, since a few bad ones can go on to hurt all."""
        self.examples = worst([*self.examples, *lineup.worst], NAMED)
        self.spread = self.spread or lineup.spread()

    def is_outdone_by(self, kind: Kind | None) -> bool:
        """Something worse, well after the run had recovered, has a cause of its own."""
        if kind is None or self.kind is None:
            return False
        return self.calm >= _LONG_CALM and KINDS.index(kind) > KINDS.index(self.kind)

    def worsen(self, kind: Kind) -> None:
        self.kind = max(kind, self.kind or kind, key=KINDS.index)

    @property
    def peak_step(self) -> int | None:
        goes_by_loss = self.kind == "loss_rise" or self.norm_step is None
        return self.loss_step if goes_by_loss else self.norm_step

    def incident(self, run: int | None, prefix: str) -> Incident:
        assert self.kind is not None
        first, *others = filter(None, self._sentences())
        return Incident(
            self.step,
            self.kind,
            self.norm,
            self.usual_norm,
            self.layers,
            length=self.last_step - self.step + 1,
            run=run,
            prefix=prefix,
            account=" ".join([first, *(x[0].upper() + x[1:] for x in others)]),
            peak_step=self.peak_step,
            loss=None if self.loss_step is None else self.loss,
            usual_loss=None if math.isnan(self.usual_loss) else self.usual_loss,
            recovered=self.is_back,
            advice=self._advice(),
            examples=tuple(self.examples),
            spread=self.spread,
        )

    def _is_worse_norm(self, norm: float) -> bool:
        is_falling = self.has_collapsed and self.kind in (None, "drift")
        return 0 < norm < self.norm if is_falling else _is_worse(norm, self.norm)

    def _sentences(self) -> list[str]:
        def at(step: int | None) -> int | None:
            return None if step == self.step else step

        loss = norm = ""
        if self.loss_rose or self.skips_for_loss:
            loss = compared("loss", self.loss, self.usual_loss, at(self.loss_step))
        if self.norm_step is not None:
            norm = compared("gradient norm", self.norm, self.usual_norm, at(self.norm_step))
        action = self.action
        if self.skips_for_loss:
            count = (
                "1 step was" if self.skips_for_loss == 1 else f"{self.skips_for_loss} steps were"
            )
            action = f"{count} skipped for the loss."
        if self.kind == "stalled" and self.has_no_gradient:
            return ["there is no gradient.", loss]
        stall = "training stood still." if self.is_back else _HAS_STOPPED
        return [
            stall if self.kind == "stalled" else "",
            "the gradient has all but vanished, and stays so." if self._has_vanished() else "",
            *([norm, action, loss] if self.kind in ("spike", "drift") else [loss, norm, action]),
            f"Updates grew {times(self.update_growth)}." if self.update_growth > 1 else "",
            f"The learning rate had grown {times(self.rate_growth)}."
            if self.rate_growth > 1
            else "",
            self.where,
            _SPREADS.get(self.spread, ""),
            f"Largest example: {self.examples[0]}." if self.examples else "",
            f"It came back {self.returns} times." if self.returns > 1 else "",
            RUNNING_STATISTICS if self.spoils_buffers and self.kind == "nonfinite" else "",
        ]

    def _has_vanished(self) -> bool:
        return self.has_collapsed and self.kind == "drift"

    def _advice(self) -> str:
        first_rise, rise = self.first_loss - self.usual_loss, self.loss - self.usual_loss
        if self.rate_growth > 1 or self.update_growth > 1:
            return _LOWER_RATE
        if self.kind == "stalled" and self.has_no_gradient and not self.loss_rose:
            return "Check that backward runs, and reaches these parameters."
        if self.spread == "few":
            return "Look at the suspects, and mend or drop that data."
        if self.skips_for_loss:
            return "Look at the data of those steps. If it is good, raise skip_loss_above."
        if self._has_vanished():
            return "Look for dead or saturated units, or rewards that have all become alike."
        # A bad batch is at its worst at once. Weights that go astray take some steps.
        is_gradual = first_rise < rise / 2 and (self.loss_step or 0) - self.step >= _GRADUAL
        if self.kind == "drift" or self.has_crept_up or (self.loss_rose and is_gradual):
            return _LOWER_RATE
        is_sudden = self.loss_rose and first_rise >= rise / 2
        if self.kind not in ("spike", "loss_rise"):
            return ""
        if self.spread == "all" and is_sudden:
            return f"If whole batches are bad, try {_SKIP_BY_LOSS}; if not, a lower learning rate."
        if not is_sudden:
            return _LOWER_RATE if self.spread == "all" else ""
        if math.isnan(self.usual_rate):
            return f"Unless the learning rate jumped, look at the data, or try {_SKIP_BY_LOSS}."
        return f"Look at the data, or try {_SKIP_BY_LOSS}."


def _is_worse(value: float, peak: float) -> bool:
    return math.isfinite(peak) and not value <= peak


def _action(now: Reading) -> str:
    if now.skipped:
        return "The step was skipped."
    if now.has_bad_norm:
        return (
            "" if now.may_overflow else "The step was not skipped, so the weights may be spoiled."
        )
    if now.clip_scale < 1:
        return f"It was clipped to {now.grad_norm * now.clip_scale:.3g}."
    return "It was not clipped." if now.clip_scale == 1 else ""
