"""Fine-tune distilgpt2 on data with a few bad rows, and print those rows.

It needs `transformers` and `accelerate`, and downloads the model (350 MB) from huggingface.co.
"""

import argparse
import logging
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from funclip.bridge.huggingface import ClipCallback

ROWS, LENGTH, IGNORED = 160, 32, -100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", help="a folder to keep the run in, for `funclip report`")
arguments = parser.parse_args()
logging.basicConfig(format="\r%(message)s")  # over the progress bar
transformers.set_seed(0)
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)


def passages() -> list[dict[str, torch.Tensor]]:
    """Of Python's manual. Three have gone wrong, as rows do."""
    text = " ".join(topics["specialnames"].split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)[: ROWS * LENGTH].view(ROWS, -1)
    tokens[17, 2:] = tokenizer.eos_token_id  # nearly empty, and its padding is not masked
    labels = tokens.clone()
    labels[58] = IGNORED  # so long a prompt that only the first token of its answer is left
    labels[58, -1] = tokens[58, -1] = tokenizer("Yes").input_ids[0]
    labels[131] = tokenizer.eos_token_id  # the labels of an empty row
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


data: Any = passages()
callback = ClipCallback.stabilize(track_examples=True)
with tempfile.TemporaryDirectory() as scratch:
    settings = TrainingArguments(
        arguments.output or scratch,
        max_grad_norm=0,  # the callback clips
        num_train_epochs=1,
        per_device_train_batch_size=4,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    Trainer(model, settings, train_dataset=data, callbacks=[callback]).train()

print("The largest examples:")
for suspect in callback.suspects(top=5):
    labels = data[suspect.index]["labels"]
    print(f"  {suspect}, learns {tokenizer.decode(labels[labels != IGNORED])[:60]!r}")
