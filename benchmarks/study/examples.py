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
from study import tasks

SEEDS, MULTIPLES, LIMITS = np.arange(8), [2, 4, 8, 16], [0.03, 0.1, 0.3, 1, 3, 10, np.inf]
_LEFT_OUT = "RNN", "Transformer", "Norms grow"  # for time


def gradient(task: tasks.Task, multiple: Any, params: Any, key: jax.Array) -> Any:
    def loss(params: Any, key: jax.Array) -> jax.Array:
        return task.problem.loss(params, key, 1, True)  # type: ignore[call-arg, arg-type]

    grads = jax.vmap(jax.grad(loss), (None, 0))(params, jax.random.split(key, tasks.BATCH))
    norms = jax.vmap(optax.tree.norm)(grads)
    factors = jnp.minimum(1, auto_limit(norms, jnp, multiple) / norms) / tasks.BATCH
    return jax.tree.map(partial(jnp.tensordot, factors, axes=1), grads)


def ratios(task: tasks.Task) -> np.ndarray:
    """For each multiple: the loss under it and `stabilize`, over that under the best limit."""

    def by_example(multiple: Any, seed: jax.Array) -> jax.Array:
        clipping = replace(task, gradient=partial(gradient, task, multiple))
        return clipping.train(funclip.stabilize, seed)

    def by_batch(limit: Any, seed: jax.Array) -> jax.Array:
        plain = replace(task, gradient=partial(gradient, task, jnp.inf))
        return plain.train(partial(funclip.guard, funclip.clip_by_global_norm(limit)), seed)

    def mean_losses(train: Any, settings: list[Any]) -> np.ndarray:
        sweep = jax.jit(jax.vmap(jax.vmap(train, (None, 0)), (0, None)))
        return stats.gmean(sweep(np.array(settings, "f"), SEEDS), axis=1)

    return mean_losses(by_example, MULTIPLES) / mean_losses(by_batch, LIMITS).min()


def trial() -> None:
    for half in (tasks.FOR_DESIGN, tasks.SET_ASIDE):
        chosen = [x for x in half if not isinstance(x.problem, tasks.Game)]
        found = {x.name: ratios(x) for x in chosen if not any(w in x.name for w in _LEFT_OUT)}
        found["**Geometric mean**"] = stats.gmean(list(found.values()))
        print_table(
            {"Task": name} | {f"{n} x": f"{x:.2f}" for n, x in zip(MULTIPLES, row, strict=True)}
            for name, row in found.items()
        )
