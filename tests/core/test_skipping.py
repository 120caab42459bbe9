"""Robust limits, limits on the loss, and what the metrics say of a step."""

import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import make
from oracles import assert_close, true_norm

import funclip

NAN, INF = math.nan, math.inf


def guarded(optimizer=None, **options):
    return funclip.guard(make("global"), optimizer or optax.sgd(1.0), **options)


def over(tx, norms, losses=None):
    def step(state, inputs):
        updates, state = tx.update(inputs[0], state, jnp.ones(()), value=inputs[1])
        return state, funclip.metrics(state) | {"update": updates}

    inputs = jnp.array([norms, losses or norms], jnp.float32).T
    return jax.tree.map(np.asarray, jax.lax.scan(step, tx.init(jnp.zeros(())), inputs)[1])


def calm(count, center=1.0):
    return np.random.default_rng(0).normal(center, 0.05, count).tolist()


def test_a_burst_of_spikes_hides_the_next_unless_the_limit_is_robust():
    norms = [*calm(100), *[1e4] * 10, *calm(10), 3000, *calm(5)]
    for robust, skips in ((False, [*range(100, 105)]), (True, [*range(100, 110), 120])):
        found = over(guarded(skip_above=funclip.spike_limit(robust=robust)), norms)
        assert np.flatnonzero(found["skipped"]).tolist() == skips


@pytest.mark.parametrize(("size", "window"), [(1, 16), (1e-20, 7), (-1e25, 16)])
def test_the_robust_limit_agrees_with_plain_python(size, window):
    rng = np.random.default_rng(0)
    values = rng.lognormal(0, 0.2, 200) * rng.choice([1, 30, NAN], 200, p=[0.9, 0.05, 0.05])
    values, history, expected = (values * size).astype(np.float32).tolist(), [], []
    for value in values:
        recent, limit = history[-window:], INF
        if 2 * len(recent) >= window:
            center = statistics.median(recent)
            limit = center + 2 * 1.482602 * statistics.median(abs(x - center) for x in recent)
        expected.append(limit)
        history += [value] if math.isfinite(value) else []
    tx = guarded(skip_loss_above=funclip.spike_limit(window, 2, robust=True))
    found = over(tx, [1] * 200, values)
    assert_close(found["loss_threshold"], np.array(expected), 1e-5)
    assert found["skipped"].tolist() == [
        not x <= top for x, top in zip(values, expected, strict=True)
    ]


def test_a_lasting_rise_becomes_normal_and_a_flat_history_is_no_trap():
    tx = guarded(skip_above=funclip.spike_limit(16, robust=True))
    skipped = over(tx, [2.0] * 20 + [2.0156] + [9.0] * 30)["skipped"]
    assert np.flatnonzero(skipped).tolist() == list(range(21, 29))  # half the window


def test_steps_without_a_gradient_do_not_make_the_others_spikes():
    norms = [x for norm in calm(40) for x in (0, 0, norm)] + [50]
    skipped = over(guarded(skip_above=funclip.spike_limit(16, robust=True)), norms)["skipped"]
    assert np.flatnonzero(skipped).tolist() == [120]


def test_the_metrics_give_the_limit_the_reason_and_whether_it_stepped():
    clipper = funclip.clip_by_global_norm(lambda step: jnp.where(step < 2, 1.0, -1.0))
    tx = funclip.guard(clipper, optax.sgd(1.0), skip_above=5.0, skip_loss_above=-1.0)
    found = over(tx, [1, NAN, 9, 1, 1, 9, 1, 1], [-2, -2, -2, 0, -INF, NAN, -2, -2])
    expected = {
        "stepped": [0, 6],
        "skipped_nonfinite": [1],
        "skipped_spike": [2, 5],
        "skipped_loss": [3, 4, 5],
        "skipped_bad_limit": [7],
    }
    assert {name: np.flatnonzero(found[name]).tolist() for name in expected} == expected
    assert np.flatnonzero(found["update"]).tolist() == expected["stepped"]
    assert (found["skip_threshold"][0], found["loss_threshold"][0]) == (5, -1)


def test_the_reasons_need_no_new_state():
    found = over(guarded(skip_above=5.0), [1, INF, 9])
    assert_close(
        [found[k] for k in ("stepped", "skipped_nonfinite", "skipped_spike")], [*np.eye(3)]
    )


def test_the_mean_loss_of_the_accumulated_calls_counts():
    tx = guarded(accumulate=2, skip_loss_above=optax.linear_schedule(3.0, 1.0, 2))
    found = over(tx, [1] * 8, [5, 0, 4, 1, NAN, 0, 1.5, 1.5])
    assert_close(found["judged_loss"][1::2], [2.5, 2.5, NAN, 1.5])
    assert_close(found["loss_threshold"][1::2], [3, 2, 1, 1])
    assert found["stepped"].tolist() == [0, 1, 0, 0, 0, 0, 0, 0]
    assert found["stale"].tolist() == [1, 0] * 4


def test_a_missing_or_odd_loss_is_refused_and_a_streak_names_it():
    tx = guarded(skip_loss_above=1.0)
    with pytest.raises(ValueError, match=r"update\(..., value=loss\)"):
        tx.update(1.0, tx.init(1.0))
    with pytest.raises(ValueError, match="real scalar"):
        tx.update(1.0, tx.init(1.0), value=jnp.ones(2))
    with pytest.raises(ValueError, match="skip_loss_above"):
        guarded(skip_loss_above=NAN)
    with pytest.raises(RuntimeError, match="the last loss 7"):
        funclip.check_skips(tx.update(1.0, tx.init(1.0), value=7)[1], 1)


def test_the_norms_of_updates_and_weights():
    params = {"w": jnp.array([[3.0, 4.0], [6.0, 8.0]]), "b": jnp.zeros(1)}
    clipper = make("global", layer_axes={"w": 0, "b": None}, track_leaves=True)
    tx = funclip.guard(clipper, optax.adam(0.5), track_updates=True)
    update = jax.jit(tx.update)
    updates, state = update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)
    found = funclip.metrics(state)
    expected = true_norm(updates), true_norm(params), true_norm(updates) / true_norm(params)
    assert_close([found[k] for k in ("update_norm", "param_norm", "update_ratio")], expected)
    ratios = {"b": 0, "w[0]": 0.5**0.5 / 5, "w[1]": 0.5**0.5 / 10}
    assert funclip.leaf_norms(state, params, of="update_ratios") == pytest.approx(ratios, 1e-4)
    assert funclip.leaf_norms(state, params, of="params") == {"b": 0, "w[0]": 5, "w[1]": 10}
    _, state = update(jax.tree.map(lambda x: x * NAN, params), state, params)
    assert funclip.metrics(state)["update_norm"] == 0
    with pytest.raises(ValueError, match="track_updates needs params"):
        tx.update(params, state)
    with pytest.raises(ValueError, match="track_updates=True"):
        funclip.leaf_norms(clipper.init(params), params, of="updates")


@pytest.mark.parametrize(
    ("wrap", "stale"),
    [
        (lambda inner: guarded(inner), [0, 1, 0, 0]),
        (lambda inner: guarded(inner, accumulate=2), [1, 1, 1, 0]),
        (lambda inner: optax.apply_if_finite(inner, 5), [0, 1, 0, 0]),
        (lambda inner: optax.MultiSteps(inner, 2), [1, 0, 1, 0]),
    ],
)
def test_figures_of_an_earlier_call_are_marked(wrap, stale):
    found = over(wrap(optax.chain(make("value"), optax.sgd(1.0))), [1, NAN, 1, 1])
    assert found.get("0/stale", found.get("stale")).tolist() == stale


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(("name", "accumulate"), [("global", 1), ("adagc", 2)])
def test_the_derivative_over_a_skipped_step_is_that_of_the_good_steps(
    differentiate, name, accumulate
):
    def final_loss(rate, noises):
        tx = funclip.guard(make(name), optax.adam(rate), accumulate=accumulate)

        def step(carry, noise):
            updates, state = tx.update(3 * carry[0] ** 3 + noise, carry[1])
            return (carry[0] + updates, state), None

        start, noises = jnp.array([1.0, -2.0]), noises.repeat(accumulate)
        return jnp.sum(jax.lax.scan(step, (start, tx.init(start)), noises)[0][0] ** 2)

    slope = jax.jit(differentiate(final_loss))
    good = slope(0.1, jnp.array([0.1, 0.2]))
    assert_close(slope(0.1, jnp.array([NAN, 0.1, INF, 0.2])), good, 1e-5)
    loss = jax.jit(final_loss)
    assert_close(
        good, (loss(0.11, jnp.array([0.1, 0.2])) - loss(0.09, jnp.array([0.1, 0.2]))) / 0.02, 1e-2
    )


def test_an_eager_derivative_over_a_skip_and_a_rule_that_looks_at_its_values():
    def moved(rate):
        tx = guarded(optax.adam(rate))
        first, state = tx.update(jnp.float32(NAN), tx.init(0.0))
        return first + tx.update(jnp.float32(2), state)[0]

    assert_close(jax.grad(moved)(0.1), -1, 1e-4)
    tx = guarded(skip_above=lambda step: 1.0 if step < 10 else 9.0)
    assert funclip.metrics(tx.update(5.0, tx.init(0.0))[1])["skipped"] == 1
