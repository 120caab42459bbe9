"""The size of a long run's record, and the time to read a long log."""

import json
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import REHEARSAL, extra_peak_bytes, in_new_process, milliseconds
from tables import Row

import funclip
from funclip._recording.journal import Journal
from funclip._run.scan import reading

STEPS, LAYERS = (1000, 10) if REHEARSAL else (10**6, 1000)


def size(device: str) -> Iterator[Row]:
    """The record of a million steps of 1,000 layers, with a spike in every 500 steps."""
    yield in_new_process(_size)


def _size() -> Row:
    logging.getLogger("funclip").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        memory = extra_peak_bytes(lambda: _run(Path(folder)), "cpu")
        each = (time.perf_counter() - start) / STEPS
        disk = sum(file.stat().st_size for file in Path(folder).iterdir())
        opening = milliseconds(lambda: funclip.History.load(folder)._repr_html_(), "cpu")
    return {
        "Peak memory, MB": f"{memory / 1e6:.0f}",
        "Disk, MB": f"{disk / 1e6:.0f}",
        "A step, ms": f"{each * 1e3:.2f}",
        "Loading and showing it, s": f"{opening / 1e3:.1f}",
    }


def _run(folder: Path) -> None:
    """No model would get through so many steps, so the figures go straight to the journal."""
    journal, names = Journal(folder), list(map(str, range(LAYERS)))
    ordinary = np.random.default_rng(0).lognormal(-4, 0.2, (97, LAYERS))
    totals = np.linalg.norm(ordinary, axis=1).tolist()
    for step in range(1, STEPS + 1):
        factor, row = 100 if step % 500 == 0 else 1, step % len(ordinary)
        norm, norms = factor * totals[row], factor * ordinary[row]
        metrics = {"loss": 2 + row / 1000, "grad_norm": norm, "clip_threshold": 1.0}
        metrics |= {"clip_scale": min(1, 1 / norm), "skipped": 0, "learning_rate": 1e-3}
        now = reading(metrics | {"step": step})._replace(names=names, norms=norms)
        journal.add(metrics, now, is_leader=True)
    journal.write()


def logs(device: str) -> Iterator[Row]:
    """`History.load` on a long log, with four numbers for each."""
    from torch.utils.tensorboard import SummaryWriter

    names = "step", "loss", "grad_norm", "lr"
    noise = np.random.default_rng(0).lognormal(0, 0.02, (STEPS, 3)).tolist()
    rows = [dict(zip(names, (n, *x), strict=True)) for n, x in enumerate(noise, 1)]
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in ("CSV", "JSON lines", "Event files")}
        lines = (",".join(map(str, row.values())) for row in rows)
        paths["CSV"].write_text("\n".join([",".join(names), *lines]))
        paths["JSON lines"].write_text("\n".join(map(json.dumps, rows)))
        with SummaryWriter(str(paths["Event files"]), max_queue=10**4) as writer:
            for row in rows[: STEPS // 10]:
                for name in names[1:]:
                    writer.add_scalar(name, row[name], row["step"])
        for name, path in paths.items():
            yield {"Log": name} | in_new_process(_read, path)


def _read(path: Path) -> Row:
    start = time.perf_counter()
    loaded: list[funclip.History] = []
    memory = extra_peak_bytes(lambda: loaded.append(funclip.History.load(path)), "cpu")
    reading_time = time.perf_counter() - start
    return {
        "Steps": f"{len(loaded[0]):,}",
        "Reading, s": f"{reading_time:.1f}",
        "Peak memory, MB": f"{memory / 1e6:.0f}",
        "Finding incidents, s": f"{milliseconds(loaded[0].incidents, 'cpu') / 1e3:.1f}",
    }
