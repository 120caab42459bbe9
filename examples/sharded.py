"""Clip FSDP2 shards beside a rank-local expert.

Run: torchrun --nproc-per-node 2 examples/sharded.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from funclip import bridge

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(0)
trunk = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
fully_shard(trunk, mesh=mesh)  # DTensors say for themselves how they are split
torch.manual_seed(1 + dist.get_rank())
expert = torch.nn.Linear(16, 1)  # plain tensors, different on each rank, need param_to_pgs

optimizer = bridge.GradientClippingOptimizer(
    torch.optim.AdamW([*trunk.parameters(), *expert.parameters()], 1e-2),
    bridge.GradientClipping.NORM,
    max_gradient=1.0,
    param_to_pgs={p: [mesh.get_group()] for p in expert.parameters()},
)
for step in range(1, 41):
    x = torch.randn(32, 16)
    loss = (expert(trunk(x)) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:  # the losses differ between ranks, and the norms do not
        norm = optimizer.metrics()["grad_norm"]
        print(f"rank {dist.get_rank()}  step {step}  loss {loss:7.3f}  norm {norm:.6f}\n", end="")
dist.destroy_process_group()
