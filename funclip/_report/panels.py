"""The panels of a run. A long run is thinned by keeping the extremes, so no spike is lost."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from funclip._incidents.incident import Incident
from funclip._incidents.layers import in_model_order
from funclip._run.run import Run
from funclip._run.steps import Steps, steps_in

NO_MATPLOTLIB = 'Plots need matplotlib: "pip install matplotlib", or the [plot] extra of funclip.'
_BAD, _LONGEST_LABEL = "#d62728", 48
_COLORS = "C0", "C2", "C4", "C5", "C9", "C6", "C8", "C7", "C1", "k"  # red means something else
_OUTSIDE = "outside right upper"
_MOST_SHADED = 3  # curves; the shades of more would hide them all
_MARKERS = {
    "spike": "v",
    "loss_rise": "^",
    "drift": ">",
    "nonfinite": "X",
    "stalled": "s",
    "throttled": "D",
}
Curves = dict[str, tuple[Steps, list[Incident]]]  # by label
Lines = dict[str, tuple[np.ndarray, np.ndarray]]  # steps and values, likewise


def curves_of(runs: Mapping[str, Run], prefix: str | None = None) -> Curves:
    """One for each clipper and each run under `vmap`, or those of one clipper or group."""
    curves = {}
    for name, run in runs.items():
        for steps in steps_in(run, prefix):
            own = steps.prefix.removesuffix("/") if prefix is None else ""
            incidents = [
                x
                for x in run.incidents or ()
                if x.run == steps.run and steps.prefix.startswith(x.prefix)
            ]
            curves[_label(name, own, steps.run)] = steps, incidents
    return curves


def _label(name: str, clipper: str, seed: int | None) -> str:
    return ", ".join(filter(None, (name, clipper, "" if seed is None else f"run {seed}")))


def draw_run(figure: Any, runs: Mapping[str, Run], columns: Sequence[str] = ()) -> None:
    """One panel under another, over one axis of steps. A new panel joins the list here."""
    curves = curves_of(runs)
    first, *others = runs.values()
    layers = 0 if others else len(first.leaves.names)
    panels: list[tuple[float, Callable[[Any], None]]] = []  # each with its height

    def has(name: str) -> bool:
        return any(np.isfinite(steps.get(name)).any() for steps, _ in curves.values())

    if has("loss") or not has("grad_norm"):
        panels.append((2.2, partial(_draw_loss, curves=curves)))
    if any("grad_norm" in steps.columns for steps, _ in curves.values()):
        panels.append((2.6, partial(draw_norms, curves=curves)))
    is_healed = any((steps.get("rate_factor") < 1).any() for steps, _ in curves.values())
    for name in filter(has, ("learning_rate", *["rate_factor"] * is_healed, "update_ratio")):
        lines = {label: (x.get("step"), x.get(name)) for label, (x, _) in curves.items()}
        panels.append((1.2, partial(_draw_lines, name=name.replace("_", " "), lines=lines)))
    for name in columns:
        panels.append((1.6, partial(_draw_lines, name=name, lines=_lines_of(runs, name))))
    if layers:
        panels.append((min(1 + 0.16 * layers, 5), partial(_draw_layers, run=first)))

    heights = [height for height, _ in panels]
    figure.set_size_inches(10, max(sum(heights), 3.5) + 0.5)
    axes = figure.subplots(len(panels), height_ratios=heights, sharex=True, squeeze=False)[:, 0]
    for ax, (_, draw) in zip(axes, panels, strict=True):
        draw(ax)
        ax.set_xlabel("step" if ax is axes[-1] else "")
    draw_legend(axes)


def _lines_of(runs: Mapping[str, Run], column: str) -> Lines:
    lines = {}
    for name, run in runs.items():
        values = run.column(run.names().get(column, column)).filled(np.nan)
        for seed in np.unique(run.runs.view).tolist() or [None]:
            rows = slice(None) if seed is None else run.runs.view == seed
            lines[_label(name, "", seed)] = run.steps.view[rows], values[rows]
    if not any(column in run.names() for run in runs.values()):
        names = sorted({name for run in runs.values() for name in run.names()})
        raise ValueError(f"There is no column {column!r} to draw, only {names}.")
    return lines


def _draw_lines(ax: Any, name: str, lines: Lines) -> None:
    values = np.concatenate([x for _, x in lines.values()])
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    # On a linear axis, one wild value would flatten all the others.
    if sizes.size and sizes.max() > 30 * np.median(sizes):
        if np.nanmin(values) >= 0:
            ax.set_yscale("log")
        else:
            ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(np.median(sizes))))
    for n, (label, line) in enumerate(lines.items()):
        _curve(ax, *line, label, _COLORS[n % len(_COLORS)], len(lines))
    ax.set_ylabel(shorten(name, 24), parse_math=False, usetex=False)
    _plain_ticks(ax)


def _draw_loss(ax: Any, curves: Curves) -> None:
    _draw_lines(ax, "loss", {k: (x.get("step"), x.get("loss")) for k, (x, _) in curves.items()})
    for n, (steps, incidents) in enumerate(curves.values()):
        if (is_earlier := steps.get("on_earlier_weights") == 1).any():
            tried = steps.get("step")[is_earlier], steps.get("loss")[is_earlier]
            ax.plot(*tried, ".", color="black", ms=3, label="earlier weights")
        color = _COLORS[n % len(_COLORS)] if len(curves) > 1 else _BAD
        _show_incidents(ax, incidents, color, n, len(curves))


def draw_norms(ax: Any, curves: Curves) -> None:
    drawn = sum(line.get_gid() == "norm" for line in ax.lines)  # by earlier calls
    count = drawn + len(curves)
    ax.set(xlabel="step", ylabel="gradient norm", yscale="log")
    for n, (label, (steps, incidents)) in enumerate(curves.items(), drawn):
        is_alone = not (label or drawn)
        color = _COLORS[n % len(_COLORS)]
        label = label or ("norm" if is_alone else f"norm {n + 1}")
        norms = np.fmax(steps.get("grad_norm"), steps.get("grad_norm_max"))
        norms = np.where(np.isfinite(norms), norms, steps.get("grad_norm_max"))
        _curve(ax, steps.get("step"), norms, label, color, count, gid="norm")
        limit = ("limit", "black") if is_alone else ("", color)
        _curve(ax, steps.get("step"), steps.get("clip_threshold"), *limit, count, linestyle="--")
        if is_alone:
            _lanes(ax, steps)
        _show_incidents(ax, incidents, _BAD if is_alone else color, n, count)
    ax.margins(y=0.17)  # room for the lanes
    _plain_ticks(ax)


def _draw_layers(ax: Any, run: Run) -> None:
    from matplotlib.colors import ListedColormap, LogNorm

    names, rows, norms, recorded = run.leaves.read()
    order, by_step = in_model_order(names), np.argsort(run.steps.view[rows], kind="stable")
    names, steps = [names[i] for i in order], run.steps.view[rows][by_step]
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
    _plain_ticks(bar)

    peak = int(np.where(np.isfinite(by_layer), by_layer, 0).max(axis=1).argmax())
    stride = int(np.ceil(len(names) * 11 / (ax.bbox.height * 72 / ax.figure.dpi)))
    labelled = range(peak % stride, len(names), stride)
    labels = [shorten(name) for name in _told_apart(names)[labelled.start :: stride]]
    ax.set_yticks(labelled, labels, fontsize=8, parse_math=False, usetex=False)
    ax.set(xlabel="step", ylim=(len(names) - 0.5, -0.5))
    _mark(ax, run.incidents or [], _BAD, lane=0)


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
    ax: Any, steps: np.ndarray, values: np.ndarray, label: str, color: str, among: int, **style: str
) -> None:
    is_shown = np.isfinite(values) & ((values > 0) | (ax.get_yscale() != "log"))
    if not is_shown.any():
        return
    order = np.argsort(steps[is_shown], kind="stable")
    steps, values = steps[is_shown][order], values[is_shown][order]
    starts = _starts(ax, steps)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    if among <= _MOST_SHADED:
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


def _show_incidents(ax: Any, incidents: list[Incident], color: str, lane: int, among: int) -> None:
    style = {"color": color, "alpha": 0.12, "transform": ax.get_xaxis_transform(), "zorder": 0}
    if incidents and among <= _MOST_SHADED:
        ax.broken_barh([(x.step - 0.5, x.length) for x in incidents], (0, 1), **style)
    if ax is ax.figure.axes[0] or not ax.get_shared_x_axes().joined(ax, ax.figure.axes[0]):
        _mark(ax, incidents, color, lane)


def _mark(ax: Any, incidents: list[Incident], color: str, lane: int) -> None:
    """Where each began, above the panel, so that it hides nothing. Each run has its own lane."""
    from matplotlib.transforms import offset_copy

    above = offset_copy(ax.get_xaxis_transform(), ax.figure, y=5 + 6 * lane, units="points")
    for kind, marker in _MARKERS.items():
        if starts := [x.step for x in incidents if x.kind == kind]:
            style = {"color": color, "transform": above, "clip_on": False, "linestyle": ""}
            ax.plot(starts, [1] * len(starts), marker=marker, ms=5, gid=kind, label=kind, **style)


def draw_legend(axes: Sequence[Any]) -> None:
    """One for all these panels, beside the first. Each label is there once, and as plain text."""
    lines = sorted((x for ax in axes for x in ax.lines), key=lambda x: x.get_gid() in _MARKERS)
    by_label = {x.get_label(): x for x in lines if not x.get_label().startswith("_child")}
    by_label.pop("", None)
    if by_label:
        owner, place = (axes[0], "upper left") if len(axes) == 1 else (axes[0].figure, _OUTSIDE)
        legend = owner.legend(by_label.values(), [""] * len(by_label), loc=place, frameon=False)
        if len(axes) == 1:
            legend.set_bbox_to_anchor((1, 1))
        for text, label in zip(legend.get_texts(), by_label, strict=True):
            text.set(text=shorten(label, 32), parse_math=False, usetex=False)


def _plain_ticks(ax: Any) -> None:
    """6, and not 6 x 10^0; and no factor or offset in a corner."""
    from matplotlib.ticker import LogFormatter

    ax.yaxis.set_major_formatter(lambda y, _: f"{y:g}")
    if ax.get_yscale() == "log":
        usual = LogFormatter(labelOnlyBase=False)  # it knows which minor ticks have room
        usual.set_axis(ax.yaxis)
        usual.set_locs()
        ax.yaxis.set_minor_formatter(lambda y, _: usual(y) and f"{y:g}")
    if ax.get_subplotspec() is not None:
        ax.xaxis.set_major_formatter(lambda x, _: f"{x:,.10g}")


def _starts(ax: Any, steps: np.ndarray) -> np.ndarray:
    return np.arange(len(steps)) if len(steps) <= 1000 else _bins(steps, ax.bbox.width / 3)


def _bins(steps: np.ndarray, most: float) -> np.ndarray:
    """Where each of at most `most` equal stretches of these sorted steps starts."""
    width = max(1, np.ceil((steps[-1] - steps[0] + 1) / most))
    return np.unique((steps - steps[0]) // width, return_index=True)[1]
