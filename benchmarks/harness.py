"""Workloads, and timing in turn."""

import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Shapes = list[tuple[int, ...]]
REHEARSAL = bool(os.environ.get("BENCHMARK_REHEARSAL"))  # tiny work, to see that the code runs


def transformer(layers: int = 12, width: int = 768, vocabulary: int = 50257) -> Shapes:
    """The defaults are GPT-2 small: 148 tensors, 124 million values."""
    layers, d = (0, 8) if REHEARSAL else (layers, width)
    attention: Shapes = [(d,), (d,), (d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp: Shapes = [(d,), (d,), (d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    return [(vocabulary, d), (1024, d), *(attention + mlp) * layers, (d,), (d,)]


def resnet18() -> Shapes:
    """62 tensors, 11.7 million values."""
    convolutions: Shapes = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in (128, 256, 512):
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1)]
        convolutions += [(width, width, 3, 3)] * 3
    normalized = [shape for kernel in convolutions for shape in (kernel, kernel[:1], kernel[:1])]
    return [*normalized, (1000, 512), (1000,)]


def small_tensors(count: int = 1000) -> Shapes:
    """Vectors and matrices by turns, of 1 to 4,096 values."""
    sizes = np.random.default_rng(0).integers(1, 4097, count).tolist()
    return [(n,) if i % 2 else (64, -(n // -64)) for i, n in enumerate(sizes)]


def parameters(
    shapes: Shapes, dtype: torch.dtype, device: str, misaligned: bool = False
) -> list[Tensor]:
    """Parameters with random gradients, which if `misaligned` are views of one flat buffer."""
    params: list[Tensor] = [
        torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in shapes
    ]
    sizes = [p.numel() for p in params]
    if misaligned:
        grads = list(torch.empty(sum(sizes) + 1, dtype=dtype, device=device)[1:].split(sizes))
    else:
        grads = [torch.empty_like(p) for p in params]
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad.normal_(0, 0.1).view(p.shape)
    return params


def in_turn(
    contestants: Mapping[str, Callable[[], object]],
    device: str = "cpu",
    rounds: int = 21,
    prepare: Callable[[], object] = lambda: None,
    warmups: int = 2,
) -> dict[str, float]:
    """Each contestant's median milliseconds. They take turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(warmups + (1 if REHEARSAL else rounds)):
        for name, run in contestants.items():
            prepare()
            times[name].append(milliseconds(run, device))
    return {name: statistics.median(found[warmups:]) for name, found in times.items()}


def milliseconds(run: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    run()
    wait()
    return (time.perf_counter() - start) * 1e3


def extra_peak_bytes(run: Callable[[], object], device: str) -> int:
    """How far `run` lifts this process's memory: resident on Linux, or reserved on CUDA."""
    if device != "cpu":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
        run()
        return free - torch.cuda.mem_get_info(device)[0]

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = peak()
    run()
    return peak() - before


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
