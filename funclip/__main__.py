"""The command `funclip`."""

import argparse
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from funclip._files import find
from funclip._files.replacing import replacing
from funclip._report import render
from funclip._run.run import Run
from funclip._run.scan import Scan
from funclip._run.steps import steps_in


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("funclip")
    command = parser.add_subparsers(required=True).add_parser(
        "report", help="say what hurt a run, and what clipping did"
    )
    add = command.add_argument
    add("paths", nargs="+", metavar="PATH", help="a record, a History, any log, or their folder")
    for option in ("--loss", "--grad-norm", "--step"):
        add(option, metavar="COLUMN", help="where the usual names won't do")
    add("--rl", action=argparse.BooleanOptionalAction, help="the run is reinforcement learning")
    add("--json", action="store_true", help="print the incidents and suspects for a program")
    add("--html", type=Path, metavar="FILE", help="also write one page, with plots")
    add("--plot", action="append", default=[], metavar="COLUMN", help="draw this on that page too")
    options = parser.parse_args(arguments)
    if options.html and options.html.resolve() in [Path(x).resolve() for x in options.paths]:
        command.error("--html would overwrite the run itself.")
    if options.plot and not options.html:
        command.error("--plot needs --html.")
    given = find.named(loss=options.loss, grad_norm=options.grad_norm, step=options.step)
    try:
        runs = _load(options.paths, given, options.rl)
        if options.html:
            with replacing(options.html) as file:
                file.write(render.as_page(runs, options.plot).encode())
    except (OSError, ValueError) as error:
        sys.exit(f"funclip: {error}")
    width = shutil.get_terminal_size().columns
    text = render.as_json(runs) if options.json else render.as_text(runs, width)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _load(paths: list[str], given: dict[str, str], rl: bool | None) -> dict[str, Run]:
    runs = {}
    for path in paths:
        found = {name: find.as_rl(x, rl) for name, x in find.read(Path(path), given).items()}
        if not (watched := {name: run for name, run in found.items() if steps_in(run)}):
            columns = sorted({name for run in found.values() for name in run.names()})
            raise ValueError(
                f"{path!r} has no step with a loss or a gradient norm, only {columns}. Name one "
                "with --loss or --grad-norm."
            )
        for name, run in watched.items():
            label = path if len(found) == 1 else name if len(paths) == 1 else f"{path}: {name}"
            runs[label] = replace(run, incidents=Scan(run).read(run))
    return runs


if __name__ == "__main__":
    main()
