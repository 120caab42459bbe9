"""Markdown tables."""

from collections.abc import Iterable

Row = dict[str, str]


def versus(work: str, ours: float, peer: float) -> Row:
    return {
        "Work": work,
        "Ours, ms": _rounded(ours),
        "Peer, ms": _rounded(peer),
        "Speed-up": f"{peer / ours:.2f}x",
    }


def _rounded(ms: float) -> str:
    return f"{ms:.2f}" if ms < 10 else f"{ms:.1f}" if ms < 1000 else f"{ms:,.0f}"


def print_table(rows: Iterable[Row]) -> None:
    for i, row in enumerate(rows):
        if i == 0:
            print("| " + " | ".join(row) + " |\n|" + " --- |" * len(row))
        print("| " + " | ".join(row.values()) + " |", flush=True)
