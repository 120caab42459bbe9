"""A scanned flax model on a mesh moves from optax to funclip mid-run, and meets bad data.

It needs flax and orbax, which the [jax-stacks] extra installs.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import funclip

LAYERS, WIDTH, VOCABULARY = 4, 32, 64
MOVE, END = 40, 120
MISALIGNED = range(90, 94)  # steps whose targets belong to other tokens


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        hidden = nn.gelu(nn.Dense(2 * WIDTH, name="up")(x))
        return x + nn.Dense(WIDTH, name="down")(hidden), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        blocks = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS
        )
        x, _ = blocks(name="blocks")(nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens), None)
        return nn.Dense(VOCABULARY, name="head")(x)


def loss_at(params: Any, step: int, is_misaligned: bool) -> jax.Array:
    """The next token is three times this one, plus a little noise."""
    first, second = jax.random.split(jax.random.key(step))
    tokens = jax.random.randint(first, (256,), 0, VOCABULARY)
    targets = (3 * tokens + jax.random.randint(second, (256,), 0, 3)) % VOCABULARY
    targets = jnp.where(is_misaligned, jnp.roll(targets, 1), targets)
    logits = Model().apply({"params": params}, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def stepper(optimizer: optax.GradientTransformationExtraArgs) -> Callable[..., Any]:
    def step(params: Any, state: Any, number: int, is_misaligned: bool) -> Any:
        loss, grads = jax.value_and_grad(loss_at)(params, number, is_misaligned)
        updates, state = optimizer.update(grads, state, params, value=loss)
        return optax.apply_updates(params, updates), state, loss

    return jax.jit(step)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")))
    params = jax.jit(Model().init)(jax.random.key(0), jnp.zeros(1, int))["params"]
    params = jax.tree.map(lambda x: jax.device_put(x, P(*[None] * (x.ndim - 1), "model")), params)
    adamw = optax.adamw(optax.cosine_decay_schedule(1e-2, END))

    before = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    state, step = before.init(params), stepper(before)
    for number in range(1, MOVE + 1):
        params, state, loss = jax.block_until_ready(step(params, state, number, False))
    print(f"step {MOVE}: loss {loss:.3f} under optax")
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "run", (params, state))
        checkpointer.wait_until_finished()
        params, old_state = checkpointer.restore(
            Path(folder) / "run", (params, before.init(params))
        )

    after = funclip.stabilize(
        adamw,
        layer_axes={"blocks": 0},
        track_leaves=True,
        skip_loss_above=funclip.spike_limit(32, robust=True),
    )
    state, step = funclip.migrate_state(old_state, after.init(params)), stepper(after)
    history = funclip.History()
    for number in range(MOVE + 1, END + 1):
        result = step(params, state, number, number in MISALIGNED)
        params, state, loss = jax.block_until_ready(result)
        metrics = funclip.metrics(state) | {"loss": loss}
        history.record(metrics, funclip.leaf_norms(state, params), step=number)
    print(*history.incidents(), f"step {END}: loss {loss:.3f} under funclip", sep="\n")
    assert history[history["skipped"] == 1]["step"].tolist() == list(MISALIGNED)
    assert state.inner_state[0].count == END - len(MISALIGNED)


if __name__ == "__main__":
    main()
