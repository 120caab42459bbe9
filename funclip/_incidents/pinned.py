"""Norms that all sit at one value show that something else has clipped the gradients first."""

import logging
import math
from collections import deque

_STEPS, _TOLERANCE = 20, 1e-4


class PinnedNorms:
    def __init__(self) -> None:
        self._recent, self._has_warned = deque[float](maxlen=_STEPS), False

    def read(self, norm: float) -> None:
        """Warns once."""
        if self._has_warned or not math.isfinite(norm):
            return
        self._recent.append(norm)
        limit = float(f"{norm:.2g}")  # people choose round ones
        are_at_limit = all(math.isclose(x, limit, rel_tol=_TOLERANCE) for x in self._recent)
        # Clipping leaves rounding errors. A gradient that is simply constant has none.
        if are_at_limit and len(self._recent) == _STEPS and len(set(self._recent)) > 1:
            self._has_warned = True
            logging.getLogger("funclip").warning(
                "funclip: the last %d gradient norms were all %g. Something else seems to clip the "
                "gradients first, which hides every spike. Take it out.",
                _STEPS,
                limit,
            )
