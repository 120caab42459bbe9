"""FSDP2 on two ranks."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from harness import extra_peak_bytes, in_turn, transformer
from tables import Row, versus
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from funclip import bridge


class Weights(torch.nn.Module):
    def __init__(self, values: list[torch.Tensor]) -> None:
        super().__init__()
        self.values = torch.nn.ParameterList(values)

    def forward(self) -> torch.Tensor:
        return torch.stack([p.square().sum() for p in self.values]).sum()


def speed(device: str) -> Iterator[Row]:
    """An idle clip_grad_norm_ on GPT-2 small under FSDP2, on two ranks of one thread each."""
    if device == "cuda" and torch.cuda.device_count() < 2:
        print("Not run: this needs two GPUs.")
        return
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(_rank, (device, Path(directory)), nprocs=2)
        yield json.loads(Path(directory, "row").read_text())


def _rank(rank: int, device: str, directory: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.get_device_module(device).set_device(rank)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{directory}/store", world_size=2, rank=rank)
    # An odd first tensor leaves every later shard misaligned.
    model = Weights([torch.randn(shape, device=device) for shape in [(6,), *transformer()]])
    fully_shard(model, mesh=init_device_mesh(device, (2,)))
    model().backward()
    params = list(model.parameters())

    contestants = {
        "ours": lambda: bridge.clip_grad_norm_(params, 1e9),
        "foreach": lambda: torch.nn.utils.clip_grad_norm_(params, 1e9, foreach=True),
        "loop": lambda: torch.nn.utils.clip_grad_norm_(params, 1e9, foreach=False),
    }
    times = in_turn(contestants, device, prepare=dist.barrier)
    extra = extra_peak_bytes(contestants["ours"], device)
    if rank == 0:
        row = versus("Misaligned shards", times["ours"], min(times["foreach"], times["loop"]))
        (directory / "row").write_text(json.dumps({**row, "Extra peak, MB": f"{extra / 1e6:.1f}"}))
    dist.destroy_process_group()
