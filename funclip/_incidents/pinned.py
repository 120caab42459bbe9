"""Norms that all sit at one value show that something else has clipped the gradients first."""

import logging
import math

from funclip._incidents.streaks import BRIEF

_TOLERANCE = 1e-4


class PinnedNorms:
    def __init__(self) -> None:
        self._alike: list[float] = []
        self._has_warned = False

    def read(self, norm: float | None) -> None:
        """Warns once."""
        if self._has_warned or norm is None or not 0 < norm < math.inf:
            return
        is_alike = bool(self._alike) and math.isclose(norm, self._alike[0], rel_tol=_TOLERANCE)
        self._alike = [*self._alike[1 - BRIEF :], norm] if is_alike else [norm]
        # Clipping leaves rounding errors. A gradient that is simply constant has none.
        if len(self._alike) == BRIEF and len(set(self._alike)) > 1 and _is_a_limit(norm):
            self._has_warned = True
            logging.getLogger("funclip").warning(
                "funclip: the last %d gradient norms were all %.3g. Something else seems to clip "
                "the gradients first, which hides every spike. Take it out.",
                BRIEF,
                norm,
            )


def _is_a_limit(norm: float) -> bool:
    """People choose round ones, which a loss scale may then have divided."""
    unscaled = (norm * 2**power for power in range(32))
    return any(math.isclose(x, float(f"{x:.1g}"), rel_tol=_TOLERANCE) for x in unscaled)
