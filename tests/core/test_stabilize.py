import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, rough_gradients, stabilized_sgd

import funclip

START = jnp.array([3.0, -1.0, 2.0, 0.5])


def run(optimizer, grads, params=START, state=None):
    """Each step's limit and weights."""

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), (state.clip_state.clip_threshold, params)

    return jax.lax.scan(step, (params, state or optimizer.init(params)), grads)[1]


@jax.jit
def run_sgd(grads, params, rate):
    return run(funclip.stabilize(optax.sgd(rate, 0.9)), grads, params)


@given(st.integers(0, 2**31), st.sampled_from([1e-4, 1e-2, 3.0]), st.sampled_from([0, 1, 100]))
def test_sgd_follows_the_docstring(seed, rate, size):
    grads = rough_gradients(seed)
    ours = zip(*run_sgd(grads, size * START, rate), strict=True)
    for found, (limit, weights) in zip(
        ours, stabilized_sgd(size * START, grads, rate), strict=True
    ):
        assert_close(found[1], weights, 2e-3, 2e-3)
        if limit is not None:
            assert_close(found[0], limit, 1e-2)  # a little old momentum shows in the trial


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_the_scale_of_the_loss_changes_nothing(scale):
    grads = rough_gradients(0)
    assert_close(run_sgd(scale * grads, START, 0.1 / scale)[1], run_sgd(grads, START, 0.1)[1])


@pytest.mark.parametrize("inner", [optax.adamw, optax.lion, optax.adafactor, optax.contrib.muon])
def test_an_optimizer_that_normalizes_has_no_bound_on_its_step(inner):
    grads, params = rough_gradients(1).reshape(-1, 2, 2), START.reshape(2, 2)
    found = [run(funclip.stabilize(inner(0.1), max_step=x), grads, params) for x in (0.005, None)]
    assert_close(found[0][1], found[1][1], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("inner", "gain"),
    [
        (optax.sgd(10.0, 0.9, nesterov=True), 19),
        (optax.inject_hyperparams(optax.sgd)(10.0), 10),
        (optax.apply_if_finite(optax.chain(optax.zero_nans(), optax.sgd(10.0)), 3), 10),
        (optax.partition({0: optax.sgd(10.0), 1: optax.adam(1e-3, eps=1e-4)}, [0, 1]), 10 * 3 / 5),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_sgd_is_found_inside_any_optimizer(inner, gain, dtype):
    params, grads = (list(jnp.array(x, dtype)) for x in ([6.0, 8.0], [3.0, 4.0]))
    optimizer = funclip.stabilize(inner)
    _, state = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    assert_close(state.clip_state.clip_threshold, 0.005 * 10 / gain, 1e-2)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_loss_scaling_and_accumulation_leave_the_limits_as_they_are(dtype):
    grads, inner = np.tile(np.float32([[1, 2, 3, 4], [5, 1, 0, 2]]), (12, 1)), optax.sgd(0.1, 0.9)
    options = {"loss_scale": funclip.LossScale(1024.0), "accumulate": 2, "track_updates": True}
    found = run(funclip.stabilize(inner, **options), (1024 * grads).repeat(2, 0).astype(dtype))
    assert_close([x[1::2] for x in found], run(funclip.stabilize(inner), grads), 1e-5)


def test_a_gradient_that_overflows_the_trial_is_skipped():
    optimizer = funclip.stabilize(optax.sgd(0.1))
    updates, state = jax.jit(optimizer.update)(jnp.full(4, 1e36), optimizer.init(START), START)
    assert funclip.metrics(state)["skipped_bad_limit"] == 1
    assert not updates.any()


def test_the_trial_logs_nothing():
    seen = []

    def update(grads, params):
        jax.debug.callback(seen.append, grads)
        return grads

    run(funclip.stabilize(optax.chain(optax.stateless(update), optax.sgd(0.1))), jnp.ones((1, 4)))
    jax.effects_barrier()
    assert len(seen) == 1


def test_it_can_be_differentiated():
    def final(rate):
        return run_sgd(jnp.asarray(rough_gradients(0, steps=8)), START, rate)[1][-1].sum()

    assert np.isfinite(jax.grad(final)(0.1))


def test_a_running_job_moves_in():
    inner = optax.adam(0.1)
    _, old = inner.update(START, inner.init(START))
    state = funclip.migrate_state(old, funclip.stabilize(inner).init(START))
    assert_close(state.inner_state, old, 0)


def test_refusals():
    optimizer = funclip.stabilize(optax.sgd(0.1))
    with pytest.raises(ValueError, match="stabilize needs params"):
        optimizer.update(START, optimizer.init(START))
    for bad in (0, -1.0, np.inf, np.nan):
        with pytest.raises(ValueError, match="max_step must be positive and finite"):
            funclip.stabilize(optax.sgd(0.1), max_step=bad)
    with pytest.raises(ValueError, match="optimizer must be an optax transformation"):
        funclip.stabilize(optax.sgd)


@pytest.mark.usefixtures("x64", "strict")
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_other_dtypes_and_leaves_under_the_debug_flags(dtype):
    params = {"w": jnp.array([6.0, 8.0], dtype), "frozen": None, "empty": jnp.zeros(0, dtype)}
    optimizer = funclip.stabilize(optax.sgd(10.0), float64=True, track_leaves=True)
    with jax.debug_nans(True), jax.debug_infs(True):
        _, state = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
        _, state = optimizer.update(params, state, params)
    assert_close(state.clip_state.clip_threshold, 0.005)


def test_its_state_has_a_released_form():
    inner = optax.adam(0.1)
    released = funclip.guard(funclip.autoclip(window=32), inner)
    ours, theirs = (jax.eval_shape(x.init, START) for x in (funclip.stabilize(inner), released))
    assert ours == theirs


def test_frozen_weights_do_not_count():
    inner = optax.partition({0: optax.sgd(10.0), 1: optax.set_to_zero()}, [0, 1])
    params, optimizer = [START, jnp.ones(100_000)], funclip.stabilize(inner)
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert_close(updates[0], -0.005 * START, 1e-5)
