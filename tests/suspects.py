"""Small models with normalization layers, and data with a bad row, for the tests of suspects."""

import torch
from peers import need
from torch import nn
from torch.nn.functional import cross_entropy

WORDS, IGNORED = 32, -100


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(inplace=True)) for _ in "ab")
        )
        self.head, self.run = nn.Linear(8, 1), lambda block, x: block(x)

    def forward(self, x, labels):
        for block in self.blocks:
            x = self.run(block, x)
        return {"loss": (self.head(x)[:, 0].float() - labels).square().mean()}


def table(count, bad=(), seed=0):
    """Each target is 3 away from zero, but 300 in the `bad` rows."""
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    labels = 3 * x[:, 0].sign()
    labels[list(bad)] *= 100
    return x, labels


def language_model():
    transformers = need("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def texts(lengths, seed=0):
    tokens = torch.randint(WORDS, (len(lengths), max(lengths)), generator=torch.manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, IGNORED)}


def bias_norms(model, losses):
    """The oracle: each loss's gradient for the biases of the normalization layers."""
    biases = [x.bias for x in model.modules() if type(x).__name__.endswith(("Norm", "Norm2d"))]
    grads = (torch.autograd.grad(loss, biases, retain_graph=True) for loss in losses)
    return torch.stack([torch.cat(parts).norm() for parts in grads])


def token_losses(logits, labels):
    pairs = zip(logits[:, :-1], labels[:, 1:], strict=True)
    return torch.stack([cross_entropy(*pair) for pair in pairs])


def rows(count, bad):
    return [{"x": x, "labels": y} for x, y in zip(*table(count, bad), strict=True)]


def trained(
    folder, model, data, *, track=True, resume=None, collator=None, sft=None, limit=None, **settings
):
    """The Trainer and its callback. With a tokenizer as `sft`, TRL's; with a `limit`, the mixin."""
    transformers = need("transformers")
    callback = need("funclip.bridge.huggingface").ClipCallback.stabilize(
        torch.inf, track_examples=track
    )
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 4} | settings
    settings |= {"max_grad_norm": 0, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    parts = {"train_dataset": data, "data_collator": collator, "callbacks": [callback]}
    if sft is None:
        cls, config = transformers.Trainer, transformers.TrainingArguments(folder, **settings)
    else:
        cls, config = need("trl").SFTTrainer, need("trl").SFTConfig(folder, bf16=False, **settings)
    if limit is not None:
        cls = type("Clipping", (need("funclip.bridge.huggingface").PerExampleClipping, cls), {})
        parts["max_norm"] = limit
    trainer = cls(model, config, processing_class=sft, **parts)
    try:
        trainer.train(resume_from_checkpoint=resume)
    finally:
        trainer.accelerator.state._reset_state(True)
    return trainer, callback


def padded(features):
    keys = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        k: pad([torch.tensor(x[k]) for x in features], True, value) for k, value in keys.items()
    }


def passages(lengths):
    tokens = [torch.randint(1, 32, (n,), generator=torch.manual_seed(n)).tolist() for n in lengths]
    return [{"input_ids": x, "attention_mask": [1] * len(x), "labels": x} for x in tokens]


def tokenizer():
    tokenizers = need("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "0"))
    return need("transformers").PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
