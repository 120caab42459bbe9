"""Runs as text for a terminal, as HTML, and as JSON. All names stay text."""

import base64
import html
import io
import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec

import numpy as np

from funclip._files import findings
from funclip._report import panels, summary
from funclip._run.run import Run
from funclip._run.steps import steps_in

_BARS = "▁▂▃▄▅▆▇█"
_STYLE = """
.funclip { max-width: 62em; line-height: 1.45; }
.funclip img { max-width: 100%; }
.funclip table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.funclip th, .funclip td { padding: .15em .8em; text-align: right; border-bottom: 1px solid #8884; }
.funclip tr > :first-child { text-align: left; overflow-wrap: anywhere; }
"""


def as_text(runs: Mapping[str, Run], width: int) -> str:
    lines: list[str] = []
    for name, run in runs.items():
        lines += [_printable(name), *_wrapped(summary.overview(run), width), ""]
        lines += _sparklines(run, width)
        for title, paragraphs, table in summary.sections(run):
            lines += ["", title, *_wrapped(paragraphs, width), *_aligned(table)]
        lines.append("")
    return "\n".join(lines)


def as_html(runs: Mapping[str, Run], columns: Sequence[str] = ()) -> str:
    parts = [f'<div class="funclip"><style>{_STYLE}</style>']
    is_alone = len(runs) == 1
    picture = _picture({"": next(iter(runs.values()))} if is_alone else runs, columns)
    parts += [] if is_alone else [picture]
    for name, run in runs.items():
        overview = [_tag("p", x) for x in summary.overview(run)]
        parts += [*overview, picture] if is_alone else [_tag("h2", name), *overview]
        for title, paragraphs, table in summary.sections(run):
            parts += [_tag("h3", title), *(_tag("p", x) for x in paragraphs), _table(table)]
    return "\n".join([*parts, "</div>"])


def as_page(runs: Mapping[str, Run], columns: Sequence[str]) -> str:
    """It needs no other file, and runs no script."""
    title = f"funclip report: {next(iter(runs)) if len(runs) == 1 else f'{len(runs)} runs'}"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'{_tag("title", title)}</head>\n<body style="font-family: sans-serif; margin: 2em">'
        f"{_tag('h1', title)}\n{as_html(runs, columns)}</body></html>\n"
    )


def as_json(runs: Mapping[str, Run]) -> str:
    """JSON has no NaN or infinity, so those are text that `float` reads."""
    report: dict[str, list[object]] = {"runs": [], "incidents": [], "suspects": []}
    for name, run in runs.items():
        found = json.loads(findings.as_json(run), parse_constant=str)
        account = " ".join(summary.account(run, steps_in(run)))
        about = {"account": account, "columns": found["chosen"], "given_up": found["given_up"]}
        report["runs"].append({"name": name} | about)
        for key in ("incidents", "suspects"):
            report[key] += [{"name": name} | x for x in found[key]]
    return json.dumps(report, indent=2)


def _printable(text: str) -> str:
    """An escape code in a name must not reach a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _wrapped(paragraphs: Sequence[str], width: int) -> Iterator[str]:
    wrapper = textwrap.TextWrapper(width, "  ", "    ", break_long_words=False)
    wrapper.break_on_hyphens = False
    return (wrapper.fill(_printable(paragraph)) for paragraph in paragraphs)


def _aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    rows = [list(map(_printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        cells = (x.rjust(width) for x, width in zip(figures, widths[1:], strict=True))
        yield "  ".join(["", name.ljust(widths[0]), *cells]).rstrip()


def _sparklines(run: Run, width: int) -> Iterator[str]:
    """Each bar is the largest of its steps, on a log scale if all are positive."""
    for steps in steps_in(run):
        norms = np.maximum(steps.get("grad_norm"), np.nan_to_num(steps.get("grad_norm_max")))
        for key in ("loss", "grad_norm", "learning_rate", "update_ratio"):
            values = norms if key == "grad_norm" else steps.get(key)
            if steps.run or key not in steps.columns or not np.isfinite(values).any():
                continue
            values = values[~np.ma.getmaskarray(steps.columns[key])]
            chunks = np.array_split(values, min(len(values), max(10, width - 46)))
            peaks = np.array([chunk.max() for chunk in chunks])
            finite = values[np.isfinite(values)]
            low, high = np.min(peaks, where=np.isfinite(peaks), initial=finite.max()), finite.max()
            scale = np.geomspace if low > 0 else np.linspace
            heights = scale(low, high, len(_BARS) + 1)[1:-1].searchsorted(peaks)
            bars = (
                _BARS[i] if np.isfinite(x) else "!" for i, x in zip(heights, peaks, strict=True)
            )
            label = _printable(steps.prefix + key)
            yield f"  {label:<13} {''.join(bars)}  peaks of {low:.3g} to {high:.3g}"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(_printable(text))}</{name}>"


def _table(table: Sequence[Sequence[str]]) -> str:
    rows = ("".join(_tag("td" if n else "th", x) for x in row) for n, row in enumerate(table))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>" if table else ""


def _picture(runs: Mapping[str, Run], columns: Sequence[str]) -> str:
    if find_spec("matplotlib") is None:
        return _tag("p", panels.NO_MATPLOTLIB)
    from matplotlib.figure import Figure  # not through pyplot, or a notebook would show it twice

    panels.draw_run(figure := Figure(layout="constrained"), runs, columns)
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img src="{source}" alt="The loss, the gradient norm and the layers, by step">'
