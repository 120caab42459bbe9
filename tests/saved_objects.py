"""Whole wrappers and clippers, for pickle. A test runs this with a release's code."""

import pickle
import sys
from pathlib import Path

import optax
import torch

import funclip
from funclip import bridge

BEFORE, AFTER = [1.0, 2.0, 1.5], 40.0


def keyed(model):
    from torchrec.optim import KeyedOptimizerWrapper

    return KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.Adam)


def wrap(inner, clipper=None):
    clipper = clipper or funclip.autoclip(50, window=4)
    return bridge.GradientClippingOptimizer(inner, clipper, skip_above=funclip.spike_limit(8))


OBJECTS = {
    "wrapper": lambda m: wrap(
        torch.optim.Adam(m.named_parameters()), funclip.adagc(warmup_steps=1)
    ),
    "several": lambda m: wrap([torch.optim.Adam([m.weight]), torch.optim.SGD([m.bias])]),
    "keyed": lambda m: wrap(keyed(m)),
    "norm": lambda m: bridge.GradientClippingOptimizer(torch.optim.SGD(m.parameters()), "norm"),
    "stabilize-sgd": lambda m: bridge.stabilize(torch.optim.SGD(m.parameters(), 1.0)),
    "stabilize-adam": lambda m: bridge.stabilize(torch.optim.Adam(m.parameters())),
    "clipper": lambda m: bridge.Clipper(m, funclip.zclip(warmup_steps=2, track_leaves=True)),
    "general": lambda m: bridge.Clipper(m, optax.trace(0.5)),
}


def step(model, owner, size):
    for p in model.parameters():
        p.grad = torch.full_like(p, size)
    owner() if callable(owner) else owner.step()
    return [x.tolist() for p in model.parameters() for x in (p, p.grad)]


if __name__ == "__main__":
    for name, make in OBJECTS.items():
        owner = make(model := torch.nn.Linear(2, 1))
        for size in BEFORE:
            step(model, owner, size)
        saved = pickle.dumps((model, owner))
        Path(sys.argv[1], f"{name}.pickle").write_bytes(
            pickle.dumps((saved, step(model, owner, AFTER)))
        )
