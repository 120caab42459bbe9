"""The JAX transformation and the torch wrapper, on the same random steps."""

from functools import cache

import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import funclip
from funclip import bridge

SHAPES = [(3, 3), (3,)]
CLIPPERS = {
    "global": funclip.clip_by_global_norm(1.0),
    "leaf": funclip.clip_by_leaf_norm(0.5),
    "value": funclip.clip_by_value(0.5),
    "autoclip": funclip.autoclip(50, window=4),
    "zclip": funclip.zclip(warmup_steps=2),
    "adagc": funclip.adagc(warmup_steps=2),
    "stabilize": None,
}
SIZES = st.sampled_from([1.0, 1.0, 0.01, 30.0, 1e30, 0.0, np.nan, np.inf, None])


@cache
def in_jax(name):
    sgd = optax.sgd(0.1)
    tx = funclip.guard(CLIPPERS[name], sgd) if CLIPPERS[name] else funclip.stabilize(sgd)

    @jax.jit
    def step(grads, state, weights):
        updates, state = tx.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, funclip.metrics(state)

    return tx.init, step


@pytest.mark.parametrize("name", CLIPPERS)
@settings(max_examples=12)
@given(st.lists(st.tuples(SIZES, SIZES), min_size=3, max_size=8), st.integers(0, 99))
def test_weights_and_metrics_agree(cpu_route, name, steps, seed):
    rng, (init, step) = np.random.default_rng(seed), in_jax(name)
    weights = [rng.normal(size=shape).astype("f") for shape in SHAPES]
    params = [torch.nn.Parameter(torch.tensor(x)) for x in weights]
    inner, state = torch.optim.SGD(params, 0.1), init(weights)
    if CLIPPERS[name]:
        optimizer = bridge.GradientClippingOptimizer(inner, CLIPPERS[name], skip_nonfinite=True)
    else:
        optimizer = bridge.stabilize(inner)
    for sizes in steps:
        grads = [
            (n or 0) * rng.normal(size=s).astype("f") for n, s in zip(sizes, SHAPES, strict=True)
        ]
        for p, size, grad in zip(params, sizes, grads, strict=True):
            p.grad = None if size is None else torch.tensor(grad)
        optimizer.step()
        weights, state, expected = step(grads, state, weights)
        for p, weight in zip(params, weights, strict=True):
            np.testing.assert_allclose(p.detach(), weight, 1e-4, 1e-5)
        found = optimizer.metrics()
        for key in expected.keys() - {"loss_scale"}:
            np.testing.assert_allclose(found[key], expected[key], 1e-4, 1e-37, err_msg=key)
