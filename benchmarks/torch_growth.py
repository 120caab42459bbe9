"""How the bridge's work grows with the number and size of the gradients."""

from collections.abc import Iterator
from functools import partial

import torch
from harness import extra_peak_bytes, in_new_process, in_turn, small_tensors, transformer
from tables import Row
from torch_clip import GPT2, Work

from funclip import bridge

LARGE = [
    GPT2[0],
    Work("Ten of them: 1,480 tensors", transformer() * 10),
    Work("1,000 small tensors", small_tensors()),
    Work("10,000 small tensors", small_tensors(10_000)),
    Work("One bfloat16 tensor", [(2**31 + 5,)], torch.bfloat16),
    Work("One float16 tensor", [(2**31 + 5,)], torch.float16),
]


def growth(device: str) -> Iterator[Row]:
    """An idle clip_grad_norm_ at ten times the usual size, and its error against float64."""
    for work in LARGE:
        yield in_new_process(_growth, work, device)


def _growth(work: Work, device: str) -> Row:
    params = work.parameters(device)
    clip = partial(bridge.clip_grad_norm_, params, 1e9)
    time, count = in_turn({"ours": clip}, device, 7)["ours"], sum(p.numel() for p in params)
    extra = extra_peak_bytes(clip, device)
    parts = (part for p in params if p.grad is not None for part in p.grad.view(-1).split(2**20))
    exact = sum(float(part.double().square().sum()) for part in parts) ** 0.5
    return {
        "Work": work.name,
        "Values, millions": f"{count / 1e6:,.0f}",
        "ms": f"{time:.1f}",
        "Extra peak, MB": f"{extra / 1e6:.1f}",
        "Error": f"{abs(float(clip()) / exact - 1):.0e}",
    }
