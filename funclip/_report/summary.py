"""What a report says of a run, in words and tables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from funclip._incidents.incident import Incident
from funclip._incidents.layers import grown, in_model_order, times
from funclip._incidents.trial import COLUMNS, Trial
from funclip._run.run import GivenUp, Run
from funclip._run.steps import Steps, steps_in

_MOST_INCIDENTS = 50
_MOST_SUSPECTS = 20
_MOST_LAYERS = 30
_MOST_LIMITS = 6
_A_GAP = 5  # times the usual distance between rows
_WATCHED = {"step": "step", "loss": "loss", "grad_norm": "gradient norm", "learning_rate": "rate"}
_UNSEEN = {"loss": "a rise in that goes unseen", "grad_norm": "spikes, drifts and stalls go unseen"}


class Section(NamedTuple):
    title: str
    lines: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()  # its first row has the headings


def overview(run: Run) -> list[str]:
    found = steps_in(run)
    lines = [" ".join(account(run, found))]
    lines += [f"{_label(steps)}{' '.join(_sentences(steps))}" for steps in found]
    return list(filter(None, [*lines, *map(_given_up, run.given_up)]))


def account(run: Run, found: list[Steps]) -> Iterator[str]:
    """What was read, and what could not be watched."""
    yield from run.source
    names = run.names() | run.chosen
    is_log = "step" in run.chosen
    taken = [x for x in _WATCHED if names.get(x) and (is_log or names[x] != x)]
    if taken:
        yield f"Columns: {', '.join(f'{names[x]!r} for the {_WATCHED[x]}' for x in taken)}."
    if is_log and not run.chosen["step"]:
        yield "It has no steps, so its lines count as those."
    if run.is_rl():
        reason = "" if run.rl else f", since it has a {run.reward()!r}"
        yield f"It is watched as reinforcement learning{reason}: only its norm is judged."
    for name, unseen in _UNSEEN.items():
        if not any(steps.columns.get(name, np.ma.array([])).count() for steps in found):
            yield f"It has no {_WATCHED[name]}, so {unseen}."
    if not run.leaves.names:
        yield "It has no layers' norms, so no layer is named."


def _given_up(lost: GivenUp) -> str:
    hurt = ", ".join(f"{x.kind} at step {x.step:,}" for x in lost.incidents[:_MOST_INCIDENTS])
    place = repr(lost.folder) if lost.folder else "history.given_up()"
    return (
        f"The run went back over steps {lost.first_step:,} to {lost.last_step:,}, which had "
        f"{hurt or 'no incident'}. They are set aside in {place}."
    )


def sections(run: Run) -> list[Section]:
    limits = [_other_limits(steps) for steps in steps_in(run) if steps.run in (None, 0)]
    return [
        x
        for x in (_incidents(run), _trials(run), _suspects(run), *limits, _layers(run))
        if x is not None
    ]


def _label(steps: Steps) -> str:
    parts = repr(steps.prefix.removesuffix("/")) if steps.prefix else "", f"run {steps.run}"
    label = ", ".join(filter(None, parts[: 1 if steps.run is None else 2]))
    return f"{label}: " if label else ""


def _sentences(steps: Steps) -> Iterator[str]:
    numbers, losses, norms = steps.get("step"), steps.get("loss"), steps.get("grad_norm")
    yield f"Steps {numbers.min():,.0f} to {numbers.max():,.0f}"
    if (losses := losses[np.isfinite(losses)]).size:
        count = min(max(1, losses.size // 20), 32)
        first, last = np.median(losses[: min(count, 5)]), np.median(losses[-count:])
        yield f"took the loss from about {first:.3g} to {last:.3g}."
    else:
        yield "have no finite loss."
    gaps = np.diff(numbers)
    if gaps.size and gaps.max() > _A_GAP * max(1, np.median(gaps)):
        before, after = numbers[gaps.argmax() :][:2]
        yield f"There are no rows between steps {before:,.0f} and {after:,.0f}."
    if (finite := norms[np.isfinite(norms)]).size:
        peak = np.nanmax([finite.max(), *steps.get("grad_norm_max")])
        yield f"The gradient norm was usually {np.median(finite):.3g}, and at most {peak:.3g}."
    if steps.columns.keys() & {"clip_scale", "recent_clip_rate"}:
        clips, skips = steps.count_clips().sum(), steps.count_skips().sum()
        yield f"Clipped: {clips / steps.strides().sum():.1%} of the steps. Skipped: {skips:,.0f}."


def _incidents(run: Run) -> Section:
    def line(incident: Incident) -> str:
        lasts_to_the_end = incident.step + incident.length > run.steps.view.max()
        ending = " It was not over by the last step." if lasts_to_the_end else ""
        return str(incident).removeprefix("funclip: ") + ending

    lines = list(map(line, run.incidents or ()))
    if (more := len(lines) - _MOST_INCIDENTS) > 0:
        half = _MOST_INCIDENTS // 2
        lines[half:-half] = [f"{more:,} more are in history.incidents()."]
    return Section("Incidents", lines or ["None."])


def _trials_in(steps: Steps) -> dict[int, Trial]:
    """By the step on which each ended."""
    trials = {}
    for row in np.flatnonzero(steps.get(COLUMNS[0]) > 0):
        if trial := Trial.in_row({name: steps.columns[name][row] for name in COLUMNS}):
            trials[int(steps.columns["step"][row])] = trial
    return trials


def _trials(run: Run) -> Section | None:
    lines = [
        f"{_label(steps)}Steps {trial.first_step:,} to {end:,}. {trial}"
        for steps in steps_in(run)
        for end, trial in _trials_in(steps).items()
    ]
    return Section("Healing", lines) if lines else None


def _suspects(run: Run) -> Section | None:
    table = [["Row of the data set", "Gradient", "Step", "Rank", "Micro-batch", "Row in that"]]
    for x in run.suspects[:_MOST_SUSPECTS]:
        index = "unknown" if x.index is None else str(x.index)
        table.append([index, x.size, *map(str, (x.step, x.rank, x.micro_batch, x.row))])
    note = "The examples with the largest gradients, by an estimate. Sound ones can be large too."
    note += " A row is a place on the first axis: if the model takes time first, it is no example."
    if any(x.index is None for x in run.suspects):
        note += ' For rows that are unknown, see "Find the data" in the manual.'
    return Section("Suspects", [note], table) if run.suspects else None


def _other_limits(steps: Steps) -> Section | None:
    norms, used = steps.get("grad_norm"), steps.get("clip_threshold")[-1]
    norms = norms[np.isfinite(norms)]
    if not (norms > 0).any():
        return None
    # 1, 3, 10, 30 and so on, from just under the usual norm to just over the largest.
    low, high = 2 * np.log10([np.median(norms[norms > 0]), norms.max()])
    halves = np.arange(np.floor(low) - 1, np.ceil(high) + 1)[:_MOST_LIMITS]
    limits = {float(f"{3 if x % 2 else 1}e{x // 2:.0f}") for x in halves}
    used = float(f"{used:.6g}")
    table = [["Limit", "Norms above it", "Share", "Median factor on those"]]
    for limit in sorted(limits | {1.0} | ({used} if 0 < used < np.inf else set())):
        above = norms[norms > limit]
        factor = f"{limit / np.median(above):.2g}" if above.size else ""
        name = f"{limit:g}" + (" (in use)" if limit == used else "")
        table.append([name, f"{above.size:,}", f"{above.size / norms.size:.1%}", factor])
    note = f"On the {norms.size:,} recorded norms. Another limit would have changed later ones."
    return Section(f"{_label(steps)}What another limit would have clipped", [note], table)


def _layers(run: Run) -> Section | None:
    names, rows, values, recorded = run.leaves.read()
    if not (names and rows.size):
        return None
    is_finite = np.isfinite(values) & recorded
    usual = np.ma.median(np.ma.masked_array(values, ~is_finite), axis=1).filled(0)
    finite = np.where(is_finite, values, 0)
    peak, steps = finite.max(axis=1), run.steps.view[rows][finite.argmax(axis=1)]
    growth, bad = grown(peak, usual), (recorded & ~is_finite).sum(axis=1)
    place = {name: i for i, name in enumerate(names)}
    blamed = [place[x] for found in run.incidents or () for x in found.layers[:1] if x in place]
    shown = set(list(dict.fromkeys([*blamed, *np.argsort(-growth).tolist()]))[:_MOST_LAYERS])
    table = [["Layer", "Usual norm", "Largest", "At step", "Over usual", "Not finite"]]
    for i in filter(shown.__contains__, in_model_order(names)):
        largest = (
            [f"{peak[i]:.3g}", f"{steps[i]:,}", times(growth[i])] if peak[i] else ["0", "", ""]
        )
        table.append([names[i], f"{usual[i]:.3g}", *largest, f"{bad[i]:,}" if bad[i] else ""])
    note = f"The {len(shown)} of {len(names):,} that stood out most, in the model's order."
    return Section("Layers", [note] if len(shown) < len(names) else [], table)
