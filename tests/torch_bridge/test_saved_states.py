"""States that released versions wrote must load, and go on to give the same results.

The files in tests/saved are never rewritten. To add a kind, list it in saved_states.py
and run this module.
"""

from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from oracles import assert_close
from saved_states import AFTER, BEFORE, EITHER, IN_JAX, fresh, jax_step, warmed
from tensors import grads_of, holding

import funclip
from funclip import bridge

SAVED = Path(__file__).parent.parent / "saved" / "format-1"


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
    saved, like = dict(np.load(SAVED / f"{name}.npz")), fresh(name)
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


def test_format_4_goes_on_under_its_own_norm_type_alone():
    def clipper(order):
        return bridge.Clipper(holding([1, 1]), funclip.autoclip(50, window=4, norm_type=order))

    saved = torch.load(SAVED.with_name("format-4") / "autoclip.pt", weights_only=True)
    with pytest.raises(ValueError, match="norm_type"):
        clipper(2).load_state_dict(saved)
    (resumed := clipper(1)).load_state_dict(saved)  # it had one step, on a gradient of (3, 4)
    resumed()
    assert resumed.metrics()["clip_threshold"] == (7 + 2) / 2


if __name__ == "__main__":
    SAVED.mkdir(parents=True, exist_ok=True)
    for name in IN_JAX:
        if not (path := SAVED / f"{name}.npz").exists():
            state = warmed(name)
            np.savez_compressed(
                path, **by_path(state), **{"next updates": jax_step(name, state, AFTER)[0]["w"]}
            )
    for name in [*EITHER, "wrapper"]:
        if not (path := SAVED / f"{name}.pt").exists():
            owner, step = torch_side(name)
            for size in BEFORE:
                step(size)
            torch.save({"state_dict": owner.state_dict(), "next": step(AFTER)}, path)
