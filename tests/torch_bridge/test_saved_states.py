"""States that released versions wrote must load, and go on to give the same results.

The files in tests/saved are never rewritten. To add a kind, list it below and run this module.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from catalog import CLIPPERS, make
from jax.sharding import PartitionSpec
from oracles import assert_close
from tensors import grads_of, holding

import funclip
from funclip import bridge

SAVED = Path(__file__).parent.parent / "saved" / "format-1"
EITHER = {name: make(name, track_leaves=True) for name in CLIPPERS} | {
    "schedule": funclip.clip_by_global_norm(optax.linear_schedule(2.0, 1.0, 10)),
    "zclip-warm": funclip.zclip(warmup_steps=2, max_norm=None),
    "adagc-warm": funclip.adagc(warmup_steps=2),
    "chain": optax.chain(funclip.clip_by_value(1.0)),
}
IN_JAX = EITHER | {
    "sharded": funclip.clip_by_global_norm(1.0, shard_specs=PartitionSpec()),
    "guard": funclip.guard(
        funclip.autoclip(window=4),
        optax.sgd(0.1),
        skip_above=funclip.spike_limit(4),
        loss_scale=funclip.LossScale(2.0),
        accumulate=2,
    ),
}
BEFORE, AFTER = [1.0, 3.0, 2.0], 2.5


def jax_step(name, state, size):
    return jax.jit(IN_JAX[name].update)({"w": jnp.array([size, 1])}, state, {"w": jnp.ones(2)})


def by_path(tree):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def torch_side(name):
    params = holding([0, 0])
    if name == "wrapper":
        inner, skip_above = torch.optim.SGD(params), funclip.spike_limit(4)
        owner = bridge.GradientClippingOptimizer(
            inner, funclip.autoclip(window=4), skip_above=skip_above
        )
    else:
        owner = bridge.Clipper(params, EITHER[name])

    def step(size):
        params[0].grad = torch.tensor([size, 1])
        owner.step() if name == "wrapper" else owner()
        return grads_of(params), owner.metrics()

    return owner, step


@pytest.mark.parametrize("name", IN_JAX)
def test_a_saved_optax_state_goes_on(name):
    saved, like = dict(np.load(SAVED / f"{name}.npz")), IN_JAX[name].init({"w": jnp.ones(2)})
    expected = saved.pop("next updates")
    assert {k: (x.shape, x.dtype) for k, x in saved.items()} == {
        k: (x.shape, x.dtype) for k, x in by_path(like).items()
    }
    state = jax.tree.unflatten(jax.tree.structure(like), [saved[k] for k in by_path(like)])
    assert_close(jax_step(name, state, AFTER)[0], expected)


@pytest.mark.parametrize("name", [*EITHER, "wrapper"])
def test_a_saved_state_dict_goes_on(name):
    saved, (owner, step) = torch.load(SAVED / f"{name}.pt", weights_only=True), torch_side(name)
    owner.load_state_dict(saved["state_dict"])
    grads, metrics = step(AFTER)
    assert_close((grads, {key: metrics[key] for key in saved["next"][1]}), saved["next"])


if __name__ == "__main__":
    SAVED.mkdir(parents=True, exist_ok=True)
    for name, tx in IN_JAX.items():
        if not (path := SAVED / f"{name}.npz").exists():
            state = tx.init({"w": jnp.ones(2)})
            for size in BEFORE:
                _, state = jax_step(name, state, size)
            np.savez_compressed(
                path, **by_path(state), **{"next updates": jax_step(name, state, AFTER)[0]["w"]}
            )
    for name in [*EITHER, "wrapper"]:
        if not (path := SAVED / f"{name}.pt").exists():
            owner, step = torch_side(name)
            for size in BEFORE:
                step(size)
            torch.save({"state_dict": owner.state_dict(), "next": step(AFTER)}, path)
