"""The policy of healing, and its driver for a JAX loop."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close

import funclip
from funclip.__main__ import main
from funclip._healing.policy import Healing

START = 150


class Toy:
    """Weights whose one value is their loss."""

    value = 2.0

    def copy(self, spare):
        return self.value

    def put(self, copy):
        self.value = copy


def play(seed, data=lambda step: 0, harm=lambda step, rate: 0, unit=1.0, steps=600):
    toy, trials, skipped = Toy(), [], []
    healing = Healing(toy, warns=False)
    for step, noise in enumerate(np.random.default_rng(seed).normal(0, 0.03, steps), 1):
        loss = unit * ((healing.earlier or toy.value) + data(step) + noise)
        if healing.is_in_trial:
            trials += filter(None, [healing.judge(step, loss)])
            skipped.append(step)
        elif healing.follow(step, loss, may_skip=True):
            skipped.append(step)
        else:
            toy.value += harm(step, healing.rate_factor)
        healing.copy_if_due(step)
    return trials, skipped, toy.value, healing.rate_factor


@given(st.integers(0, 999), st.integers(20, 200), st.integers(6, 200), st.floats(-6, 6))
def test_a_shard_is_skipped_and_its_ends_are_told(seed, first, length, power):
    shard = range(first, first + length)
    (trial,), skipped, _, rate = play(seed, lambda step: 3 * (step in shard), unit=10**power)
    assert (trial.cause, trial.first_step, trial.last_bad_step) == ("data", first, shard[-1])
    assert (skipped[:length], rate, trial.skipped) == (list(shard), 1, len(skipped))
    assert len(skipped) <= length + 10


@given(st.integers(0, 999), st.integers(20, 200), st.sampled_from([0.01, 0.3, 5, np.nan]))
def test_steps_that_do_harm_are_undone(seed, first, size):
    def harm(step, rate):
        return size if step >= first and rate > 0.2 else 0

    trials, _, loss, rate = play(seed, harm=harm)
    assert [x.rate_cut for x in trials if x.cause == "steps"] in ([2, 4], [2, 2, 2], [2, 2, 4])
    assert "data" not in [x.cause for x in trials]
    assert (loss < 2.2, rate < 0.2) == (True, True)


def test_data_that_stays_is_taken_and_then_watched():
    (trial, later), skipped, *_ = play(0, lambda step: 3 * (step >= 100) + 9 * (500 <= step < 520))
    assert (trial.cause, trial.took_data, trial.skipped) == ("data", True, 256)
    assert "the wait cost 256 steps" in str(trial)
    assert (skipped[256], later.first_step, later.last_bad_step) == (500, 500, 519)


def batch(step):
    x = np.random.default_rng(step).normal(size=(64, 9)).astype("f")
    return x[:, :8], x[:, :8].sum(1) / 2 + x[:, 8] / 2


@functools.cache
def program(accumulate=1):
    sgd = optax.inject_hyperparams(optax.sgd)(0.05)
    optimizer = funclip.stabilize(funclip.Healer.wrap(sgd), 100.0, accumulate=accumulate)

    def step(weights, state, x, y, rate):
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights["w"])
        state = optax.tree.set(state, learning_rate=jnp.float32(rate))
        updates, state = optimizer.update(grads, state, weights["w"])
        statistics = 0.9 * weights["mean"] + 0.1 * abs(y).mean()
        return {"w": weights["w"] + updates, "mean": statistics}, state, loss, grads

    return optimizer, jax.jit(step, donate_argnums=(0, 1))


def run(heal=True, shard=(), rate=0.05, steps=260, accumulate=1, state=None, seen=None):
    optimizer, step = program(accumulate)
    weights = {"w": jnp.zeros(8), "mean": jnp.zeros(())}
    state = state or optimizer.init(weights["w"])
    healer, history = funclip.Healer(step, accumulate=accumulate), funclip.History()
    for call in range(steps * accumulate):
        number = call // accumulate + 1
        x, y = batch(call)
        arguments = x, y * (-9 if number in shard else 1), rate if number >= START else 0.05
        weights, state, loss, _ = (healer if heal else step)(weights, state, *arguments)
        history.record(funclip.metrics(state) | {"loss": loss} | healer.metrics())
        if seen is not None:
            seen[number] = jax.tree.map(np.array, weights)
    return weights, state, history


def error(weights):
    return float(jnp.abs(weights["w"] - 0.5).max())


def test_with_nothing_wrong_the_weights_are_the_same_to_the_bit():
    weights, _, history = run()
    assert_close(weights, run(heal=False)[0], 0)
    assert history.incidents() == []


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_shard_is_skipped_and_no_trial_s_weights_are_returned(accumulate):
    weights, _, history = run(shard=range(START, 180), accumulate=accumulate, seen=(seen := {}))
    (incident,) = history.incidents()
    assert (incident.step, incident.cause, error(weights) < 0.1) == (START, "data", True)
    assert "failed on steps 150 to 179 too" in incident.healing
    for step in range(START + 5, 182):
        assert_close(seen[step], seen[START + 4], 0)
    assert history["rate_factor"][-1] == 1


def test_too_high_a_rate_is_lowered_for_good_and_the_report_tells(tmp_path, capsys, caplog):
    weights, state, history = run(rate=3.0)
    assert error(weights) < 0.5 < 10 < error(run(heal=False, rate=3.0)[0])
    assert {x.cause for x in history.incidents()} == {"steps"}
    assert "did the harm. Went back to them, and halved the rate." in caplog.messages[0]
    assert history["step"].tolist() == list(range(1, 261))
    resumed = run(steps=1, state=pickle.loads(pickle.dumps(state)))[2]
    assert resumed["rate_factor"][0] == history["rate_factor"][-1] == 1 / 8
    history.save(tmp_path / "run.npz")
    main(["report", str(tmp_path / "run.npz"), "--html", str(tmp_path / "run.html")])
    healing = " ".join(capsys.readouterr().out.split()).partition("Healing")[2]
    assert ("halved the rate" in healing, "divided the rate by 4" in healing) == (True, True)


def test_it_gives_up_loudly_with_the_good_weights():
    with pytest.raises(RuntimeError, match="gave up") as raised:
        run(rate=np.nan, steps=400)
    assert error(raised.value.weights) < 0.1


@pytest.mark.parametrize(
    "make",
    [lambda: optax.contrib.schedule_free_adamw(0.1), optax.contrib.prodigy, optax.contrib.cocob],
)
def test_an_optimizer_that_keeps_the_weights_is_refused(make):
    with pytest.raises(ValueError, match="keeps a copy of the weights"):
        jax.jit(funclip.Healer.wrap(make()).init)(jnp.ones((3, 3)))


@pytest.mark.parametrize("make", [optax.adamw, optax.adafactor, optax.contrib.muon, optax.lion])
def test_the_usual_optimizers_are_taken_as_they_are(make):
    params = {"w": jnp.ones((3, 3)), "b": jnp.ones(3)}
    ours, theirs = (
        x.update(params, jax.jit(x.init)(params), params)[0]
        for x in (funclip.Healer.wrap(make(0.1)), make(0.1))
    )
    assert_close(ours, theirs, 0)


def test_a_state_that_it_can_t_steer_is_refused():
    weights = jnp.zeros(8)
    with pytest.raises(ValueError, match=r"one Healer\.wrap, and has 0"):
        funclip.Healer(print)(weights, optax.adam(0.1).init(weights))
    with pytest.raises(ValueError, match="the optimizer's accumulate"):
        funclip.Healer(print)(weights, program(2)[0].init(weights))
    with pytest.raises(ValueError, match="and then the loss"):
        funclip.Healer(lambda *x: (*x, None))(weights, program()[0].init(weights))
