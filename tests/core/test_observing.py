"""Log lines, and the leaf to blame."""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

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
    assert first == "Not finite: 'd'."
    assert [row.split()[::2] for row in rows] == [[shares[0], r"'b\n'"], [shares[1], "'a'"]]


def test_the_error_after_a_streak_names_the_leaf():
    grads = {**GRADS, "head": jnp.array([math.nan])}
    with pytest.raises(RuntimeError, match=r"Not finite: 'head'\.$"):
        funclip.check_skips(stepped(funclip.guard(TRACKED, optax.sgd(1.0)), grads), 1, GRADS)
