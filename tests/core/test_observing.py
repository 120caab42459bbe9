"""Log lines, the leaf to blame, history and plots."""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import assert_close
from peers import need

import funclip

GRADS = {"blocks": [{"w": jnp.array([3.0, -4.0])}], "head": jnp.array([12.0])}
TRACKED = funclip.clip_by_global_norm(6.5, track_leaves=True)
LINE = "grad_norm rank=0 step={} sharded=0 replicated=13 total=13 limit=6.5 factor=0.5"


def stepped(tx, grads=GRADS):
    return tx.update(grads, tx.init(grads))[1]


def log_steps(tx, count, wrap=jax.jit, **options):
    def step(state):
        _, state = tx.update(GRADS, state)
        funclip.log_grad_norm(state, **options)
        return state

    state, step = tx.init(GRADS), wrap(step)
    for _ in range(count):
        state = step(state)
    jax.effects_barrier()


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_a_line_every_so_many_steps(caplog, wrap):
    log_steps(TRACKED, 5, wrap, every=2)
    assert caplog.messages == [LINE.format(2), LINE.format(4)]


@pytest.mark.parametrize(
    ("tx", "ending"),
    [
        (optax.MultiSteps(TRACKED, 2), ""),
        (funclip.guard(TRACKED, optax.sgd(1.0), accumulate=2), " skipped=0"),
    ],
)
def test_micro_steps_log_no_phantom_line(caplog, tx, ending):
    log_steps(tx, 5, every=1)
    assert caplog.messages == [LINE.format(1) + ending, LINE.format(2) + ending]


def test_labels_stay_text(caplog):
    labels = {"blocks": "a\n%s", "head": "b"}
    log_steps(optax.partition(dict.fromkeys(labels.values(), TRACKED), labels), 1, every=1)
    assert sorted(line.split(" of=")[1] for line in caplog.messages) == [r"'a\n%s'", "'b'"]


@pytest.mark.parametrize(
    ("text", "lines"), [("1", 1), (" TRUE ", 1), ("On", 1), ("0", 0), ("off", 0), ("", 0)]
)
def test_the_switch_takes_the_usual_spellings(monkeypatch, caplog, text, lines):
    monkeypatch.setenv("FUNCLIP_LOG_GRAD_NORM", text)
    funclip.log_grad_norm(stepped(TRACKED))
    funclip.log_grad_norm(stepped(TRACKED), every=0)
    assert len(caplog.messages) == lines


@pytest.mark.parametrize("name", ["FUNCLIP_LOG_GRAD_NORM", "FUNCLIP_LOG_EVERY"])
def test_other_spellings_are_refused_by_name(monkeypatch, name):
    monkeypatch.setenv("FUNCLIP_LOG_GRAD_NORM", "1")
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name}.*'maybe'"):
        funclip.log_grad_norm(stepped(TRACKED))


def test_off_it_adds_nothing_to_the_program():
    assert not jax.make_jaxpr(funclip.log_grad_norm)(stepped(TRACKED)).eqns


def test_the_variable_alone_shows_each_line_once_and_leaves_the_root_logger():
    script = """
import logging, funclip
clipper = funclip.clip_by_global_norm(1.0)
_, state = clipper.update(5.0, clipper.init(0.0))
funclip.log_grad_norm(state)
assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
logging.basicConfig()
funclip.log_grad_norm(state)
"""
    env = {**os.environ, "FUNCLIP_LOG_GRAD_NORM": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, check=True
    )
    assert result.stderr.count(b"total=5 limit=1 factor=0.2") == 2


def test_leaves_are_named_by_path():
    expected = {"blocks/0/w": 5, "head": 12}
    assert jax.jit(funclip.leaf_norms)(stepped(TRACKED), GRADS) == expected
    parts = dict.fromkeys("abc", TRACKED)
    state = stepped(optax.partition(parts, {"blocks": "b", "head": "a"}))
    assert funclip.leaf_norms(state, GRADS) == expected
    masked = stepped(optax.masked(TRACKED, {"blocks": False, "head": True}))
    assert funclip.leaf_norms(masked, GRADS) == {"head": 12}
    chained = funclip.leaf_norms(stepped(optax.chain(TRACKED, TRACKED)), GRADS)
    assert (chained["0/head"], chained["1/head"]) == (12, 6)


def test_leaf_norms_says_what_it_lacks():
    with pytest.raises(ValueError, match="track_leaves"):
        funclip.leaf_norms(stepped(funclip.clip_by_value(1.0)), GRADS)
    with pytest.raises(ValueError, match="params lacks leaves"):
        funclip.leaf_norms(stepped(TRACKED), {"other": 1.0})


@pytest.mark.parametrize(
    ("order", "shares"),
    [(1, ["75.0%", "25.0%"]), (2, ["90.0%", "10.0%"]), ("inf", ["100.0%", "0.0%"])],
)
def test_the_report_gives_shares_of_the_order(order, shares):
    report = funclip.leaf_report(
        {"a": 1e30, "b\n": 3e30, "c": 0, "d": math.inf}, top=2, norm_type=order
    )
    first, _, *rows = report.splitlines()
    assert first == "Non-finite leaves: 'd' (inf)."
    assert [row.split()[::2] for row in rows] == [[shares[0], r"'b\n'"], [shares[1], "'a'"]]


def test_the_error_after_a_streak_names_the_leaf():
    grads = {**GRADS, "head": jnp.array([math.nan])}
    with pytest.raises(RuntimeError, match=r"Non-finite leaves: 'head' \(nan\)\.$"):
        funclip.check_skips(stepped(funclip.guard(TRACKED, optax.sgd(1.0)), grads), 1, GRADS)


def test_history_takes_scanned_and_donated_steps():
    def step(state, size):
        _, state = TRACKED.update(jax.tree.map(lambda g: g * size, GRADS), state)
        return state, (funclip.metrics(state), funclip.leaf_norms(state, GRADS))

    history, donating = funclip.History(), jax.jit(step, donate_argnums=0)
    state, stacked = jax.lax.scan(step, TRACKED.init(GRADS), jnp.array([1.0, 2.0]))
    history.record(*stacked)
    for size in (3.0, 4.0):
        state, _ = donating(state, size)
        history.record({**funclip.metrics(state), "loss": size}, funclip.leaf_norms(state, GRADS))
    frame = need("pandas").DataFrame(history.columns())
    assert_close(frame["grad_norm"].to_numpy(), [13, 26, 39, 52])
    assert_close(frame["loss"].to_numpy(), [math.nan, math.nan, 3, 4])
    assert frame["step"].tolist() == [1, 2, 3, 4]
    assert_close(history.leaf_columns()["head"], [12, 24, 36, 48])


def test_history_neither_reads_each_step_nor_keeps_device_memory():
    history, value, held = funclip.History(), jnp.ones(()), []
    before = {id(x): x for x in jax.live_arrays()}  # kept alive, so that no id is reused
    for count in (100, 2000):
        for _ in range(count):
            history.record({"x": value})
        held.append(sum(id(x) not in before for x in jax.live_arrays()))
    assert held[0] >= 100
    assert held[1] <= 260
    assert history.columns()["x"].sum() == 2100


def test_history_refuses_values_that_do_not_line_up():
    history = funclip.History()
    with pytest.raises(ValueError, match="all scalars or all vectors"):
        history.record({"a": 1.0, "b": jnp.ones(2)})
    assert len(history) == 0


@pytest.fixture
def ax():
    return need("matplotlib.figure").Figure(figsize=(9, 5)).subplots()


def test_one_step_in_100_000_stays_visible(ax):
    norm, skipped = np.ones(100_000), np.zeros(100_000)
    norm[[500, 60_001]], skipped[[500, 70_000]] = (math.nan, 99), 1
    history = funclip.History()
    history.record({"grad_norm": norm, "clip_scale": 1 / norm, "skipped": skipped})
    assert funclip.plot_norms(history, ax) is ax
    assert ax.get_yscale() == "log"
    assert len(curve := ax.lines[0].get_ydata()) < 1000
    assert curve.max() == 99
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["norm", "clipped (1)", "skipped (2)", "non-finite (1)"]


def test_the_heat_map_labels_the_spiking_leaf_of_500_as_text(ax):
    norms = np.ones((500, 3000))
    norms[337, 1234], norms[5, 5], norms[6] = 99, math.nan, 0
    history = funclip.History()
    history.record({"grad_norm": norms[0]}, {rf"$\nope{i}$": row for i, row in enumerate(norms)})
    assert funclip.plot_leaf_norms(history, ax) is ax
    ax.figure.draw_without_rendering()  # as mathtext, the names would raise here
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert r"$\nope337$" in labels
    assert len(labels) < 30
    assert [mesh.get_array().max() for mesh in ax.collections] == [99, 1]


@pytest.mark.parametrize("plot", [funclip.plot_norms, funclip.plot_leaf_norms])
def test_an_empty_history_is_an_error(plot, ax):
    with pytest.raises(ValueError, match="The history has no"):
        plot(funclip.History(), ax)


def test_rows_without_a_norm_are_not_marked_as_bad(ax):
    history = funclip.History()
    history.record({"grad_norm": 1.0})
    history.record({"validation_loss": 2.0}, step=1)
    funclip.plot_norms(history, ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["norm"]
    with pytest.raises(TypeError, match="'phase' is 'train'"):
        history.record({"phase": "train"})
