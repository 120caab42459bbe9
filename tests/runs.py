"""Made-up runs, for the tests of incidents, of History and of its report."""

import numpy as np

import funclip

STEPS, NASTY = 300, "a\n%s $x$/é"


def noise(seed=0, steps=STEPS):
    return np.random.default_rng(seed).lognormal(0, 0.3, steps).astype("f")


def recorded(norms, leaves=None, rl=None, **more):
    history = funclip.History(rl=rl)
    more = {name: np.broadcast_to(x, len(norms)) for name, x in more.items()}
    history.record({"grad_norm": norms, **more}, leaves)
    return history


def brief(history):
    return [(x.step, x.kind, x.length) for x in history.incidents()]


def learning(seed=0, steps=STEPS):
    """The loss of a language model, which is at 2.6 by step 150."""
    jitter = np.random.default_rng(seed + 1000).normal(0, 0.05, steps)
    return 2.6 + 2 * np.exp(-np.arange(steps) / 30) + jitter


def between(first, last, inside, outside=1.0, steps=STEPS):
    """Steps count from 1, and both ends are inside."""
    numbers = np.arange(1, steps + 1)
    return np.where((first <= numbers) & (numbers <= last), inside, outside)
