"""Saved states with layers, groups and a limit on the loss. Running this module wrote them."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from oracles import assert_close
from peers import need
from tensors import holding

import funclip
from funclip import bridge

SAVED = Path(__file__).parent.parent / "saved" / "format-3"
CLIPPER = funclip.clip_by_group(
    {"layers": funclip.adagc(warmup_steps=1, max_norm=9.0), "aside": None},
    {"w": "layers", "s": "aside"},
    layer_axes=0,
    track_leaves=True,
)
LIMITS = dict.fromkeys(("skip_above", "skip_loss_above"), funclip.spike_limit(4, robust=True))
GUARD = funclip.guard(CLIPPER, optax.sgd(1.0), track_updates=True, **LIMITS)
PARAMS = {"w": jnp.ones(2), "s": jnp.ones(1)}
BEFORE, AFTER = ([1.0, 2.0], -1.0), ([3.0, 4.0], -2.0)  # a gradient of w, and a loss


def jax_step(state, grad, loss):
    return jax.jit(GUARD.update)({**PARAMS, "w": jnp.array(grad)}, state, PARAMS, value=loss)


def torch_step(saved, grad, loss):
    w, s = holding(grad, [1])
    inner = torch.optim.SGD([("w", w), ("s", s)], 1.0)
    optimizer = bridge.GradientClippingOptimizer(inner, CLIPPER, **LIMITS)
    if saved:
        optimizer.load_state_dict(saved)
    optimizer.step(value=loss)
    return w.grad, optimizer.state_dict()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["pickle", "msgpack"])
def test_a_saved_guard_goes_on(kind):
    saved, like = (SAVED / f"guard.{kind}").read_bytes(), GUARD.init(PARAMS)
    is_pickle = kind == "pickle"
    state = pickle.loads(saved) if is_pickle else need("flax.serialization").from_bytes(like, saved)
    updates, state = jax_step(state, *AFTER)
    assert_close(updates["w"], [-1.04, -2.08])
    assert state.loss_state.loss_rule_state.recent_norms.tolist() == [-1, -2, 0, 0]


def test_a_saved_wrapper_goes_on():
    grad, _ = torch_step(torch.load(SAVED / "wrapper.pt", weights_only=True), *AFTER)
    assert_close(grad, [1.04, 2.08])


if __name__ == "__main__":
    SAVED.mkdir()
    state = jax.device_get(jax_step(GUARD.init(PARAMS), *BEFORE)[1])
    (SAVED / "guard.pickle").write_bytes(pickle.dumps(state))
    (SAVED / "guard.msgpack").write_bytes(need("flax.serialization").to_bytes(state))
    torch.save(torch_step(None, *BEFORE)[1], SAVED / "wrapper.pt")
