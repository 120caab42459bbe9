"""Models that are awkward to clip by example. Each gives (model, losses of a batch, a batch)."""

from functools import partial

import torch
from peers import need
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

D, VOCABULARY = 32, 48


def floats(*shape):
    return lambda count, length: torch.randn(count, *(length if n is None else n for n in shape))


def ids(count, length):
    return torch.randint(VOCABULARY, (count, length))


def summed(y):
    return y.float()[..., None].flatten(1).tanh().sum(1)


def chain(make, *layers):
    model = nn.Sequential(*layers)
    return model, lambda x: summed(model(x)), make


def custom(make, function, *members):
    """`function(x, *members)`, where a shape stands for a parameter."""
    members = [nn.Parameter(torch.randn(x) / 4) if isinstance(x, tuple) else x for x in members]
    return nn.ParameterList(members), lambda x: summed(function(x, *members)), make


def linear():
    return nn.Linear(D, D)


def next_token(model):
    def losses(x):
        logits = model(input_ids=x, **{"decoder_input_ids": x} if is_pair else {}).logits.float()
        return F.cross_entropy(logits[:, :-1].mT, x[:, 1:], reduction="none").mean(1)

    is_pair = model.config.is_encoder_decoder
    return model.eval(), losses, ids


def language_model(name, kind="ForCausalLM", **more):
    hf = need("transformers")
    sizes = {"hidden_size": D, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(hf, f"{name}Config")(vocab_size=VOCABULARY, **sizes, **more)
    return next_token(getattr(hf, name + kind)(config))


def experts(way):
    sizes = {"intermediate_size": D, "num_key_value_heads": 2, "num_local_experts": 4}
    return language_model("Mixtral", **sizes, experts_implementation=way)


def vit():
    hf = need("transformers")
    config = hf.ViTConfig(
        hidden_size=D,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=D,
        image_size=8,
        patch_size=4,
    )
    model = hf.ViTForImageClassification(config)
    return model, lambda x: summed(model(x).logits), floats(3, 8, 8)


def routed(x, router, *experts):
    tokens = x.flatten(0, 1)
    gates, chosen = router(tokens).softmax(1).max(1)
    out = torch.zeros_like(tokens)
    for i, expert in enumerate(experts):
        (rows,) = torch.where(chosen == i)
        out = out.index_add(0, rows, expert(tokens[rows]).tanh() * gates[rows, None])
    return out.view_as(x)


def packed(x, rnn):
    lengths = (x[:, 0, 0].nan_to_num() > 0).long() + 1
    return rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]


def lora_time_first(x, f, a, b):
    b.data.zero_()
    x = x.transpose(0, 1).contiguous()
    return (f(x) + x @ a @ b).transpose(0, 1)


def in_place(x, f, g):
    y = f(x).relu_().clone()
    y[..., :4] *= 2
    y[:, 0] = g(x[:, -1])
    return y


def selective(x, f):
    context = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(lambda y: f(f(y).tanh()), x, use_reentrant=False, context_fn=context)


def autocast(x, *layers):
    with torch.autocast("cpu", torch.bfloat16):
        return nn.Sequential(*layers)(x)


TOKENS, IMAGES = floats(None, D), floats(4, 6, 6)
MODELS = {
    "MLP": lambda: chain(floats(D), linear(), nn.ReLU(), linear()),
    "norms": lambda: chain(TOKENS, linear(), nn.LayerNorm(D), nn.RMSNorm(D), nn.PReLU(), linear()),
    "frozen": lambda: chain(TOKENS, linear(), linear().requires_grad_(False), linear()),
    "reused": lambda: custom(TOKENS, lambda x, w: (x @ w).tanh() @ w.T, (D, D)),
    "vector": lambda: custom(floats(D), lambda x, f, w: f(x) @ w, linear(), (D,)),
    "prototypes": lambda: custom(floats(D), lambda x, f, c: f(x) @ f(c).T, linear(), (4, D)),
    "class token": lambda: custom(
        TOKENS, lambda x, c, f: f(torch.cat([c.expand(len(x), 1, D), x], 1)), (D,), linear()
    ),
    "unused": lambda: custom(TOKENS, lambda x, a, _: a(x), linear(), linear()),
    "padding row": lambda: chain(ids, nn.Embedding(VOCABULARY, D, padding_idx=3), linear()),
    "indexed table": lambda: custom(ids, lambda x, table: table[x], (VOCABULARY, D)),
    "sliced positions": lambda: custom(TOKENS, lambda x, p: x + p[: x.shape[1]], (16, D)),
    "last token": lambda: custom(
        TOKENS, lambda x, f: f(x)[torch.arange(len(x)), x[:, :, 0].argmax(1)], linear()
    ),
    "penalty": lambda: custom(floats(D), lambda x, w: x @ w + 0.01 * w.square().sum(), (D, D)),
    "temperature": lambda: custom(floats(D), lambda x, f, t: f(x) * t.exp(), linear(), ()),
    "weight norm": lambda: chain(TOKENS, nn.utils.parametrizations.weight_norm(linear())),
    "LoRA": lambda: custom(TOKENS, lambda x, a, b: x + 2 * (x @ a @ b), (D, 4), (4, D)),
    "LoRA at zero": lambda: custom(TOKENS, lora_time_first, linear(), (D, 4), (4, D)),
    "gathered loss": lambda: custom(
        TOKENS, lambda x, f: f(x).log_softmax(-1).gather(2, x.argmax(2, True)), linear()
    ),
    "in place": lambda: custom(TOKENS, in_place, linear(), linear()),
    "complex": lambda: custom(
        TOKENS, lambda x, f: torch.fft.rfft(f(x)).mul(1 + 2j).abs(), linear()
    ),
    "Conv1d of length 1": lambda: custom(
        floats(1, D), lambda x, f, g: g(f(x).mT).mT, linear(), nn.Conv1d(D, D, 1)
    ),
    "selective checkpoint": lambda: custom(TOKENS, selective, linear()),
    "grid_sample": lambda: custom(
        IMAGES,
        lambda x, f: F.grid_sample(x, f(x).permute(0, 2, 3, 1), align_corners=False),
        nn.Conv2d(4, 2, 1),
    ),
    "LoRA, merged": lambda: custom(floats(4), lambda x, a, b: x @ (a @ b), (4, 2), (2, 4)),
    "dense experts": lambda: custom(
        TOKENS, lambda x, w: torch.einsum("bted,edo->bteo", x.unflatten(2, (2, -1)), w), (2, 16, D)
    ),
    "routed": lambda: custom(TOKENS, routed, nn.Linear(D, 3), linear(), linear(), linear()),
    "checkpoint": lambda: custom(
        TOKENS,
        lambda x, f, g: g(checkpoint(lambda y: f(y).tanh(), x, use_reentrant=False)),
        linear(),
        linear(),
    ),
    "autocast": lambda: custom(TOKENS, autocast, linear(), nn.LayerNorm(D), linear()),
    "time-major": lambda: custom(
        TOKENS,
        lambda x, f: f(x.transpose(0, 1)).transpose(0, 1),
        nn.TransformerEncoderLayer(D, 2, D, 0.0),
    ),
    "cross-attention": lambda: custom(
        TOKENS, lambda x, f: f(x[:, :2], x, x)[0], nn.MultiheadAttention(D, 2, batch_first=True)
    ),
    "GRU": lambda: custom(TOKENS, lambda x, f: f(x)[0], nn.GRU(D, D, batch_first=True)),
    "packed GRU": lambda: custom(TOKENS, packed, nn.GRU(D, D)),
    "LSTM": lambda: custom(
        TOKENS, lambda x, f: f(x)[0], nn.LSTM(D, 8, 2, batch_first=True, bidirectional=True)
    ),
    "convnet": lambda: chain(
        IMAGES,
        nn.Conv2d(4, 32, 3),
        nn.GroupNorm(2, 32),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 2),
        nn.BatchNorm2d(32).eval(),
    ),
    "odd convolutions": lambda: chain(
        IMAGES,
        nn.Conv2d(4, 4, 3, 2, 2, 2, groups=2),
        nn.InstanceNorm2d(4, affine=True),
        nn.ConvTranspose2d(4, 2, 3, 2),
        nn.Flatten(2),
        nn.Conv1d(2, 2, 3),
    ),
    "GPT-2": lambda: language_model("GPT2", "LMHeadModel"),
    "Llama": lambda: language_model("Llama", intermediate_size=D),
    "BERT": lambda: language_model("Bert", "ForMaskedLM", intermediate_size=D),
    "T5": lambda: language_model(
        "T5", "ForConditionalGeneration", d_ff=D, d_kv=8, num_decoder_layers=1
    ),
    "ViT": vit,
    "experts, looped": lambda: experts("eager"),
    "experts, grouped": lambda: experts("grouped_mm"),
}
