"""Train a small language model on data with a bad shard, in optax and in torch, and report."""

import argparse
import logging
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
from language_model import UNDECODED, batches, initial_params, jax_loss, torch_loss
from tqdm import trange

import funclip
from funclip import bridge

LEARNING_RATE, STEPS, BAD_SHARD = 3e-3, 300, range(200, 210)


def data(name: str) -> Iterator[np.ndarray]:
    good, bad = batches(seed=0), batches(seed=0, text=UNDECODED)
    for step in trange(1, STEPS + 1, desc=name, leave=False, mininterval=1):
        yield next(bad if step in BAD_SHARD else good)


def train_with_optax() -> funclip.History:
    optimizer = funclip.stabilize(optax.adam(LEARNING_RATE), track_leaves=True)

    @jax.jit
    def step(params: Any, state: Any, windows: Any) -> Any:
        loss, grads = jax.value_and_grad(jax_loss)(params, windows)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, history = initial_params(seed=0), funclip.History()
    state = optimizer.init(params)
    for windows in data("optax"):
        params, state, loss = step(params, state, windows)
        history.record(funclip.metrics(state) | {"loss": loss}, funclip.leaf_norms(state, params))
    return history


def train_with_torch(record: Path) -> None:
    params = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), initial_params(seed=0))
    leaves = jax.tree.leaves_with_path(params)
    named = [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves]
    optimizer = bridge.stabilize(torch.optim.Adam(named, LEARNING_RATE), record=record)
    for windows in data("torch"):
        optimizer.zero_grad()
        loss = torch_loss(params, torch.from_numpy(windows))
        loss.backward()
        optimizer.step(value=loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="quickstart-run", help="a folder")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(format="\r%(message)s")  # over the progress bar

    print("In optax, you ask the history:", flush=True)
    history = train_with_optax()
    history.incidents(warn=True)
    history.save(folder / "optax.npz")

    print("\nIn torch, the warning comes by itself:", flush=True)
    train_with_torch(folder / "torch")

    command = "funclip", "report", str(folder / "torch"), "--html", str(folder / "report.html")
    print("\n$", *command, flush=True)
    subprocess.run([sys.executable, "-m", *command], check=True)
    print(f"\nOpen {folder / 'report.html'} for the plots.")
