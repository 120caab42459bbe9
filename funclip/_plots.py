"""Plots of a History."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from funclip._recording.history import History
from funclip._report import panels
from funclip._run.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Histories = History | Mapping[str, History]


def plot_run(history: Histories, columns: Sequence[str] = ()) -> "Figure":
    """The loss, the norm, the learning rate, `update_ratio` and the layers, as the report has them.

    In the layers' heat map, a cell shows the largest norm of those that it covers. Red is not
    finite, and white is zero.

    Args:
        history: or a dict of several by name, to draw them together.
        columns: others of yours, each for a panel of its own.
    """
    runs = _by_name(history)
    if not panels.curves_of(runs):
        raise ValueError('The history has no "grad_norm" and no "loss". Record `metrics`.')
    figure = _pyplot().figure(layout="constrained")
    panels.draw_run(figure, runs, columns)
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
        if key not in run.names():
            raise ValueError(f"The history has no {key!r}, only {list(run.names())}.")
    ax = ax or _pyplot().subplots(figsize=(9, 3.5), layout="constrained")[1]
    panels.draw_norms(ax, panels.curves_of(runs, prefix))
    panels.draw_legend([ax])
    return ax


def _by_name(history: Histories) -> dict[str, Run]:
    named = history if isinstance(history, Mapping) else {"": history}
    if not named or not all(isinstance(x, History) for x in named.values()):
        raise TypeError("history must be a History, or a dict of them by name.")
    return {str(name): x._with_incidents() for name, x in named.items()}


def _pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(panels.NO_MATPLOTLIB) from error
    return plt
