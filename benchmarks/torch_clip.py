"""The bridge against torch.nn.utils."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from harness import (
    Shapes,
    extra_peak_bytes,
    in_new_process,
    in_turn,
    milliseconds,
    parameters,
    resnet18,
    small_tensors,
    transformer,
)
from tables import Row, versus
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


GPT2 = [Work("GPT-2 float32", transformer()), Work("GPT-2 bfloat16", transformer(), torch.bfloat16)]
MODELS = [
    *GPT2,
    Work("ResNet-18", resnet18()),
    Work("A transformer of 1M values", [(1000, 128), (128, 128), *transformer(4, 128)[2:]]),
    Work("1,000 small tensors", small_tensors()),
    Work("LoRA: 192 of 8x2048", [(8, 2048)] * 192),
    Work("10 small tensors", small_tensors(10)),
]
VARIANTS = [
    Work("GPT-2 float16", transformer(), torch.float16),
    Work("GPT-2 float32, inf-norm", transformer(), order=torch.inf),
    Work("GPT-2 float32, misaligned views", transformer(), misaligned=True),
    Work("ResNet-18 bfloat16", resnet18(), torch.bfloat16),
    Work("LoRA bfloat16", [(8, 2048)] * 192, torch.bfloat16),
    Work("1,000 small tensors, inf-norm", small_tensors(), order=torch.inf),
]


def speed(device: str) -> Iterator[Row]:
    """clip_grad_norm_ against torch's, at its faster foreach setting."""
    return (_speed(work, device) for work in MODELS)


def variants(device: str) -> Iterator[Row]:
    """The same for other dtypes, orders and layouts."""
    return (_speed(work, device) for work in VARIANTS)


def _speed(work: Work, device: str) -> Row:
    params, row = work.parameters(device), {"Gradients": work.name}
    rounds = 41 if sum(p.numel() for p in params) > 10**8 else 101
    for name, firing in (("Idle", False), ("Firing", True)):
        contestants = _contestants(params, work.order, firing)
        del contestants["compiled"]
        times = in_turn(contestants, device, rounds)
        row |= ratio_cells(name, times.pop("ours"), min(times.values()))
    return row


def ratio_cells(name: str, our_ms: float, torch_ms: float) -> Row:
    _, ours, peer, ratio = versus(name, our_ms, torch_ms).values()
    return {name: ratio, f"{name}, ms (torch)": f"{ours} ({peer})"}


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
    for work in GPT2:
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


def overhead(device: str) -> Iterator[Row]:
    """The microseconds that Clipper and the wrapper add to an idle drop-in."""
    # Steady gradients and no cap keep each one idle, where the decision weighs most.
    transformations = {
        "fixed": funclip.clip_by_global_norm(1e9),
        "track_leaves": funclip.clip_by_global_norm(1e9, track_leaves=True),
        "autoclip": funclip.autoclip(),
        "zclip": funclip.zclip(max_norm=None, warmup_steps=2),
        "adagc": funclip.adagc(max_norm=1e9, warmup_steps=2),
    }
    for name, tx in transformations.items():
        row = {"Clipper": name}
        for work in (MODELS[6], MODELS[3], MODELS[4]):
            params = work.parameters(device)
            inner = Still(params, {})
            drop_in = partial(bridge.clip_grad_norm_, params, 1e9)
            contestants: dict[str, Callable[[], object]] = {
                "drop-in": drop_in,
                "Clipper": bridge.Clipper(params, tx),
                "drop-in and step": lambda clip=drop_in, step=inner.step: (clip(), step()),  # type: ignore[misc]
                "wrapper": bridge.GradientClippingOptimizer(inner, tx).step,
            }
            ms = in_turn(contestants, device, rounds=301)
            added = ms["Clipper"] - ms["drop-in"], ms["wrapper"] - ms["drop-in and step"]
            row[f"{work.name}: Clipper / wrapper"] = " / ".join(f"{x * 1e3:.0f}" for x in added)
        yield row


class Still(torch.optim.Optimizer):
    """An optimizer whose step does nothing, so that the wrapper's own time shows."""

    def step(self, closure: Any = None) -> Any:
        return None


def first_call(device: str) -> Iterator[Row]:
    """The bridge's first call in a new process, and the memory that a later, firing one adds."""
    for work in MODELS[:-1] + VARIANTS[:3]:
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
