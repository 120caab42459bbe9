"""What users ask of the wrapper and of the callbacks alike."""

from typing import Any

from torch import Tensor

from funclip._base.checks import check_size
from funclip._incidents.incident import Incident
from funclip._incidents.suspects import Suspect
from funclip._recording.history import History
from funclip._run.run import side_by_side
from funclip.bridge._suspects.tracker import Tracker
from funclip.bridge._watch.watch import Watch


class Accounts:
    _watches: list[Watch]  # one for each optimizer

    def leaf_norms(self) -> dict[str, Tensor]:
        """Each gradient's last norm before clipping, by name. Needs `track_leaves=True`."""
        return {
            watch.prefix + name: norm
            for watch in self._started()
            for name, norm in watch.engine.leaf_norms().items()
        }

    def incidents(self) -> list[Incident]:
        """The last 1,000 times that each optimizer's run was hurt, oldest first."""
        incidents = []
        for watch in self._started():
            with watch.journal() as journal:
                incidents += journal.detector.incidents()
        return sorted(incidents, key=lambda incident: incident.step)

    def history(self) -> History:
        """The run so far: each step's loss and norm, the layers' norms, and the incidents."""
        runs = {}
        for watch in self._started():
            with watch.journal() as journal:
                runs[watch.prefix] = journal.run()
        return History._of(side_by_side(runs))

    def suspects(self, top: int = 20) -> list[Suspect]:
        """The run's worst examples, worst first, whether or not their steps were hurt.

        It needs `track_examples=True`. At most 100 are kept. Any rank may ask by itself.

        Notes:
            - A `ratio` is the norm of the example's gradient for a bias at each normalization
              layer, over a usual example's. An example that is not finite comes first.
            - Each micro-batch is taken to have a loss that is a mean of its own: over the tokens
              that have a label, or over the examples. A loss that pools tokens by attention makes
              short texts look larger than they are.
            - Ranks tell each other of their suspects through the process group's store.
        """
        check_size("top", top, 1)
        self._tracker()
        with self._started()[0].journal() as journal:
            return journal.ranking.suspects[:top]

    def batches(self) -> dict[int, list[Any]]:
        """By step, this rank's inputs where each of the last four incidents had its worst example.

        Each micro-batch is the `(args, kwargs)` of a call of the model, or a trainer's batch. They
        are kept in memory only, and not if a step's exceed 64 MB.
        """
        return self._tracker().batches(self.incidents())

    def _started(self) -> list[Watch]:
        if not self._watches:
            raise ValueError("Training has not started, so nothing is measured yet.")
        return self._watches

    def _tracker(self) -> Tracker:
        if (tracker := self._started()[0].tracker) is None:
            raise ValueError("Examples are not being tracked. Pass track_examples=True.")
        return tracker
