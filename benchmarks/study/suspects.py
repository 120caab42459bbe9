"""How well `track_examples` finds the examples whose true gradient norms are large."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers
from scipy import stats
from tables import Row, print_table
from torch import Tensor, nn

from funclip import bridge
from study import finetune
from study.finetune import GPT2, MINILM, passages

SEEDS, COUNT, SPOILED, BATCH = range(3), 300, 12, 6
LARGE, TOP = 10, 20  # times the median norm; how many suspects are looked at
IGNORED, END = -100, 50_256


class Setup(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor

    def loss(self, rows: Tensor) -> Tensor:
        return self.model(self.inputs[rows], labels=self.labels[rows]).loss


def language_model(has_lora: bool) -> Setup:
    """The answers are of all lengths from 12 to 31 tokens."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True)) if has_lora else model
    tokens = passages(GPT2, 32, 60)[0]
    tokens = tokens[torch.randperm(len(tokens))[:COUNT]]
    is_prompt = torch.arange(32) < torch.randint(1, 21, (COUNT, 1))
    setup = _trained(Setup(model, tokens, tokens.masked_fill(is_prompt, IGNORED)), 1e-4, 10)
    padded, cut, empty, junk = torch.randperm(COUNT)[:SPOILED].view(4, -1)
    setup.inputs[padded, 2:] = END
    setup.inputs[junk] = torch.randint(END, (len(junk), 32))
    for rows in (padded, junk):
        setup.labels[rows] = setup.inputs[rows]
    setup.labels[cut, :-1], setup.labels[empty] = IGNORED, END
    return setup


def encoder() -> Setup:
    """It tells where in the manual a passage is. Some targets are 3 to 100 times too large."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=1)
    tokens, chapters = passages(MINILM, 16, 200)
    rows = torch.randperm(len(tokens))[:COUNT]
    setup = _trained(Setup(model, tokens[rows], (1 + chapters[rows]) / 6), 1e-4, 30)
    setup.labels[torch.randperm(COUNT)[:SPOILED]] *= torch.logspace(0.5, 2, SPOILED)
    return setup


def convnet() -> Setup:
    """Some digits have another's label, and some have pixels that were not scaled."""
    model, (images, labels), _ = finetune.digits()
    rows = torch.randperm(len(images))[:COUNT]
    setup = _trained(Setup(model, images[rows], labels[rows]), 1e-4, 20, batch=32)
    mislabelled, unscaled = torch.randperm(COUNT)[:SPOILED].view(2, -1)
    setup.labels[mislabelled] = (setup.labels[mislabelled] + 1) % 10
    setup.inputs[unscaled] = 8 * (setup.inputs[unscaled] + 1)
    return setup


def _trained(setup: Setup, rate: float, steps: int, batch: int = BATCH) -> Setup:
    """A little, on clean data. It then stays as it is, so that the true norms are of one model."""
    optimizer = torch.optim.AdamW(setup.model.train().parameters(), rate, fused=True)
    for _ in range(steps):
        setup.loss(torch.randint(COUNT, (batch,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    setup.model.eval()
    return setup


def _truth(setup: Setup) -> tuple[np.ndarray, np.ndarray]:
    """Each example's gradient norm and loss, from a pass of its own."""
    weights, norms, losses = [p for p in setup.model.parameters() if p.requires_grad], [], []
    for row in torch.arange(COUNT)[:, None]:
        losses.append((loss := setup.loss(row)).item())
        norms.append(torch.nn.utils.get_total_norm(torch.autograd.grad(loss, weights)).item())
    return np.array(norms), np.array(losses)


def _suspects(setup: Setup) -> list[int]:
    still = torch.optim.SGD([p for p in setup.model.parameters() if p.requires_grad], lr=0)
    optimizer = bridge.stabilize(still, model=setup.model, track_examples=True)
    for rows in torch.arange(COUNT).split(BATCH):
        setup.loss(rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(x.step - 1) * BATCH + x.row for x in optimizer.suspects(100)]


def _row(name: str, make: Callable[[], Setup]) -> Row:
    large = by_hooks = by_loss = 0
    correlations = []
    for seed in SEEDS:
        torch.manual_seed(seed)
        setup = make()
        (norms, losses), suspects = _truth(setup), _suspects(setup)
        is_large, lossiest = norms >= LARGE * np.median(norms), np.argsort(-losses)
        top = max(TOP, is_large.sum())
        large += is_large.sum()
        by_hooks += is_large[suspects[:top]].sum()
        by_loss += is_large[lossiest[:top]].sum()
        ranked = suspects, lossiest[: len(suspects)]
        correlations.append([stats.spearmanr(-norms[x], range(len(x))).statistic for x in ranked])
    ours, theirs = np.mean(correlations, axis=0)
    return {
        "Model": name,
        "Large examples": str(large),
        "Among the suspects": str(by_hooks),
        "Among the largest losses": str(by_loss),
        "Rank correlation in the first 100: suspects, losses": f"{ours:.2f}, {theirs:.2f}",
    }


def trial() -> None:
    setups: dict[str, Callable[[], Setup]] = {
        "distilgpt2": partial(language_model, has_lora=False),
        "distilgpt2, LoRA": partial(language_model, has_lora=True),
        "MiniLM, regression": encoder,
        "ResNet-18, digits": convnet,
    }
    print_table([_row(name, make) for name, make in setups.items()])
