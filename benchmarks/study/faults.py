"""Runs that are hurt as real ones are: by their data, their learning rate, or a bug."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, random

import funclip
from study import problems as p

STEPS, START, SHARD, BATCH = 600, 300, 15, 16
Batch = tuple[Array, Array]  # inputs and targets


class Model(NamedTuple):
    init: Callable[[Array], Any]
    batch: Callable[[Array], Batch]
    loss: Callable[[Any, Batch, Array], Array]  # the last says whether a layer is detached
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation]
    rate: float


@dataclass(frozen=True)
class Fault:
    """It holds for `length` steps from `START`. A warning within `patience` steps is in time."""

    name: str
    model: Model
    length: int = SHARD
    patience: int = SHARD + 5
    spoil: Callable[[Batch, Array], Batch] = lambda batch, key: batch
    rate_factor: Callable[[Array], Array | float] = lambda steps_since: 1.0
    detaches: bool = False
    loss_scale: float = 1.0

    def run(self, seed: Array, is_planted: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """The metrics and the layers' norms of each step."""
        model, (first, batches) = self.model, random.split(random.key(seed))

        def holds(index: Array) -> Array:
            return is_planted & (index >= START - 1) & (index < START - 1 + self.length)

        def rate(index: Array) -> Array:
            factor = jnp.where(holds(index), self.rate_factor(index - START), 1)
            return model.rate * jnp.minimum((index + 1) / 20, 1) * factor

        optimizer = funclip.stabilize(model.optimizer(rate), track_leaves=True)

        def loss(params: Any, index: Array) -> Array:
            keys = random.split(random.fold_in(batches, index))
            batch = model.batch(keys[0])
            batch = optax.tree.where(holds(index), self.spoil(batch, keys[1]), batch)
            return self.loss_scale * model.loss(params, batch, holds(index) & self.detaches)

        def step(carry: Any, index: Array) -> Any:
            params, state = carry
            value, grads = jax.value_and_grad(loss)(params, index)
            updates, state = optimizer.update(grads, state, params)
            seen = funclip.metrics(state) | {"loss": value}, funclip.leaf_norms(state, params)
            return (optax.apply_updates(params, updates), state), seen

        params = model.init(first)
        return jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(STEPS))[1]


def _detached_if(holds: Array, x: Array) -> Array:
    return jnp.where(holds, jax.lax.stop_gradient(x), x)


def _language_model(length: int = 24, blocks: int = 2) -> Model:
    """A pre-norm transformer, on the characters of Python's manual."""
    w = p.WIDTH

    def init(key: Array) -> Any:
        ends = {"tokens": (p.CHARACTERS, w), "positions": (length, w), "head": (w, p.CHARACTERS)}
        block = {"qkv": (w, 3 * w), "out": (w, w), "up": (w, 2 * w), "down": (2 * w, w)}
        first, *others = random.split(key, 1 + blocks)
        return p.matrices(first, **ends) | {"blocks": [p.matrices(k, **block) for k in others]}

    def batch(key: Array) -> Batch:
        text = p.text(key, BATCH, length, training=True)
        return text[:, :-1], text[:, 1:]

    def loss(params: Any, batch: Batch, is_detached: Array) -> Array:
        x = params["tokens"][batch[0]] + params["positions"]
        for block in params["blocks"]:
            x = _detached_if(is_detached, x)
            heads = (jax.nn.standardize(x) @ block["qkv"]).reshape(BATCH, length, 3, 2, -1)
            attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
            x += attended.reshape(x.shape) @ block["out"]
            x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
        return p.cross_entropy(jax.nn.standardize(x) @ params["head"], batch[1]).mean()

    return Model(init, batch, loss, optax.adamw, 3e-3)


def _perceptron(
    inputs: int, outputs: int, batch: Callable[[Array], Batch], error: Callable[..., Array]
) -> Model:
    def init(key: Array) -> Any:
        w = p.WIDTH
        return p.matrices(key, first=(inputs, w), second=(w, w), head=(w, outputs))

    def loss(params: Any, batch: Batch, is_detached: Array) -> Array:
        hidden = _detached_if(is_detached, jax.nn.relu(batch[0] @ params["first"]))
        return error(jax.nn.relu(hidden @ params["second"]) @ params["head"], batch[1]).mean()

    return Model(init, batch, loss, optax.adam, 3e-3)


def _table(key: Array) -> Batch:
    keys = random.split(key)
    x = random.normal(keys[0], (2 * BATCH, p.FEATURES))
    return x, p.teacher(x, 4) + 0.3 * random.normal(keys[1], (2 * BATCH, 4))


def _as_text(make: Callable[[Array, Array], Array]) -> Callable[[Batch, Array], Batch]:
    def spoil(batch: Batch, key: Array) -> Batch:
        text = make(jnp.column_stack([batch[0], batch[1][:, -1]]), key)
        return text[:, :-1], text[:, 1:]

    return spoil


_junk = _as_text(lambda text, key: random.randint(key, text.shape, 0, p.CHARACTERS))
_repeated = _as_text(lambda text, _: jnp.broadcast_to(text[:, :1], text.shape))
retokenized = _as_text(lambda text, _: random.permutation(random.key(0), p.CHARACTERS)[text])


def _input_of(value: float) -> Callable[[Batch, Array], Batch]:
    return lambda batch, _: (batch[0].at[0, 0].set(value), batch[1])


def _target_in_cents(batch: Batch, _: Array) -> Batch:
    return batch[0], batch[1].at[0].multiply(100)


def shifted_labels(batch: Batch, _: Array) -> Batch:
    return batch[0], (batch[1] + 1) % p.CLASSES


def shuffled_targets(batch: Batch, key: Array) -> Batch:
    return batch[0], random.permutation(key, batch[1])


def _unscaled_pixels(batch: Batch, _: Array) -> Batch:
    return 16 * batch[0], batch[1]


def _rates(name: str, model: Model) -> list[Fault]:
    return [
        Fault(f"{name}: the rate jumps 40-fold", model, STEPS, 50, rate_factor=lambda _: 40),
        Fault(
            f"{name}: the rate grows 2% a step", model, STEPS, 250, rate_factor=lambda n: 1.02**n
        ),
    ]


TEXT = _language_model()
TABLE = _perceptron(p.FEATURES, 4, _table, optax.squared_error)
DIGITS = _perceptron(64, p.CLASSES, lambda key: p.digits(key, 2 * BATCH, True), p.cross_entropy)
DIGITS_BY_SGD = DIGITS._replace(optimizer=lambda rate: optax.sgd(rate, 0.9), rate=0.03)
FAULTS = [
    Fault("Text: a shard of junk", TEXT, spoil=_junk),
    Fault("Text: the same, with the loss x 0.01", TEXT, spoil=_junk, loss_scale=0.01),
    Fault("Text: a shard of repeated tokens", TEXT, spoil=_repeated),
    Fault("Text: a shard from another tokenizer", TEXT, spoil=retokenized),
    *_rates("Text", TEXT),
    Fault("Text: a detached layer", TEXT, STEPS, 110, detaches=True),
    Fault("Table: one input is -9999", TABLE, 1, 1, _input_of(-9999)),
    Fault("Table: one input is NaN", TABLE, 1, 1, _input_of(jnp.nan)),
    Fault("Table: one target is in cents", TABLE, 1, 1, _target_in_cents),
    Fault("Table: a shard with shuffled targets", TABLE, spoil=shuffled_targets),
    *_rates("Table", TABLE),
    Fault("Digits: a shard with wrong labels", DIGITS, spoil=shifted_labels),
    Fault("Digits: a shard of unscaled pixels", DIGITS, spoil=_unscaled_pixels),
    Fault("Digits: a detached layer", DIGITS, STEPS, 110, detaches=True),
    *_rates("Digits, SGD", DIGITS_BY_SGD),
]
