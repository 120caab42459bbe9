"""Tell the user what steps did, without waiting for a device. Rank 0 warns for all."""

import logging
import math
import weakref
from collections import deque
from collections.abc import Container, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from funclip._base.order import Order
from funclip._incidents.detector import Examples
from funclip._incidents.incident import RUNNING_STATISTICS
from funclip._incidents.pinned import PinnedNorms
from funclip._incidents.reading import Reading
from funclip._observe.blame import culprits
from funclip._observe.journal import Bookmark, Journal
from funclip.bridge._distributed.collectives import rank
from funclip.bridge._distributed.gradients import DistributedGradients
from funclip.bridge._engine.decision import Answer, Verdict
from funclip.bridge._grads.devices import Vector
from funclip.bridge._grads.dlpack import record_event
from funclip.bridge._grads.gradients import Gradients, plain
from funclip.bridge._grads.parameters import uncompiled
from funclip.bridge._suspects.tracker import Measured, Tracker, without_overflows

_LAG = 4  # steps; by then the device has long sent what we read


class Context(NamedTuple):
    """What the host knows of a step by itself."""

    step: int
    part_names: Sequence[str]  # empty if the step measured only the whole
    frozen: Container[str]
    clips_by_norm: bool  # if not, the verdict doesn't know what clipping did
    learning_rate: float
    is_sgd: bool
    keeps_buffers: bool


class _Sent(NamedTuple):
    verdict: Vector
    norms: Tensor
    loss: Tensor | float | None
    arrival: torch.Event | None  # if a device is still sending those
    context: Context
    examples: Measured | None = None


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


class Watch:
    """Brings each step's figures to the core's journal."""

    def __init__(
        self, folder: Path | None, prefix: str, model: nn.Module | None, tracker: Tracker | None
    ) -> None:
        self.tracker, self._order = tracker, _ModelOrder(model)
        self._journal, self._sent = Journal(folder, prefix), deque[_Sent]()
        self._is_scaled = False
        weakref.finalize(self, self._journal.write)  # a plain loop doesn't say when it is done

    def add(
        self,
        answer: Answer,
        norms: Tensor,
        loss: Tensor | float | None,
        context: Context,
        is_read: bool,
    ) -> None:
        """If the answer `is_read`, the device has done its work, and a copy doesn't wait."""
        device, verdict = norms.device, answer.verdict
        send = partial(_send, device, is_read)
        loss = send(plain(loss)) if isinstance(loss, Tensor) else loss
        verdict, norms = send(verdict) if isinstance(verdict, Tensor) else verdict, send(norms)
        arrival = None if is_read else record_event(device)
        self._sent.append(_Sent(verdict, norms, loss, arrival, context))

    def look(self, is_scaled: bool, loss_scale: Tensor | None, device: torch.device) -> None:
        """Read what has arrived. If a scaler is in use, the backward pass had its `loss_scale`."""
        self._is_scaled = is_scaled
        if self.tracker is not None and self._sent and self._sent[-1].examples is None:
            last = self._sent.pop()
            is_read = last.arrival is None
            examples = self.tracker.measure(loss_scale, partial(_send, device, is_read))
            arrival = None if is_read else record_event(device)
            self._sent.append(last._replace(examples=examples, arrival=arrival))
        while self._sent and (len(self._sent) > _LAG or self._sent[-1].arrival is None):
            self._read(self._sent.popleft())

    def count_so_far(self) -> int:
        """Of the incidents in the steps that have been read."""
        return self._journal.detector.count

    def journal(self) -> Journal:
        """This waits for the steps that are still unread."""
        while self._sent:
            self._read(self._sent.popleft())
        if self.tracker is not None:
            self.tracker.read_posts(self._journal, self._journal.detector.last_step or 0)
        return self._journal

    def go_to(self, bookmark: Bookmark | None) -> None:
        self.journal().go_to(bookmark)
        if self.tracker is not None:
            self.tracker.go_back(self._journal)

    def _read(self, sent: _Sent) -> None:
        if sent.arrival is not None:
            sent.arrival.synchronize()
        verdict, context = Verdict(*np.asarray(sent.verdict).tolist()), sent.context
        # Of a closure's passes, the first has the step's gradient. A later one can only stop it.
        if context.step == self._journal.detector.last_step and not verdict.skipped:
            return
        names, norms = self._order.sort(context.part_names, sent.norms.numpy())
        now = Reading(
            context.step,
            verdict.grad_norm,
            None if sent.loss is None else float(sent.loss),
            clip_scale=verdict.clip_scale if context.clips_by_norm else math.nan,
            skipped=bool(verdict.skipped),
            skipped_for_loss=bool(verdict.skipped_for_loss),
            may_overflow=self._is_scaled,
            step_scale=verdict.clip_scale if context.is_sgd else 1,
            learning_rate=context.learning_rate,
            keeps_buffers=context.keeps_buffers,
            names=names,
            norms=np.maximum(norms, 0),  # a part with no gradient is negative
            frozen=context.frozen,
        )
        limit = verdict.clip_threshold if context.clips_by_norm else math.nan
        self._journal.add(now, limit, rank() == 0, self._rank_examples(sent.examples, now))

    def _rank_examples(self, measured: Measured | None, now: Reading) -> Examples:
        if self.tracker is None or measured is None:
            return None
        if now.may_overflow and not now.has_bad_loss:
            measured = without_overflows(measured)
        return self.tracker.rank_examples(self._journal, now.step, measured)


def _send(device: torch.device, is_read: bool, tensor: Tensor) -> Tensor:
    """A copy on the host. It goes by way of `device`, whose stream the step's event follows."""
    tensor = tensor.detach() if is_read or tensor.is_cpu else tensor.detach().to(device)
    return tensor.to("cpu", non_blocking=not is_read, copy=True)


class Hints:
    """Without incidents, two things that the user would not otherwise learn. Each is told once."""

    def __init__(self, tells_of_a_skip: bool) -> None:
        self._pinned, self._tells_of_a_skip = PinnedNorms(), tells_of_a_skip

    def read(self, verdict: Verdict, is_scaled: bool, keeps_buffers: bool) -> None:
        if rank() != 0:
            return
        self._pinned.read(verdict.grad_norm)
        if self._tells_of_a_skip and verdict.skipped and not is_scaled:
            self._tells_of_a_skip = False
            logging.getLogger("funclip").warning(
                "funclip: a step was skipped, since its gradient norm was %.3g. To be told of the "
                "next ones, pass incidents=True. %s",
                verdict.grad_norm,
                "" if keeps_buffers else RUNNING_STATISTICS,
            )


def check_finite(
    verdict: Verdict, gradients: Gradients, order: Order, names: Sequence[str]
) -> None:
    if not math.isfinite(verdict.grad_norm):
        raise RuntimeError(
            f"The total norm of order {order.p} for gradients from `parameters` is non-finite, so "
            f"it cannot be clipped. {blame(gradients, order, names)} To clip anyway, set "
            "`error_if_nonfinite=False`."
        )


def blame(gradients: Gradients, order: Order, names: Sequence[str]) -> str:
    """Name this rank's parts. To ask the other ranks would hang, if one goes on without us."""
    norms = gradients.own_part_norms(order).clamp(min=0).tolist()
    sentence = culprits(dict(zip(names or map(str, range(len(norms))), norms, strict=False)))
    return f"On this rank: {sentence}" if isinstance(gradients, DistributedGradients) else sentence


def holding_nan(named: Mapping[str, Tensor]) -> list[str]:
    return [name for name, p in named.items() if not p.is_meta and plain(p).isnan().any()]
