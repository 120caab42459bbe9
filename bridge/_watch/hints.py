"""Without incidents, two things that the user would not otherwise learn. Each is told once."""

import logging
from collections import deque

from torch import Tensor

from funclip._incidents.pinned import PinnedNorms
from funclip._incidents.words import RUNNING_STATISTICS
from funclip.bridge._engine.decision import Verdict
from funclip.bridge._engine.engine import Figures
from funclip.bridge._grads.arriving import LAG, Arriving


class Hints:
    def __init__(self, tells_of_a_skip: bool) -> None:
        self._pinned = PinnedNorms()
        self._tells_of_a_skip = tells_of_a_skip
        self._unread = deque[Arriving[Tensor]]()

    def add(self, figures: Figures, is_scaled: bool, keeps_buffers: bool) -> None:
        sent = figures.answer.verdict
        if figures.verdict is None and isinstance(sent, Tensor):
            self._unread.append(Arriving(sent, sent.device))
        while len(self._unread) > (LAG if figures.verdict is None else 0):
            self._read(Verdict(*self._unread.popleft().wait().tolist()), is_scaled, keeps_buffers)
        if figures.verdict is not None:
            self._read(figures.verdict, is_scaled, keeps_buffers)

    def _read(self, verdict: Verdict, is_scaled: bool, keeps_buffers: bool) -> None:
        self._pinned.read(verdict.grad_norm)
        if self._tells_of_a_skip and verdict.skipped and not is_scaled:
            self._tells_of_a_skip = False
            logging.getLogger("funclip").warning(
                "funclip: a step was skipped, since its gradient norm was %.3g. To be told of the "
                "next ones, pass incidents=True. %s",
                verdict.grad_norm,
                "" if keeps_buffers else RUNNING_STATISTICS,
            )
