"""Train every task under every method, and print the tables of docs/choosing.md."""

import argparse
from collections.abc import Callable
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
from study import finetune
from study.tasks import FOR_DESIGN, SET_ASIDE, Task

SEEDS, GRID = np.arange(8), 10 ** np.arange(-2, 1.6, 0.5)  # the limits, times the loss's scale
PRESETS = {
    "autoclip": funclip.autoclip(),
    "zclip": funclip.zclip(),
    "adagc": funclip.adagc(),
    "fixed 1": funclip.clip_by_global_norm(1.0),
    "no limit": funclip.clip_by_global_norm(np.inf),
}
METHODS = ["stabilize", *PRESETS]


class Result:
    """Each method's held-out losses, one a seed, against those of the best limit of a grid."""

    def __init__(self, name: str, losses: dict[str, Any], grid: dict[float, Any]) -> None:
        grid = grid | {np.inf: losses["no limit"]}
        self.name, self.limit = name, min(grid, key=lambda limit: np.log(grid[limit]).mean())
        self.best = stats.gmean(grid[self.limit])
        self.log_ratios = {
            k: np.log(np.array(x, float) / np.array(grid[self.limit])) for k, x in losses.items()
        }


def small(task: Task) -> Result:
    def fixed(limit: jax.Array, seed: jax.Array) -> jax.Array:
        return task.train(partial(funclip.guard, funclip.clip_by_global_norm(limit)), seed)

    def run(method: Callable[[Any], Any]) -> Any:
        return jax.jit(jax.vmap(partial(task.train, method)))(SEEDS)

    limits = np.array([*GRID * task.scale, 1.0, np.inf])
    *grid, one, none = jax.jit(jax.vmap(jax.vmap(fixed, (None, 0)), (0, None)))(limits, SEEDS)
    losses = {"stabilize": run(funclip.stabilize), "fixed 1": one, "no limit": none}
    losses |= {k: run(partial(funclip.guard, x)) for k, x in PRESETS.items() if k not in losses}
    return Result(task.name, losses, dict(zip(limits, grid, strict=False)))


def pretrained() -> Result:
    def run(wrap: finetune.Wrap) -> list[float]:
        return [finetune.train(wrap, seed) for seed in range(3)]

    def clipped(clipper: Any) -> list[float]:
        return run(partial(bridge.GradientClippingOptimizer, clipping=clipper, skip_nonfinite=True))

    losses = {"stabilize": run(bridge.stabilize)} | {k: clipped(x) for k, x in PRESETS.items()}
    grid = {limit: clipped(funclip.clip_by_global_norm(limit)) for limit in (0.1, 10.0, 30.0)}
    return Result(finetune.NAME, losses, grid | {1.0: losses["fixed 1"]})


def estimate(results: list[Result], method: str) -> np.ndarray:
    """The geometric mean of these tasks' ratios, and its 95% interval over seeds (Welch's t)."""
    samples = [x.log_ratios[method] for x in results]
    mean = np.mean([x.mean() for x in samples])
    variances = np.array([x.var(ddof=1) / len(x) for x in samples]) + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / [len(x) - 1 for x in samples]).sum()
    margin = stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()) / len(samples)
    return np.exp([mean, mean - margin, mean + margin])


def report(title: str, results: list[Result]) -> None:
    def cells(group: list[Result]) -> dict[str, str]:
        return {m: "{:.2f} ({:.2f}-{:.2f})".format(*estimate(group, m)) for m in METHODS}

    print(f"\n{title}\n")
    rows = [
        {
            "Task": x.name,
            "Best limit": f"{float(f'{x.limit:.2g}'):,g}",
            "Its loss": f"{x.best:.3g}",
            **cells([x]),
        }
        for x in results
    ]
    whole = dict.fromkeys(rows[0], "") | {"Task": "**Geometric mean**"} | cells(results)
    print_table([*rows, whole])


def plot(results: list[Result], path: Path) -> None:
    figure, ax = plt.subplots(figsize=(9, 5.5), layout="constrained")
    for i, method in enumerate(METHODS):
        ratios = [estimate([x], method)[0] for x in results]
        style: Any = {"color": "black", "s": 60} if i == 0 else {"s": 25}
        ax.scatter(ratios, np.arange(len(results)) + 0.1 * (i - 2.5), marker="o^vsDx"[i], **style)
    figure.legend(METHODS, loc="outside lower center", ncols=len(METHODS))
    ax.axvline(1, color="gray", zorder=0)
    ax.set(xscale="log", xlabel="held-out loss, over that of the best fixed limit")
    ax.set(title="The tasks set aside", ylim=(len(results) - 0.5, -0.5))
    ax.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    ax.set_yticks(range(len(results)), [x.name for x in results])
    ax.hlines(np.arange(len(results)) + 0.5, 0, 1, "0.9", transform=ax.get_yaxis_transform())
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--design", action="store_true", help="leave out the tasks set aside")
    is_designing = parser.parse_args().design
    report("Used for the design", list(map(small, FOR_DESIGN)))
    if not is_designing:
        results = [*map(small, SET_ASIDE), pretrained()]
        report("Set aside", results)
        plot(results, Path(__file__).parents[2] / "docs" / "study.png")
