"""A small byte-level language model over the text of Python's own manual, in JAX and in torch."""

import base64
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

CONTEXT, WIDTH, HEADS, LAYERS, VOCABULARY = 32, 64, 4, 2, 128
Params = dict[str, Any]

_TEXT = np.frombuffer("\n".join(topics.values()).encode("ascii", "ignore"), np.uint8)
TRAIN, HELD_OUT = np.split(_TEXT.astype(np.int32), [len(_TEXT) * 9 // 10])
# Bad data: the same text, which nobody has decoded from base64.
UNDECODED = np.frombuffer(base64.b64encode(_TEXT.tobytes()), np.uint8).astype(np.int32)


def batches(seed: int, size: int = 32, text: np.ndarray = TRAIN) -> Iterator[np.ndarray]:
    """Windows of CONTEXT + 1 characters, without end."""
    rng = np.random.default_rng(seed)
    while True:
        yield text[rng.integers(len(text) - CONTEXT, size=(size, 1)) + np.arange(CONTEXT + 1)]


def initial_params(seed: int) -> Params:
    rng = np.random.default_rng(seed)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.normal(0, 0.05, (rows, columns)).astype(np.float32)

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {
        "tokens": matrix(VOCABULARY, WIDTH),
        "positions": matrix(CONTEXT, WIDTH),
        "blocks": [
            {name: matrix(WIDTH * m, WIDTH * n) for name, (m, n) in shapes.items()}
            for _ in range(LAYERS)
        ],
        "head": matrix(WIDTH, VOCABULARY),
    }


def jax_loss(params: Params, windows: Array) -> Array:
    """The next-character loss of a pre-norm transformer."""
    x = params["tokens"][windows[:, :-1]] + params["positions"]
    for block in params["blocks"]:
        qkv = (jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ block["out"]
        x += jax.nn.relu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    logits = jax.nn.standardize(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def torch_loss(params: Params, windows: Any) -> Any:
    """The same model, for a tree of torch tensors."""
    from torch.nn import functional as F

    x = F.embedding(windows[:, :-1], params["tokens"]) + params["positions"]
    for block in params["blocks"]:
        qkv = (F.layer_norm(x, [WIDTH]) @ block["qkv"]).unflatten(2, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2) @ block["out"]
        x = x + F.relu(F.layer_norm(x, [WIDTH]) @ block["up"]) @ block["down"]
    logits = F.layer_norm(x, [WIDTH]) @ params["head"]
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long())
