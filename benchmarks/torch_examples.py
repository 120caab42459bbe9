"""`clipped_backward` and its peers, as multiples of a plain forward and backward pass."""

import copy
import warnings
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import REHEARSAL, in_turn, milliseconds
from tables import Row
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from funclip import bridge

VOCABULARY = 8192
SIZES: dict[str, Any] = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}
Run = Callable[[], object]


class Work(NamedTuple):
    name: str
    model: nn.Module
    batch: Tensor

    def cut(self, by: int) -> "Work":
        """Texts a few tokens shorter, as padding to the longest gives; or a few examples fewer."""
        is_text = not self.batch.is_floating_point()
        return self._replace(batch=self.batch[:, by:] if is_text else self.batch[by // 4 :])

    def losses(self, model: Any, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return getattr(y := model(x), "logits", y).square().mean(1)
        # Opacus needs the positions of each example, where the models would share one row.
        positions = torch.arange(x.shape[1], device=x.device).expand_as(x).contiguous()
        logits = model(x, position_ids=positions).logits.flatten(0, 1)
        return cross_entropy(logits, x.roll(-1, 1).flatten(), reduction="none").view_as(x).mean(1)


def _language_model(name: str, kind: str, **more: Any) -> nn.Module:
    import transformers as hf

    config = getattr(hf, f"{name}Config")(vocab_size=VOCABULARY, use_cache=False, **SIZES, **more)
    return getattr(hf, name + kind)(config).eval()


def _with_lora(model: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval()


def _mlp() -> nn.Module:
    return nn.Sequential(*(x for _ in range(3) for x in (nn.Linear(1024, 1024), nn.Tanh())))


def _convnet() -> nn.Module:
    layers = (
        layer
        for i, o in [(3, 32), (32, 64), (64, 128), (128, 256)]
        for layer in (nn.Conv2d(i, o, 3, padding=1), nn.GroupNorm(8, o), nn.ReLU(), nn.AvgPool2d(2))
    )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))


def _tokens(*shape: int) -> Tensor:
    return torch.randint(1, VOCABULARY, shape)


def speed(device: str) -> Iterator[Row]:
    """clipped_backward and its peers: time and peak memory, over the plain pass's."""
    import transformers as hf

    llama = _language_model("Llama", "ForCausalLM", intermediate_size=1024)
    bert = _language_model("Bert", "ForMaskedLM", intermediate_size=1536)
    vit = hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES, intermediate_size=1536, image_size=128)
    )
    for work in [
        Work("MLP", _mlp(), torch.randn(128, 1024)),
        Work("GPT-2, tied", _language_model("GPT2", "LMHeadModel"), _tokens(16, 64)),
        Work("Llama", llama, _tokens(16, 64)),
        Work("BERT, tied", bert, _tokens(16, 64)),
        Work("ViT", vit, torch.randn(16, 3, 128, 128)),
        Work("LoRA on Llama", _with_lora(copy.deepcopy(llama)), _tokens(16, 64)),
        Work("Convnet", _convnet(), torch.randn(64, 3, 32, 32)),
    ]:
        yield _row(work, device, PEERS)


def growth(device: str) -> Iterator[Row]:
    """The same at ten times the batch, on long sequences, and with experts."""
    llama = _language_model("Llama", "ForCausalLM", intermediate_size=1024)
    experts = {"intermediate_size": 512, "num_key_value_heads": 6, "num_local_experts": 4}
    for work in [
        Work("MLP, batch 1,280", _mlp(), torch.randn(1280, 1024)),
        Work("Llama, 160 x 64 tokens", llama, _tokens(160, 64)),
        Work("Llama, 2 x 512 tokens", llama, _tokens(2, 512)),
        Work(
            "Mixtral, 4 experts",
            _language_model("Mixtral", "ForCausalLM", **experts),
            _tokens(16, 64),
        ),
    ]:
        yield _row(work, device, {"A loop": _loop})


def _row(work: Work, device: str, peers: dict[str, Callable[[Work], Run]]) -> Row:
    work = work._replace(model=work.model.to(device), batch=work.batch.to(device))
    model = work.model

    def plain(work: Work) -> Run:
        return lambda: work.losses(model, work.batch).mean().backward()

    def ours(work: Work) -> Run:
        return lambda: bridge.clipped_backward(work.losses(model, work.batch), model, 1.0)

    def against_plain(make: Callable[[Work], Run], calls: int) -> tuple[float, str]:
        """Each call has a new shape, and all count. A plain pass has warmed torch up for each."""
        times = np.zeros(2)
        for shorter in map(work.cut, range(1 if REHEARSAL else calls)):
            runs = {"plain": plain(shorter), "run": make(shorter)}
            runs["plain"]()
            times += list(in_turn(runs, device, 1, model.zero_grad, warmups=0).values())
        memory = _peak_bytes(make(work), model) / _peak_bytes(plain(work), model)
        return times[0] / calls, f"{times[1] / times[0]:.2f}, {memory:.2f}"

    calls = max(3, min(16, int(6000 / milliseconds(plain(work), device))))
    time, cell = against_plain(ours, calls)
    row = {"Model": work.name, "Plain": f"{time:.0f} ms", "Ours": cell}
    for name, make in peers.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                row[name] = against_plain(make, 2)[1]
        except (NotImplementedError, RuntimeError, ValueError):
            row[name] = "fails"
    return row


def _peak_bytes(run: Run, model: nn.Module) -> int:
    """The most that torch holds at once, beyond the weights."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    return max(accumulate(size for _, size in changes))


def _loop(work: Work) -> Run:
    weights = [p for p in work.model.parameters() if p.requires_grad]

    def run() -> None:
        total = list(map(torch.zeros_like, weights))
        for x in work.batch:
            loss = work.losses(work.model, x[None])
            grads = torch.autograd.grad(loss, weights, materialize_grads=True)
            factor = min(1, 1 / float(torch.nn.utils.get_total_norm(grads)))
            torch._foreach_add_(total, grads, alpha=factor)

    return run


def _vmap(work: Work) -> Run:
    def loss(weights: Any, x: Tensor) -> Tensor:
        def model(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(work.model, weights, args, kwargs)

        return work.losses(model, x[None])[0]

    def run() -> object:
        weights = {name: p.detach() for name, p in work.model.named_parameters() if p.requires_grad}
        grads = torch.vmap(torch.func.grad(loss), (None, 0))(weights, work.batch).values()
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads]).norm(dim=0)
        return [torch.tensordot(1 / norms.clamp(min=1), g, 1) for g in grads]

    return run


def _opacus(work: Work, ghost: bool) -> Run:
    from opacus import grad_sample, optimizers
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    model = copy.deepcopy(work.model).train()
    for module in model.modules():  # it needs training mode; the others run without dropout
        if isinstance(module, nn.Dropout):
            module.p = 0
    wrap = (
        grad_sample.GradSampleModuleFastGradientClipping if ghost else grad_sample.GradSampleModule
    )
    private = optimizers.DPOptimizerFastGradientClipping if ghost else optimizers.DPOptimizer
    settings = {"noise_multiplier": 0, "max_grad_norm": 1.0, "expected_batch_size": len(work.batch)}
    model, optimizer = wrap(model), private(torch.optim.SGD(model.parameters()), **settings)

    def run() -> None:
        losses = work.losses(model, work.batch)
        if ghost:
            DPTensorFastGradientClipping(model, optimizer, losses).backward()
        else:
            losses.mean().backward()
            optimizer.clip_and_accumulate()
        optimizer.zero_grad(set_to_none=True)

    return run


PEERS: dict[str, Callable[[Work], Run]] = {
    "A loop": _loop,
    "vmap": _vmap,
    "Opacus, hooks": lambda work: _opacus(work, ghost=False),
    "Opacus, ghost": lambda work: _opacus(work, ghost=True),
}
