"""Incidents from recorded metrics, and a History on disk."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peers import need

import funclip

STEPS, NASTY = 300, "a\n%s $x$/é"


def noise(seed=0, steps=STEPS):
    return np.random.default_rng(seed).lognormal(0, 0.3, steps).astype("f")


def recorded(norms, leaves=None, **more):
    history = funclip.History()
    more = {name: np.broadcast_to(x, len(norms)) for name, x in more.items()}
    history.record({"grad_norm": norms, **more}, leaves)
    return history


def brief(history):
    return [(x.step, x.kind, x.length) for x in history.incidents()]


def trained(tx, sizes):
    """Gradients of these sizes for two layers, through `lax.scan`."""
    params = {"large": jnp.ones(1), NASTY: jnp.ones(1)}

    def step(state, size):
        state = tx.update({"large": size[:1], NASTY: size[1:]}, state, params)[1]
        return state, (funclip.metrics(state), funclip.leaf_norms(state, params))

    return jax.lax.scan(step, tx.init(params), sizes)[1]


def test_each_run_has_its_own_incidents_and_layers():
    sizes = np.stack([np.stack([10 * noise(i), 0.02 * noise(i + 9)], 1) for i in range(3)])
    sizes[0, 56, 1] *= 400  # which hardly shows in the total
    sizes[2, 99:102, 0] = np.nan
    tx, history = funclip.stabilize(optax.adam(0.1), track_leaves=True), funclip.History()
    history.record(*jax.vmap(lambda x: trained(tx, x))(sizes), run_axis=0)
    spike, nan = history.incidents()
    assert (spike.run, spike.step, spike.kind, spike.layers) == (0, 57, "spike", [NASTY, "large"])
    assert spike.grad_norm == pytest.approx(np.hypot(*sizes[0, 56]))
    assert spike.usual_norm == pytest.approx(np.median(sizes[0, :56, 0]), 1e-3)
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
        noise() * np.where(np.arange(STEPS) % 70 == 69, 0.5, 1e-4),
        noise() * (np.arange(STEPS) % 30 == 29),
    ],
    ids=["steady", "large at first", "slowly rising", "sparse reward", "mostly zero"],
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
    assert starts == ["nonfinite at step 1", "nonfinite at step 1, for 16 steps", *lasting]
    assert {(x.name, x.levelname) for x in caplog.records} == {("funclip", "WARNING")}


@given(st.sets(st.integers(5, 36), max_size=6), st.sets(st.integers(1, STEPS - 1), max_size=4))
def test_planted_spikes_are_found_however_the_rows_arrive(places, cuts):
    norms, history = noise(), funclip.History()
    norms[[8 * place for place in places]] *= 1000
    for chunk in np.split(norms, sorted(cuts)):
        history.record({"grad_norm": chunk})
        history.incidents()
    assert brief(history) == [(8 * place + 1, "spike", 1) for place in sorted(places)]


def test_several_clippers_are_told_apart_and_stale_rows_are_passed_over():
    norms = np.repeat(np.r_[np.ones(9), 500, 1], 2)
    history, stale = funclip.History(), np.arange(len(norms)) % 2
    keys = {"actor/grad_norm": norms, "actor/stale": stale, "actor/head/grad_norm": norms}
    history.record(keys | {"critic/grad_norm": np.ones(len(norms))})
    assert [(x.prefix, x.step, x.length) for x in history.incidents()] == [("actor/", 19, 1)]


def test_a_trainer_s_rows_are_taken_as_they_are():
    history = funclip.History()
    for step in range(50, 550, 50):
        history.record({"step": step, "grad_norm": 1.0, "grad_norm_max": 90 if step == 400 else 2})
        history.record({"step": step, "eval_loss": 1.0})
    assert brief(history) == [(400, "spike", 1)]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_nested_loops_count_as_steps(axis):
    values, history = np.arange(24.0).reshape(2, 3, 4), funclip.History()
    history.record({"grad_norm": jnp.moveaxis(values, 0, axis)}, run_axis=axis)
    assert history.run(1).columns()["grad_norm"].tolist() == values[1].ravel().tolist()
    assert history.run(1).columns()["step"].tolist() == list(range(1, 13))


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


@pytest.fixture(params=[None, 0], ids=["one run", "two"])
def eventful(request):
    norms = np.stack([noise(0), noise(1)])
    norms[:, 40], norms[:, 80] = 1e3, np.nan
    norms, history = norms[0] if request.param is None else norms, funclip.History()
    history.record({"grad_norm": norms}, {NASTY: norms}, run_axis=request.param)
    history.record({"loss": norms[..., :1]}, step=STEPS, run_axis=request.param)
    return history


def test_a_saved_history_opens_with_numpy_and_loads_whole(eventful, tmp_path):
    eventful.save(path := tmp_path / "run")
    with np.load(path, allow_pickle=False) as saved:
        assert saved["leaf_names"].tolist() == [NASTY]
        np.testing.assert_equal(saved["metric_values"][:, 0], eventful.columns()["grad_norm"])
    for loaded in (funclip.History.load(path), pickle.loads(pickle.dumps(eventful))):
        np.testing.assert_equal(loaded.columns(missing=-1), eventful.columns(missing=-1))
        np.testing.assert_equal(loaded.leaf_columns(), eventful.leaf_columns())
        assert list(map(str, loaded.incidents())) == list(map(str, eventful.incidents())) != []


def test_an_empty_history_can_be_saved(tmp_path):
    funclip.History().save(tmp_path / "run")
    assert funclip.History.load(tmp_path / "run").incidents() == []


def test_a_damaged_file_is_refused(tmp_path):
    recorded(noise()).save(path := tmp_path / "run.npz")
    whole = path.read_bytes()
    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + bytes(64) + whole[middle + 64 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            funclip.History.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    recorded(noise(steps=3)).save(path := tmp_path / "run.npz")
    large, limits = recorded(noise(steps=10**6)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            large.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(funclip.History.load(path)), list(tmp_path.iterdir())) == (3, [path])


@pytest.mark.parametrize("plot", [funclip.plot_norms, funclip.plot_leaf_norms])
def test_the_plots_mark_incidents(eventful, plot):
    ax = plot(eventful, need("matplotlib.figure").Figure().subplots())
    marks = {x.get_gid(): x.get_offsets()[:, 0] for x in ax.collections if x.get_gid()}
    assert {kind: set(steps) for kind, steps in marks.items()} == {"spike": {41}, "nonfinite": {81}}
