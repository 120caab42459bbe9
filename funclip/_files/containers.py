"""One reader for each kind of file that logs come in. Each gives its cells, line by line."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from funclip._incidents.layers import with_numbers
from funclip._run.names import matches

Line = tuple[int, Iterable[tuple[str, Any]]]  # its number, and its cells by name
UNREAD = "\0unread"  # as a cell's name: here is something that could not be read
EVENTS = "*tfevents*"
WHAT_IS_READ = (
    "funclip reads CSV with a header, JSON lines, TensorBoard's event files, a trainer_state.json, "
    "and its own record and saved History; but not a console's text."
)
_MOST_LINES_ABOVE_HEADER = 20
_BYTES_AROUND_AN_EVENT = 16


def text_lines(path: Path, wanted: Collection[str]) -> Iterator[Line]:
    """`wanted` are columns that the user has named."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        first = next(filter(str.strip, file), "").strip()
        file.seek(0)
        first_row = _object_in(first)
        if path.suffix.lower() == ".jsonl" or (first_row and "log_history" not in first_row):
            numbered = ((n, line) for n, line in enumerate(file, 1) if line.strip())
            yield from ((n, (_object_in(line) or {UNREAD: 1}).items()) for n, line in numbered)
        elif path.suffix.lower() == ".json" or (first[:1] in "{[" and len(first) == 1) or first_row:
            yield from _trainer_state(file, path)
        else:
            yield from _csv(file, path, wanted)


def event_lines(files: list[Path]) -> Iterator[Line]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ModuleNotFoundError as error:
        raise ValueError(
            'Event files need tensorboard: "pip install tensorboard", or the [tensorboard] extra.'
        ) from error
    numbers = itertools.count(1)
    # Their names hold the second in which each was begun, and a count within its process.
    for file in sorted(files, key=lambda x: with_numbers(x.name)):
        unread = file.stat().st_size
        for raw in RawEventFileLoader(str(file)).Load():  # it stops at damage, in silence
            unread -= len(raw) + _BYTES_AROUND_AN_EVENT
            event = Event.FromString(raw)
            cells = [("step", event.step)]
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    cells.append((value.tag, value.simple_value))
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    cells.append((value.tag, make_ndarray(value.tensor).item()))
            if len(cells) > 1:
                yield next(numbers), cells
        if unread > 0:
            yield next(numbers), [(UNREAD, 1)]


def frame_lines(frame: Any) -> Iterator[Line]:
    """pandas has made each empty cell a NaN, so every NaN counts as one."""
    frame = frame if frame.index.name in (None, *frame.columns) else frame.reset_index()
    names = list(map(str, frame.columns))
    cells = frame.astype(object).where(frame.notna(), None)
    for number, row in enumerate(cells.itertuples(index=False, name=None), 1):
        yield number, zip(names, row, strict=True)


def _object_in(line: str) -> dict[str, Any]:
    """Empty for a line of text, or one that a running job has half written."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def _trainer_state(file: TextIO, path: Path) -> Iterator[Line]:
    """Or its `log_history` alone, or what TensorBoard exports as JSON."""
    try:
        state = json.load(file)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is damaged, or is not JSON: {error}") from error
    rows = state.get("log_history") if isinstance(state, dict) else state
    if isinstance(rows, list) and all(isinstance(x, list) and len(x) == 3 for x in rows):
        rows = [{"step": step, _tag_of(path): value} for _, step, value in rows]
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise ValueError(f'{str(path)!r} has no "log_history" of dicts. {WHAT_IS_READ}')
    return ((number, row.items()) for number, row in enumerate(rows, 1))


def _csv(file: TextIO, path: Path, wanted: Collection[str]) -> Iterator[Line]:
    above, separator, header = _header(file, path, wanted)
    names = [name.strip() for name in header]
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise ValueError(f"{str(path)!r} has two columns of one name: {names}.")
    if "value" not in map(str.lower, wanted):
        names = [_tag_of(path) if name.lower() == "value" else name for name in names]
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        number = above + reader.line_num
        if any(cells[len(names) :]):
            raise ValueError(f"Line {number} of {str(path)!r} has more cells than its header.")
        if separator != ",":  # as spreadsheets save it where the decimal mark is a comma
            cells = [cell.replace(",", ".") for cell in cells]
        if cells != header:  # which some write again when they resume
            yield number, zip(names, cells, strict=False)


def _tag_of(path: Path) -> str:
    """TensorBoard's export has its one column's name in that of the file."""
    return tag[1] if (tag := re.search(r"tag-(.+)", path.stem)) else "Value"


def _header(file: TextIO, path: Path, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line with a column that we know: its number, its separator and its cells."""
    for number, line in zip(range(1, _MOST_LINES_ABOVE_HEADER), file, strict=False):
        splits = {x: next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in ",;\t|"}
        separator = max(splits, key=lambda x: len(splits[x]))
        names = [name.strip() for name in splits[separator]]
        is_title = sum(map(bool, names)) < 2
        meanings = ("loss", "grad_norm") if is_title else ("loss", "grad_norm", "step", "epoch")
        if set(names) & set(wanted) or any(matches(x, names, not is_title) for x in meanings):
            return number, separator, splits[separator]
    raise ValueError(
        f"{str(path)!r} has no header with a step, a loss or a norm. If it is a table, name its "
        f"column with --loss, or loss= in Python. {WHAT_IS_READ}"
    )
