"""The command `funclip`."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from funclip._observe import report
from funclip._observe.files import replacing
from funclip._observe.history import History
from funclip._observe.recorded import Run, steps_in


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("funclip")
    command = parser.add_subparsers(required=True).add_parser(
        "report", help="say what hurt a run, and what clipping did"
    )
    command.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a trainer's folder, a record, a trainer_state.json or a saved History",
    )
    command.add_argument(
        "--html", type=Path, metavar="FILE", help="also write one page, with plots"
    )
    options = parser.parse_args(arguments)
    if options.html and options.html.resolve() in [Path(x).resolve() for x in options.paths]:
        command.error("--html would overwrite the run itself.")
    try:
        runs = {path: _load(path) for path in options.paths}
        if options.html:
            with replacing(options.html) as file:
                file.write(report.as_page(runs).encode())
    except (OSError, ValueError) as error:
        sys.exit(f"funclip: {error}")
    text, encoding = report.as_text(runs, shutil.get_terminal_size().columns), sys.stdout.encoding
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _load(path: str) -> Run:
    run = History.load(path)._run()
    if not steps_in(run.rows):
        raise ValueError(f'{path!r} has no step with a "loss" or a "grad_norm".')
    return run


if __name__ == "__main__":
    main()
