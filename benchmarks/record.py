"""The size of a long run's record."""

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
