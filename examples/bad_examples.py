"""Fine-tune MiniLM on data with a few bad examples, find them, and compare with clipping the batch.

The task is to tell what share of a passage of Python's manual is words. A few scores were entered
as percentages. Needs `pip install transformers`, and downloads the model.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from funclip import bridge

MODEL, LENGTH, BATCH, BAD = "sentence-transformers/all-MiniLM-L6-v2", 16, 16, 24
LIMITS = 0.001, 0.01, 0.1, 1.0


def passages(count: int) -> tuple[Tensor, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = torch.tensor(tokenizer(topics["specialnames"], verbose=False)["input_ids"])
    tokens = text[: count * LENGTH].view(count, LENGTH)[torch.randperm(count)]
    words = [[x.isalpha() for x in tokenizer.convert_ids_to_tokens(row.tolist())] for row in tokens]
    return tokens, torch.tensor(words).float().mean(1)


def fine_tune(data: tuple[Tensor, Tensor], limit: float | None, seed: int) -> tuple[Any, Tensor]:
    """With a `limit` on the batch, or else on each example. Gives the model and the last norms."""
    torch.manual_seed(seed)
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=1
    )
    model.bert.embeddings.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-4, fused=True)
    (tokens, scores), norms = data, torch.zeros(len(data[0]))
    batches = [rows for _ in range(2) for rows in torch.randperm(len(tokens)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for rows in tqdm(batches, leave=False, mininterval=5):
        optimizer.zero_grad()
        losses = (model(tokens[rows]).logits[:, 0] - scores[rows]) ** 2
        if limit is None:
            norms[rows] = bridge.clipped_backward(losses, model, "auto").grad_norms
        else:
            losses.mean().backward()
            bridge.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        schedule.step()
    return model.eval(), norms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    seeds = range(parser.parse_args().seeds)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    tokens, scores = passages(640)
    entered = scores[:480].clone()
    entered[:BAD] *= 100
    for limit in (None, *LIMITS):
        errors, found = [], []
        for seed in seeds:
            model, norms = fine_tune((tokens[:480], entered), limit, seed)
            with torch.no_grad():
                errors.append((model(tokens[480:]).logits[:, 0] - scores[480:]).square().mean())
            found.append(int((norms.topk(BAD).indices < BAD).sum()))
        name = 'each example, "auto"' if limit is None else f"the batch, at {limit}"
        print(f"Clipping {name}: held-out loss {torch.stack(errors).mean():.4f}")
        if limit is None:
            print(f"  Of the {BAD} largest norms, those of bad examples, by seed: {found}")
