"""Bring each step's figures to the core's journal, without waiting for a device."""

import math
from collections import deque
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from funclip._incidents.episode import Examples
from funclip._incidents.incident import Incident
from funclip._incidents.reading import Reading
from funclip._recording.journal import Journal
from funclip._run.scan import reading
from funclip.bridge._distributed.collectives import rank
from funclip.bridge._engine.decision import Verdict
from funclip.bridge._engine.engine import Engine, Figures
from funclip.bridge._grads.arriving import LAG, send
from funclip.bridge._grads.devices import Vector
from funclip.bridge._grads.dlpack import record_event
from funclip.bridge._grads.gradients import plain
from funclip.bridge._grads.parameters import uncompiled
from funclip.bridge._suspects.tracker import Measured, Tracker, without_overflows


class Context(NamedTuple):
    """What the host knows of a step by itself."""

    step: int
    part_names: Sequence[str]  # empty if the step measured only the whole
    frozen: Container[str]
    clips_by_norm: bool  # if not, the verdict doesn't know what clipping did
    learning_rate: float
    is_sgd: bool
    keeps_buffers: bool
    healing: Mapping[str, float]  # its metrics


class _Sent(NamedTuple):
    verdict: Vector
    norms: Tensor
    loss: Tensor | float | None
    arrival: torch.Event | None  # if a device is still sending those
    context: Context
    number: int  # among all that were sent
    examples: Measured | None = None
    loss_scale: Tensor | None = None


class _ModelOrder:
    """An optimizer has its parameters group by group, but a NaN spreads by the model's order."""

    def __init__(self, model: nn.Module | None) -> None:
        named = () if model is None else model.named_parameters()
        self._places = {uncompiled(name): i for i, (name, _) in enumerate(named)}
        self._given: Sequence[str] | None = None

    def sort(self, names: Sequence[str], norms: np.ndarray) -> tuple[list[str], np.ndarray]:
        if names is not self._given:
            leaves = (name.partition("[")[0] for name in names)  # without a stacked layer's index
            places = [self._places.get(leaf, len(self._places)) for leaf in leaves]
            self._given, self._positions = names, np.argsort(places, kind="stable")
            self._names = [names[i] for i in self._positions]
        return self._names, norms[self._positions]


class Arrivals:
    def __init__(self, journal: Journal, engine: Engine, tracker: Tracker | None) -> None:
        self._journal = journal
        self._tracker = tracker
        self._order = _ModelOrder(engine.model)
        self._find_bad_weights = engine.bad_weights
        self._bad_weights: list[str] | None = None  # while the steps are not finite
        self._count = 0
        self._due = 0  # the number up to which `look` reads
        self._begun = deque[tuple[int, Incident]]()  # each with the number of its step
        self._sent = deque[_Sent]()
        self._is_scaled = False

    def add(self, figures: Figures, context: Context) -> None:
        is_read = figures.verdict is not None  # so the device is done, and a copy doesn't wait
        device = figures.norms.device
        copy = partial(_copy, device, is_read)
        verdict = figures.answer.verdict
        verdict = copy(verdict) if isinstance(verdict, Tensor) else verdict
        loss = copy(plain(figures.loss)) if isinstance(figures.loss, Tensor) else figures.loss
        norms = copy(figures.norms)
        arrival = None if is_read else record_event(device)
        self._count += 1
        self._due = self._count if is_read else max(self._due, self._count - LAG)
        self._sent.append(_Sent(verdict, norms, loss, arrival, context, self._count))

    def look(self, is_scaled: bool, loss_scale: Tensor | None, device: torch.device) -> None:
        """Read what has arrived. If a scaler is in use, the backward pass had its `loss_scale`."""
        self._is_scaled = is_scaled
        has_more = self._tracker is not None or loss_scale is not None
        if has_more and self._sent and self._sent[-1].examples is None:
            last = self._sent.pop()
            is_read = last.arrival is None
            copy = partial(_copy, device, is_read)
            examples = None if self._tracker is None else self._tracker.measure(loss_scale, copy)
            scale = None if loss_scale is None else copy(loss_scale)
            arrival = None if is_read else record_event(device)
            self._sent.append(last._replace(examples=examples, loss_scale=scale, arrival=arrival))
        while self._sent and self._sent[0].number <= self._due:
            self._read(self._sent.popleft())

    def wait(self) -> None:
        """For the steps that are still unread."""
        while self._sent:
            self._read(self._sent.popleft())
        if self._tracker is not None:
            self._tracker.read_posts(self._journal, self._journal.detector.last_step or 0)

    def take_begun(self, is_end: bool) -> list[Incident]:
        """New incidents. A rank that has waited for one early still gets it with the others."""
        begun = []
        while self._begun and (is_end or self._begun[0][0] <= self._due):
            begun.append(self._begun.popleft()[1])
        return begun

    def _read(self, sent: _Sent) -> None:
        if sent.arrival is not None:
            sent.arrival.synchronize()
        verdict, context = Verdict(*np.asarray(sent.verdict).tolist()), sent.context
        # Of a closure's passes, the first has the step's gradient. A later one can only stop it.
        if context.step == self._journal.detector.last_step and not verdict.skipped:
            return
        names, norms = self._order.sort(context.part_names, sent.norms.numpy())
        metrics = _metrics(verdict, sent.loss, context) | {"has_scaler": self._is_scaled}
        if sent.loss_scale is not None:
            metrics["loss_scale"] = float(sent.loss_scale)
        now = reading(metrics | {"step": context.step})._replace(
            keeps_buffers=context.keeps_buffers,
            names=names,
            norms=np.maximum(norms, 0),  # a part with no gradient is negative
            frozen=context.frozen,
        )
        if not now.is_nonfinite:
            self._bad_weights = None
        elif self._bad_weights is None or not now.skipped:  # a skipped step changes none
            self._bad_weights = self._find_bad_weights()
        now = now._replace(bad_weights=self._bad_weights or ())
        tells_of_the_data = not now.bad_weights and now.grad_norm is not None
        examples = self._rank_examples(sent.examples, now) if tells_of_the_data else None
        new = self._journal.add(metrics, now, rank() == 0, examples)
        self._begun += [(sent.number, incident) for incident in new]

    def _rank_examples(self, measured: Measured | None, now: Reading) -> Examples:
        if self._tracker is None or measured is None:
            return None
        if now.may_overflow and not now.has_bad_loss:
            measured = without_overflows(measured)
        return self._tracker.rank_examples(self._journal, now.step, measured)


def _metrics(verdict: Verdict, loss: Tensor | float | None, context: Context) -> dict[str, float]:
    """Those that are known, by the names that `funclip.metrics` has."""
    metrics = {"grad_norm": verdict.grad_norm, "skipped": verdict.skipped}
    if loss is not None:
        metrics["loss"] = float(loss)
    if verdict.skipped_for_loss:
        metrics["skipped_loss"] = 1
    if context.clips_by_norm:
        metrics |= {"clip_threshold": verdict.clip_threshold, "clip_scale": verdict.clip_scale}
    if context.is_sgd:
        metrics["step_scale"] = verdict.clip_scale
    if not math.isnan(context.learning_rate):
        metrics["learning_rate"] = context.learning_rate
    return metrics | dict(context.healing)


def _copy(device: torch.device, is_read: bool, tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True) if is_read else send(device, tensor)
