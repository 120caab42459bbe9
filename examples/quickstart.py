"""Train one small language model twice: through optax, and through the torch bridge."""

import argparse
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import optax
import torch
from language_model import batches, initial_params, jax_loss, torch_loss
from tqdm import tqdm

import funclip
from funclip import bridge

LEARNING_RATE = 3e-3
SPIKE = 200  # the step on which the torch run gets a bad gradient, to show the warning
Steps = Iterator[tuple[Any, Mapping[str, Any]]]  # each step's loss and metrics


def train_with_optax() -> Steps:
    optimizer = funclip.stabilize(optax.adam(LEARNING_RATE))

    @jax.jit
    def step(params: Any, state: Any, windows: Any) -> Any:
        loss, grads = jax.value_and_grad(jax_loss)(params, windows)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = initial_params(seed=0)
    state = optimizer.init(params)
    for windows in batches(seed=0):
        params, state, loss = step(params, state, windows)
        yield loss, funclip.metrics(state)


def train_with_torch() -> Steps:
    params = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), initial_params(seed=0))
    leaves = jax.tree.leaves_with_path(params)
    named = [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves]
    optimizer = bridge.stabilize(torch.optim.Adam(named, LEARNING_RATE))
    for step, windows in enumerate(batches(seed=0), 1):
        optimizer.zero_grad()
        loss = torch_loss(params, torch.from_numpy(windows))
        loss.backward()
        if step == SPIKE:
            named[0][1].grad *= 1000
        optimizer.step(value=loss)
        yield loss.detach(), optimizer.metrics()


def report(name: str, training: Steps, steps: int) -> None:
    for step in tqdm(range(1, steps + 1), desc=name, leave=False, mininterval=1):
        loss, metrics = next(training)
        if step == 1 or step % max(1, steps // 4) == 0:
            tqdm.write(
                f"{name}  step {step:4}  loss {loss:.3f}  norm {metrics['grad_norm']:.3f}"
                f"  clip rate {metrics['clip_rate']:.0%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    report("optax", train_with_optax(), steps)
    logging.basicConfig(format="\r%(message)s")  # over the progress bar
    report("torch", train_with_torch(), steps)
