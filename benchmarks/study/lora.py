"""LoRA on distilgpt2, through the bridge, and what goes wrong with it."""

from collections.abc import Callable
from typing import NamedTuple

import peft
import torch
import transformers
from torch import Tensor

from funclip import History, bridge
from study.finetune import GPT2, passages

STEPS, START, BATCH, LENGTH = 70, 50, 4, 32
IGNORED = -100
Batch = tuple[Tensor, Tensor]  # tokens and labels


class Fault(NamedTuple):
    name: str
    length: int
    patience: int
    spoil: Callable[[Tensor], Batch] = lambda tokens: (tokens, tokens)
    rate_factor: float = 1.0


def run(fault: Fault | None, seed: int) -> History:
    torch.manual_seed(seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).train()
    inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    optimizer = bridge.stabilize(inner, model=model)
    text, _ = passages(GPT2, LENGTH, 60)
    last = STEPS if fault is None else START + fault.patience - 1
    for step, rows in enumerate(torch.randperm(len(text)).split(BATCH)[:last], 1):
        tokens, labels, rate = text[rows], text[rows], 1e-3
        if fault is not None and START <= step < START + fault.length:
            (tokens, labels), rate = fault.spoil(tokens), rate * fault.rate_factor
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step(value=loss)
    return optimizer.history()


def _junk(tokens: Tensor) -> Batch:
    junk = torch.randint_like(tokens, 50_000)
    return junk, junk


def _labelled_padding(tokens: Tensor) -> Batch:
    """One row is nearly empty, and its padding was left in the labels."""
    tokens[0, 4:] = 50_256
    return tokens, tokens


def _one_token_counts(tokens: Tensor) -> Batch:
    """The prompts were so long that truncation left one token of the answers."""
    labels = torch.full_like(tokens, IGNORED)
    labels[0, -1] = tokens[0, -1]
    return tokens, labels


FAULTS = [
    Fault("LoRA: a shard of junk", 5, 6, _junk),
    Fault("LoRA: one row's padding has labels", 1, 1, _labelled_padding),
    Fault("LoRA: a batch truncated to one label", 1, 1, _one_token_counts),
    Fault("LoRA: labels shifted twice", 5, 6, lambda tokens: (tokens, tokens.roll(-1, 1))),
    Fault("LoRA: the rate jumps 100-fold", STEPS, 20, rate_factor=100),
]
