"""How well `track_examples` finds the examples whose true gradient norms are large."""

from collections.abc import Callable
from datetime import date, timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers
from scipy import stats
from tables import Row, print_table
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from funclip import bridge
from study import finetune
from study.finetune import GPT2, MINILM, passages

SEEDS, COUNT, SPOILED, BATCH = range(3), 300, 12, 6
LARGE, TOP = 10, 20  # times the median norm; how many suspects are looked at
LABELLED, FLIPPED, EPOCHS = 640, 32, 3
IGNORED, END = -100, 50_256


class Setup(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor

    def loss(self, rows: Tensor) -> Tensor:
        return self.model(self.inputs[rows], labels=self.labels[rows]).loss


def language_model(has_lora: bool) -> Setup:
    """It learns to rewrite dates. A spoiled answer is another row's, empty, American, or cut."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True)) if has_lora else model
    days = [date(2000, 1, 1) + timedelta(n) for n in torch.randperm(9000)[: 2 * COUNT].tolist()]
    prompts, answers = [f"{x:%d %B %Y} is" for x in days], [f" {x:%Y-%m-%d}" for x in days]
    shifted, empty, american, cut = torch.randperm(COUNT)[:SPOILED].view(4, -1).tolist()
    for i in shifted:
        answers[i] = f" {days[i - 1]:%Y-%m-%d}"
    for i in empty:
        answers[i] = ""
    for i in american:
        answers[i] = f" {days[i]:%Y-%d-%m}"
    for i in cut:
        answers[i] = answers[i][:-3]
    inputs, labels = _tokenized(prompts, answers)
    rate, steps = (3e-3, 100) if has_lora else (1e-4, 150)
    _train(Setup(model, inputs[COUNT:], labels[COUNT:]), rate, steps)
    return Setup(model, inputs[:COUNT], labels[:COUNT])


def _tokenized(prompts: list[str], answers: list[str]) -> tuple[Tensor, Tensor]:
    """The loss is on the answer and its end."""
    tokenize = transformers.AutoTokenizer.from_pretrained(GPT2)
    pairs = list(zip(tokenize(prompts)["input_ids"], tokenize(answers)["input_ids"], strict=True))
    inputs = [torch.tensor([*prompt, *answer, END]) for prompt, answer in pairs]
    labels = [torch.tensor([*[IGNORED] * len(prompt), *answer, END]) for prompt, answer in pairs]
    return pad_sequence(inputs, True, END), pad_sequence(labels, True, IGNORED)


def encoder() -> Setup:
    """It tells where in the manual a passage is. Some targets are 3 to 100 times too large."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=1)
    tokens, chapters = passages(MINILM, 16, 200)
    rows = torch.randperm(len(tokens))[:COUNT]
    setup = Setup(model, tokens[rows], (1 + chapters[rows]) / 6)
    _train(setup, 1e-4, 30)
    setup.labels[torch.randperm(COUNT)[:SPOILED]] *= torch.logspace(0.5, 2, SPOILED)
    return setup


def convnet() -> Setup:
    """Some digits have another's label, and some have pixels that were not scaled."""
    model, (images, labels), _ = finetune.digits()
    rows, others = torch.randperm(len(images)).tensor_split([COUNT])
    _train(Setup(model, images[others], labels[others]), 3e-4, 80, batch=32)
    setup = Setup(model, images[rows], labels[rows])
    mislabelled, unscaled = torch.randperm(COUNT)[:SPOILED].view(2, -1)
    setup.labels[mislabelled] = (setup.labels[mislabelled] + 1) % 10
    setup.inputs[unscaled] = 8 * (setup.inputs[unscaled] + 1)
    return setup


def _train(setup: Setup, rate: float, steps: int, batch: int = BATCH) -> None:
    """On clean data. It then stays as it is, so that the true norms are of one model."""
    optimizer = torch.optim.AdamW(setup.model.train().parameters(), rate, fused=True)
    for _ in range(steps):
        setup.loss(torch.randint(len(setup.inputs), (batch,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    setup.model.eval()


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


def _wrong_labels(seed: int) -> Row:
    """MiniLM is fine-tuned to tell a passage's chapter, from data with some wrong labels."""
    torch.manual_seed(seed)
    classes = len(finetune.CHAPTERS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=classes
    )
    tokens, labels = passages(MINILM, 16, 200)
    chosen = torch.randperm(len(tokens))[:LABELLED]
    tokens, labels = tokens[chosen], labels[chosen]
    labels[:FLIPPED] = (labels[:FLIPPED] + torch.randint(1, classes, (FLIPPED,))) % classes

    inner = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    optimizer = bridge.stabilize(inner, model=model, track_examples=True)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(LABELLED).split(16)]
    for rows in batches:
        model(tokens[rows], labels=labels[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    suspects = dict.fromkeys(int(batches[x.step - 1][x.row]) for x in optimizer.suspects(100))
    with torch.no_grad():
        losses = cross_entropy(model.eval()(tokens).logits, labels, reduction="none")
    return {
        "MiniLM, seed": str(seed),
        "Wrong labels": f"{FLIPPED} of {len(labels)}",
        "Among as many suspects": str(sum(row < FLIPPED for row in list(suspects)[:FLIPPED])),
        "Among as many largest losses": str(int((losses.topk(FLIPPED).indices < FLIPPED).sum())),
    }


def wrong_labels() -> None:
    print_table(map(_wrong_labels, SEEDS))


def trial() -> None:
    setups: dict[str, Callable[[], Setup]] = {
        "distilgpt2": partial(language_model, has_lora=False),
        "distilgpt2, LoRA": partial(language_model, has_lora=True),
        "MiniLM, regression": encoder,
        "ResNet-18, digits": convnet,
    }
    print_table(_row(name, make) for name, make in setups.items())
    wrong_labels()
