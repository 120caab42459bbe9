"""GradientClippingOptimizer against torch's recipe around the same optimizer."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from harness import REHEARSAL, in_turn, parameters, transformer
from tables import Row, versus
from torch import Tensor
from torch_clip import MODELS, Still, Work, ratio_cells

from funclip import bridge


def speed(device: str) -> Iterator[Row]:
    """A whole firing AdamW step on GPT-2 small, against torch's unscale, clip and step."""
    for scaled, fused in product((False, True), (True, False)):
        times = _times(device, scaled, fused)
        name = f"{'Fused' if fused else 'Plain'} AdamW{' under GradScaler' * scaled}"
        yield versus(name, times["ours"], times["torch"])


def _times(device: str, scaled: bool, fused: bool) -> dict[str, float]:
    params = parameters(transformer(), torch.float32, device)
    grads = [p.grad for p in params if p.grad is not None]
    fresh = [grad * 1024 for grad in grads]
    inner = torch.optim.AdamW(params, fused=fused)
    wrapper = bridge.GradientClippingOptimizer(inner, bridge.GradientClipping.NORM, 1.0)
    scaler = torch.amp.GradScaler(device, 1024.0, enabled=scaled)
    scaler.scale(torch.ones((), device=device))

    def ours() -> None:
        scaler.step(wrapper)
        scaler.update()

    def recipe() -> None:
        scaler.unscale_(inner)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(inner)
        scaler.update()

    contestants = {"ours": ours, "torch": recipe}
    return in_turn(contestants, device, 11, lambda: torch._foreach_copy_(grads, fresh))


def stabilize(device: str) -> Iterator[Row]:
    """A step of stabilize around fused AdamW, against torch's clip and that step."""
    for work in MODELS:
        row = {"Gradients": work.name}
        for name, limit in (("Idle", 1e9), ("Firing", 1.0)):
            row |= ratio_cells(name, *_stabilize_times(work, limit, device))
        yield row


def _stabilize_times(work: Work, limit: float, device: str) -> tuple[float, float]:
    params = work.parameters(device)
    grads = [p.grad for p in params if p.grad is not None]
    fresh = [grad.clone() for grad in grads]
    inner = torch.optim.AdamW(params, fused=True)

    def recipe() -> None:
        torch.nn.utils.clip_grad_norm_(params, limit)
        inner.step()

    contestants = {"ours": bridge.stabilize(inner, limit).step, "torch": recipe}
    rounds = 11 if sum(p.numel() for p in params) > 10**8 else 101
    times = in_turn(contestants, device, rounds, lambda: torch._foreach_copy_(grads, fresh))
    return times["ours"], times["torch"]


def incidents(device: str) -> Iterator[Row]:
    """What incidents, the record on disk and keeping the buffers add to a training step."""
    import transformers as hf

    tokens, images = torch.randint(50257, (2, 128)), torch.randn(16, 3, 224, 224)
    resnet = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config())
    yield _watching("GPT-2 small, 2 x 128 tokens", gpt2, tokens, tokens, device)
    few = tokens % 1000
    small = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=1000, n_embd=128, n_layer=4, n_head=4))
    yield _watching("A GPT of 1M values, 2 x 128 tokens", small, few, few, device)
    classifier, labels = hf.ResNetForImageClassification(resnet), torch.arange(16) % 2
    yield _watching("ResNet-18, 16 images", classifier, images, labels, device)


def _watching(name: str, model: Any, inputs: Tensor, labels: Tensor, device: str) -> Row:
    """The difference is far below the noise of a whole step, so it is timed without the rest."""
    params = list(model.to(device).parameters())
    optimizer = bridge.stabilize(torch.optim.AdamW(params, fused=True), model=model)

    def train() -> None:
        optimizer.zero_grad()
        model(inputs.to(device), labels=labels.to(device)).loss.backward()
        optimizer.step()

    whole = in_turn({"step": train}, device, 5)["step"]
    off, loss = bridge.stabilize(Still(params, {}), incidents=False), torch.ones((), device=device)

    def fifty_steps(wrapper: bridge.GradientClippingOptimizer) -> None:
        for _ in range(1 if REHEARSAL else 50):  # one of them writes to the disk
            wrapper.step(value=loss)

    with tempfile.TemporaryDirectory() as folder:
        on = bridge.stabilize(Still(params, {}), model=model, record=folder)
        contestants = {"on": partial(fifty_steps, on), "off": partial(fifty_steps, off)}
        times = in_turn(contestants, device, 15)
        on.history()  # so that nothing is left to write
    added = (times["on"] - times["off"]) / 50
    cells = {"A step, ms": f"{whole:.0f}", "Added, ms": f"{added:.2f}"}
    return {"Model": name, **cells, "Share": f"{added / whole:.2%}"}


def healing(device: str) -> Iterator[Row]:
    """What heal=True adds to a healthy training step, with its copy of the weights."""
    import transformers as hf

    small = hf.GPT2Config(vocab_size=1000, n_embd=128, n_layer=4, n_head=4)
    for name, config in {"GPT-2 small": hf.GPT2Config(), "A GPT of 1M values": small}.items():
        yield _healing(name, hf.GPT2LMHeadModel(config), device)


def _healing(name: str, model: Any, device: str) -> Row:
    """That too is below a step's noise, and is timed without the rest."""
    inner = torch.optim.AdamW(model.to(device).parameters(), fused=True)
    optimizer = bridge.stabilize(inner, model=model, heal=True)
    tokens, steps = torch.randint(1000, (2, 128), device=device), itertools.count(1)

    def train() -> None:
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step(value=loss)

    whole = in_turn({"step": train}, device, 5)["step"]
    watch, loss = optimizer._watch, torch.ones((), device=device)
    healer: Any = watch.healer
    healer.start(rate_factor=1.0)

    def fifty_steps() -> None:
        for _ in range(50):
            with watch.stepping():
                healer.judge(next(steps), watch._mean_for_healing(loss))
            healer.end_step()

    added = in_turn({"on": fifty_steps}, device, 9)["on"] / 50
    cells = {"A step, ms": f"{whole:.0f}", "Added, ms": f"{added:.2f}"}
    return {"Model, 2 x 128 tokens": name, **cells, "Share": f"{added / whole:.2%}"}


def suspects(device: str) -> Iterator[Row]:
    """A whole training step with track_examples, against one without."""
    import peft
    import transformers as hf

    sizes: dict[str, Any] = {"hidden_size": 384, "num_hidden_layers": 8, "num_attention_heads": 6}
    llama = hf.LlamaConfig(vocab_size=8192, intermediate_size=1024, **sizes)
    models: dict[str, Any] = {
        "GPT-2 small": hf.GPT2LMHeadModel(hf.GPT2Config()),
        "LoRA on GPT-2 small": peft.get_peft_model(
            hf.GPT2LMHeadModel(hf.GPT2Config()), peft.LoraConfig(fan_in_fan_out=True)
        ),
        "LoRA on a Llama of 20M values": peft.get_peft_model(
            hf.LlamaForCausalLM(llama), peft.LoraConfig()
        ),
    }
    tokens = torch.randint(8192, (4, 64), device=device)
    for name, model in models.items():
        twin = copy.deepcopy(model.to(device), {id(p): p for p in model.parameters()})
        steps = {"on": _training(model, tokens, True), "off": _training(twin, tokens, False)}
        times = in_turn(steps, device, 21)
        added = f"{times['on'] / times['off'] - 1:+.1%}"
        yield {"Model, 4 x 64 tokens": name, "A step, ms": f"{times['off']:.0f}", "Added": added}


def _training(model: Any, tokens: Tensor, track_examples: bool) -> Callable[[], None]:
    inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-6, fused=True)
    optimizer = bridge.stabilize(inner, model=model, track_examples=track_examples)

    def step() -> None:
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step(value=loss)
        optimizer.zero_grad()

    return step
