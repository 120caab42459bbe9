"""A run that is stopped, saved and resumed just before a spike, to compare with an unbroken one."""

import torch
import torch.distributed.checkpoint as dcp
from tensors import batch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import funclip
from funclip import bridge

STOP, SPIKE, END = 5, 6, 8
DCP_OPTIONS = {
    "sharded": {},
    "full": {"full_state_dict": True},
    "flattened": {"flatten_optimizer_state_dict": True},
}


def wrapped(inner, **options):
    return bridge.GradientClippingOptimizer(inner, funclip.autoclip(50, window=8), **options)


def loss_at(model, step):
    return model(batch(step)).square().sum() * (1000 if step == SPIKE else 1)


def train(model, optimizer, start, stop):
    for step in range(start, stop):
        loss_at(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


def save_distributed(model, optimizer, kind, folder):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**DCP_OPTIONS[kind]))
    saved = dict(zip(("model", "optimizer"), states, strict=True))
    if kind != "full":
        dcp.save(saved, checkpoint_id=folder)
    elif not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save(saved, folder / "full.pt")


def load_distributed(model, optimizer, kind, folder, **arguments):
    options = StateDictOptions(**DCP_OPTIONS[kind])
    if kind == "full":
        saved = torch.load(folder / "full.pt", weights_only=True)
    else:
        states = get_state_dict(model, optimizer, options=options)
        saved = dict(zip(("model", "optimizer"), states, strict=True))
        dcp.load(saved, checkpoint_id=folder, **arguments)
    weights, moments = saved["model"], saved["optimizer"]
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
    )
