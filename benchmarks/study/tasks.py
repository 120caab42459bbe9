"""The study's tasks, in pairs. A seeded coin sets one of each pair aside.

They were tuned with fixed limits alone, and `stabilize` was designed without those set aside.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from study.problems import (
    Problem,
    adding,
    classification,
    linear,
    recurrent_text,
    regression,
    transformer,
)

BATCH, HELD_OUT = 16, 1024
Method = Callable[[optax.GradientTransformation], optax.GradientTransformation]


@dataclass(frozen=True)
class Task:
    """`scale` multiplies the loss, and `drift` multiplies it further from first step to last."""

    what: str
    problem: Problem
    kind: Literal["Adam", "SGD"]
    rate: float
    scale: float = 1.0
    drift: float = 1.0
    steps: int = 600

    @property
    def name(self) -> str:
        return f"{self.what}; {self.kind}" + (f"; loss x {self.scale:g}" * (self.scale != 1))

    def optimizer(self) -> optax.GradientTransformation:
        rate = optax.cosine_decay_schedule(self.rate, self.steps, alpha=0.1)
        if self.kind == "Adam":
            return optax.adam(rate)
        return optax.sgd(lambda step: rate(step) / self.scale, momentum=0.9)

    def train(self, method: Method, seed: Array) -> Array:
        """The held-out loss. A run that ends worse than it began counts as untrained."""
        optimizer, (init, loss) = method(self.optimizer()), self.problem
        first, batches = jax.random.split(jax.random.key(seed))

        def step(carry: Any, index: Array) -> Any:
            params, state = carry
            key, weight = jax.random.fold_in(batches, index), self.drift ** (index / self.steps)
            grads = jax.grad(lambda p: self.scale * weight * loss(p, key, BATCH, True))(params)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        start = init(first)
        (end, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jnp.arange(self.steps))
        return jnp.fmin(*(loss(x, jax.random.key(4321), HELD_OUT, False) for x in (end, start)))


PAIRS = [
    (
        Task("Adding RNN, explodes at once", adding(1.0, 0.4), "SGD", 0.03),
        Task("Text RNN, explodes at once", recurrent_text(1.0, 0.5), "SGD", 0.1, scale=100),
    ),
    (
        Task("Adding RNN, explodes at once", adding(1.0, 0.4), "Adam", 0.01, scale=0.01),
        Task("Text RNN, explodes at once", recurrent_text(1.0, 0.5), "Adam", 0.01),
    ),
    (
        Task("Adding RNN, explodes later", adding(0.9), "SGD", 0.05, scale=0.1),
        Task("Text RNN, explodes later", recurrent_text(0.5), "SGD", 0.5),
    ),
    (
        Task("Heavy tails", regression(0.2, tails=1.1), "Adam", 0.01, scale=100),
        Task("Heavy tails", regression(0.2, tails=1.1), "SGD", 0.03, scale=0.01),
    ),
    (
        Task("Corrupted batches", classification(0.03), "Adam", 0.01, scale=0.01),
        Task("Corrupted batches", classification(0.03), "SGD", 0.03, scale=10),
    ),
    (
        Task("Transformer, rate too high", transformer(), "Adam", 0.1, steps=400),
        Task("Transformer, rate too high", transformer(), "SGD", 1.0, steps=400),
    ),
    (
        Task("Norms fall 100-fold", regression(0.2, 1.5), "Adam", 0.01, drift=0.01),
        Task("Norms rise 100-fold", classification(0.02), "Adam", 0.01, drift=100),
    ),
    (
        Task("Clean, all weights zero", linear(), "SGD", 0.03, scale=100),
        Task("Clean, head zero", classification(zero_head=True), "SGD", 0.03, scale=0.01),
    ),
    (
        Task("Clean regression", regression(0.2), "Adam", 0.01, scale=10),
        Task("Clean, head zero", classification(zero_head=True), "Adam", 0.01, scale=0.1),
    ),
]
_coin = random.Random(2026)
_tossed = [pair if _coin.random() < 0.5 else pair[::-1] for pair in PAIRS]
FOR_DESIGN, SET_ASIDE = ([pair[i] for pair in _tossed] for i in (0, 1))
