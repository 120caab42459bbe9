"""When is a tuned or a published limit worth leaving a limit of 1 for? See docs/choosing.md."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import stats
from tables import print_table

import funclip
from funclip import bridge
from study import examples, finetune, healing, incidents, suspects, tasks

SEEDS, GRID = np.arange(16), [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, np.inf]
REAL_SEEDS, REAL_GRID = range(3), [0.1, 0.3, 1.0, 3.0, np.inf]
PRESETS = {
    "zclip": funclip.zclip(),
    "autoclip": funclip.autoclip(),
    "adagc": funclip.adagc(),
    "unit-wise": funclip.adaptive_grad_clip(0.01),
}
METHODS = ["best limit", "no limit", *PRESETS]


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

    tried = sorted({*GRID, *(x * task.scale for x in GRID)})
    grid = jax.jit(jax.vmap(jax.vmap(fixed, (None, 0)), (0, None)))(np.array(tried), SEEDS)
    losses = {k: run(partial(funclip.guard, x)) for k, x in PRESETS.items()}
    return Result(task.name, losses, dict(zip(tried, grid, strict=True)))


def pretrained(task: finetune.FineTune) -> Result:
    def run(wrap: finetune.Wrap) -> list[float]:
        return [task.train(wrap, seed) for seed in REAL_SEEDS]

    def clipped(clipper: Any) -> list[float]:
        return run(partial(bridge.GradientClippingOptimizer, clipping=clipper, skip_nonfinite=True))

    losses = {k: clipped(x) for k, x in PRESETS.items()}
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


def cell(ratio: float, low: float, high: float) -> str:
    """Bold where the method beats a limit of 1 by more than the seeds' noise."""
    return f"**{ratio:.2f}**" if round(high, 2) < 1 else f"{ratio:.2f}"


def report(title: str, results: list[Result], averaged: bool = True) -> None:
    def cells(group: list[Result]) -> dict[str, str]:
        return {method: cell(*estimate(group, method)) for method in METHODS}

    print(f"\n{title}\n")
    rows = [
        {"Task": x.name, "Loss at 1": f"{x.baseline:.3g}", "Best": f"{x.limit:g}", **cells([x])}
        for x in results
    ]
    whole = dict.fromkeys(rows[0], "") | {"Task": "**Geometric mean**"} | cells(results)
    print_table([*rows, whole] if averaged else rows)


def limits() -> None:
    every = sorted([*tasks.FOR_DESIGN, *tasks.SET_ASIDE], key=lambda task: task.name)
    games = [task for task in every if isinstance(task.problem, tasks.Game)]
    report("Supervised", [small(task) for task in every if task not in games])
    report("Sparse rewards", list(map(small, games)))
    report("Losses of other sizes", list(map(small, tasks.OTHER_SCALES)), averaged=False)


def limits_on_pretrained_models() -> None:
    report("Pretrained models", list(map(pretrained, [*finetune.FOR_DESIGN, *finetune.SET_ASIDE])))


if __name__ == "__main__":
    parts = {
        "limits": limits,
        "pretrained": limits_on_pretrained_models,
        "incidents": incidents.trial,
        "alarms": incidents.alarms,
        "healing": healing.trial,
        "healing-lora": healing.trial_on_lora,
        "suspects": suspects.trial,
        "examples": examples.trial,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*parts, "logs"])
    parser.add_argument("--folder", type=Path, help="for logs: with labelled Trainer states")
    options = parser.parse_args()
    if options.part == "logs":
        incidents.on_logs(options.folder)
    else:
        parts[options.part]()
