"""The study's tasks. Most are in pairs, and a seeded coin sets one of each pair aside.

Each rate in a pair is the best, of a grid in half decades, under a limit of 1.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from study import problems as p
from study.games import Game, group_relative, ppo, reinforce

BATCH, HELD_OUT = 16, 1024
OPTIMIZERS = {
    "Adam": optax.adam,
    "Adafactor": partial(optax.adafactor, min_dim_size_to_factor=16),
    "Lion": optax.lion,
    "Muon": optax.contrib.muon,
    "SGD": partial(optax.sgd, momentum=0.9),
    "plain SGD": optax.sgd,
}
Method = Callable[[optax.GradientTransformation], optax.GradientTransformation]


@dataclass(frozen=True)
class Task:
    """`scale` multiplies the loss, and each step multiplies it further by `growth`."""

    what: str
    problem: p.Problem | Game
    kind: str
    rate: float
    scale: float = 1.0
    growth: float = 1.0
    steps: int = 600
    gradient: Callable[[Any, Array], Any] | None = None  # of (params, key), in place of the loss's

    @property
    def name(self) -> str:
        return f"{self.what}; {self.kind}"

    def train(self, method: Method, seed: Array) -> Array:
        """The held-out loss; for a game, the share of all episodes that went unpaid.

        A run that ends worse than it began counts as untrained.
        """

        def regret(params: Any, *_: Any) -> Array | None:
            return self.problem.regret(params) if isinstance(self.problem, Game) else None

        start, end, regrets = self.run(method, seed, regret)
        if isinstance(self.problem, Game):
            return jnp.nan_to_num(regrets, nan=1).mean()
        key = jax.random.key(4321)
        return jnp.fmin(*(self.problem.loss(x, key, HELD_OUT, False) for x in (end, start)))

    def run(self, method: Method, seed: Array, observe: Callable[..., Any]) -> Any:
        """The first and last weights, and `observe(params, state, loss)` for each step."""
        rate = optax.cosine_decay_schedule(self.rate, self.steps, alpha=0.1)
        optimizer, problem = method(OPTIMIZERS[self.kind](rate)), self.problem
        first, batches = jax.random.split(jax.random.key(seed))
        epochs = problem.epochs if isinstance(problem, Game) else 1

        def loss(params: Any, player: Any, index: Array) -> Array:
            key = jax.random.fold_in(batches, index // epochs)
            if isinstance(problem, Game):
                return problem.loss(params, player, key)
            return self.scale * self.growth**index * problem.loss(params, key, BATCH, True)

        def step(carry: Any, index: Array) -> Any:
            params, player, state = carry
            player = optax.tree.where(index % epochs == 0, params, player)
            if self.gradient is None:
                value, grads = jax.value_and_grad(loss)(params, player, index)
            else:
                value, grads = None, self.gradient(params, jax.random.fold_in(batches, index))
            updates, state = optimizer.update(grads, state, params)
            seen = observe(params, state, value)
            return (optax.apply_updates(params, updates), player, state), seen

        start = problem.init(first)
        carry = start, start, optimizer.init(start)
        (end, _, _), observed = jax.lax.scan(step, carry, jnp.arange(self.steps))
        return start, end, observed


PAIRS = [
    (
        Task("Bandit, 100 arms", Game(reinforce, 100, episodes=4), "Adam", 0.1),
        Task("Bandit, 4 x 40 arms", Game(reinforce, 40, prompts=4, episodes=2), "Adam", 0.03),
    ),
    (
        Task("PPO, 7 moves of 2", Game(ppo, 2, length=7, epochs=4), "Adam", 0.03),
        Task("PPO, 4 moves of 4", Game(ppo, 4, length=4, episodes=16, epochs=4), "Adam", 0.03),
    ),
    (
        Task("Group-relative, 2 of 10", Game(group_relative, 10, 2, prompts=4), "Adam", 0.03),
        Task("Group-relative, 3 of 6", Game(group_relative, 6, 3, prompts=2), "Adam", 0.03),
    ),
    (
        Task("Bandit, 60 arms", Game(reinforce, 60, episodes=2), "plain SGD", 10.0),
        Task("Group-relative, 2 of 12", Game(group_relative, 12, 2, prompts=2), "SGD", 1.0),
    ),
    (
        Task("Fresh head, unit features", p.fresh_head(64, 1.0), "SGD", 3.0),
        Task("Fresh head, larger features", p.fresh_head(128, 4.0), "plain SGD", 3.0),
    ),
    (
        Task("Norms grow 1% a step", p.regression(0.2, 1.5), "Adam", 0.03, growth=1.01),
        Task("Norms grow 1% a step, ratings", p.ratings(), "Adam", 0.03, growth=1.01),
    ),
    (
        Task("Learned variance", p.gaussian(0.05), "Adam", 0.03),
        Task("Poisson counts", p.counts(), "Adam", 0.03),
    ),
    (
        Task("Learned variance", p.gaussian(0.05), "SGD", 0.1),
        Task("Poisson counts", p.counts(), "SGD", 0.1),
    ),
    (
        Task("Digits RNN", p.digits_by_row(), "Adam", 0.003),
        Task("Autoencoder", p.autoencoder(), "Adam", 0.01),
    ),
    (
        Task("Digits RNN", p.digits_by_row(), "SGD", 0.01),
        Task("Autoencoder", p.autoencoder(), "SGD", 0.03),
    ),
    (
        Task("Corrupted batches", p.classification(0.05), "Lion", 0.003),
        Task("Heavy tails", p.regression(0.3, tails=1.2), "Muon", 0.01),
    ),
    (
        Task("Transformer", p.transformer(), "Adafactor", 0.1, steps=400),
        Task("Ratings", p.ratings(), "SGD", 0.3),
    ),
]
_coin = random.Random(1227)
_tossed = [pair if _coin.random() < 0.5 else pair[::-1] for pair in PAIRS]
FOR_DESIGN, SET_ASIDE = ([pair[i] for pair in _tossed] for i in (0, 1))

# The rates of these are set so high that the run needs clipping.
FOR_DESIGN += [
    Task("Adding RNN, explodes at once", p.adding(1.0, 0.4), "Adam", 0.01),
    Task("Adding RNN, explodes at once", p.adding(1.0, 0.4), "SGD", 0.03),
    Task("Adding RNN, explodes later", p.adding(0.9), "SGD", 0.05),
    Task("Text RNN, explodes later", p.recurrent_text(0.5), "SGD", 0.5),
    Task("Heavy tails", p.regression(0.2, tails=1.1), "Adam", 0.01),
    Task("Corrupted batches", p.classification(0.03), "SGD", 0.03),
]
# Not means near 1, so outside the averages. Their rates suit the unclipped gradient.
OTHER_SCALES = [
    Task("Summed loss (x 100)", p.linear(), "SGD", 3e-4, scale=100),
    Task("Tiny loss (x 0.001), corrupted batches", p.classification(0.03), "Adam", 0.01, 1e-3),
]
