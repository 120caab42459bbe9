"""Small models with their data. Every batch is drawn afresh from a key."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, random
from sklearn.datasets import load_digits

FEATURES, WIDTH, CLASSES, CHARACTERS = 16, 32, 10, 96
_TEXT = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), "u1")
_TRAIN, _HELD_OUT = np.split(_TEXT.astype(np.int32) - 32, [len(_TEXT) * 9 // 10])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Problem(NamedTuple):
    init: Callable[[Array], Any]
    # (params, key, batch size, whether it is for training). Held-out data is never corrupted.
    loss: Callable[[Any, Array, int, bool], Array]


def matrices(key: Array, **shapes: tuple[int, int]) -> dict[str, Array]:
    pairs = zip(shapes.items(), random.split(key, len(shapes)), strict=True)
    return {name: random.normal(k, shape) / np.sqrt(shape[0]) for (name, shape), k in pairs}


def _mlp_init(key: Array, outputs: int, zero_head: bool = False) -> dict[str, Array]:
    params = matrices(key, first=(FEATURES, WIDTH), second=(WIDTH, WIDTH), head=(WIDTH, outputs))
    head = params["head"] * (not zero_head)
    return params | {"head": head, "bias": jnp.zeros(WIDTH), "head_bias": jnp.zeros(outputs)}


def _mlp(params: Any, x: Array) -> Array:
    hidden = jax.nn.relu(jax.nn.relu(x @ params["first"] + params["bias"]) @ params["second"])
    return hidden @ params["head"] + params["head_bias"]


def teacher(x: Array, outputs: int) -> Array:
    weights = matrices(random.key(1234), first=(FEATURES, 8), head=(8, outputs))
    return 1.6 * jnp.tanh(x @ weights["first"]) @ weights["head"]


def text(key: Array, size: int, length: int, training: bool) -> Array:
    whole = jnp.asarray(_TRAIN if training else _HELD_OUT)
    return whole[random.randint(key, (size, 1), 0, len(whole) - length) + jnp.arange(length + 1)]


def regression(noise: float, tails: float | None = None) -> Problem:
    """An MLP fits a teacher. With `tails`, training noise has that Pareto index, batch by batch."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key, 3)
        x = random.normal(keys[0], (size, FEATURES))
        spread = noise * (random.pareto(keys[1], tails) if tails and training else 1)
        y = teacher(x, 4) + spread * random.normal(keys[2], (size, 4))
        return jnp.mean((_mlp(params, x) - y) ** 2)

    return Problem(lambda key: _mlp_init(key, 4), loss)


def classification(corrupted: float = 0.0, zero_head: bool = False) -> Problem:
    """An MLP learns a teacher's classes. A corrupted batch has huge inputs and one label."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key, 4)
        x = random.normal(keys[0], (size, FEATURES))
        labels = random.categorical(keys[1], 8 * teacher(x, CLASSES))
        is_bad = random.uniform(keys[2]) < corrupted * training
        labels = jnp.where(is_bad, random.randint(keys[3], (), 0, CLASSES), labels)
        return cross_entropy(_mlp(params, jnp.where(is_bad, 30 * x, x)), labels).mean()

    return Problem(lambda key: _mlp_init(key, CLASSES, zero_head), loss)


def rare_class(share: float) -> Problem:
    """An MLP tells the few inputs that lie far out along one direction."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        x = random.normal(key, (size, FEATURES))
        is_rare = x.sum(1) / FEATURES**0.5 > jax.scipy.stats.norm.ppf(1 - share)
        return cross_entropy(_mlp(params, x), is_rare.astype(int)).mean()

    return Problem(lambda key: _mlp_init(key, 2), loss)


def linear() -> Problem:
    """Least squares on features of unequal size, with every weight zero at the start."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key)
        x = random.normal(keys[0], (size, 64)) * jnp.geomspace(1, 0.1, 64)
        y = x @ (3 * random.normal(random.key(1234), (64,))) + random.normal(keys[1], (size,))
        return jnp.mean((x @ params["weights"] - y) ** 2)

    return Problem(lambda _: {"weights": jnp.zeros(64)}, loss)


def _rnn_init(key: Array, inputs: int, outputs: int, gain: float, noise: float) -> Any:
    params = matrices(key, inputs=(inputs, WIDTH), loop=(WIDTH, WIDTH), head=(WIDTH, outputs))
    loop = gain * jnp.eye(WIDTH) + noise * params["loop"]
    return params | {"inputs": 0.3 * params["inputs"], "loop": loop, "bias": jnp.zeros(WIDTH)}


def _rnn(params: Any, inputs: Array) -> Array:
    """From embedded inputs, time first, to the hidden states."""

    def step(hidden: Array, x: Array) -> tuple[Array, Array]:
        hidden = jax.nn.relu(hidden @ params["loop"] + x + params["bias"])
        return hidden, hidden

    return jax.lax.scan(step, jnp.zeros_like(inputs[0]), inputs)[1]


def adding(gain: float, noise: float = 0.0, length: int = 20) -> Problem:
    """A ReLU RNN adds two marked numbers of a sequence (Hochreiter and Schmidhuber, 1997)."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key, 3)
        numbers = random.uniform(keys[0], (length, size), minval=-1)
        marked = random.randint(keys[1], (2, size), 0, length // 2) + jnp.array(
            [[0], [length // 2]]
        )
        marks = jax.nn.one_hot(marked, length, axis=0).sum(1)
        y = (numbers * marks).sum(0) + 0.1 * random.normal(keys[2], (size,))
        hidden = _rnn(params, jnp.stack([numbers, marks], -1) @ params["inputs"])
        return jnp.mean(((hidden[-1] @ params["head"])[:, 0] - y) ** 2)

    return Problem(lambda key: _rnn_init(key, 2, 1, gain, noise), loss)


def recurrent_text(gain: float, noise: float = 0.0, length: int = 24) -> Problem:
    """A ReLU RNN predicts the next character of Python's manual."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        lines = text(key, size // 2, length, training).T
        hidden = _rnn(params, params["inputs"][lines[:-1]])
        return cross_entropy(hidden @ params["head"], lines[1:]).mean()

    return Problem(lambda key: _rnn_init(key, CHARACTERS, CHARACTERS, gain, noise), loss)


def transformer(length: int = 12) -> Problem:
    """A post-norm block of attention and an MLP, on the same text."""

    def init(key: Array) -> Any:
        w = WIDTH
        ends = {"tokens": (CHARACTERS, w), "positions": (length, w), "head": (w, CHARACTERS)}
        return matrices(key, qkv=(w, 3 * w), out=(w, w), up=(w, 2 * w), down=(2 * w, w), **ends)

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        lines = text(key, size, length, training)
        x = params["tokens"][lines[:, :-1]] + params["positions"]
        qkv = jnp.unstack((x @ params["qkv"]).reshape(size, length, 3, 2, -1), axis=2)
        attended = jax.nn.dot_product_attention(*qkv, is_causal=True).reshape(x.shape)
        x = jax.nn.standardize(x + attended @ params["out"])
        x = jax.nn.standardize(x + jax.nn.relu(x @ params["up"]) @ params["down"])
        return cross_entropy(x @ params["head"], lines[:, 1:]).mean()

    return Problem(init, loss)


def fresh_head(features: int, size: float) -> Problem:
    """A small linear layer that starts at zero, over fixed features whose norm is about `size`."""

    def loss(params: Any, key: Array, count: int, training: bool) -> Array:
        x = random.normal(key, (count, FEATURES))
        fixed = matrices(random.key(99), w=(FEATURES, features))["w"]
        logits = jnp.tanh(x @ fixed) * (1.6 * size / features**0.5) @ params["head"]
        return cross_entropy(logits + params["bias"], teacher(x, CLASSES).argmax(1)).mean()

    shapes = {"head": (features, CLASSES), "bias": (CLASSES,)}
    return Problem(lambda _: {name: jnp.zeros(shape) for name, shape in shapes.items()}, loss)


def gaussian(noise: float) -> Problem:
    """An MLP predicts a mean and a variance. As that shrinks, the norms grow without a bound."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key)
        x = random.normal(keys[0], (size, FEATURES))
        mean, log_variance = jnp.split(_mlp(params, x), 2, axis=1)
        errors = (mean - teacher(x, 2) - noise * random.normal(keys[1], (size, 2))) ** 2
        return jnp.mean(errors * jnp.exp(-log_variance) + log_variance if training else errors)

    return Problem(lambda key: _mlp_init(key, 4), loss)


def counts() -> Problem:
    """Poisson regression, whose exponential now and then gives a huge gradient."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key)
        x = random.normal(keys[0], (size, FEATURES))
        truth, guess = 1 + teacher(x, 4), _mlp(params, x)
        if training:
            return jnp.mean(jnp.exp(guess) - random.poisson(keys[1], jnp.exp(truth)) * guess)
        return jnp.mean(jnp.exp(guess) - jnp.exp(truth) * (1 + guess - truth))  # the divergence

    return Problem(lambda key: _mlp_init(key, 4), loss)


def digits(key: Array, size: int, training: bool) -> tuple[Array, Array]:
    """Of Alpaydin and Kaynak's handwritten digits (UCI, 1998), every fifth is held out."""
    images, labels = load_digits(return_X_y=True)
    rows = random.choice(key, np.flatnonzero((np.arange(len(labels)) % 5 > 0) == training), (size,))
    return jnp.asarray(images / 16)[rows], jnp.asarray(labels)[rows]


def digits_by_row() -> Problem:
    """A ReLU RNN reads a digit two pixels at a time."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        images, labels = digits(key, size, training)
        hidden = _rnn(params, images.reshape(size, 32, 2).swapaxes(0, 1) @ params["inputs"])
        return cross_entropy(hidden[-1] @ params["head"], labels).mean()

    return Problem(lambda key: _rnn_init(key, 2, CLASSES, 0.95, 0.1), loss)


def autoencoder() -> Problem:
    """A variational autoencoder of digits. Its loss is a sum over pixels, as that of most is."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key)
        images, _ = digits(keys[0], size, training)
        mean, log_variance = jnp.split(jax.nn.relu(images @ params["read"]) @ params["code"], 2, 1)
        code = mean + jnp.exp(log_variance / 2) * random.normal(keys[1], mean.shape)
        errors = (jax.nn.relu(code @ params["decode"]) @ params["draw"] - images) ** 2
        prior = (mean**2 + jnp.exp(log_variance) - log_variance - 1) / 2
        return jnp.mean(10 * errors.sum(1) + prior.sum(1))

    shapes = {"read": (64, WIDTH), "code": (WIDTH, 16), "decode": (8, WIDTH), "draw": (WIDTH, 64)}
    return Problem(lambda key: matrices(key, **shapes), loss)


def ratings(users: int = 100) -> Problem:
    """Matrix factorization, from embeddings that start small. The first norms are the smallest."""

    def loss(params: Any, key: Array, size: int, training: bool) -> Array:
        keys = random.split(key)
        user, item = random.randint(keys[0], (2, 4 * size), 0, users)
        tastes = random.normal(random.key(1234), (2, users, 4))
        y = (tastes[0, user] * tastes[1, item]).sum(1) + 0.5 * random.normal(keys[1], user.shape)
        return jnp.mean(((params["users"][user] * params["items"][item]).sum(1) - y) ** 2)

    return Problem(lambda key: matrices(key, users=(users, 8), items=(users, 8)), loss)
