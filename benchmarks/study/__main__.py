"""Train every task under every method, and print the tables of docs/choosing.md."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from tables import print_table

import funclip
from funclip import bridge
from study import examples, finetune, incidents, tasks

SEEDS, GRID = np.arange(16), [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, np.inf]
REAL_SEEDS, REAL_GRID = range(3), [0.1, 0.3, 1.0, 3.0, np.inf]
PRESETS = {"zclip": funclip.zclip(), "autoclip": funclip.autoclip()}
METHODS = ["stabilize", "best limit", "no limit", *PRESETS]


class Result:
    """Each method's losses, one a seed, against those under a limit of 1."""

    def __init__(self, name: str, losses: dict[str, Any], grid: dict[float, Any]) -> None:
        self.name, self.limit = name, min(grid, key=lambda limit: np.log(grid[limit]).mean())
        self.baseline = stats.gmean(grid[1.0])
        losses = losses | {"best limit": grid[self.limit], "no limit": grid[np.inf]}
        self.log_ratios = {k: np.log(x) - np.log(grid[1.0]) for k, x in losses.items()}


def small(task: tasks.Task) -> Result:
    def fixed(limit: jax.Array, seed: jax.Array) -> jax.Array:
        return task.train(partial(funclip.guard, funclip.clip_by_global_norm(limit)), seed)

    def run(method: tasks.Method) -> Any:
        return jax.jit(jax.vmap(partial(task.train, method)))(SEEDS)

    limits = sorted({*GRID, *(x * task.scale for x in GRID)})
    grid = jax.jit(jax.vmap(jax.vmap(fixed, (None, 0)), (0, None)))(np.array(limits), SEEDS)
    methods: dict[str, Any] = {k: partial(funclip.guard, x) for k, x in PRESETS.items()}
    losses = {k: run(x) for k, x in {"stabilize": funclip.stabilize, **methods}.items()}
    return Result(task.name, losses, dict(zip(limits, grid, strict=True)))


def pretrained(task: finetune.FineTune) -> Result:
    def run(wrap: finetune.Wrap) -> list[float]:
        return [task.train(wrap, seed) for seed in REAL_SEEDS]

    def clipped(clipper: Any) -> list[float]:
        return run(partial(bridge.GradientClippingOptimizer, clipping=clipper, skip_nonfinite=True))

    losses = {"stabilize": run(bridge.stabilize)} | {k: clipped(x) for k, x in PRESETS.items()}
    grid = {limit: clipped(funclip.clip_by_global_norm(limit)) for limit in REAL_GRID}
    return Result(task.name, losses, grid)


def estimate(results: list[Result], method: str) -> np.ndarray:
    """The geometric mean of these tasks' ratios, and its 95% interval over seeds (Welch's t)."""
    samples = [x.log_ratios[method] for x in results]
    mean = np.mean([x.mean() for x in samples])
    variances = np.array([x.var(ddof=1) / len(x) for x in samples], float) + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / [len(x) - 1 for x in samples]).sum()
    margin = stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()) / len(samples)
    return np.exp([mean, mean - margin, mean + margin])


def report(title: str, results: list[Result], averaged: bool = True) -> None:
    def cells(group: list[Result]) -> dict[str, str]:
        found = {m: f"{estimate(group, m)[0]:.2f}" for m in METHODS}
        return found | {"stabilize": "{:.2f} ({:.2f}-{:.2f})".format(*estimate(group, "stabilize"))}

    print(f"\n{title}\n")
    rows = [
        {"Task": x.name, "Loss at 1": f"{x.baseline:.3g}", **cells([x]), "Best": f"{x.limit:g}"}
        for x in results
    ]
    whole = dict.fromkeys(rows[0], "") | {"Task": "**Geometric mean**"} | cells(results)
    print_table([*rows, whole] if averaged else rows)


def plot(results: list[Result], path: Path) -> None:
    figure, ax = plt.subplots(figsize=(9, 6), layout="constrained")
    for i, method in enumerate(METHODS):
        ratios = [estimate([x], method)[0] for x in results]
        style: Any = {"color": "black", "s": 60} if i == 0 else {"s": 25}
        ax.scatter(ratios, np.arange(len(results)) + 0.15 * (i - 2), marker="o^xsD"[i], **style)
    figure.legend(METHODS, loc="outside lower center", ncols=len(METHODS))
    ax.axvline(1, color="gray", zorder=0)
    ax.set(xscale="log", xlabel="loss, over that under a limit of 1")
    ax.set(title="The tasks set aside", ylim=(len(results) - 0.5, -0.5))
    ax.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
    ax.set_yticks(range(len(results)), [x.name for x in results])
    ax.hlines(np.arange(len(results)) + 0.5, 0, 1, "0.9", transform=ax.get_yaxis_transform())
    figure.savefig(path, dpi=100)


def for_design() -> None:
    results = [*map(small, tasks.FOR_DESIGN), *map(pretrained, finetune.FOR_DESIGN)]
    report("Used for the design", results)
    report("Losses of other sizes", list(map(small, tasks.OTHER_SCALES)), averaged=False)


def set_aside() -> None:
    results = [*map(small, tasks.SET_ASIDE), *map(pretrained, finetune.SET_ASIDE)]
    report("Set aside", results)
    plot(results, Path(__file__).parents[2] / "docs" / "study.png")


if __name__ == "__main__":
    parts = {
        "design": for_design,
        "set-aside": set_aside,
        "incidents": incidents.trial,
        "examples": examples.trial,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
