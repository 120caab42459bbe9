"""The one real model: MiniLM learns which chapter of Python's manual a passage is from."""

from collections.abc import Callable
from functools import cache
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

NAME = "Fine-tuning MiniLM, mislabelled batches; AdamW"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHAPTERS = "compound", "debugger", "formatstrings", "specialnames", "string-methods", "typesseq"
STEPS, BATCH, LENGTH, RATE, MISLABELLED = 80, 8, 16, 2e-4, 0.1
Wrap = Callable[[torch.optim.Optimizer], torch.optim.Optimizer]

transformers.logging.disable_progress_bar()


@cache
def _passages() -> torch.Tensor:
    """Chapter x passage x token."""
    tokenize = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenize(topics[x], verbose=False)["input_ids"] for x in CHAPTERS]
    count = min(map(len, texts)) // LENGTH
    return torch.tensor([x[: count * LENGTH] for x in texts]).unflatten(1, (count, LENGTH))


def train(wrap: Wrap, seed: int) -> float:
    """The held-out loss, on every fifth passage."""
    torch.manual_seed(seed)
    encoder, head = (
        transformers.AutoModel.from_pretrained(MODEL),
        torch.nn.Linear(384, len(CHAPTERS)),
    )
    weights = [*encoder.encoder.parameters(), *head.parameters()]
    encoder.embeddings.requires_grad_(False)
    optimizer = wrap(torch.optim.AdamW(weights, RATE, fused=True))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    is_held_out = torch.arange(_passages().shape[1]) % 5 == 0
    training, held_out = _passages()[:, ~is_held_out], _passages()[:, is_held_out]

    def loss(tokens: torch.Tensor, labels: torch.Tensor) -> Any:
        logits = 4 * head(encoder(tokens).last_hidden_state.mean(1))
        return torch.nn.functional.cross_entropy(logits, labels)

    for _ in range(STEPS):
        labels = torch.randint(len(CHAPTERS), (BATCH,))
        tokens = training[labels, torch.randint(training.shape[1], (BATCH,))]
        optimizer.zero_grad()
        loss(tokens, (labels + (torch.rand(()) < MISLABELLED)) % len(CHAPTERS)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        labels = torch.arange(len(CHAPTERS)).repeat_interleave(held_out.shape[1])
        return float(loss(held_out.flatten(0, 1), labels))
