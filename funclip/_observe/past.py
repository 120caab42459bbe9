"""A run's recent norms, and how far a step stands out from them."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

import numpy as np

_WINDOW, _LEAST_STEPS, _NAMED = 64, 5, 5
# Times a high norm, which nine in ten of the recent ones stay under.
_SPIKE, _SPIKE_IF_STEADY, _LAYER_SPIKE = 10, 5, 100
_STEADY = 1.5  # a high norm over the median
# A rare reward's gradient dwarfs that of a regularizer, and no history tells it from a spike. Its
# size does, and that it reaches all layers. Where most steps are idle, the rare ones are larger.
_ORDINARY_NORM, _ORDINARY_IF_IDLE, _IDLE_NORM = 3.0, 30.0, 1e-3


class Past:
    def __init__(self) -> None:
        self.totals: deque[float] = deque(maxlen=_WINDOW)
        self.layers: deque[np.ndarray] = deque(maxlen=_WINDOW)
        self.names: Sequence[str] = ()

    def add(self, total: float, names: Sequence[str], norms: np.ndarray) -> None:
        self.totals.append(total)
        if len(names) and not self._knows(names):
            self.names = names
            self.layers.clear()
        if len(names):
            self.layers.append(norms)

    def usual_norm(self) -> float:
        return statistics.median(self.totals) if self.totals else math.nan

    def is_spike(self, total: float, names: Sequence[str], norms: np.ndarray) -> bool:
        if len(self.totals) < _LEAST_STEPS:
            return False
        ranked = sorted(self.totals)
        usual, top = ranked[len(ranked) // 2], ranked[_high(len(ranked))]
        is_steady = top < _STEADY * usual and 2 * len(ranked) >= _WINDOW
        is_large = total > (_ORDINARY_IF_IDLE if usual < _IDLE_NORM else _ORDINARY_NORM)
        is_high = total > (_SPIKE_IF_STEADY if is_steady else _SPIKE) * top
        if is_large and is_high:
            return True
        if not self._knows(names) or len(self.layers) < _LEAST_STEPS:
            return False
        # A small layer can grow large without showing in the total.
        rise = _SPIKE if is_high else _LAYER_SPIKE
        if not (is_leading := (norms > total / 10) & (norms > rise * self.layers[-1])).any():
            return False
        past = np.sort(self.layers, axis=0)
        high, has_past = past[_high(len(past))], past[0] > 0  # one that has just woken has none
        others = has_past & ~is_leading
        is_alone = others.any() and (norms <= 2 * high)[others].all()
        return bool(
            (is_large or is_alone) and (is_leading & has_past & (norms > rise * high)).any()
        )

    def culprits(
        self, names: Sequence[str], norms: np.ndarray, by_size: bool
    ) -> tuple[list[str], str]:
        """The layers to look at first, and a sentence on them."""
        if not len(names):
            return [], ""
        # A NaN spreads backwards, so the last layer that has one is nearest to where it began.
        if bad := [names[i] for i in np.flatnonzero(~np.isfinite(norms))[::-1]]:
            if len(bad) == np.count_nonzero(norms) > 1:
                return bad[:_NAMED], f"All {len(bad)} layers have it: check the batch and the loss."
            more = f" and {len(bad) - 3} more" if len(bad) > 3 else ""
            return bad[:_NAMED], f"Not finite: {', '.join(map(repr, bad[:3]))}{more}."
        if by_size or not (self._knows(names) and self.layers):
            ranked = np.argsort(-norms, kind="stable")[:_NAMED]
            return [names[i] for i in ranked], f"Largest: {names[ranked[0]]!r}."
        growth = grown(norms, np.median(self.layers, axis=0))
        ranked = np.argsort(-growth, kind="stable")[:_NAMED]
        shown = [i for i in ranked[:3] if growth[i] >= growth[ranked[0]] / 10]
        listed = ", ".join(f"{names[i]!r} ({growth[i]:,.0f}x)" for i in shown)
        return [names[i] for i in ranked], f"Grew most: {listed}."

    def _knows(self, names: Sequence[str]) -> bool:
        return names is self.names or names == self.names


def grown(norms: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Each norm over its usual one. A layer whose gradient is only rounding error doesn't count."""
    least = max(1e-4 * float(usual.max()), 1e-38)
    return norms.astype(float) / np.maximum(usual.astype(float), least)


def _high(count: int) -> int:
    return 9 * count // 10
