"""A scanned flax model on a mesh moves from optax to funclip mid-run, and survives two spikes.

It needs flax and orbax, which the [jax-stacks] extra installs.
"""

import argparse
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
SPIKES = {90: 1e4, 100: 300.0}  # the first would hide the second from a mean and its deviation
FAULTY_LAYER = 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, fault: jax.Array) -> tuple[jax.Array, None]:
        def mlp(x: jax.Array) -> jax.Array:
            return down(nn.gelu(up(x)))

        up, down = nn.Dense(2 * WIDTH, name="up"), nn.Dense(WIDTH, name="down")
        own = mlp(jax.lax.stop_gradient(x))
        # A fault multiplies the gradient of this layer's weights, and changes nothing else.
        return x + mlp(x) + (fault - 1) * (own - jax.lax.stop_gradient(own)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, faults: jax.Array) -> jax.Array:
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True})
        x, _ = blocks(name="blocks")(nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens), faults)
        return nn.Dense(VOCABULARY, name="head")(x)


def loss_at(params: Any, step: int, fault: float) -> jax.Array:
    """The next token is three times this one, plus a little noise."""
    first, second = jax.random.split(jax.random.key(step))
    tokens = jax.random.randint(first, (256,), 0, VOCABULARY)
    targets = (3 * tokens + jax.random.randint(second, (256,), 0, 3)) % VOCABULARY
    logits = Model().apply({"params": params}, tokens, jnp.ones(LAYERS).at[FAULTY_LAYER].set(fault))
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def stepper(optimizer: optax.GradientTransformationExtraArgs) -> Callable[..., Any]:
    def step(params: Any, state: Any, number: int, fault: float) -> Any:
        loss, grads = jax.value_and_grad(loss_at)(params, number, fault)
        updates, state = optimizer.update(grads, state, params, value=loss)
        return optax.apply_updates(params, updates), state, loss

    return jax.jit(step)


def draw(history: funclip.History, path: str) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained")
    funclip.plot_norms(history, left).set_title("Two spikes, caught")
    funclip.plot_leaf_norms(history, right).set_title("and traced to their layer")
    figure.savefig(path, dpi=90)


def main() -> funclip.History:
    jax.config.update("jax_num_cpu_devices", 4)
    jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")))
    params = jax.jit(Model().init)(jax.random.key(0), jnp.zeros(1, int), jnp.ones(LAYERS))["params"]
    params = jax.tree.map(lambda x: jax.device_put(x, P(*[None] * (x.ndim - 1), "model")), params)
    adamw = optax.adamw(optax.cosine_decay_schedule(1e-2, END))

    before = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    state, step = before.init(params), stepper(before)
    for number in range(MOVE):
        params, state, loss = jax.block_until_ready(step(params, state, number, 1.0))
    print(f"step {MOVE}: loss {loss:.3f} under optax")
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "run", (params, state))
        checkpointer.wait_until_finished()
        params, old_state = checkpointer.restore(
            Path(folder) / "run", (params, before.init(params))
        )

    layer_axes = {"blocks": 0, "embed": None, "head": None}
    after = funclip.guard(
        funclip.clip_by_global_norm(1.0, layer_axes=layer_axes, track_leaves=True),
        adamw,
        skip_above=funclip.spike_limit(32, deviations=10, robust=True),
        skip_loss_above=10.0,
    )
    state, step, blamed = funclip.migrate_state(old_state, after.init(params)), stepper(after), {}
    history = funclip.History()
    for number in range(MOVE, END):
        params, state, loss = jax.block_until_ready(
            step(params, state, number, SPIKES.get(number, 1.0))
        )
        found, norms = funclip.metrics(state), funclip.leaf_norms(state, params)
        history.record(found, norms, step=number)
        if found["skipped"]:
            blamed[number] = max(norms, key=lambda name: float(norms[name]))
            print(
                f"step {number}: skipped, {found['grad_norm']:.4g} > {found['skip_threshold']:.3g}"
            )
            print(funclip.leaf_report(norms, top=3))
    print(f"step {END}: loss {loss:.3f} under funclip")
    assert list(blamed) == list(SPIKES), blamed
    assert all(name.endswith(f"[{FAULTY_LAYER}]") for name in blamed.values()), blamed
    assert state.inner_state[0].count == END - len(SPIKES)
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", help="draw the spikes into this file; needs the [plot] extra")
    picture, history = parser.parse_args().picture, main()
    if picture:
        draw(history, picture)
