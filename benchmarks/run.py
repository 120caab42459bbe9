"""Print the benchmark tables, in Markdown."""

import argparse

import embedding
import jax
import many_leaves
import optax
import optax_step
import per_example
import record
import torch
import torch_clip
import torch_examples
import torch_growth
import torch_ranks
import torch_step
from harness import REHEARSAL
from tables import print_table

from funclip.bridge._grads.devices import ACCELERATORS, Accelerator, accelerator_of

TABLES = {
    "bridge": torch_clip.speed,
    "variants": torch_clip.variants,
    "first-call": torch_clip.first_call,
    "others": torch_clip.others,
    "growth": torch_growth.growth,
    "overhead": torch_clip.overhead,
    "wrapper": torch_step.speed,
    "stabilize": torch_step.stabilize,
    "incidents": torch_step.incidents,
    "healing": torch_step.healing,
    "suspects": torch_step.suspects,
    "record": record.size,
    "logs": record.logs,
    "fsdp2": torch_ranks.speed,
    "optax": optax_step.speed,
    "compile": many_leaves.compile_time,
    "guard": optax_step.guard,
    "pretraining": optax_step.pretraining,
    "per-example": per_example.speed,
    "example-growth": per_example.growth,
    "backward": torch_examples.speed,
    "backward-growth": torch_examples.growth,
    "embedding": embedding.speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--decide-on", choices=["device", "host"], help="as for an accelerator")
    arguments = parser.parse_args()
    device = torch.empty(0, device=arguments.device).device
    if arguments.decide_on:
        ACCELERATORS[device] = Accelerator(arguments.decide_on == "device", has_float64=True)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print("A rehearsal: these figures mean nothing.\n" * REHEARSAL, end="")
    versions = (f"{module.__name__} {module.__version__}" for module in (jax, optax, torch))
    route = accelerator_of(device) or "no accelerator"
    print(name, route, f"{torch.get_num_threads()} threads", *versions, sep=", ")
    for name in arguments.only:
        print(f"\n{TABLES[name].__doc__}\n")
        print_table(TABLES[name](arguments.device))
