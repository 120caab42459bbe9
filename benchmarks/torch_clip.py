"""The bridge against torch.nn.utils."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from harness import (
    Row,
    Shapes,
    extra_peak_bytes,
    in_new_process,
    in_turn,
    milliseconds,
    parameters,
    small_tensors,
    transformer,
    versus,
)
from torch import Tensor

import funclip
from funclip import bridge


class Work(NamedTuple):
    name: str
    shapes: Shapes
    dtype: torch.dtype = torch.float32
    order: float = 2.0
    misaligned: bool = False

    def parameters(self, device: str) -> list[Tensor]:
        return parameters(self.shapes, self.dtype, device, self.misaligned)


WORKS = [
    Work("GPT-2 float32", transformer()),
    Work("GPT-2 bfloat16", transformer(), torch.bfloat16),
    Work("GPT-2 float16", transformer(), torch.float16),
    Work("GPT-2 float32, inf-norm", transformer(), order=torch.inf),
    Work("GPT-2 bfloat16, inf-norm", transformer(), torch.bfloat16, torch.inf),
    Work("GPT-2 float32, misaligned views", transformer(), misaligned=True),
    Work("1,000 small tensors", small_tensors()),
    Work("10 small tensors", small_tensors(10)),
]


def speed(device: str) -> Iterator[Row]:
    """clip_grad_norm_ against torch's, at its faster foreach setting."""
    for work in WORKS:
        params = work.parameters(device)
        flat = torch.cat([p.grad.flatten() for p in params if p.grad is not None])
        words = flat[: len(flat) // 2 * 2].view(torch.float32)
        bare: dict[str, Any] = {"read": words.sum, "multiply": partial(flat.mul_, 1.0)}
        for firing in (False, True):
            contestants = _contestants(params, work.order, firing)
            del contestants["compiled"]
            times = in_turn({**contestants, **bare}, device, rounds=41)
            floor = times["read"] + times["multiply"] * firing
            name = f"{work.name}, {'firing' if firing else 'idle'}"
            row = versus(name, times["ours"], min(times["foreach"], times["loop"]))
            yield {**row, "Over the floor": f"{times['ours'] / floor:.2f}x"}


def _contestants(
    params: list[Tensor], order: float, firing: bool
) -> dict[str, Callable[[], object]]:
    limit = float(bridge.clip_grad_norm_(params, torch.inf, order)) * (1 if firing else 2)

    def clip(function: Callable[..., Any], **options: object) -> None:
        nonlocal limit
        limit *= 0.97 if firing else 1  # so each call fires, and nothing needs restoring
        function(params, limit, order, **options)

    return {
        "ours": partial(clip, bridge.clip_grad_norm_),
        "compiled": partial(clip, lambda p, x, order: _compiled_clip(p, torch.tensor(x), order)),
        "foreach": partial(clip, torch.nn.utils.clip_grad_norm_, foreach=True),
        "loop": partial(clip, torch.nn.utils.clip_grad_norm_, foreach=False),
    }


def others(device: str) -> Iterator[Row]:
    """Against torch.compile of torch's clip, and clip_grad_value_ against torch's."""
    for work in WORKS[:2]:
        params = work.parameters(device)
        for firing in (False, True):
            contestants = _contestants(params, work.order, firing)
            times = in_turn({name: contestants[name] for name in ("ours", "compiled")}, device)
            name = f"{work.name}, {'firing' if firing else 'idle'}, compiled peer"
            yield versus(name, times["ours"], times["compiled"])
        by_value = {
            "ours": partial(bridge.clip_grad_value_, params, 0.1),
            "foreach": partial(torch.nn.utils.clip_grad_value_, params, 0.1, foreach=True),
            "loop": partial(torch.nn.utils.clip_grad_value_, params, 0.1, foreach=False),
        }
        times = in_turn(by_value, device)
        yield versus(f"{work.name}, by value", times.pop("ours"), min(times.values()))


@torch.compile(fullgraph=True)
def _compiled_clip(params: list[Tensor], limit: Tensor, order: float) -> None:
    norm = torch.nn.utils.get_total_norm([p.grad for p in params if p.grad is not None], order)
    torch.nn.utils.clip_grads_with_norm_(params, 1.0, norm / limit)  # a float would recompile


def adaptive(device: str) -> Iterator[Row]:
    """Clipper with each adaptive limit, idle on GPT-2 small, against one with a fixed limit."""
    params = parameters(transformer(), torch.float32, device)
    # Steady gradients and no cap keep each one idle, where the decision weighs most.
    transformations = {
        "fixed": funclip.clip_by_global_norm(1e9),
        "track_leaves": funclip.clip_by_global_norm(1e9, track_leaves=True),
        "autoclip": funclip.autoclip(),
        "zclip": funclip.zclip(max_norm=None, warmup_steps=2),
        "adagc": funclip.adagc(max_norm=1e9, warmup_steps=2),
    }
    clippers = {name: bridge.Clipper(params, tx) for name, tx in transformations.items()}
    contestants: dict[str, Callable[[], object]] = dict(clippers)
    contestants["track_leaves and metrics()"] = lambda: (tracked(), tracked.metrics())
    tracked = clippers["track_leaves"]
    times = in_turn(contestants, device, rounds=61)
    for name in list(times)[1:]:
        yield {
            "Clipper": name,
            "ms": f"{times[name]:.1f}",
            "Over fixed": f"{times[name] / times['fixed'] - 1:+.0%}",
        }


def first_call(device: str) -> Iterator[Row]:
    """The bridge's first call in a new process, and the memory that a later, firing one adds."""
    for work in WORKS[:-1]:
        yield in_new_process(_first_call, work, device)


def _first_call(work: Work, device: str) -> Row:
    params = work.parameters(device)
    size = sum(p.nbytes for p in params)
    first = milliseconds(lambda: bridge.clip_grad_norm_(params, 0.1, work.order), device)
    extra = extra_peak_bytes(lambda: bridge.clip_grad_norm_(params, 0.05, work.order), device)
    return {
        "Work": work.name,
        "First call, s": f"{first / 1e3:.2f}",
        "Extra peak, MB": f"{extra / 1e6:.1f}",
        "Of the gradients": f"{extra / size:.1%}",
    }
