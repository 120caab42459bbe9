"""Steps an engine for the wrapper or a callback, and tells what it did. Rank 0 warns for all."""

import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funclip._recording.journal import Bookmark, Journal
from funclip._steps.limits import Factor
from funclip.bridge._compat.torch_amp import UNSCALED, Scaling
from funclip.bridge._distributed.collectives import barrier, mean_over_ranks, rank
from funclip.bridge._engine.buffers import Outcome
from funclip.bridge._engine.checkpoint import INCIDENTS
from funclip.bridge._engine.decision import Answer, Verdict
from funclip.bridge._engine.engine import Engine, Figures, Result
from funclip.bridge._engine.fused import Fused
from funclip.bridge._engine.options import NOT_UNDER_RL
from funclip.bridge._engine.state import EngineState
from funclip.bridge._grads.devices import upload
from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._healing.driver import Driver
from funclip.bridge._suspects.tracker import Tracker
from funclip.bridge._watch.arrivals import Arrivals, Context
from funclip.bridge._watch.hints import Hints


class Loaded(NamedTuple):
    """A `state_dict` that has been found to fit."""

    state: EngineState
    bookmark: Bookmark | None = None


class Watch:
    """The other arguments are those of a `Journal`."""

    def __init__(
        self, engine: Engine, folder: Path | None = None, prefix: str = "", group: str = ""
    ) -> None:
        options = engine.options
        self.engine = engine
        self.prefix = prefix
        self.tracker = None
        if options.track_examples and engine.model is not None:
            self.tracker = Tracker(engine.model, options.examples_from)
        self._arguments = engine, folder, prefix, group
        self._journal = Journal(folder, prefix, group, bool(options.rl))
        self._arrivals = Arrivals(self._journal, engine, self.tracker)
        self.healer = Driver(engine, options.examples_from == "calls") if options.heal else None
        self._hints = Hints(tells_of_a_skip=options.skipping.is_unasked)
        self._lock = threading.RLock()  # another thread may ask for the history
        weakref.finalize(self, self._journal.write)  # a plain loop doesn't say when it is done

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, self._arguments, {"bookmark": self._bookmark()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.restore(Loaded(self.engine.state, self._parsed(pickled["bookmark"])))

    def clip(
        self,
        scaling: Scaling = UNSCALED,
        loss: Tensor | float | None = None,
        *,
        fused: Fused | None = None,
        step: int | None = None,
    ) -> Result:
        """As the engine does. `step` is its number in incidents, if a trainer counts the steps."""
        engine = self.engine
        if self.tracker is not None and any(p.grad is not None for p in engine.parameters()):
            self.tracker.hooks.check()
        if self.healer is not None:
            loss = self._mean_for_healing(loss)
            number = step or engine.state.step_count + self._journal.held + 1
            if self.healer.judge(number, loss):
                return self._hold(self.healer, number, scaling, loss)
        result = engine.clip(scaling, loss, fused=fused)
        if (figures := result.figures) is None:
            return result
        if engine.options.incidents:
            with self._lock:
                number = step or engine.state.step_count + self._journal.held
                self._arrivals.add(figures, self._context(number, figures))
        elif rank() == 0:
            self._hints.add(figures, scaling.has_scaler, engine.buffers is not None)
        if figures.stall is not None:
            raise figures.stall
        return result

    def look(self, scaling: Scaling, loss_scale: Tensor | None) -> None:
        """Apart from `clip`, since gradients may be clipped before a scaler shows itself."""
        if self.engine.buffers is not None and scaling.has_scaler:
            self.engine.buffers.note_scaler()
        with self._lock:
            self._arrivals.look(scaling.has_scaler, loss_scale, self.engine.state.device)

    def metrics(self, may_lag: bool = False) -> dict[str, Tensor]:
        metrics = self.engine.metrics(may_lag)
        if self.healer is None:
            return metrics
        healing: dict[str, Any] = self.healer.metrics()
        if self.healer.held:
            healing |= {"grad_norm": self._held_norm, "stepped": 0}
        healing["skipped_total"] = metrics["skipped_total"] + self._journal.held
        device = metrics["grad_norm"].device
        return metrics | {k: upload(torch.as_tensor(x).float(), device) for k, x in healing.items()}

    def counts(self, may_lag: bool = False) -> Tensor:
        """Of steps, clipped steps and skipped steps."""
        counts = (self.engine.state if may_lag else self.engine.state.decided()).counts()
        held = self._journal.held
        return counts + upload(np.array([held, 0, held]), counts.device) if held else counts

    def stepping(self) -> AbstractContextManager[None]:
        """Around the optimizer's step."""
        return nullcontext() if self.healer is None else self.healer.lowered_rate()

    def end_step(self) -> None:
        self._tell()
        if self.healer is not None:
            self.healer.end_step()

    def _tell(self, is_end: bool = False) -> None:
        """Call `on_incident`. It may save or raise, so the step must be over."""
        with self._lock:
            begun = self._arrivals.take_begun(is_end)
        if (on_incident := self.engine.options.on_incident) is not None:
            for incident in begun:
                on_incident(incident)

    def note_reward(self) -> None:
        """A trainer has stated one."""
        if self.engine.options.rl is None:
            if self.healer is not None:
                raise ValueError(f"{NOT_UNDER_RL} If this run is not that, pass rl=False.")
            self._journal.detector.past.rl = True

    def count_so_far(self) -> int:
        """Of the incidents in the steps that have been read."""
        return self._journal.detector.count

    @contextmanager
    def journal(self) -> Iterator[Journal]:
        """With every step so far, for which it waits. The record then has them too."""
        if not self.engine.options.incidents:
            raise ValueError("No incidents and no history are being kept. Pass incidents=True.")
        with self._lock:
            self._arrivals.wait()
            self._journal.write()
            yield self._journal

    def finish(self) -> None:
        """Warn of what is still unread, write it, and let go of the model."""
        self.engine.buffers = None
        if self.tracker is not None:
            self.tracker.hooks.remove()
            barrier()  # so that every rank has posted its last suspects
        if self.engine.options.incidents:
            with self.journal() as journal:
                journal.write()
            self._tell(is_end=True)

    def state_dict(self) -> dict[str, Any]:
        bookmark = self._bookmark()
        return self.engine.state_dict() | ({INCIDENTS: bookmark} if bookmark else {})

    def load(self, saved: Mapping[str, Any]) -> Loaded:
        """For `restore`. A `state_dict` that doesn't fit is refused, and nothing changes."""
        return Loaded(self.engine.load(saved), self._parsed(saved.get(INCIDENTS)))

    def restore(self, loaded: Loaded) -> None:
        self.engine.state = loaded.state
        if self.engine.options.incidents:
            with self.journal() as journal:
                journal.go_to(loaded.bookmark)
                if self.tracker is not None:
                    self.tracker.go_back(journal)
                if self.healer is not None:
                    self.healer.start(journal.rate_factor)

    def go_on_from(self, earlier: "Watch") -> None:
        """Its incidents and record are those of this run too. The clipper starts anew."""
        self.restore(Loaded(self.engine.state, self._parsed(earlier._bookmark())))

    def forget(self) -> None:
        parameters = self.engine.parameters()
        self.restore(Loaded(self.engine.binding.initial_state(parameters)))

    def _mean_for_healing(self, loss: Tensor | float | None) -> Tensor:
        if loss is None:
            raise ValueError("heal needs the loss, on every rank. Call step(value=loss).")
        loss = loss.full_tensor() if is_dtensor(loss) else torch.as_tensor(loss)
        return mean_over_ranks(loss.detach().float().reshape(()))

    def _hold(self, healer: Driver, step: int, scaling: Scaling, loss: Tensor) -> Result:
        """A step that healing skips. The clipper never sees it, and so learns nothing from it."""
        engine = self.engine
        norm = engine.norm()
        norm = norm if scaling.scale is None else norm / scaling.scale.to(norm.device)
        self._held_norm = float(norm)
        # Healing has itself put the right statistics in place, after any pass of other weights.
        is_undone = not (healer.held["on_earlier_weights"] or healer.held.get("trial_went_back"))
        if engine.buffers is not None and not engine.buffers.is_idle():
            outcome = Outcome(torch.tensor(is_undone), torch.tensor(False), is_known_taken=False)
            engine.buffers.settle(outcome, has_scaler=True, is_same_step=False)
        verdict = Verdict(self._held_norm, 0, 0, math.nan, math.nan, 1, 1, 0)
        answer = Answer(np.array(verdict), np.zeros(0), Factor(np.ones(1), np.ones(1)))
        figures = Figures(answer, verdict, torch.zeros(0), loss, has_all_gradients=True, stall=None)
        with self._lock:
            self._journal.held += 1
            self._journal.rate_factor = healer.healing.rate_factor
            self._arrivals.add(figures, self._context(step, figures)._replace(part_names=[]))
        return Result(norm, should_step=False)

    def _bookmark(self) -> str | None:
        if not self.engine.options.incidents:
            return None
        with self.journal() as journal:
            return journal.bookmark()

    def _parsed(self, text: object) -> Bookmark | None:
        is_wanted = self.engine.options.incidents and text is not None
        return self._journal.parse(text) if is_wanted else None

    def _context(self, step: int, figures: Figures) -> Context:
        engine = self.engine
        binding = engine.binding
        is_whole = figures.has_all_gradients and binding.groups.pipeline is None
        rate = (getattr(engine.owner, "param_groups", None) or [{}])[0].get("lr", math.nan)
        is_on_host = isinstance(rate, int | float) or getattr(rate, "is_cpu", False)
        return Context(
            step,
            binding.part_names if binding.agreement.by_part else [],
            frozen=() if is_whole else binding.frozen_parts(engine.parameters()),
            clips_by_norm=binding.clips_by_norm,
            learning_rate=float(rate) if is_on_host else math.nan,
            is_sgd=engine.is_sgd(),
            keeps_buffers=engine.buffers is not None,
            healing={} if self.healer is None else self.healer.metrics(),
        )
