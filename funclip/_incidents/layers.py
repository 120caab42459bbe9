"""Which layers stand out from their own past."""

import re
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from funclip._incidents.past import LEAST, WINDOW
from funclip._incidents.reading import Reading

_NAMED = 5
_LAYER_SPIKE = 100  # times what nine in ten of its recent norms stayed under
_IDLE_STEPS = 50
_CROWDED_OUT = 1e-4  # of the whole norm
_UNDER_EPSILON = 1e-6  # a layer of this norm has values near Adam's 1e-8, or below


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
        if is_ordinary and 0 < now.grad_norm < np.inf:
            self._recent.append(now.norms)

    def has_spike(self, now: Reading, must_be_alone: bool) -> bool:
        """A small layer can grow large without showing in the total."""
        if not self._knows(now.names) or len(self._recent) < LEAST or now.has_bad_norm:
            return False
        is_leading = (now.norms > now.grad_norm / 10) & (now.norms / 10 > self._recent[-1])
        if not is_leading.any():
            return False
        past = np.sort(self._recent, axis=0)
        high, has_past = past[9 * len(past) // 10], past[0] > 0  # one that has just woken has none
        others = has_past & ~is_leading
        is_alone = others.any() and (now.norms / 2 <= high)[others].all()
        has_leapt = is_leading & has_past & (now.norms / _LAYER_SPIKE > high)
        return bool(has_leapt.any() and (is_alone or not must_be_alone))

    def idle(self, now: Reading) -> dict[str, int]:
        """The layers that should have a gradient and have long had none, and since which step."""
        if not self._knows(now.names):
            return {}
        indices = np.flatnonzero(now.step - self._last_active >= _IDLE_STEPS).tolist()
        since = {now.names[i]: int(self._last_active[i]) + 1 for i in indices}
        return {name: step for name, step in since.items() if name not in now.frozen}

    def blame(self, now: Reading) -> Blame:
        has_past = self._knows(now.names) and self._recent
        return blame(now.names, now.norms, np.median(self._recent, axis=0) if has_past else None)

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
        sentence = "All layers have it: check the batch and the loss."
    elif bad:
        sentence = f"Not finite: {listing(layers)}."
    elif usual is None:
        sentence = f"Largest: {layers[0]!r}."
    elif shown := [i for i in order[:3] if scores[i] >= max(2, scores[order[0]] / 10)]:
        sentence = f"Grew most: {', '.join(f'{names[i]!r} ({times(scores[i])})' for i in shown)}."
    else:
        return NO_BLAME
    return Blame(layers[:_NAMED], sentence)


def crowds_out_the_rest(now: Reading) -> bool:
    """Whether a few layers hold the norm, so that clipping leaves the others next to nothing."""
    if not (now.clip_scale < _CROWDED_OUT and (active := now.norms[now.norms > 0]).size > 1):
        return False
    typical = np.sort(active)[(active.size - 1) // 2]
    return typical < _CROWDED_OUT * now.grad_norm and typical * now.clip_scale < _UNDER_EPSILON


def grown(norms: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Each norm over its usual one. A layer whose gradient is only rounding error doesn't count."""
    least = max(1e-4 * float(usual.max()), 1e-38)
    return norms.astype(float) / np.maximum(usual.astype(float), least)


def in_model_order(names: Sequence[str]) -> list[int]:
    """Their positions. Leaves that are stacked, as in "blocks/w[3]", go depth by depth."""
    order = list(range(len(names)))
    if _are_sorted_as_text(names):  # as JAX sorts a dict's keys, with "h_10" ahead of "h_2"
        order.sort(key=lambda i: _with_numbers(names[i]))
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


def _with_numbers(name: str) -> list[str | int]:
    return [int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", name))]


def _are_sorted_as_text(names: Sequence[str]) -> bool:
    leaves = [name.partition("[")[0] for name in names]
    return leaves in (sorted(leaves), sorted(leaves, key=lambda name: name.split("/")))
