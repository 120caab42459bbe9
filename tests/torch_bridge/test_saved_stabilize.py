"""States of `stabilize` that releases stored. To write them, run this module with their code."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from oracles import assert_close, assert_same_bits
from peers import need
from tensors import holding

import funclip
from funclip import bridge

SAVED = Path(__file__).parent.parent / "saved"
RELEASES = ["stabilize-b90f68c", "stabilize-62241bc"]
PARAMS, ADAM = {"w": jnp.ones(2)}, optax.adam(0.1)
OPTIONS = {
    "plain": {},
    "moved-in": {},  # its window holds the limit that it inherited
    "options": {"loss_scale": funclip.LossScale(1.0), "track_leaves": True, "track_updates": True},
}
BEFORE, AFTER = [0.2, 0.4, np.nan, 0.3], [30.0, 40.0]


def torch_optimizer(wrap):
    (weight,) = holding([0, 0])
    return weight, wrap(torch.optim.Adam([("w", weight)], 0.1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["pickle", "msgpack"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("release", RELEASES)
def test_an_optax_state_goes_on_at_a_limit_of_1(release, name, kind):
    optimizer = funclip.stabilize(ADAM, **OPTIONS[name])
    old = pickle.loads((SAVED / release / f"{name}.pickle").read_bytes())
    if kind == "msgpack":
        saved = (SAVED / release / f"{name}.msgpack").read_bytes()
        restored = need("flax.serialization").from_bytes(optimizer.init(PARAMS), saved)
        assert_same_bits(restored, old)
        old = restored
    updates, state = jax.jit(optimizer.update)({"w": jnp.array(AFTER)}, old, PARAMS)
    assert_close(updates, ADAM.update({"w": jnp.array([0.6, 0.8])}, old.inner_state)[0])
    found = funclip.metrics(state)
    assert (found["skipped_total"], state.clip_state.step_count) == (1, 5)
    assert_close(found["usual_norm"], np.median([0.2, 0.4, 0.3, 50]))


@pytest.mark.parametrize("release", RELEASES)
def test_a_wrapper_goes_on_at_a_limit_of_1(release):
    weights = []
    for wrap in (lambda bare: bare, bridge.stabilize):
        weight, optimizer = torch_optimizer(wrap)
        optimizer.load_state_dict(torch.load(SAVED / release / "wrapper.pt", weights_only=True))
        weight.grad = torch.tensor(AFTER) / (1 if wrap is bridge.stabilize else 50)
        optimizer.step()
        weights.append(weight)
    assert_close(*weights)
    assert optimizer.metrics()["skipped_total"] == 1
    assert_close(optimizer.metrics()["usual_norm"], np.median([0.2, 0.4, 0.3, 50]))


def test_a_history_opens():
    columns = funclip.History.load(SAVED / "stabilize-62241bc" / "history.npz").columns()
    assert_close(columns["grad_norm"], BEFORE)
    assert columns["skipped"].tolist() == [0, 0, 1, 0]


def write(folder):
    folder.mkdir()
    for name, options in OPTIONS.items():
        optimizer, history = funclip.stabilize(ADAM, **options), funclip.History()
        state = optimizer.init(PARAMS)
        if name == "moved-in":
            state = funclip.migrate_state(ADAM.update(PARAMS, ADAM.init(PARAMS))[1], state)
        for norm in BEFORE:
            _, state = optimizer.update({"w": jnp.array([norm, 0])}, state, PARAMS)
            history.record(funclip.metrics(state))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(state)))
        (folder / f"{name}.msgpack").write_bytes(need("flax.serialization").to_bytes(state))
    if hasattr(history, "save"):
        history.save(folder / "history.npz")
    weight, optimizer = torch_optimizer(bridge.stabilize)
    for norm in BEFORE:
        weight.grad = torch.tensor([norm, 0])
        optimizer.step()
    torch.save(optimizer.state_dict(), folder / "wrapper.pt")


if __name__ == "__main__":
    write(SAVED / sys.argv[1])
