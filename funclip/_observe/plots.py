"""Plots of a History. A long run is thinned by keeping the extremes, so no spike is lost."""

from typing import TYPE_CHECKING, Any

import numpy as np

from funclip._observe.history import History
from funclip._observe.incidents import Incident

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAD = "#d62728"
_MARKERS = {"spike": "v", "nonfinite": "X", "stalled": "s", "throttled": "D"}
_CAPTIONS = 4  # of each kind; the markers tell the others apart


def plot_norms(history: History, ax: "Axes | None" = None, *, prefix: str = "") -> "Axes":
    """The norm and the limit on a log scale, with clipped, skipped and non-finite steps marked.

    Incidents are marked above. Of several runs, each one's norm is drawn, with its incidents.

    Args:
        history: with `metrics` recorded.
        ax: where to draw; by default, a new figure.
        prefix: with several clippers, that of the one to plot, such as "actor/".
    """
    columns = history.columns(missing=-1)
    if prefix + "grad_norm" not in columns:
        raise ValueError(f"The history has no {prefix + 'grad_norm'!r}, only {list(columns)}.")
    ax = _axes(ax, height=3.5)
    for run in sorted(set(history._runs)):
        of_run = _recorded(history.run(run).columns(missing=-1), prefix)
        _curve(ax, of_run["step"], of_run[prefix + "grad_norm"], f"run {run}", f"C{run % 10}")
    if not history._runs:
        _one_run(ax, _recorded(columns, prefix), prefix)
    ax.set(xlabel="step", ylabel="gradient norm", yscale="log")
    low, high = ax.get_ylim()
    ax.set_ylim(low * (low / high) ** 0.15, high * (high / low) ** 0.05)
    _mark_incidents(ax, [x for x in history.incidents() if prefix.startswith(x.prefix)])
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _recorded(columns: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    recorded = columns[prefix + "grad_norm"] != -1  # other rows may hold a validation loss, say
    return {name: np.where(x == -1, np.nan, x)[recorded] for name, x in columns.items()}


def _curve(ax: Any, steps: np.ndarray, values: np.ndarray, label: str, color: str) -> None:
    shown, starts = np.where(np.isfinite(values) & (values > 0), values, np.nan), _starts(ax, steps)
    if not np.isnan(shown).all():
        low, high = np.fmin.reduceat(shown, starts), np.fmax.reduceat(shown, starts)
        ax.fill_between(steps[starts], low, high, color=color, alpha=0.3, linewidth=0)
        style = ".-" if len(steps) < 20 else "-"
        ax.plot(steps[starts], high, style, color=color, linewidth=0.9, label=label)


def _starts(ax: Any, steps: np.ndarray) -> np.ndarray:
    return _bins(len(steps), 1000 if len(steps) <= 1000 else ax.bbox.width / 3)


def _mark_incidents(ax: Any, incidents: list[Incident]) -> None:
    """A mark along the top where each began, and a line for as long as it lasted."""
    for kind, marker in _MARKERS.items():
        if of_kind := [x for x in incidents if x.kind == kind]:
            starts, top = [x.step for x in of_kind], [0.98] * len(of_kind)
            colors = [_BAD if x.run is None else f"C{x.run % 10}" for x in of_kind]
            style = {"color": colors, "transform": ax.get_xaxis_transform(), "zorder": 3}
            ax.scatter(starts, top, marker=marker, gid=kind, **style)
            ax.hlines(top, starts, [x.step + x.length - 1 for x in of_kind], **style)
            for step in starts[:_CAPTIONS]:
                ax.text(step, 1.01, kind, size=7, ha="center", transform=style["transform"])


def _one_run(ax: Any, columns: dict[str, np.ndarray], prefix: str) -> None:
    steps, norm = columns["step"], columns[prefix + "grad_norm"]
    limit, factor, skipped = (
        columns.get(prefix + name, np.full(len(steps), np.nan))
        for name in ("clip_threshold", "clip_scale", "skipped")
    )
    _curve(ax, steps, norm, "norm", "#1f77b4")
    _curve(ax, steps, limit, "limit", "black")
    bad, starts = ~np.isfinite(norm), _starts(ax, steps)
    marks = [
        ("clipped", (factor < 1) & ~bad & (skipped != 1), "#ff7f0e"),
        ("skipped", skipped == 1, "#9467bd"),
        ("non-finite", bad, _BAD),
    ]
    # The marks have lanes of their own under the curve. Clipping is common, so it is shaded.
    for lane, (label, marked, color) in enumerate(marks):
        if marked.any():
            share = np.add.reduceat(marked, starts) / np.diff(starts, append=len(steps))
            x, style = steps[starts][share > 0], {"transform": ax.get_xaxis_transform()}
            bottom = 0.01 + 0.04 * lane
            alpha = 0.3 + 0.7 * share[share > 0] if label == "clipped" else 1
            ax.vlines(x, bottom, bottom + 0.03, color=color, alpha=alpha, **style)
            ax.plot([], [], "|", color=color, mew=2, label=f"{label} ({marked.sum():,})")


def plot_leaf_norms(history: History, ax: "Axes | None" = None) -> "Axes":
    """A heat map of each leaf's norm over the steps. Non-finite norms are red, and zeros white.

    Where leaves or steps outnumber the pixels, a cell shows the largest of those that it covers.
    The leaf with the largest norm is always among those labelled. Of several runs, the largest
    norm shows. Incidents are marked along the top.
    """
    leaves, columns = history.leaf_columns(), history.columns()
    if not leaves:
        raise ValueError("The history has no leaf norms. Pass leaf_norms to record.")
    names, steps = list(leaves), columns["step"]
    if history._runs:
        order = np.argsort(steps, kind="stable")
        steps, firsts = np.unique(steps[order], return_index=True)
        leaves = {name: np.maximum.reduceat(x[order], firsts) for name, x in leaves.items()}
    ax = _axes(ax, height=min(2 + 0.16 * len(names), 6))
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap, LogNorm

    across, down = _bins(len(steps), ax.bbox.width / 4), _bins(len(names), ax.bbox.height / 3)
    by_leaf = np.array([np.maximum.reduceat(norms, across) for norms in leaves.values()])
    cells = np.maximum.reduceat(by_leaf, down)
    edges = np.append(steps[across], steps[-1] + 1) - 0.5, np.append(down, len(names)) - 0.5
    shown = np.ma.masked_array(cells, ~(np.isfinite(cells) & (cells > 0)))
    scale = LogNorm() if shown.count() else LogNorm(0.1, 10)
    mesh = ax.pcolormesh(*edges, shown, norm=scale, cmap=colormaps["viridis"], rasterized=True)
    bad = np.ma.masked_array(np.ones_like(cells), np.isfinite(cells))
    ax.pcolormesh(*edges, bad, cmap=ListedColormap([_BAD]), rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="norm (red: not finite)")

    peak = int(np.where(np.isfinite(by_leaf), by_leaf, 0).max(axis=1).argmax())
    stride = int(np.ceil(len(names) * 11 / (ax.bbox.height * 72 / ax.figure.dpi)))
    rows = range(peak % stride, len(names), stride)
    labels = [_shorten(names[row]) for row in rows]
    ax.set_yticks(rows, labels, fontsize=8, parse_math=False, usetex=False)
    ax.set(xlabel="step", ylim=(len(names) - 0.5, -0.5))
    if any(f"/{key}".endswith("/grad_norm") for key in columns):
        _mark_incidents(ax, history.incidents())
    return ax


def _axes(ax: "Axes | None", height: float) -> Any:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'Plots need matplotlib: "pip install matplotlib", or the [plot] extra of funclip.'
        ) from error
    return plt.subplots(figsize=(9, height), layout="constrained")[1]


def _bins(count: int, most: float) -> np.ndarray:
    """Where each of at most `most` runs of equal length starts."""
    return np.arange(0, count, max(1, int(np.ceil(count / most))))


def _shorten(name: str, most: int = 48) -> str:
    text = name if name.isprintable() else repr(name)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
