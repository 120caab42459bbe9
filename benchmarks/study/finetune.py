"""Pretrained models, fine-tuned through the bridge."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from funclip import History, bridge

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2, RESNET = "distilbert/distilgpt2", "microsoft/resnet-18"
CHAPTERS = "compound", "debugger", "formatstrings", "specialnames", "string-methods", "typesseq"
Wrap = Callable[[torch.optim.Optimizer], bridge.GradientClippingOptimizer]
# The model, the inputs and labels, and the loss of some of those.
Setup = tuple[nn.Module, tuple[Tensor, Tensor], Callable[[Tensor, Tensor], Tensor]]

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


@dataclass(frozen=True)
class FineTune:
    name: str
    setup: Callable[[], Setup]
    optimizer: Callable[..., torch.optim.Optimizer]
    rate: float
    steps: int
    batch: int
    mislabelled: float = 0.0  # the share of batches whose labels are shifted by one

    def train(self, wrap: Wrap, seed: int) -> float:
        """The loss on every fifth example, which is held out."""
        torch.manual_seed(seed)
        model, (inputs, labels), loss = self.setup()
        weights = [p for p in model.train().parameters() if p.requires_grad]
        optimizer = wrap(self.optimizer(weights, self.rate, fused=True))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, self.steps)
        (training,) = torch.where(torch.arange(len(inputs)) % 5 > 0)
        for _ in range(self.steps):
            rows = training[torch.randint(len(training), (self.batch,))]
            shift = torch.rand(()) < self.mislabelled
            optimizer.zero_grad()
            value = loss(inputs[rows], (labels[rows] + shift) % (labels.max() + 1))
            value.backward()
            optimizer.step(value=value)
            schedule.step()
        model.eval()
        with torch.no_grad():
            return float(loss(inputs[::5], labels[::5]))

    def history(self, seed: int) -> History:
        """Under `stabilize`."""
        made = []

        def wrap(optimizer: torch.optim.Optimizer) -> bridge.GradientClippingOptimizer:
            made.append(bridge.stabilize(optimizer))
            return made[0]

        self.train(wrap, seed)
        return made[0].history()


@cache
def passages(model: str, length: int, most: int) -> tuple[Tensor, Tensor]:
    """Runs of tokens from Python's manual, and the chapter of each."""
    tokenize = transformers.AutoTokenizer.from_pretrained(model)
    texts = [tokenize(topics[x], verbose=False)["input_ids"] for x in CHAPTERS]
    count = min(min(map(len, texts)) // length, most)
    tokens = torch.tensor([x[: count * length] for x in texts]).view(-1, length)
    return tokens, torch.arange(len(CHAPTERS)).repeat_interleave(count)


def chapters() -> Setup:
    encoder, head = transformers.AutoModel.from_pretrained(MINILM), nn.Linear(384, len(CHAPTERS))
    encoder.embeddings.requires_grad_(False)

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(4 * head(encoder(tokens).last_hidden_state.mean(1)), labels)

    return nn.ModuleList([encoder, head]), passages(MINILM, 16, 200), loss


@cache
@torch.no_grad()
def _embeddings() -> tuple[Tensor, Tensor]:
    tokens, labels = passages(MINILM, 16, 200)
    return transformers.AutoModel.from_pretrained(MINILM)(tokens).last_hidden_state.mean(1), labels


def linear_probe() -> Setup:
    head = nn.Linear(384, len(CHAPTERS))
    return head, _embeddings(), lambda x, labels: cross_entropy(head(x), labels)


def next_token() -> Setup:
    """The embeddings stay frozen, for time."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    model.transformer.wte.requires_grad_(False)
    tokens, _ = passages(GPT2, 32, 30)
    return model, (tokens, tokens), lambda x, labels: model(x, labels=labels).loss


def digits() -> Setup:
    model: Any = transformers.AutoModelForImageClassification.from_pretrained(
        RESNET, num_labels=10, ignore_mismatched_sizes=True
    )
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, 32, mode="bilinear")
    data = images.expand(-1, 3, -1, -1), labels
    return model, data, lambda x, labels: model(x, labels=labels).loss


_ADAMW, _SGD = torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)
FOR_DESIGN = [
    FineTune("MiniLM, mislabelled batches; AdamW", chapters, _ADAMW, 2e-4, 80, 8, mislabelled=0.1),
    FineTune("MiniLM, linear probe; SGD", linear_probe, _SGD, 1.0, 200, 32),
    FineTune("MiniLM; SGD", chapters, _SGD, 0.03, 80, 8),
]
SET_ASIDE = [
    FineTune("distilgpt2, Python's manual; AdamW", next_token, _ADAMW, 3e-4, 30, 2),
    FineTune("ResNet-18, digits; SGD", digits, _SGD, 0.1, 80, 32),
]
