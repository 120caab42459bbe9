"""GradientClippingOptimizer against torch's recipe around the same optimizer."""

from collections.abc import Iterator
from itertools import product

import torch
from harness import in_turn, parameters, transformer
from tables import Row, versus

from funclip import bridge


def speed(device: str) -> Iterator[Row]:
    """A whole firing AdamW step on GPT-2 small, against torch's unscale, clip and step."""
    for scaled, fused in product((False, True), (True, False)):
        times = _times(device, scaled, fused)
        name = f"{'Fused' if fused else 'Plain'} AdamW{' under GradScaler' * scaled}"
        yield versus(name, times["ours"], times["torch"])


def _times(device: str, scaled: bool, fused: bool) -> dict[str, float]:
    params = parameters(transformer(), torch.float32, device)
    grads = [p.grad for p in params if p.grad is not None]
    fresh = [grad * 1024 for grad in grads]
    inner = torch.optim.AdamW(params, fused=fused)
    wrapper = bridge.GradientClippingOptimizer(inner, bridge.GradientClipping.NORM, 1.0)
    scaler = torch.amp.GradScaler(device, 1024.0, enabled=scaled)
    scaler.scale(torch.ones((), device=device))

    def ours() -> None:
        scaler.step(wrapper)
        scaler.update()

    def recipe() -> None:
        scaler.unscale_(inner)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(inner)
        scaler.update()

    contestants = {"ours": ours, "torch": recipe}
    return in_turn(contestants, device, 11, lambda: torch._foreach_copy_(grads, fresh))
