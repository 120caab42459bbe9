"""The panels of a run. A long run is thinned by keeping the extremes, so no spike is lost."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from funclip._incidents.incident import Incident
from funclip._incidents.layers import in_model_order
from funclip._observe.recorded import Run, Steps, steps_in

NO_MATPLOTLIB = 'Plots need matplotlib: "pip install matplotlib", or the [plot] extra of funclip.'
_BAD, _LONGEST_LABEL = "#d62728", 48
_COLORS = "C0", "C2", "C4", "C5", "C9", "C6", "C8", "C7"  # red and orange mean something else
_MARKERS = {
    "spike": "v",
    "loss_rise": "^",
    "drift": ">",
    "nonfinite": "X",
    "stalled": "s",
    "throttled": "D",
}
Curves = dict[str, tuple[Steps, list[Incident]]]  # by label


def curves_of(runs: Mapping[str, Run], prefix: str | None = None) -> Curves:
    """One for each clipper and each run under `vmap`, or those of one clipper or group."""
    curves = {}
    for name, run in runs.items():
        for steps in steps_in(run.rows, prefix):
            seed = "" if steps.run is None else f"run {steps.run}"
            own = steps.prefix.removesuffix("/") if prefix is None else ""
            incidents = [
                x for x in run.incidents if x.run == steps.run and steps.prefix.startswith(x.prefix)
            ]
            curves[", ".join(filter(None, (name, own, seed)))] = steps, incidents
    return curves


def draw_run(figure: Any, runs: Mapping[str, Run]) -> None:
    """The loss, the norm, and for a single run the layers, over one axis of steps."""
    curves, (first, *others) = curves_of(runs), runs.values()
    layers = 0 if others else len(first.rows.leaves.names)
    heights = {
        "loss": 2.2 * any(np.isfinite(steps.get("loss")).any() for steps, _ in curves.values()),
        "norm": 2.6 * any("grad_norm" in steps.columns for steps, _ in curves.values()),
        "layers": layers and min(1 + 0.16 * layers, 5),
    }
    heights = {name: x for name, x in heights.items() if x} or {"loss": 2.2}
    figure.set_size_inches(10, sum(heights.values()) + 0.5)
    mosaic, ratios = [[name] for name in heights], list(heights.values())
    axes = figure.subplot_mosaic(mosaic, height_ratios=ratios, sharex=True)
    if "loss" in axes:
        draw_loss(axes["loss"], curves)
    if "norm" in axes:
        draw_norms(axes["norm"], curves)
    if "layers" in axes:
        draw_layers(axes["layers"], first)
    for ax in list(axes.values())[:-1]:
        ax.set_xlabel("")


def draw_loss(ax: Any, curves: Curves) -> None:
    losses = np.concatenate([steps.get("loss") for steps, _ in curves.values()])
    sizes = np.abs(losses[np.isfinite(losses) & (losses != 0)])
    # On a linear axis, one wild loss would flatten all the others.
    if sizes.size and sizes.max() > 30 * np.median(sizes):
        if np.nanmin(losses) > 0:
            ax.set_yscale("log")
        else:
            ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(np.median(sizes))))
    for n, (label, (steps, incidents)) in enumerate(curves.items()):
        color = _COLORS[n % len(_COLORS)]
        _curve(ax, steps.get("step"), steps.get("loss"), label, color)
        _shade(ax, incidents, color if len(curves) > 1 else _BAD)
    ax.set(xlabel="step", ylabel="loss")
    _legend(ax)


def draw_norms(ax: Any, curves: Curves) -> None:
    drawn = sum(line.get_gid() == "norm" for line in ax.lines)  # by earlier calls
    ax.set(xlabel="step", ylabel="gradient norm", yscale="log")
    for n, (label, (steps, incidents)) in enumerate(curves.items(), drawn):
        is_alone, color = not (label or drawn), _COLORS[n % len(_COLORS)]
        label = label or ("norm" if is_alone else f"norm {n + 1}")
        norms = np.fmax(steps.get("grad_norm"), steps.get("grad_norm_max"))
        norms = np.where(np.isfinite(norms), norms, steps.get("grad_norm_max"))
        _curve(ax, steps.get("step"), norms, label, color, gid="norm")
        limit = ("limit", "black") if is_alone else ("", color)
        _curve(ax, steps.get("step"), steps.get("clip_threshold"), *limit, linestyle="--")
        if is_alone:
            _lanes(ax, steps)
        _shade(ax, incidents, _BAD if is_alone else color)
        _mark(ax, incidents, _BAD if is_alone else color)
    ax.margins(y=0.17)  # room for the lanes and the marks
    _legend(ax)


def draw_layers(ax: Any, run: Run) -> None:
    from matplotlib.colors import ListedColormap, LogNorm

    names, rows, norms, recorded = run.rows.leaves
    order, by_step = in_model_order(names), np.argsort(run.rows.steps[rows], kind="stable")
    names, steps = [names[i] for i in order], run.rows.steps[rows][by_step]
    norms = np.where(recorded, norms, 0)[order][:, by_step]

    across = _bins(steps, ax.bbox.width / 4)
    down = _bins(np.arange(len(names)), ax.bbox.height / 3)
    by_layer = np.maximum.reduceat(norms, across, axis=1)
    cells = np.maximum.reduceat(by_layer, down)
    edges = np.append(steps[across], steps[-1] + 1) - 0.5, np.append(down, len(names)) - 0.5
    shown = np.ma.masked_array(cells, ~(np.isfinite(cells) & (cells > 0)))
    scale = LogNorm(0.1, 10)
    if shown.count():  # a layer whose gradient is only rounding error would use up the colours
        scale = LogNorm(max(shown.min(), 1e-4 * np.ma.median(shown)), shown.max())
    mesh = ax.pcolormesh(*edges, shown, norm=scale, cmap="viridis", rasterized=True)
    bad = np.ma.masked_array(np.ones_like(cells), np.isfinite(cells))
    ax.pcolormesh(*edges, bad, cmap=ListedColormap([_BAD]), rasterized=True)
    bar = ax.inset_axes((1.02, 0, 0.02, 1))
    ax.figure.colorbar(mesh, cax=bar, label="norm (red: not finite)")

    peak = int(np.where(np.isfinite(by_layer), by_layer, 0).max(axis=1).argmax())
    stride = int(np.ceil(len(names) * 11 / (ax.bbox.height * 72 / ax.figure.dpi)))
    labelled = range(peak % stride, len(names), stride)
    labels = [shorten(name) for name in _told_apart(names)[labelled.start :: stride]]
    ax.set_yticks(labelled, labels, fontsize=8, parse_math=False, usetex=False)
    ax.set(xlabel="step", ylim=(len(names) - 0.5, -0.5))
    _mark(ax, run.incidents, _BAD)


def _told_apart(names: list[str]) -> list[str]:
    """Long names, as PEFT's are, lose the parts that all share, and so keep their layer numbers."""
    if len(names) < 2 or max(map(len, names)) <= _LONGEST_LABEL:
        return names
    parts = [re.split(r"[./]", name) for name in names]
    shared = set(parts[0]).intersection(*parts)
    short = [".".join(x for x in own if x not in shared or x.isdigit()) for own in parts]
    return short if all(short) and len(set(short)) == len(names) else names


def shorten(name: str, most: int = _LONGEST_LABEL) -> str:
    text = name if name.isprintable() else repr(name)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _curve(
    ax: Any, steps: np.ndarray, values: np.ndarray, label: str, color: str, **style: str
) -> None:
    is_shown = np.isfinite(values) & ((values > 0) | (ax.get_yscale() != "log"))
    if not is_shown.any():
        return
    order = np.argsort(steps[is_shown], kind="stable")
    steps, values = steps[is_shown][order], values[is_shown][order]
    starts = _starts(ax, steps)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    ax.fill_between(steps[starts], low, high, color=color, alpha=0.3, linewidth=0)
    marker = "." if len(steps) < 20 else ""
    ax.plot(steps[starts], high, color=color, lw=0.9, marker=marker, label=label, **style)


def _lanes(ax: Any, steps: Steps) -> None:
    """Under the curve, for what was done to each step. Clipping is common, so it is shaded."""
    order = np.argsort(steps.get("step"), kind="stable")
    numbers, is_bad = steps.get("step")[order], ~np.isfinite(steps.get("grad_norm"))
    lanes = [
        ("clipped", steps.count_clips() * ~is_bad, "#ff7f0e"),
        ("skipped", steps.count_skips(), "#9467bd"),
        ("non-finite", is_bad.astype(int), _BAD),
    ]
    starts = _starts(ax, numbers)
    for lane, (label, counts, color) in enumerate(lanes):
        if counts.any():
            sums = np.add.reduceat(counts[order], starts)
            share = sums / np.add.reduceat(steps.strides()[order], starts)
            alpha = 0.3 + 0.7 * share[sums > 0].clip(0, 1) if label == "clipped" else 1
            x, bottom = numbers[starts][sums > 0], 0.01 + 0.04 * lane
            style = {"color": color, "alpha": alpha, "transform": ax.get_xaxis_transform()}
            ax.vlines(x, bottom, bottom + 0.03, **style)
            ax.plot([], [], "|", color=color, mew=2, label=f"{label} ({round(counts.sum()):,})")


def _shade(ax: Any, incidents: list[Incident], color: str) -> None:
    spans = [(x.step - 0.5, x.length) for x in incidents]
    style = {"color": color, "alpha": 0.12, "transform": ax.get_xaxis_transform(), "zorder": 0}
    if spans:
        ax.broken_barh(spans, (0, 1), **style)


def _mark(ax: Any, incidents: list[Incident], color: str) -> None:
    """Along the top, where each began. The legend names them, since captions would overprint."""
    for kind, marker in _MARKERS.items():
        if starts := [x.step for x in incidents if x.kind == kind]:
            style = {"color": color, "transform": ax.get_xaxis_transform(), "zorder": 3}
            ax.scatter(starts, [0.96] * len(starts), marker=marker, gid=kind, label=kind, **style)


def _legend(ax: Any) -> None:
    """Each label once, and as plain text."""
    artists = [*ax.lines, *ax.collections]
    by_label = {x.get_label(): x for x in artists if not x.get_label().startswith("_child")}
    by_label.pop("", None)
    if by_label:
        legend = ax.legend(by_label.values(), [""] * len(by_label), loc="upper left", frameon=False)
        legend.set_bbox_to_anchor((1, 1))
        for text, label in zip(legend.get_texts(), by_label, strict=True):
            text.set(text=shorten(label, 32), parse_math=False, usetex=False)


def _starts(ax: Any, steps: np.ndarray) -> np.ndarray:
    return np.arange(len(steps)) if len(steps) <= 1000 else _bins(steps, ax.bbox.width / 3)


def _bins(steps: np.ndarray, most: float) -> np.ndarray:
    """Where each of at most `most` equal stretches of these sorted steps starts."""
    width = max(1, np.ceil((steps[-1] - steps[0] + 1) / most))
    return np.unique((steps - steps[0]) // width, return_index=True)[1]
