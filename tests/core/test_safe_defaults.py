"""Settings that would give a wrong result give the right one, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import make
from oracles import assert_close

import funclip

W = jnp.ones(2)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(funclip.stabilize(optax.adam(0.1)), 2),
        optax.MultiSteps(optax.chain(funclip.guard(make("global"), optax.adam(0.1))), 2),
        funclip.stabilize(optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation()),
    ],
    ids=["around", "around a chain", "inside"],
)
def test_multi_steps_is_refused_and_its_state_migrates(optimizer):
    state = optimizer.init(W)
    with pytest.raises(ValueError, match="accumulate=k"):
        jax.jit(optimizer.update)(W, state, W)
    new = funclip.stabilize(optax.adam(0.1), accumulate=2)
    assert funclip.migrate_state(state, new.init(W)).inner_state[0].count == 0


def test_multi_steps_beside_a_guard_is_allowed():
    parts = {0: funclip.stabilize(optax.sgd(1.0)), 1: optax.MultiSteps(optax.sgd(1.0), 1)}
    optimizer = optax.partition(parts, [0, 1])
    assert_close(optimizer.update([W, W], optimizer.init([W, W]))[0], [-(0.5**0.5) * W, -W])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_group_set_aside_is_unscaled_and_its_nan_is_skipped(accumulate, dtype):
    clipper = funclip.clip_by_group({"on": make("global"), "off": None}, {"a": "on", "b": "off"})
    scaling = funclip.LossScale(2.0**16)
    optimizer = funclip.guard(clipper, optax.sgd(1.0), loss_scale=scaling, accumulate=accumulate)
    fp8 = {"_overwrite_with_gradient": jnp.float32(448)}

    def step(aside):
        grads = {"a": jnp.array(2.0**14, dtype), "b": jnp.array(aside, dtype), **fp8}
        state = optimizer.init(grads)
        for _ in range(accumulate):
            updates, state = jax.jit(optimizer.update)(grads, state)
        return updates, funclip.metrics(state)

    updates, _ = step(2.0**15)
    assert updates == {"a": -0.25, "b": -0.5, "_overwrite_with_gradient": -448}
    updates, found = step(jnp.nan)
    assert (updates["a"], updates["b"]) == (0, 0)
    assert (found["skipped_nonfinite"], found["loss_scale"]) == (1, 2.0**15)


def test_a_reader_of_the_loss_that_would_see_one_micro_batch_is_refused():
    def update(inner):
        optimizer = funclip.stabilize(inner, accumulate=2, loss_scale=funclip.LossScale())
        return jax.jit(optimizer.update)(W, optimizer.init(W), W, value=1.0)

    with pytest.raises(ValueError, match=r"skip_loss_above=jnp\.inf"):
        update(optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()))
    assert update(optax.adam(0.1))[1].micro_step == 1


@pytest.mark.parametrize(
    "factory",
    [
        funclip.clip_by_global_norm,
        funclip.clip_by_leaf_norm,
        funclip.clip_by_value,
        funclip.adaptive_grad_clip,
    ],
)
def test_a_schedule_that_goes_negative_gives_zeros(factory):
    clipper = factory(lambda step: -1.0 - step)
    updates, state = jax.jit(clipper.update)(W, clipper.init(W), W)
    assert updates.tolist() == [0, 0]
    assert np.isnan(state.clip_threshold)


def skipped_steps(norms):
    optimizer = funclip.stabilize(optax.sgd(0.1), skip_above=funclip.spike_limit())

    def step(state, norm):
        state = optimizer.update(norm, state)[1]
        return state, state.skip_state.skipped

    return np.flatnonzero(jax.lax.scan(step, optimizer.init(0.0), jnp.array(norms))[1]).tolist()


def test_one_spike_does_not_hide_the_next():
    norms = np.random.default_rng(0).uniform(0.9, 1.1, 400)
    norms[[100, 200, 210, 220]] = 1e6, 1e5, 1e3, 10
    assert skipped_steps(norms) == [100, 200, 210, 220]


@pytest.mark.parametrize("factor", [3, 1e4])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_lasting_shift_is_followed(factor, noise):
    norms = np.random.default_rng(0).uniform(1 - noise, 1 + noise, 400)
    norms[200:] *= factor
    skipped = skipped_steps(norms)
    assert skipped[0] == 200
    assert skipped[-1] < 215


def test_a_clipper_ahead_of_stabilize_is_told_of_once(caplog):
    grads = 100 * jax.random.normal(jax.random.key(0), (60, 50))
    for first, warnings in ((optax.identity(), 0), (optax.clip_by_global_norm(0.5), 1)):
        optimizer, history = optax.chain(first, funclip.stabilize(optax.adam(1))), funclip.History()

        def step(state, grad, optimizer=optimizer):
            state = optimizer.update(grad, state)[1]
            return state, funclip.metrics(state)

        history.record(jax.lax.scan(step, optimizer.init(grads[0]), grads)[1])
        history.incidents(warn=True)
        assert ["were all 0.5." in x for x in caplog.messages] == [True] * warnings
