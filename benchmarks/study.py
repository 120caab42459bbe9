"""Which limit to use: train the quickstart's model under each, and compare the held-out loss.

The set-up was fixed from `--pilot`, which trains without clipping on a seed of its own.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from tables import Row, print_table

import funclip

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "examples"))
from language_model import HELD_OUT, batches, initial_params, jax_loss  # noqa: E402

STEPS, BATCH, SEEDS, CORRUPTED = 400, 16, (0, 1, 2), 0.02
LEARNING_RATE = 1e-2  # the first in the pilot at which the loss turns worse
CONDITIONS = list(product(("clean", "corrupted"), (1.0, 100.0, 0.01)))  # data, and loss multiplier
CLIPPERS = {
    "no clipping": funclip.clip_by_global_norm(np.inf),
    **{f"fixed {x:g}": funclip.clip_by_global_norm(x) for x in (0.1, 0.3, 1, 3, 10)},
    "autoclip": funclip.autoclip(),
    "zclip": funclip.zclip(),
    "adagc": funclip.adagc(),
    "adaptive_grad_clip 0.01": funclip.adaptive_grad_clip(0.01),
    "spike skipping": funclip.clip_by_global_norm(np.inf),
}
Results = dict[str, np.ndarray]  # by method: condition x seed x (loss, share of steps touched)


def trainer(method: str, learning_rate: float) -> Callable[[int, str, float], tuple[float, float]]:
    skip_above = funclip.spike_limit() if method == "spike skipping" else None
    optimizer = funclip.guard(CLIPPERS[method], optax.adam(learning_rate), skip_above=skip_above)
    held_out = next(batches(0, 512, HELD_OUT))

    @jax.jit
    def step(params: Any, state: Any, windows: Any, multiplier: float) -> Any:
        grads = jax.grad(lambda p: multiplier * jax_loss(p, windows))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def train(seed: int, data: str, multiplier: float) -> tuple[float, float]:
        params, rng = initial_params(seed), np.random.default_rng(seed)
        state = optimizer.init(params)
        for windows in islice(batches(seed, BATCH), STEPS):
            if data == "corrupted" and rng.random() < CORRUPTED:  # one character, over and over
                windows = np.full_like(windows, rng.integers(32, 127))
            params, state = step(params, state, windows, multiplier)
        found = funclip.metrics(state)
        touched = found["clip_rate"] + found["skipped_total"] / STEPS
        return float(jax.jit(jax_loss)(params, held_out)), float(touched)

    return train


def rows(results: Results, data: str) -> Iterator[Row]:
    for method, runs in results.items():
        cells = {
            f"Loss x {multiplier:g}": _cell(*r.T)
            for (kind, multiplier), r in zip(CONDITIONS, runs, strict=True)
            if kind == data
        }
        yield {"Method": method, **cells}


def _cell(losses: np.ndarray, touched: np.ndarray) -> str:
    return f"{losses.mean():.2f} ± {losses.std(ddof=1):.2f} ({touched.mean():.0%})"


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        1, 2, figsize=(9, 4.5), sharex=True, sharey=True, layout="constrained"
    )
    places = np.arange(len(results))
    for i, (data, multiplier) in enumerate(CONDITIONS):
        ax, losses = axes[i // 3], np.array([runs[i, :, 0] for runs in results.values()])
        style = {"fmt": "os^"[i % 3], "markersize": 4, "label": f"loss x {multiplier:g}"}
        ax.errorbar(
            losses.mean(1), places + 0.22 * (i % 3 - 1), xerr=losses.std(1, ddof=1), **style
        )
        ax.set(title=f"{data} batches", xlabel="held-out loss (lower is better)")
        ax.grid(axis="x", alpha=0.3)
    axes[0].set_yticks(places, list(results))
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pilot", action="store_true", help="sweep the learning rate instead")
    if parser.parse_args().pilot:
        for rate in (3e-3, 1e-2, 2e-2, 3e-2, 1e-1):
            print(f"{rate:g}: {trainer('no clipping', rate)(99, 'clean', 1.0)[0]:.3f}", flush=True)
    else:
        results = {}
        for method in CLIPPERS:
            train = trainer(method, LEARNING_RATE)
            results[method] = np.array([[train(s, *c) for s in SEEDS] for c in CONDITIONS])
        for data in ("clean", "corrupted"):
            print(f"\n{data}: held-out loss ± its standard deviation (steps clipped or skipped)\n")
            print_table(rows(results, data))
        plot(results, ROOT / "docs" / "study.png")
