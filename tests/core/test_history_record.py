"""A JAX run's record: `History(record=folder)`."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from runs import NASTY, between, noise

import funclip

NORMS = noise() * between(50, 50, 1e3) * between(250, 250, np.nan)


def record(history, steps, norms=NORMS, **options):
    for step in steps:
        norm = jnp.array(norms[..., step - 1])
        history.record({"grad_norm": norm}, {NASTY: norm}, step=step, **options)
    return history


def assert_same(history, other):
    np.testing.assert_equal(history.columns(missing=-1), other.columns(missing=-1))
    np.testing.assert_equal(history.leaf_columns(), other.leaf_columns())
    assert list(map(str, history.incidents())) == list(map(str, other.incidents())) != []


@pytest.mark.parametrize("run_axis", [None, 0])
def test_the_folder_has_all_that_the_history_has(tmp_path, run_axis):
    norms = NORMS if run_axis is None else np.stack([NORMS, noise(1)])
    history = record(funclip.History(record=tmp_path), range(1, 101), norms, run_axis=run_axis)
    assert len(history)
    history.record({"val_loss": jnp.ones(norms.shape[:-1])}, step=100, run_axis=run_axis)
    assert len(record(history, range(101, 301), norms, run_axis=run_axis))
    assert_same(funclip.History.load(tmp_path), history)


def test_it_appends_as_it_goes(tmp_path):
    history, files = funclip.History(record=tmp_path), set()
    for chunk in range(4):
        history.record({"grad_norm": jnp.array(NORMS)}, {"w": jnp.array(NORMS)})
        if chunk:  # the latest call is not waited for
            assert len(funclip.History.load(tmp_path)) == chunk * len(NORMS)
            files |= {(x.name, x.stat().st_ino) for x in tmp_path.glob("*.rows")}
    assert len(files) == 2


def test_it_is_whole_when_the_program_ends(tmp_path):
    script = """
import sys, funclip, jax.numpy as jnp
history = funclip.History(record=sys.argv[1])
for _ in range(9):
    history.record({"grad_norm": jnp.ones(())})
1 / 0
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert len(funclip.History.load(tmp_path)) == 9


@pytest.mark.parametrize("how", ["resumed", "rolled back"])
def test_going_back_sets_the_later_steps_aside(tmp_path, how):
    first = record(funclip.History(record=tmp_path), range(1, 281), NORMS * between(220, 220, 1e3))
    history = funclip.History(record=tmp_path) if how == "resumed" else first
    assert len(record(history, range(201, 301))) == 300
    assert_same(loaded := funclip.History.load(tmp_path), record(funclip.History(), range(1, 301)))
    earlier = funclip.History.load(tmp_path / "earlier-1")
    assert (len(earlier), [x.step for x in earlier.incidents()][:2]) == (280, [50, 220])
    assert "over steps 201 to 280, which had " in loaded._repr_html_()


def test_a_resume_carries_on_and_a_new_run_starts_anew(tmp_path):
    for steps in (range(1, 101), range(101, 301)):
        record(funclip.History(record=tmp_path), steps)
    assert not list(tmp_path.glob("earlier-*"))
    record(funclip.History(record=tmp_path), range(1, 4))
    assert [len(funclip.History.load(tmp_path / x)) for x in (".", "earlier-1")] == [3, 300]


def test_a_resume_is_not_joined_to_the_record_of_a_job_that_is_running(tmp_path):
    script = """
import sys, funclip
funclip.History(record=sys.argv[1]).record({"grad_norm": 7.0}, step=50)
"""
    assert len(running := record(funclip.History(record=tmp_path), range(1, 101))) == 100
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert list(funclip.History.load(tmp_path / "job-2")) == [{"step": 50, "grad_norm": 7}]
    assert len(record(running, [101])) == len(funclip.History.load(tmp_path))
