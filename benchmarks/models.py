"""An MLP and a GPT with tied embeddings, as functions of one example."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

LAYERS, WIDTH, HEADS, VOCABULARY = 4, 384, 6, 8192
MLP_WIDTH = 1024


class Task(NamedTuple):
    loss: Callable[[Any, Any], Array]
    params: Any
    batch: Any

    def mean_loss(self, params: Any, batch: Any) -> Array:
        return jax.vmap(self.loss, (None, 0))(params, batch).mean()


def mlp(batch: int = 128) -> Task:
    rng = np.random.default_rng(0)

    def loss(params: Any, x: Array) -> Array:
        for w, b in params:
            x = jnp.tanh(x @ w + b)
        return jnp.square(x).mean()

    params = [(_normal(rng, MLP_WIDTH, MLP_WIDTH), _normal(rng, MLP_WIDTH)) for _ in range(3)]
    return Task(loss, params, 30 * _normal(rng, batch, MLP_WIDTH))


def gpt(batch: int = 16, tokens: int = 64, scan: bool = False) -> Task:
    rng, d = np.random.default_rng(0), WIDTH

    def loss(params: Any, ids: Array) -> Array:
        x = params["tokens"][ids[:-1]] + params["positions"]
        if scan:
            x, _ = jax.lax.scan(lambda x, block: (_block(block, x), None), x, params["blocks"])
        else:
            for block in params["blocks"]:
                x = _block(block, x)
        logits = jax.nn.standardize(x) @ params["tokens"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()

    shapes = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    blocks: Any = [
        {name: _normal(rng, *shape) for name, shape in shapes.items()}
        | {"gain_1": jnp.ones(d), "gain_2": jnp.ones(d)}
        for _ in range(LAYERS)
    ]
    params = {
        "tokens": _normal(rng, VOCABULARY, d),
        "positions": _normal(rng, tokens, d),
        "blocks": jax.tree.map(lambda *x: jnp.stack(x), *blocks) if scan else blocks,
    }
    return Task(loss, params, jnp.asarray(rng.integers(VOCABULARY, size=(batch, tokens + 1))))


def _block(weights: dict[str, Array], x: Array) -> Array:
    qkv = (jax.nn.standardize(x) * weights["gain_1"]) @ weights["qkv"]
    q, k, v = jnp.unstack(qkv.reshape(len(x), 3, HEADS, -1), axis=1)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
    hidden = (jax.nn.standardize(x) * weights["gain_2"]) @ weights["up"]
    return x + jax.nn.gelu(hidden) @ weights["down"]


def _normal(rng: np.random.Generator, *shape: int) -> Array:
    return jnp.asarray(0.03 * rng.standard_normal(shape, np.float32))
