"""Plots of a History."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from funclip._observe import drawing
from funclip._observe.history import History
from funclip._observe.recorded import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Histories = History | Mapping[str, History]


def plot_run(history: Histories) -> "Figure":
    """The loss, the norm with its limit, and the layers, as a notebook and the report show them.

    Give a dict of several by name, to draw their losses and norms together.
    """
    runs = _by_name(history)
    if not drawing.curves_of(runs):
        raise ValueError('The history has no "grad_norm" and no "loss". Record `metrics`.')
    figure = _pyplot().figure(layout="constrained")
    drawing.draw_run(figure, runs)
    return figure


def plot_norms(history: Histories, ax: "Axes | None" = None, *, prefix: str = "") -> "Axes":
    """The norm and the limit on a log scale, with clipped, skipped and non-finite steps marked.

    Incidents are marked above. Of several runs, each one's norm is drawn, with its incidents.

    Args:
        history: with `metrics` recorded, or a dict of several by name.
        ax: where to draw; by default, a new figure.
        prefix: with several clippers, that of the one to plot, such as "actor/".
    """
    runs, key = _by_name(history), f"{prefix}grad_norm"
    for run in runs.values():
        if key not in run.rows.metrics.names:
            raise ValueError(f"The history has no {key!r}, only {run.rows.metrics.names}.")
    drawing.draw_norms(ax := _axes(ax, height=3.5), drawing.curves_of(runs, prefix))
    return ax


def plot_leaf_norms(history: History, ax: "Axes | None" = None) -> "Axes":
    """A heat map of each leaf's norm over the steps. Non-finite norms are red, and zeros white.

    Where leaves or steps outnumber the pixels, a cell shows the largest of those that it covers.
    The leaf with the largest norm is always among those labelled. Of several runs, the largest
    norm shows. Incidents are marked along the top.
    """
    run = history._run()
    if not (count := len(run.rows.leaves.names)):
        raise ValueError("The history has no leaf norms. Pass leaf_norms to record.")
    drawing.draw_layers(ax := _axes(ax, height=min(2 + 0.16 * count, 6)), run)
    return ax


def _by_name(history: Histories) -> dict[str, Run]:
    named = history if isinstance(history, Mapping) else {"": history}
    if not named or not all(isinstance(x, History) for x in named.values()):
        raise TypeError("history must be a History, or a dict of them by name.")
    return {str(name): x._run() for name, x in named.items()}


def _axes(ax: "Axes | None", height: float) -> Any:
    return ax or _pyplot().subplots(figsize=(9, height), layout="constrained")[1]


def _pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(drawing.NO_MATPLOTLIB) from error
    return plt
