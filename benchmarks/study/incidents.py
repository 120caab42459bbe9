"""How often `stabilize` cries wolf, and how many planted faults it finds, on the study's tasks."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from tables import print_table

import funclip
from funclip import bridge
from study import finetune, tasks

SEEDS = np.arange(8)
# Their own data or rates make true spikes, so an alarm there isn't false.
UNHEALTHY = "Corrupted", "Heavy tails", "explodes", "mislabelled"


class Fault(NamedTuple):
    """One layer's gradient, on one step, times NaN or a factor between 100 and 10,000."""

    step: int
    layer: int
    factor: float

    @property
    def kind(self) -> str:
        return "nonfinite" if np.isnan(self.factor) else "spike"


def plan(steps: range, layers: int, seed: int) -> list[Fault]:
    rng = np.random.default_rng(seed)
    return [
        Fault(step, int(rng.integers(layers)), np.nan if i % 2 else 10 ** rng.uniform(2, 4))
        for i, step in enumerate(steps)
    ]


def score(found: list[Any], faults: list[Fault], names: list[str]) -> Iterator[str]:
    for fault in faults:
        hits = [x for x in found if (x.step, x.kind) == (fault.step, fault.kind)]
        yield fault.kind
        yield from [f"found {fault.kind}"] * len(hits)
        yield from ["named"] * sum(x.layers[:1] == [names[fault.layer]] for x in hits)


def small(task: tasks.Task) -> Counter[str]:
    leaves, structure = jax.tree.flatten_with_path(task.problem.init(jax.random.key(0)))
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]

    def run(seed: jax.Array, factors: jax.Array) -> Any:
        def plant(grads: Any, step: jax.Array, _: Any) -> Any:
            by_layer = jax.tree.unflatten(structure, factors[step])
            return jax.tree.map(jnp.multiply, grads, by_layer), step + 1

        def method(optimizer: Any) -> Any:
            planting = optax.GradientTransformation(lambda _: jnp.int32(0), plant)
            return optax.chain(planting, funclip.stabilize(optimizer, track_leaves=True))

        return task.run(method, seed, lambda p, s: (funclip.metrics(s), funclip.leaf_norms(s, p)))[
            2
        ]

    plans = [plan(range(30, task.steps, 50), len(names), seed) for seed in SEEDS.tolist()]
    factors = np.ones((2 * len(SEEDS), task.steps, len(names)), "f")
    for seed, faults in enumerate(plans):
        for step, layer, factor in faults:
            factors[seed, step - 1, layer] = factor
    history = funclip.History()
    history.record(*jax.jit(jax.vmap(run))(np.tile(SEEDS, 2), factors), run_axis=0)
    found = history.incidents()
    tally = Counter(steps=len(SEEDS) * task.steps)
    tally["alarms"] = sum(x.run not in SEEDS for x in found)
    for seed, faults in enumerate(plans):
        tally.update(score([x for x in found if x.run == seed], faults, names))
    return tally


def pretrained(task: finetune.FineTune) -> Counter[str]:
    def run(planted: range) -> tuple[list[Any], list[Fault], list[str]]:
        made: list[Any] = []

        def wrap(inner: torch.optim.Optimizer) -> torch.optim.Optimizer:
            weights, steps = inner.param_groups[0]["params"], count(1)
            faults = plan(planted, len(weights), 0)

            def plant(*_: Any) -> None:
                step = next(steps)
                for fault in faults:
                    if fault.step == step and weights[fault.layer].grad is not None:
                        weights[fault.layer].grad.mul_(fault.factor)

            optimizer = bridge.stabilize(inner)
            optimizer.register_step_pre_hook(plant)
            made.extend([optimizer, faults, list(map(str, range(len(weights))))])
            return optimizer

        task.train(wrap, 0)
        return made[0].incidents(), *made[1:]

    tally = Counter(steps=task.steps, alarms=len(run(range(0))[0]))
    return tally + Counter(score(*run(range(12, task.steps, 7))))


def _row(name: str, x: Counter[str]) -> dict[str, str]:
    found = x["found spike"] + x["found nonfinite"]
    return {
        "Tasks": name,
        "Alarms, with nothing planted": f"{x['alarms']} in {x['steps']:,} steps",
        "NaNs found": f"{x['found nonfinite']} of {x['nonfinite']}",
        "Spikes found": f"{x['found spike']} of {x['spike']}",
        "Planted layer named first": f"{x['named']} of {found}",
    }


def trial() -> None:
    logging.getLogger("funclip").setLevel(logging.ERROR)
    groups: dict[str, Counter[str]] = {}
    halves = {"design": tasks.FOR_DESIGN, "set aside": tasks.SET_ASIDE}
    for half, members in halves.items():
        for task in members:
            kind = "Sparse rewards" if isinstance(task.problem, tasks.Game) else "Supervised"
            is_healthy = not any(word in task.name for word in UNHEALTHY)
            group = f"{kind}, {half}" if is_healthy else "With spikes of their own"
            groups.setdefault(group, Counter()).update(small(task))
    for tuning in (*finetune.FOR_DESIGN, *finetune.SET_ASIDE):
        groups.setdefault("Pretrained models", Counter()).update(pretrained(tuning))
    print_table([_row(name, groups[name]) for name in sorted(groups)])
