"""Which layers stand out from their own past."""

import re
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from funclip._incidents.reading import Reading
from funclip._incidents.series import WINDOW
from funclip._incidents.streaks import LONG

NAMED = 5


class Blame(NamedTuple):
    layers: list[str]
    sentence: str


NO_BLAME = Blame([], "")


class LayerPast:
    def __init__(self) -> None:
        self._names: Sequence[str] = ()
        self._recent: deque[np.ndarray] = deque(maxlen=WINDOW)
        self._last_active = np.zeros(0, int)  # the step on which each last had a gradient

    def add(self, now: Reading, is_ordinary: bool) -> None:
        if not len(now.names):
            return
        if not self._knows(now.names):
            self._names, self._last_active = now.names, np.full(len(now.names), now.step - 1)
            self._recent.clear()
        # With no gradient at all, no layer stands out.
        self._last_active[(now.norms != 0) | (now.grad_norm == 0)] = now.step
        if is_ordinary and 0 < (now.grad_norm or 0) < np.inf:
            self._recent.append(now.norms)

    def has_gradient(self, name: str, now: Reading) -> bool:
        return name in now.names and now.norms[now.names.index(name)] > 0

    def idle(self, now: Reading) -> dict[str, int]:
        """The layers that should have a gradient and have long had none, and since which step."""
        if not self._knows(now.names):
            return {}
        indices = np.flatnonzero(now.step - self._last_active >= LONG).tolist()
        since = {now.names[i]: int(self._last_active[i]) + 1 for i in indices}
        return {name: step for name, step in since.items() if name not in now.frozen}

    def blame(self, now: Reading) -> Blame:
        usual = np.median(self._recent, axis=0) if self.has_past(now) else None
        return blame(now.names, now.norms, usual)

    def has_past(self, now: Reading) -> bool:
        return self._knows(now.names) and bool(self._recent)

    def _knows(self, names: Sequence[str]) -> bool:
        return len(names) > 0 and (names is self._names or names == self._names)


def ranked(names: Sequence[str], scores: np.ndarray) -> list[int]:
    """Positions: first those whose score is not finite, and then the others from the highest."""
    # A NaN spreads backwards, so the last layer that has one is nearest to where it began.
    bad = [i for i in reversed(in_model_order(names)) if not np.isfinite(scores[i])]
    if _are_sorted_as_text(names):  # then only the numbered layers have a known order
        bad.sort(key=lambda i: re.search(r"[0-9]", names[i]) is None)
    return bad + [i for i in np.argsort(-scores, kind="stable").tolist() if np.isfinite(scores[i])]


def blame(names: Sequence[str], norms: np.ndarray, usual: np.ndarray | None = None) -> Blame:
    """The layers that are not finite; or else those that grew most, or are largest."""
    if not len(names):
        return NO_BLAME
    bad = np.count_nonzero(~np.isfinite(norms))
    scores = norms if bad or usual is None else grown(norms, usual)
    order = ranked(names, scores)
    layers = [names[i] for i in order[: bad or None]]
    if bad and bad == np.count_nonzero(norms) > 1:
        sentence = "All layers have it."
    elif bad:
        sentence = f"Not finite: {listing(layers)}."
    elif usual is None:
        sentence = f"Largest: {layers[0]!r}."
    elif shown := [i for i in order[:3] if scores[i] >= max(2, scores[order[0]] / 10)]:
        sentence = f"Grew most: {', '.join(f'{names[i]!r} ({times(scores[i])})' for i in shown)}."
    else:
        return NO_BLAME
    return Blame(layers[:NAMED], sentence)


def grown(norms: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Each norm over its usual one. A layer whose gradient is only rounding error doesn't count."""
    least = max(1e-4 * float(usual.max()), 1e-38)
    return norms.astype(float) / np.maximum(usual.astype(float), least)


def in_model_order(names: Sequence[str]) -> list[int]:
    """Their positions. Leaves that are stacked, as in "blocks/w[3]", go depth by depth."""
    order = list(range(len(names)))
    if _are_sorted_as_text(names):  # as JAX sorts a dict's keys, with "h_10" ahead of "h_2"
        order.sort(key=lambda i: with_numbers(names[i]))
    if not any(name.endswith("]") for name in names):
        return order
    paths = [re.split(r"[./]", name.partition("[")[0]) for name in names]
    shared = next(
        (n for n, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1), 0
    )
    depths = [re.search(r"\[(\d+)\]", name) for name in names]

    def stack(i: int) -> list[str] | None:
        return depths[i] and paths[i][:-1][shared : shared + 1]

    def depth(i: int) -> int:
        return int(found[1]) if (found := depths[i]) else 0

    return [i for _, together in groupby(order, stack) for i in sorted(together, key=depth)]


def listing(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def times(factor: float) -> str:
    return f"{factor:,.0f}x" if factor < 1e6 else f"{factor:.2g}x"


def with_numbers(name: str) -> list[str | int]:
    """A key by which "a9" sorts ahead of "a10"."""
    return [int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", name))]


def _are_sorted_as_text(names: Sequence[str]) -> bool:
    leaves = [name.partition("[")[0] for name in names]
    return leaves in (sorted(leaves), sorted(leaves, key=lambda name: name.split("/")))
