"""When the loss rises, earlier and present weights take turns on the data, and no step is taken.

If the earlier ones fail too, it is the data. If only the present ones do, the steps did it.
"""

import copy
import logging
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from funclip._incidents.past import RECENT, Past
from funclip._incidents.reading import Reading
from funclip._incidents.series import FEW, median
from funclip._incidents.trial import Trial

_COPY_EVERY = 50  # steps
_IN_A_ROW = 3  # steps with harm, before a trial
_LOWEST_RATE_FACTOR = 2**-10


class Weights(Protocol):
    """A framework's, with their running statistics."""

    def copy(self, spare: Any) -> Any:
        """On the host. `spare` is None, or a copy that is no longer needed."""

    def put(self, copy: Any) -> None: ...


class _Copy(NamedTuple):
    step: int
    weights: Any
    past: Past


@dataclass
class _Turns:
    """A trial that is under way. Its losses are those since the data was last bad."""

    first_step: int
    bar: float  # over which the earlier weights have failed
    earlier: list[float] = field(default_factory=list)
    present: list[float] = field(default_factory=list)
    bad_steps: list[int] = field(default_factory=list)


class Healing:
    """It is given each step's loss. All ranks that give it the same losses act alike."""

    def __init__(self, weights: Weights, warns: bool, rate_factor: float = 1.0) -> None:
        self.rate_factor = rate_factor
        self._weights = weights
        self._warns = warns
        self._past = Past(rl=False)
        self._copies = deque[_Copy]()  # at most two; the older has stood the test of time
        self._turns: _Turns | None = None
        self._hurt = 0  # steps in a row
        self._skipped = 0  # likewise
        self._returns = 0  # to the same copy
        self._last_trial = 0  # its last step

    @property
    def is_in_trial(self) -> bool:
        return self._turns is not None

    @property
    def earlier(self) -> Any:
        """The copy whose turn it is on the next step, or None."""
        turns = self._turns
        is_its_turn = turns is not None and len(turns.earlier) == len(turns.present)
        return self._copies[0].weights if is_its_turn else None

    def follow(self, step: int, loss: float, may_skip: bool) -> bool:
        """Outside a trial. Whether to skip that step, which it `may` if it is still to be taken."""
        harm = self._past.read(Reading(step, loss=loss))
        if harm is None or harm.kind == "stalled":
            self._hurt = self._skipped = 0
            return False
        self._hurt += 1
        first_step = harm.since if self._hurt == 1 else step - self._hurt + 1
        if self._hurt < _IN_A_ROW and harm.since == step:
            is_skipped = may_skip and harm.kind == "loss_rise"
        elif self._copies and self._copies[0].step < first_step:
            then = self._copies[0].past
            bar = then.losses.level + then.losses.shift_margin(then.loss_unit())
            self._turns = _Turns(first_step, max(bar, self._past.loss_bar()))
            is_skipped = may_skip
        else:
            if self._hurt == _IN_A_ROW:
                self._warn(f"the loss rose at step {first_step}, with no earlier weights to try.")
            is_skipped = False
        self._skipped += is_skipped
        return is_skipped

    def copy_if_due(self, step: int) -> None:
        """After that step's update."""
        past, copies = self._past, self._copies
        is_due = not copies or step - max(copies[-1].step, self._last_trial) >= _COPY_EVERY
        is_well = self._is_well(past.losses.level)
        if is_due and is_well and not self._hurt and not self.is_in_trial:
            spare = copies.popleft().weights if len(copies) == 2 else None
            copies.append(_Copy(step, self._weights.copy(spare), copy.deepcopy(past)))
            self._returns = 0

    def judge(self, step: int, loss: float) -> Trial | None:
        """In a trial, with the present weights in place. The step is to be skipped."""
        turns = self._turns
        assert turns is not None
        self._skipped += 1
        self._last_trial = step
        if self.earlier is None:
            turns.present.append(math.inf if math.isnan(loss) else loss)
        elif loss <= turns.bar:
            turns.earlier.append(loss)
        else:
            turns.bad_steps.append(step)
            turns.earlier, turns.present = [], []

        earlier, present = median(turns.earlier), median(turns.present)
        copy_step = self._copies[0].step
        trial = Trial(turns.first_step, 0, copy_step, earlier, present, self._skipped)
        if turns.bad_steps[-1:] == [step] and self._skipped >= RECENT:
            self._copies.clear()
            self._past = Past(rl=False)
            return self._conclude(trial._replace(last_bad_step=step, took_data=True))
        rounds = len(turns.present)
        margin = self._copies[0].past.losses.shift_margin(abs(earlier))
        is_clear = present <= earlier or present > earlier + 2 * margin
        if self.earlier is None or rounds < (2 if is_clear else FEW):
            return None

        is_worse = present > earlier + margin / 2
        # One failure beside weights that are worse is a noisy batch, and no shard.
        if len(turns.bad_steps) > is_worse:
            trial = trial._replace(last_bad_step=turns.bad_steps[-1])
        if is_worse and not self._is_well(earlier):  # the run has learned much since
            self._past = copy.deepcopy(self._copies[0].past)
        elif not is_worse and present > self._past.loss_bar():  # nothing would lower it
            self._past = Past(rl=False)
        for value in turns.earlier if is_worse else turns.present:
            self._past.read(Reading(step, loss=value), is_ordinary=True)
        return self._conclude(self._go_back(trial) if is_worse else trial)

    def _is_well(self, level: float) -> bool:
        """Whether it is nearer to the best than to a shift."""
        return level <= (self._past.losses.lowest + self._past.loss_bar()) / 2

    def _go_back(self, trial: Trial) -> Trial:
        good = self._copies[0]
        self._weights.put(good.weights)
        self._copies = deque([good])
        trial = trial._replace(went_back=True)
        if trial.cause == "data":
            return trial
        if self.rate_factor <= _LOWEST_RATE_FACTOR:
            return trial._replace(gave_up=True)
        self._returns += 1
        self.rate_factor /= 2**self._returns
        return trial._replace(rate_cut=2**self._returns)

    def _conclude(self, trial: Trial) -> Trial:
        self._turns = None
        self._hurt = self._skipped = 0
        kind = "nonfinite" if trial.present_loss == math.inf else "loss_rise"
        self._warn(f"{kind} at step {trial.first_step}. {trial}")
        return trial

    def _warn(self, text: str) -> None:
        if self._warns:
            logging.getLogger("funclip").warning("funclip: %s", text)


def held_metrics(is_earlier: bool, trial: Trial | None) -> dict[str, float]:
    """Of a step of a trial."""
    metrics = {"skipped": 1.0, "skipped_loss": 1.0, "on_earlier_weights": float(is_earlier)}
    return metrics | (trial.metrics() if trial else {})
