"""Bring each step's norms to the core's detector, without waiting for a device."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from funclip._observe.incidents import Detector, Incident, Reading
from funclip.bridge._step.report import rank
from funclip.bridge._step.step import Step, Verdict

_LAG = 4  # steps; by then the device has long sent what we read


class _Sent(NamedTuple):
    values: Any  # the verdict, and then the norm of each part
    arrival: Any  # an event, if a device is sending them
    number: int
    names: Sequence[str]
    is_sgd: bool
    keeps_buffers: bool


class Watch:
    def __init__(self, prefix: str = "") -> None:
        self.is_scaled = False  # by a loss scaler
        self._detector, self._sent = Detector(prefix=prefix), deque[_Sent]()

    def add(
        self, step: Step, number: int, names: Sequence[str], is_sgd: bool, keeps_buffers: bool
    ) -> None:
        norms, arrival = step.norms[0, : len(names)], None
        if step.is_read:
            values: Any = np.concatenate([step.verdict, norms.numpy(force=True)])
        else:
            device, streams = norms.device, torch.get_device_module(norms.device)
            values = torch.cat([torch.as_tensor(step.head), norms]).to("cpu", non_blocking=True)
            arrival = streams.Event()
            arrival.record(streams.current_stream(device))
        self._sent.append(_Sent(values, arrival, number, names, is_sgd, keeps_buffers))

    def look(self, lag: int = _LAG) -> None:
        """Read what has arrived. Rank 0 warns for all."""
        while self._sent and (len(self._sent) > lag or self._sent[-1].arrival is None):
            values, arrival, number, names, is_sgd, keeps_buffers = self._sent.popleft()
            if arrival is not None:
                arrival.synchronize()
            head, norms = np.split(np.asarray(values), [len(Verdict._fields)])
            verdict = Verdict(*head.tolist())
            now = Reading(
                number,
                verdict.grad_norm,
                verdict.clip_scale,
                skipped=bool(verdict.skipped),
                is_scaled=self.is_scaled,
                step_scale=verdict.clip_scale if is_sgd else 1,
                keeps_buffers=keeps_buffers,
                names=names,
                norms=np.maximum(norms, 0),  # a part with no gradient is negative
            )
            self._detector.read(now, warn=rank() == 0)

    def incidents(self) -> list[Incident]:
        self.look(lag=0)
        return self._detector.incidents()
