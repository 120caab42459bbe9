"""torch and XLA each reuse memory by their own streams. A race shows as a wrong step."""

import random

import optax
import pytest
import torch
from tensors import holding

import funclip
from funclip import bridge

CLIPS = {
    "drop-in": lambda params: lambda: bridge.clip_grad_norm_(params, 1.0),
    "Clipper": lambda params: bridge.Clipper(params, funclip.clip_by_global_norm(1.0)),
    "general": lambda params: bridge.Clipper(params, optax.clip_by_global_norm(1.0)),
}


@pytest.mark.parametrize("way", CLIPS)
def test_steps_on_side_streams_with_a_busy_allocator(device, way):
    backend, rng = torch.get_device_module(device), random.Random(0)
    steps, sizes = (2000, [2**20, 4097, 9]) if device == "cuda" else (50, [4097, 9])
    ours, theirs = (holding(*(torch.zeros(n, device=device) for n in sizes)) for _ in range(2))
    clip, streams = CLIPS[way](ours), [backend.Stream() for _ in range(3)]
    errors = torch.full((steps, len(sizes)), torch.nan, device=device)
    backend.synchronize()
    for step in range(steps):  # nothing here waits for the device, so the host runs ahead
        streams[step % 3].wait_stream(streams[step % 3 - 1])
        with backend.stream(streams[step % 3]):
            if device == "cuda":
                torch.cuda._sleep(rng.choice([0, 0, 10**6]))
            size = 10 ** rng.uniform(-5, 2)  # so a stale norm is far from the right one
            for a, b in zip(ours, theirs, strict=True):
                a.grad = size * torch.randn_like(a)
                b.grad = a.grad.clone()
            clip()
            for n in (1, *sizes):  # overwrite whatever was freed too early
                torch.full((n,), torch.nan, device=device)
            torch.nn.utils.clip_grad_norm_(theirs, 1.0)
            for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
                errors[step, i] = (a.grad - b.grad).norm() / b.grad.norm()
                a.grad = b.grad = None
    backend.synchronize()
    assert errors.max() < 1e-4
