"""From the hooks' figures to the suspects of all ranks."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funclip._incidents.episode import Examples
from funclip._incidents.incident import Incident
from funclip._incidents.layers import NAMED
from funclip._incidents.series import median
from funclip._incidents.suspects import Lineup, suspects_from_json, worst
from funclip._recording.journal import Journal
from funclip.bridge._distributed.collectives import rank
from funclip.bridge._distributed.mailbox import Mailbox
from funclip.bridge._suspects.batches import MOST_BYTES, bytes_in, on_host
from funclip.bridge._suspects.hooks import ExampleHooks, Source

_INCIDENTS_WITH_BATCHES, _POSTED_STEPS, _READ_EVERY = 4, 8, 50


class Measured(NamedTuple):
    """A step's examples, with an entry for each micro-batch."""

    figures: list[Tensor]
    indices: list[Tensor | None]
    inputs: list[Any] | None


class Tracker:
    def __init__(self, model: nn.Module, source: Source) -> None:
        self.hooks, self._mailbox = ExampleHooks(model, source), Mailbox()
        self._batches: dict[int, list[Any]] = {}
        self._lineups: dict[int, Lineup] = {}  # of this rank's last steps that were hurt

    def measure(self, loss_scale: Tensor | None, send: Callable[[Tensor], Tensor]) -> Measured:
        """The passes since the last step. `send` takes a tensor to the host."""
        passes = self.hooks.take()
        figures = [x.figures(loss_scale) for x in passes]
        indices = [None if x.batch.indices is None else send(x.batch.indices) for x in passes]
        inputs = [x.batch.inputs for x in passes]
        is_kept = bytes_in(inputs) <= MOST_BYTES and all(x is not None for x in inputs)
        return Measured(list(map(send, figures)), indices, inputs if is_kept else None)

    def rank_examples(self, journal: Journal, step: int, measured: Measured) -> Examples:
        """Returns what the detector calls if the step was hurt."""
        if not measured.figures:
            return None
        ranking, before = journal.ranking, journal.ranking.suspects
        indices = [None if x is None else x.tolist() for x in measured.indices]
        own = ranking.add(step, rank(), [x.numpy() for x in measured.figures], indices)
        if ranking.suspects != before:
            self.post(journal)
        if step % _READ_EVERY == 0 and rank() == 0:  # for the record
            self.read_posts(journal, step)
        return partial(self._lineup_of_all_ranks, journal, step, own, measured.inputs)

    def post(self, journal: Journal) -> None:
        if self._mailbox.is_open():
            own = [vars(x) for x in journal.ranking.suspects if x.rank == rank()]
            lineups = {k: [list(map(vars, x)), *rest] for k, (x, *rest) in self._lineups.items()}
            self._mailbox.post(json.dumps({"suspects": own, "lineups": lineups}))

    def read_posts(
        self, journal: Journal, step: int, until: Callable[[Any], bool] | None = None
    ) -> list[Any]:
        """Takes in the other ranks' suspects. Any after `step` may be of a future given up."""
        posts = self._mailbox.read(until)
        suspects = [x for post in posts for x in suspects_from_json(post["suspects"])]
        journal.add_suspects([x for x in suspects if x.step <= step], is_leader=rank() == 0)
        return posts

    def batches(self, incidents: list[Incident]) -> dict[int, list[Any]]:
        """Those of the last incidents' largest examples. All others are dropped."""
        steps = [x.examples[0].step for x in incidents if x.examples][-_INCIDENTS_WITH_BATCHES:]
        self._batches = {step: x for step, x in self._batches.items() if step in steps}
        return dict(self._batches)

    def go_back(self, journal: Journal) -> None:
        self._lineups = {}
        self.batches(journal.detector.incidents())
        self.post(journal)

    def _lineup_of_all_ranks(
        self, journal: Journal, step: int, own: Lineup, inputs: list[Any] | None
    ) -> Lineup:
        """The other ranks are at the same point, or soon will be."""
        self.batches(journal.detector.incidents())
        if inputs is not None:
            self._batches[step] = on_host(inputs)
        self._lineups = dict([*self._lineups.items(), (step, own)][-_POSTED_STEPS:])
        self.post(journal)
        posts = self.read_posts(journal, step, until=lambda post: str(step) in post["lineups"])
        others = [x["lineups"][str(step)] for x in posts if str(step) in x["lineups"]]
        lineups = [own, *(Lineup(suspects_from_json(x), *rest) for x, *rest in others)]
        # A rank that saw no harm has still posted an example that stands out.
        found = [x for x in journal.ranking.suspects if x.step == step]
        found += [x for lineup in lineups for x in lineup.worst]
        typical = median([x.typical for x in lineups if x.typical > 0])
        return Lineup(worst(found, NAMED), typical, sum(x.size for x in lineups))


def without_overflows(measured: Measured) -> Measured:
    """A loss scaler's overflow is no fault of an example's."""
    figures = [torch.where(x.isfinite(), x, 0) for x in measured.figures]
    return measured._replace(figures=figures)
