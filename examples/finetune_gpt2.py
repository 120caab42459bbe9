"""Fine-tune distilgpt2 for a few steps through the bridge, and compare three gradient norms.

It needs `transformers`, and downloads the model (350 MB) from huggingface.co.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import funclip
from funclip import bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=5)
arguments = parser.parse_args()

torch.manual_seed(0)
model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
optimizer = bridge.GradientClippingOptimizer(
    torch.optim.AdamW(model.named_parameters(), 5e-5, fused=True),
    funclip.clip_by_global_norm(1.0, track_leaves=True),
)

model.train()
print("step   loss  norm in float64  funclip's error  torch's error")
for step in range(1, arguments.steps + 1):
    batch = tokens[torch.randint(len(tokens) - 64, (2, 1)) + torch.arange(64)]
    optimizer.zero_grad()
    loss = model(batch, labels=batch).loss
    loss.backward()
    grads = [p.grad for p in model.parameters()]
    exact = sum(grad.double().square().sum().item() for grad in grads) ** 0.5
    theirs = torch.nn.utils.get_total_norm(grads).item()
    optimizer.step()
    ours = optimizer.metrics()["grad_norm"].item()
    print(f"{step:4} {loss:6.3f} {exact:16.6f} {ours / exact - 1:16.1e} {theirs / exact - 1:14.1e}")
print(funclip.leaf_report(optimizer.leaf_norms(), top=3))
