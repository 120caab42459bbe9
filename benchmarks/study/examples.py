"""A limit on each example, as a multiple of the batch's median norm, against one on the batch.

Each example is drawn from a key of its own, so here a corrupted one has sound neighbours.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats
from tables import print_table

import funclip
from funclip._per_example.choices import auto_limit
from study import problems, tasks
from study.games import Game, reinforce

SEEDS, LIMITS = np.arange(8), [0.03, 0.1, 0.3, 1, 3, 10, np.inf]
CHOICES = [(4, 0), (4, 0.3), (4, 1), (4, 3), (2, 1), (8, 1)]  # of a multiple and a floor
# Here the signal is in a few large examples.
RARE = [
    tasks.Task("A class of 2%", problems.rare_class(0.02), "Adam", 0.01),
    tasks.Task("A class of 5%", problems.rare_class(0.05), "SGD", 0.1),
    tasks.Task("Bandit, 40 arms", Game(reinforce, 40, prompts=4, episodes=1), "Adam", 0.03),
    tasks.Task("Bandit, 60 arms", Game(reinforce, 60, episodes=1), "plain SGD", 3.0),
]
_LEFT_OUT = "RNN", "Transformer", "Norms grow"  # for time


def gradient(task: tasks.Task, choice: Any, params: Any, key: jax.Array) -> Any:
    def loss(params: Any, key: jax.Array) -> jax.Array:
        if isinstance(task.problem, Game):
            return task.problem.loss(params, jax.lax.stop_gradient(params), key)
        return task.problem.loss(params, key, 1, True)

    grads = jax.vmap(jax.grad(loss), (None, 0))(params, jax.random.split(key, tasks.BATCH))
    norms = jax.vmap(optax.tree.norm)(grads)
    factors = jnp.minimum(1, auto_limit(norms, jnp, *choice) / norms) / tasks.BATCH
    return jax.tree.map(partial(jnp.tensordot, factors, axes=1), grads)


def ratios(task: tasks.Task) -> np.ndarray:
    """For each choice: the loss under it and `stabilize`, over that under the best limit."""

    def by_example(choice: Any, seed: jax.Array) -> jax.Array:
        clipping = replace(task, gradient=partial(gradient, task, choice))
        return clipping.train(funclip.stabilize, seed)

    def by_batch(limit: Any, seed: jax.Array) -> jax.Array:
        plain = replace(task, gradient=partial(gradient, task, (jnp.inf, 0)))
        return plain.train(partial(funclip.guard, funclip.clip_by_global_norm(limit)), seed)

    def mean_losses(train: Any, settings: list[Any]) -> np.ndarray:
        sweep = jax.jit(jax.vmap(jax.vmap(train, (None, 0)), (0, None)))
        return stats.gmean(sweep(np.array(settings, "f"), SEEDS), axis=1)

    return mean_losses(by_example, CHOICES) / mean_losses(by_batch, LIMITS).min()


def trial() -> None:
    every = [x for x in (*tasks.FOR_DESIGN, *tasks.SET_ASIDE) if not isinstance(x.problem, Game)]
    for chosen in (RARE, [x for x in every if not any(word in x.name for word in _LEFT_OUT)]):
        found = {task.name: ratios(task) for task in chosen}
        found["**Geometric mean**"] = stats.gmean(list(found.values()))
        headings = [f"{multiple} x, floor {floor}" for multiple, floor in CHOICES]
        print_table(
            {"Task": name} | {k: f"{x:.2f}" for k, x in zip(headings, row, strict=True)}
            for name, row in found.items()
        )
