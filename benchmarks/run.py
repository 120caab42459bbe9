"""Print the benchmark tables, in Markdown."""

import argparse

import jax
import optax
import optax_step
import torch
import torch_clip
from harness import print_table

TABLES = {
    "bridge": torch_clip.speed,
    "first-call": torch_clip.first_call,
    "optax": optax_step.speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    versions = (f"{module.__name__} {module.__version__}" for module in (jax, optax, torch))
    print(f"{arguments.device}, {torch.get_num_threads()} threads, " + ", ".join(versions))
    for name in arguments.only:
        print(f"\n{TABLES[name].__doc__}\n")
        print_table(TABLES[name](arguments.device))
