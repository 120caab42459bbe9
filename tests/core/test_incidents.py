"""Incidents from recorded metrics."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import NASTY, STEPS, between, brief, learning, noise, recorded

import funclip
from funclip.__main__ import main
from funclip._incidents import saved
from funclip._incidents.detector import Detector
from funclip._incidents.reading import Reading


def trained(tx, sizes):
    """Gradients of these sizes for two layers, through `lax.scan`."""
    params = {"large": jnp.ones(1), NASTY: jnp.ones(1)}

    def step(state, size):
        state = tx.update({"large": size[:1], NASTY: size[1:]}, state, params)[1]
        return state, (funclip.metrics(state), funclip.leaf_norms(state, params))

    return jax.lax.scan(step, tx.init(params), sizes)[1]


def test_each_run_has_its_own_incidents_and_layers():
    sizes = np.stack([np.stack([10 * noise(i), 0.02 * noise(i + 9)], 1) for i in range(3)])
    sizes[0, 56, 1] *= 4e4
    sizes[2, 99:102, 0] = np.nan
    tx, history = funclip.stabilize(optax.adam(0.1), track_leaves=True), funclip.History()
    history.record(*jax.vmap(lambda x: trained(tx, x))(sizes), run_axis=0)
    spike, nan = history.incidents()
    assert (spike.run, spike.step, spike.kind, spike.layers) == (0, 57, "spike", [NASTY, "large"])
    assert spike.grad_norm == pytest.approx(np.hypot(*sizes[0, 56]))
    assert spike.usual_norm == pytest.approx(np.median(sizes[0, :56, 0]), 0.02)
    assert (nan.run, nan.step, nan.kind, nan.length, nan.layers) == (
        2,
        100,
        "nonfinite",
        3,
        ["large"],
    )
    assert repr(NASTY) in str(spike)
    assert "clipped to 1." in str(spike)
    assert "was skipped" in str(nan)
    assert history.run(1).incidents() == []


@pytest.mark.parametrize(
    "norms",
    [
        noise(),
        noise() * (1 + 1e4 * 0.7 ** np.arange(STEPS)),
        noise() * 1.01 ** np.arange(STEPS),
        noise() * (np.arange(STEPS) % 30 == 29),
    ],
    ids=["steady", "large at first", "slowly rising", "mostly zero"],
)
def test_a_healthy_run_has_none(norms):
    assert brief(recorded(norms)) == []


def test_a_loss_scaler_s_overflows_are_ordinary_until_they_never_end():
    sizes = np.ones((STEPS, 2), "f")
    sizes[:6] = sizes[100] = sizes[200:] = np.inf
    tx = funclip.stabilize(optax.adam(0.1), track_leaves=True, loss_scale=funclip.LossScale())
    history = funclip.History()
    history.record(*trained(tx, sizes))
    assert brief(history)[0] == (201, "stalled", 100)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.sgd(0.1, 0.9), [(1, "throttled", STEPS)]),
        (optax.adam(0.1), []),
        (optax.lion(0.1), []),
    ],
)
@pytest.mark.parametrize("join", [optax.chain, funclip.guard])
def test_a_limit_that_always_fires_throttles_only_sgd(join, optimizer, expected):
    tx, history = (
        join(funclip.clip_by_global_norm(0.01, track_leaves=True), optimizer),
        funclip.History(),
    )
    history.record(*trained(tx, np.ones((STEPS, 2), "f")))
    assert brief(history) == expected


def test_no_gradient_is_a_stall():
    assert brief(recorded(noise() * (np.arange(STEPS) < 100))) == [(101, "stalled", 200)]


def test_a_lasting_incident_is_repeated_ever_more_rarely(caplog):
    history = funclip.History()
    for _ in range(20):
        history.record({"grad_norm": np.full(100, np.nan), "skipped": np.ones(100)})
        history.incidents(warn=True)
    starts = [message.split(": ")[1] for message in caplog.messages]
    lasting = [f"stalled at step 1, for {n} steps" for n in (25, 100, 400, 1600)]
    assert starts == ["nonfinite at step 1", *lasting]
    assert {(x.name, x.levelname) for x in caplog.records} == {("funclip", "WARNING")}


@given(st.sets(st.integers(5, 36), max_size=6), st.sets(st.integers(1, STEPS - 1), max_size=4))
def test_spikes_are_found_however_the_rows_arrive(places, cuts):
    norms, history = noise(), funclip.History()
    norms[[8 * place for place in places]] *= 1000
    for chunk in np.split(norms, sorted(cuts)):
        history.record({"grad_norm": chunk})
        history.incidents()
    assert brief(history) == brief(recorded(norms))
    steps = [8 * place + 1 for place in sorted(places)]
    joined = [(step, "spike", steps[-1] - step + 1) for step in steps[2:3]]
    assert brief(history) == [(step, "spike", 1) for step in steps[:2]] + joined


def test_several_clippers_are_told_apart_and_stale_rows_are_passed_over():
    norms = np.repeat(np.r_[np.ones(9), 500, 1], 2)
    history, stale = funclip.History(), np.arange(len(norms)) % 2
    keys = {"actor/grad_norm": norms, "actor/stale": stale, "actor/head/grad_norm": norms}
    history.record(keys | {"critic/grad_norm": np.ones(len(norms))})
    assert [(x.prefix, x.step, x.length) for x in history.incidents()] == [("actor/", 19, 1)]


def test_leaf_report_ranks_by_growth_and_takes_several_runs():
    now, usual = (
        {"large": np.array([9.0, 9.0]), "small": np.array([4.0, 1e-3])},
        {"large": 9, "small": 0.01},
    )
    lines = funclip.leaf_report(now, usual=usual, top=1).splitlines()
    assert [line.split() for line in lines[1::2]] == [
        ["400x", "4", "'small'"],
        ["1x", "9", "'large'"],
    ]


@pytest.mark.parametrize("loss_scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize("norm_scale", [1e-3, 1, 10])
def test_a_shard_of_junk_is_one_rise_of_the_loss_at_any_scale(loss_scale, norm_scale):
    loss, norms = between(200, 214, learning() + 4.8, learning()), noise() * between(200, 214, 3)
    history = recorded(norms * norm_scale * loss_scale, loss=loss * loss_scale, learning_rate=1e-3)
    (incident,) = history.incidents()
    assert (incident.step, incident.kind, incident.recovered) == (200, "loss_rise", True)
    assert 15 <= incident.length <= 40
    assert incident.peak_step == loss.argmax() + 1
    assert incident.loss == pytest.approx(loss.max() * loss_scale)
    assert incident.usual_loss == pytest.approx(2.6 * loss_scale, 0.02)
    assert incident.loss_after == pytest.approx(2.6 * loss_scale, 0.03)
    limit = float(incident.advice.partition("skip_loss_above=")[2].split()[0])
    assert 3 < limit / loss_scale < 5.1


@pytest.mark.parametrize("last", [200, STEPS])
@pytest.mark.parametrize(("value", "kind"), [(500, "loss_rise"), (np.nan, "nonfinite")])
def test_a_loss_that_goes_wild_under_a_calm_norm(value, kind, last):
    (incident,) = recorded(noise(), loss=between(200, last, value, learning())).incidents()
    assert (incident.step, incident.kind, incident.length) == (200, kind, last - 199)
    assert incident.recovered == (last == 200)
    assert f"the loss was {value}" in str(incident)


def test_a_loss_that_creeps_up_is_found_and_its_cause_is_not_guessed():
    loss = learning(steps=900) + 0.003 * (np.arange(900) - 300).clip(0)
    (incident,) = recorded(noise(steps=900), loss=loss).incidents()
    assert (incident.kind, incident.recovered) == ("loss_rise", False)
    assert 300 < incident.step < 500
    assert incident.advice == ""


@pytest.mark.parametrize("key", ["learning_rate", "update_ratio"])
def test_a_jump_in_the_rate_is_not_blamed_on_the_data(key):
    loss, rate = between(201, STEPS, learning() + 2, learning()), between(200, STEPS, 4e-2, 1e-3)
    (incident,) = recorded(noise(), loss=loss, **{key: rate}).incidents()
    assert (incident.kind, "data" in incident.advice) == ("loss_rise", False)
    assert ("lower learning rate" in incident.advice) == (key == "learning_rate")
    assert max(incident.rate_growth, incident.update_growth) == pytest.approx(40)


def test_longer_updates_show_before_anything_else_does():
    ratios = 1e-3 * noise(5) * np.minimum(np.arange(STEPS) / 100, 1)  # with a warm-up
    assert brief(recorded(noise(), loss=learning(), update_ratio=ratios)) == []
    history = recorded(noise(), loss=learning(), update_ratio=ratios * between(200, STEPS, 40))
    assert brief(history) == [(200, "drift", 101)]


@pytest.mark.parametrize("more", [{}, {"loss": learning()}], ids=["norms alone", "with a loss"])
class TestTheNorm:
    def test_a_ramp_is_one_drift(self, more):
        norms = 0.6 * noise() * 1e6 ** ((np.arange(STEPS) - 150).clip(0, 100) / 100)
        (incident,) = recorded(norms, **more).incidents()
        assert (incident.kind, incident.recovered) == ("drift", False)
        assert 150 < incident.step < 180
        assert incident.grad_norm == pytest.approx(norms.max())

    def test_a_collapse_is_one_drift(self, more):
        (incident,) = recorded(noise() * between(200, STEPS, 1e-3), **more).incidents()
        assert (incident.kind, 200 <= incident.step < 220) == ("drift", True)
        assert incident.grad_norm < 1e-3

    def test_a_spike_under_lora_is_small(self, more):
        norms = between(200, 200, 2.06, 0.22 * noise() ** 0.5)
        assert brief(recorded(norms, **more)) == [(200, "spike", 1)]

    @pytest.mark.parametrize("seed", range(5))
    def test_a_rough_stretch_hides_no_spike(self, more, seed):
        norms = between(205, 205, 24, noise(seed) ** 0.5 * between(150, 170, 4))
        assert brief(recorded(norms, **more)) == [(205, "spike", 1)]

    def test_one_divergence_is_one_incident_with_its_peak(self, more):
        norms = noise()
        norms[199:211] = 20, 1, 300, 1e6, 1, 1, 1, 4e4, 1, 90, 1, 5e3
        (incident,) = recorded(norms, **more).incidents()
        assert (incident.step, incident.length, incident.recovered) == (200, 12, True)
        assert (incident.grad_norm, incident.peak_step) == (1e6, 203)


def test_a_run_that_settles_somewhere_else_is_watched_there():
    norms = noise(steps=1500) * between(200, 1500, 50, steps=1500)
    norms[1399] *= 100
    shift, spike = recorded(norms).incidents()
    assert (shift.step, shift.recovered, spike.step, spike.length) == (200, False, 1400, 1)
    assert spike.usual_norm == pytest.approx(50, 0.2)


REWARDED = np.arange(STEPS) % 70 == 69
SPARSE = np.where(REWARDED, 0.5, 1e-4)
FALLING = 0.69 * 0.8 ** np.arange(STEPS)
QUIET = {
    "a loss that turns negative": (1, learning() - 4),
    "a negative loss": (1, learning() - 10),
    "a loss that falls to zero": (0.95 ** np.arange(STEPS), noise(1) * 0.9 ** np.arange(STEPS)),
    "a perfect fit": (between(1, 100, 1, 0), FALLING.round(4)),
    "converged, with a hard batch": (between(200, 200, 0.7, 2 * FALLING + 1e-3), FALLING + 1e-4),
    "a DPO loss that is soon 0": (between(1, 40, 1, 1e-4), (FALLING**4).round(4)),
    "one that is 0 already": (between(1, 40, 1, 1e-4), 0),
}
POLICIES = {
    "sparse rewards": (SPARSE, np.where(REWARDED, 1.8, -0.04)),
    "a KL term": (SPARSE, 1e-7 * np.arange(STEPS) ** 2),
    "no regularizer": (1.0 * REWARDED, 1.8 * REWARDED),
    "a loss that grows as the agent learns": (1, 19 + np.arange(STEPS)),
}


@pytest.mark.parametrize("name", QUIET | POLICIES)
def test_these_stay_quiet(name):
    norms, loss = (QUIET | POLICIES)[name]
    assert brief(recorded(noise() * norms, rl=name in POLICIES, loss=loss)) == []


def eventful(seed):
    """Norms and losses, with faults of every size at random."""
    rng = np.random.default_rng(seed)
    norms, loss = noise(seed).astype(float), learning(seed) + rng.choice([0, -3, -10])
    for start in rng.integers(1, STEPS, 3):
        end = start + rng.choice([0, 3, 120])
        norms *= between(start, end, 10 ** rng.uniform(-4, 4))
        loss += between(start, end, 10 ** rng.uniform(-1, 1), 0)
    return norms, loss


@given(st.integers(0, 10**6), st.floats(-12, 12), st.floats(-12, 12), st.booleans())
def test_units_do_not_matter(seed, loss_power, norm_power, rl):
    norms, loss = eventful(seed)
    scaled = recorded(norms * 10**norm_power, rl=rl, loss=loss * 10**loss_power)
    assert brief(scaled) == brief(recorded(norms, rl=rl, loss=loss))


@given(st.integers(0, 10**6), st.integers(1, STEPS - 1), st.booleans())
def test_a_checkpoint_of_incidents_and_readings_goes_on_as_the_detector_would(seed, stop, rl):
    steps = zip(range(1, STEPS + 1), *(x.tolist() for x in eventful(seed)), strict=True)
    whole, resumed = Detector(rl=rl), Detector(rl=rl)
    for step, norm, loss in steps:
        for detector in (whole, resumed)[: 1 + (step > stop)]:
            detector.read(Reading(step, norm, loss), warn=False)
        if step == stop:
            saved.load_json(resumed, json.loads(json.dumps(saved.to_json(whole))))
    assert list(map(str, resumed.incidents())) == list(map(str, whole.incidents()))


@pytest.mark.parametrize(
    "loss",
    [(learning() - 4.6) / 2, 1e-6 * learning(), between(1, 1, 0, learning())],
    ids=["-cos", "tiny", "zero at first"],
)
def test_no_loss_is_taken_for_a_policy_s(loss):
    rise = between(200, 214, abs(loss[-1]), 0)
    assert brief(recorded(noise(), loss=loss + rise)) == [(200, "loss_rise", 15)]
    assert brief(recorded(1e-3 * noise() * between(90, 90, 1e4))) == [(90, "spike", 1)]


def test_a_policy_can_spike_too():
    norms = noise(steps=900) * np.where(np.arange(900) % 70 == 69, 0.5, 1e-4)
    norms[800] = 100
    assert brief(recorded(norms, rl=True, loss=-0.04)) == [(801, "spike", 1)]


@pytest.mark.parametrize("told", [{"rl": True}, {"reward": noise(1)}], ids=["rl", "a reward"])
def test_a_policy_s_blow_up_is_found_at_its_first_step(told):
    norms = 0.34 * noise()
    norms[[59, 129, 199]] = 1700, 3e6, 5e8
    assert recorded(norms, loss=0, **told).incidents()[0].step == 60


def test_a_policy_s_slow_blow_up_does_not_raise_the_bar():
    norms = noise() * 2.0 ** (np.arange(STEPS) - 200).clip(0, 40)
    assert 200 < recorded(norms, reward=noise(1)).incidents()[0].step < 215


def test_a_reward_in_a_log_sets_rl_and_the_report_says_so(tmp_path, capsys):
    rows = [{"step": n, "loss": 0.014 * 1.01**n, "reward": n % 3} for n in range(1, 200)]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert funclip.History.load(path).incidents() == []
    assert funclip.History.load(path, rl=False).incidents() != []
    main(["report", str(path)])
    printed = " ".join(capsys.readouterr().out.split())
    assert "as reinforcement learning, since it has a 'reward'" in printed
    path.write_text(path.read_text().replace("reward", "score"))
    for option, count in ([], 1), (["--rl"], 0):
        main(["report", str(path), "--json", *option])
        assert len(json.loads(capsys.readouterr().out)["incidents"]) == count


def logged(**columns):
    history = funclip.History()
    history.record({"step": 10 * np.arange(1, STEPS + 1), "epoch": np.ones(STEPS), **columns})
    return history


@pytest.mark.parametrize("norm", [None, 0, 1, 1.414, -1])
@pytest.mark.parametrize("first", [1, 100])
def test_a_loss_of_exactly_zero_is_how_a_trainer_logs_a_nan(norm, first):
    more = {} if norm is None else {"grad_norm": between(first, STEPS, norm, noise())}
    history = logged(loss=between(first, STEPS, 0, learning() - 2.3), **more)
    (incident,) = history.incidents()
    assert (incident.kind, "exactly 0" in incident.account) == ("stalled", True)
    assert 10 * first <= incident.step <= 10 * first + 10
    early = funclip.History()
    early.record({name: x[: first + 5] for name, x in history.columns().items()})
    assert len(early.incidents()) == 1


def test_norms_that_are_often_zero_in_a_log_are_no_stall():
    assert brief(logged(loss=learning(), grad_norm=noise() * (noise(1) > 1))) == []


def test_a_dead_layer_s_incident_lasts_while_it_is_dead():
    leaves = {"a": noise(steps=700), "b": between(100, 550, 0, 1, steps=700)}
    (incident,) = recorded(noise(steps=700), leaves).incidents()
    assert (incident.step, incident.length, incident.recovered) == (100, 451, True)


def test_a_stuck_run_that_keeps_spiking_is_told_its_level_and_to_look_at_the_rate():
    loss = learning(steps=2000) + 0.46
    for start in (400, 800, 1200, 1600):
        loss += between(start, start + 9, 3, 0, steps=2000)
    incidents = recorded(noise(steps=2000), loss=loss).incidents()
    assert [x.loss_after for x in incidents] == pytest.approx([3.06] * 4, 0.03)
    assert "The loss came back to 3." in str(incidents[0])
    assert ["points to the rate" in x.advice for x in incidents] == [False, False, True, True]


def test_the_limit_for_the_loss_skips_the_shard_after_migrate_state():
    losses, params = between(200, 214, 7.4, learning()).astype("f"), jnp.ones(1)

    def run(tx, state, losses):
        def step(state, loss):
            state = tx.update(params, state, params, value=loss)[1]
            return state, funclip.metrics(state)["skipped"]

        return jax.lax.scan(step, state, losses)

    (incident,) = recorded(noise(), loss=losses).incidents()
    limit = float(incident.advice.partition("skip_loss_above=")[2].split()[0])
    old, new = (funclip.stabilize(optax.adam(0.1), skip_loss_above=x) for x in (None, limit))
    before, _ = run(old, old.init(params), losses[:190])
    _, skipped = run(new, funclip.migrate_state(before, new.init(params)), losses[190:])
    assert (191 + np.flatnonzero(skipped)).tolist() == list(range(200, 215))


def test_a_rate_that_is_warming_up_leaves_the_cause_open():
    loss, rate = learning() + between(200, STEPS, 4, 0), 1e-5 * np.arange(1, STEPS + 1)
    (incident,) = recorded(noise(), loss=loss, learning_rate=rate).incidents()
    assert (incident.step, incident.advice) == (200, "")


@pytest.mark.parametrize(
    ("count", "kind"), [(20, "loss_rise"), (70, "loss_rise"), (100, "stalled")]
)
def test_steps_that_are_skipped_for_their_loss_say_so(count, kind):
    tx = funclip.stabilize(optax.adam(0.1), skip_loss_above=5.0)

    def step(state, loss):
        state = tx.update(jnp.ones(1), state, jnp.ones(1), value=loss)[1]
        return state, funclip.metrics(state)

    losses, history = between(200, 199 + count, 9, learning()).astype("f"), funclip.History()
    history.record(jax.lax.scan(step, tx.init(jnp.ones(1)), losses)[1])
    (incident,) = history.incidents()
    assert (incident.step, incident.kind, incident.loss) == (200, kind, 9)
    assert f"{count} steps were skipped for the loss" in str(incident)
    assert incident.length == count


def test_a_rate_that_goes_on_growing_is_told_in_full():
    steps, history = np.arange(1, 401), funclip.History()
    rates = 1e-3 * 1000 ** np.clip((steps - 300) / 50, 0, 1)
    history.record({"grad_norm": 1 + 0 * rates, "loss": 2 + 100 * rates, "learning_rate": rates})
    (incident,) = history.incidents()
    assert "learning rate had grown 1,000x" in incident.account


@pytest.mark.parametrize(("grad", "leaves"), [(1.0, "Largest"), (jnp.nan, "Not finite")])
def test_too_many_skips_for_the_loss_name_that_option_and_the_leaves(grad, leaves):
    tx = funclip.stabilize(optax.adam(0.1), skip_loss_above=5.0, track_leaves=True)
    params = {"w": jnp.ones(1)}
    _, state = tx.update({"w": jnp.full(1, grad)}, tx.init(params), value=9.0)
    words = rf"loss 9\. That is above skip_loss_above.*{leaves}: 'w'"
    with pytest.raises(RuntimeError, match=words):
        funclip.check_skips(state, 1, params)


@pytest.mark.parametrize("first", [1, 100])
def test_a_layer_that_holds_the_whole_norm_is_told_of_once(caplog, first):
    sizes = np.stack([noise(), noise(1) * between(first, STEPS, 2e11)], 1).astype("f")
    history = funclip.History()
    history.record(*trained(funclip.stabilize(optax.adam(0.1), track_leaves=True), sizes))
    (incident,) = (x for x in history.incidents(warn=True) if x.kind != "spike")
    assert (incident.step, incident.kind, incident.layers) == (first, "throttled", [NASTY])
    assert "a group of its own" in incident.advice
    assert sum("throttled" in message for message in caplog.messages) == 1


def test_layers_that_never_get_a_gradient_are_told_of_once(caplog):
    leaves = {
        "a": noise(),
        "b": np.zeros(STEPS),
        "c": np.zeros(STEPS),
        "rare": 1.0 * (noise() > 1.3),
    }
    (incident,) = recorded(noise(), leaves).incidents(warn=True)
    assert (incident.step, incident.kind, incident.layers) == (1, "stalled", ["b", "c"])
    assert (incident.length, incident.recovered) == (STEPS, False)
    assert len(caplog.messages) == 1


def test_a_nan_is_traced_among_layers_that_jax_has_sorted_as_text():
    names = sorted(["wte", "ln_f", *(f"h_{i}" for i in range(14))])
    norms = between(200, 200, np.nan, noise())
    leaves = {name: noise() if name in ("h_13", "ln_f") else norms for name in names}
    (incident,) = recorded(norms, leaves).incidents()
    assert incident.layers[:2] == ["h_12", "h_11"]


def test_a_later_call_reads_only_the_new_rows(monkeypatch):
    history, read, steps = recorded(noise()), Detector.read, []
    history.incidents()
    monkeypatch.setattr(Detector, "read", lambda *x: (steps.append(x[1].step), read(*x)))
    history.record({"grad_norm": 1e3})
    assert (brief(history), steps) == ([(STEPS + 1, "spike", 1)], [STEPS + 1])


@pytest.mark.parametrize("stop", [50, 51, 120])
def test_ctrl_c_leaves_no_duplicates(monkeypatch, caplog, stop):
    history, read = recorded(noise() * between(50, 50, 1e3) * between(150, 150, 1e3)), Detector.read

    def interrupted(self, now, warn):
        read(self, now, warn)
        if now.step == stop:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Detector, "read", interrupted)
        with pytest.raises(KeyboardInterrupt):
            history.incidents(warn=True)
    assert [x.step for x in history.incidents(warn=True)] == [50, 150]
    assert len(caplog.messages) == 2


def test_a_noisy_loss_just_before_a_spike_or_a_shard_is_not_its_start():
    loss = learning() + between(198, 198, 0.6, 0) + between(200, 214, 4, 0)
    assert brief(recorded(noise(), loss=loss)) == [(200, "loss_rise", 15)]
    history = recorded(
        noise() * between(200, 200, 100), loss=learning() + between(199, 199, 0.6, 0)
    )
    assert brief(history) == [(200, "spike", 1)]
