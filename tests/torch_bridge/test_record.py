"""The record of a torch run: in memory, on disk, and over a resume."""

import copy
import gc
import io
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracles import assert_close
from peers import need
from resuming import DCP_OPTIONS, load_distributed, save_distributed
from tensors import holding, mlp

import funclip
from funclip import bridge
from funclip.__main__ import main
from funclip._incidents.reading import Reading
from funclip._recording import journal

SAVED = Path(__file__).parents[1] / "saved"
SPIKE, RISE = 30, range(60, 70)


def watched(model=None, **options):
    named = zip("ab", holding([0.0], [0.0]), strict=True)
    inner = torch.optim.SGD(named if model is None else model.named_parameters(), 0.5, 0.9)
    return bridge.stabilize(inner, **options)


def train(optimizer, steps):
    """With a spike in the last layer, and later a rise of the loss."""
    for step in steps:
        *others, last = optimizer.param_groups[0]["params"]
        for p in (*others, last):
            p.grad = torch.full_like(p, 1 + step % 3 / 10)
        last.grad *= 1000 if step == SPIKE else 1
        optimizer.step(value=2 + step % 2 / 100 + 5 * (step in RISE))
    return optimizer


def through_a_file(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(history, other):
    np.testing.assert_equal(history.columns(), other.columns())
    np.testing.assert_equal(history.leaf_columns(), other.leaf_columns())
    assert history.incidents() == other.incidents()


def test_the_history_has_what_the_metrics_showed(cpu_route, tmp_path):
    optimizer, by_hand = watched(track_leaves=True, record=tmp_path), funclip.History()
    for step in range(1, 81):
        train(optimizer, [step])
        by_hand.record(optimizer.metrics(), optimizer.leaf_norms())
    history = optimizer.history()
    for name in ("step", "grad_norm", "clip_threshold", "clip_scale", "skipped"):
        assert_close(history[name], by_hand[name])
    assert_close(history.leaf_columns(), by_hand.leaf_columns())
    assert_close(history["loss"][58:60], [2.01, 7])
    assert set(history["learning_rate"]) == {0.5}
    assert history.incidents() == optimizer.incidents()
    assert [x.step for x in history.incidents()] == [SPIKE, RISE[0]]
    history.save(tmp_path / "run.npz")
    for path in (tmp_path, tmp_path / "run.npz"):
        assert_same(funclip.History.load(path), history)
    assert_same(copy.deepcopy(history), history)


@pytest.mark.parametrize("stop", [20, 45, 65])
@pytest.mark.parametrize("how", ["killed later", "rolled back", "no record"])
def test_a_resume_carries_on_from_its_checkpoint(tmp_path, caplog, capsys, stop, how):
    whole = train(watched(), range(1, 101))
    options = {} if how == "no record" else {"record": tmp_path}
    saved = through_a_file(optimizer := train(watched(**options), range(1, stop + 1)))
    given_up = train(optimizer, [SPIKE] * 60).history()
    optimizer = optimizer if how == "rolled back" else watched(**options)
    optimizer.load_state_dict(saved)
    caplog.clear()
    train(optimizer, range(stop + 1, 101))
    assert optimizer.incidents() == whole.incidents()
    assert len(caplog.messages) == (stop < SPIKE) + (stop < RISE[0])
    if how != "no record":
        assert_same(optimizer.history(), whole.history())
        assert_same(funclip.History.load(tmp_path), whole.history())
        assert_same(funclip.History.load(tmp_path / "earlier-1"), given_up)
        main(["report", str(tmp_path)])
        text = " ".join(capsys.readouterr().out.split())
        assert f"went back over steps {stop + 1} to {stop + 60}, which had " in text
        assert "set aside in 'earlier-1'" in text


def test_a_rollback_without_a_record_keeps_what_it_gave_up():
    saved = through_a_file(optimizer := train(watched(), range(1, 21)))
    train(optimizer, range(21, 41)).load_state_dict(saved)
    (lost,) = optimizer.history().given_up()
    assert (lost["step"].tolist(), [x.step for x in lost.incidents()]) == (
        [*range(21, 41)],
        [SPIKE],
    )


def test_a_run_may_go_forward_again_to_steps_that_it_set_aside(tmp_path, capsys):
    early = through_a_file(optimizer := train(watched(record=tmp_path), range(1, 11)))
    late = through_a_file(train(optimizer, range(11, 51)))
    optimizer.load_state_dict(early)
    train(optimizer, [1, 1]).load_state_dict(late)
    train(optimizer, range(51, 81)).incidents()  # which writes the record
    assert_same(funclip.History.load(tmp_path), train(watched(), range(1, 81)).history())
    main(["report", str(tmp_path)])
    assert "before is in earlier-1, earlier-2." in " ".join(capsys.readouterr().out.split())


def test_a_resume_from_the_last_step_sets_nothing_aside(tmp_path):
    saved = through_a_file(train(watched(record=tmp_path), range(1, 41)))
    (optimizer := watched(record=tmp_path)).load_state_dict(saved)
    assert_same(train(optimizer, range(41, 80)).history(), funclip.History.load(tmp_path))
    assert not list(tmp_path.glob("earlier-*"))


def test_two_jobs_in_one_folder_have_a_record_each(tmp_path, capsys):
    script = """
import sys, torch
from funclip import bridge
weight = torch.ones(1, requires_grad=True)
optimizer = bridge.stabilize(torch.optim.SGD([weight]), record=sys.argv[1])
for step in range(70):
    weight.grad = torch.tensor([0.25])
    optimizer.step()
"""
    optimizer = train(watched(record=tmp_path), range(1, 21))
    other = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "job-2" in other.stderr
    assert funclip.History.load(tmp_path / "job-2")["grad_norm"].tolist() == [0.25] * 70
    assert_same(train(optimizer, range(21, 81)).history(), funclip.History.load(tmp_path))
    main(["report", str(tmp_path)])
    assert "job-2" in capsys.readouterr().out


@pytest.mark.parametrize("stored", [None, "record-1"])
def test_without_its_findings_a_record_s_incidents_are_found_again(tmp_path, stored):
    expected = train(watched(record=tmp_path / "new"), range(1, 66)).incidents()
    folder = shutil.copytree(
        SAVED / stored / "record" if stored else tmp_path / "new", tmp_path / "a"
    )
    (folder / "findings.json").unlink()
    found = funclip.History.load(folder).incidents()
    assert [(x.step, x.kind, x.layers) for x in found] == [
        (x.step, x.kind, x.layers) for x in expected
    ]


@pytest.mark.parametrize("stored", ["record-1", "record-2"])
@pytest.mark.parametrize("damage", [b"\0" * 64, b"\xf3" * 64])
def test_damaged_rows_are_refused(tmp_path, stored, damage):
    rows = shutil.copytree(SAVED / stored / "record", tmp_path / "record") / "steps.rows"
    whole = rows.read_bytes()
    rows.write_bytes(whole[:1000] + damage + whole[1064:])
    with pytest.raises(ValueError, match=r"steps\.rows' is damaged"):
        funclip.History.load(rows.parent)


def test_a_thread_may_ask_for_the_history(cpu_route, tmp_path):
    optimizer, seen, is_done = watched(record=tmp_path), [], threading.Event()

    def ask():
        while not is_done.is_set():
            seen.append(optimizer.history()["step"].tolist())

    (thread := threading.Thread(target=ask)).start()
    try:
        train(optimizer, range(1, 101))
    finally:
        is_done.set()
        thread.join()
    assert len(set(map(len, seen))) > 2
    assert all(steps == list(range(1, len(steps) + 1)) for steps in seen)
    assert_same(optimizer.history(), train(watched(), range(1, 101)).history())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", [*DCP_OPTIONS, "plain state_dict"])
def test_incidents_survive_a_distributed_checkpoint(tmp_path, kind):
    optimizer, resumed = train(watched(model := mlp()), range(1, 41)), watched(twin := mlp())
    if kind in DCP_OPTIONS:
        save_distributed(model, optimizer, kind, tmp_path)
        load_distributed(twin, resumed, kind, tmp_path)
    else:
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
        dcp.load(saved := train(resumed, [1]).state_dict(), checkpoint_id=tmp_path)
        resumed.load_state_dict(saved)
    assert resumed.incidents() == optimizer.incidents() != []


def test_loading_a_checkpoint_to_look_at_it_leaves_the_record(tmp_path):
    saved = through_a_file(optimizer := train(watched(record=tmp_path), range(1, 11)))
    train(optimizer, range(11, 41)).history()
    (other := watched(record=tmp_path)).load_state_dict(saved)
    other.state_dict()
    assert (len(other.history()), len(funclip.History.load(tmp_path))) == (10, 40)


def test_a_new_run_sets_the_old_record_aside(tmp_path, caplog):
    first = train(watched(record=tmp_path), range(1, 21))
    train(second := watched(record=tmp_path), range(1, 4))
    assert not caplog.messages
    train(first, range(21, 23)).history()
    assert "since another has the folder" in caplog.text
    del first, second
    gc.collect()
    lengths = [len(funclip.History.load(tmp_path / x)) for x in ("earlier-1", "job-2", ".")]
    assert lengths == [20, 22, 3]


def test_a_checkpoint_of_another_run_is_not_joined_to_this_record(tmp_path):
    saved = through_a_file(train(watched(), [SPIKE] * 10))
    train(watched(record=tmp_path), range(1, 21)).history()
    (optimizer := watched(record=tmp_path)).load_state_dict(saved)
    assert train(optimizer, [11]).history()["step"].tolist() == [11]
    assert len(funclip.History.load(tmp_path / "earlier-1")) == 20


@pytest.mark.parametrize(("ending", "least"), [("os.kill(os.getpid(), 9)", 130), ("1 / 0", 230)])
def test_a_job_that_dies_loses_at_most_its_last_hundred_steps(tmp_path, ending, least):
    script = f"""
import os, sys, torch
from funclip import bridge
weight = torch.ones(1, requires_grad=True)
optimizer = bridge.stabilize(torch.optim.SGD([weight]), record=sys.argv[1])
for step in range(1, 231):
    weight.grad = torch.tensor([1e3 if step == 228 else 1.0])
    optimizer.step()
{ending}
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert result.returncode in (1, -signal.SIGKILL)
    with (tmp_path / "steps.rows").open("ab") as file:
        file.write(b"half a row")
    history = funclip.History.load(tmp_path)
    assert history["step"].tolist() == list(range(1, max(least, len(history)) + 1))
    assert [x.step for x in history.incidents()] == [228]


def test_a_full_disk_warns_once_and_is_made_up_for(tmp_path, caplog):
    resource = pytest.importorskip("resource")
    optimizer, limits = watched(record=tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(optimizer, [1])
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        train(optimizer, [1] * 200)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sum("can't be written" in message for message in caplog.messages) == 1
    assert len(funclip.History.load(tmp_path)) < 30
    assert_same(train(optimizer, [1]).history(), funclip.History.load(tmp_path))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"record": True}, "path of a folder"),
        ({"record": __file__}, "must be a folder"),
        ({"record": "s3://bucket/run"}, "must be a folder"),
        ({"record": "run", "incidents": False}, "needs incidents=True"),
    ],
)
def test_a_record_that_cannot_be_is_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        watched(**options)


@pytest.mark.parametrize("name", ["steps.rows", "layers.rows", "findings.json"])
def test_a_damaged_record_is_named_and_stops_no_resume(tmp_path, name):
    saved = through_a_file(train(watched(record=tmp_path), range(1, 41)))
    (tmp_path / name).write_text('[{"step": "1"}]')
    with pytest.raises(ValueError, match=f"{name}' is damaged"):
        funclip.History.load(tmp_path)
    (optimizer := watched(record=tmp_path)).load_state_dict(saved)
    assert len(train(optimizer, [41]).incidents()) == len(
        funclip.History.load(tmp_path).incidents()
    )


def test_the_layers_may_change():
    optimizer = train(watched(), range(1, 4))
    optimizer.add_param_group({"params": [("c", *holding([2.0]))]})
    leaves = train(optimizer, [4]).history().leaf_columns()
    assert_close(leaves, {"a": [1.1, 1.2, 1, 1.1], "b": [1.1, 1.2, 1, 1.1], "c": [0, 0, 0, 2]})


def test_a_long_run_keeps_all_steps_but_few_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_FIRST_STEPS", 32)
    kept_by, spikes = journal.Journal(tmp_path), range(501, 5000, 1000)
    names = list(map(str, range(500)))
    for step in range(1, 5001):
        norms = np.r_[1e3 if step in spikes else 1, np.full(499, 0.01)]
        now = Reading(step, float(norms[0]), names=names, norms=norms)
        kept_by.add({"grad_norm": now.grad_norm}, now, is_leader=True)
    kept_by.write()
    history = funclip.History.load(tmp_path)
    assert history["step"].tolist() == list(range(1, 5001))
    assert [x.step for x in history.incidents()] == list(spikes)
    tracemalloc.start()
    leaves = history.leaf_columns()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5000 * 500 * 4 / 3
    kept = history["step"][leaves["0"] > 0]
    assert {step + n for step in spikes for n in range(-3, 9)} < set(kept)
    assert (len(kept) < 300, np.diff(kept).max() <= 256) == (True, True)
    for copied in (dict(leaves), leaves | {}, copy.copy(leaves), need("pandas").DataFrame(leaves)):
        assert_close(np.asarray(copied["0"]), leaves["0"], 0)
    assert {len(x) for x in leaves.values()} == {5000}


@pytest.mark.parametrize("stored", ["record-1", "record-2"])
def test_a_stored_record_opens_and_resumes(tmp_path, stored):
    expected, saved = train(watched(), range(1, 66)).history(), SAVED / stored
    for path in (saved / "record", saved / "history.npz"):
        history = funclip.History.load(path)
        assert len(history.columns()) >= 7
        assert_close(history.columns(), {x: expected[x] for x in history.columns()})
        assert_close(history.leaf_columns(), expected.leaf_columns())
        assert [(x.step, x.length) for x in history.incidents()] == [(SPIKE, 1), (RISE[0], 6)]
    optimizer = watched(record=shutil.copytree(saved / "record", tmp_path / "record"))
    optimizer.load_state_dict(torch.load(saved / "wrapper.pt", weights_only=True))
    history = train(optimizer, range(66, 101)).history()
    assert (len(history), [x.step for x in history.incidents()]) == (100, [SPIKE, RISE[0]])


if __name__ == "__main__":  # in a new folder of tests/saved
    stored = train(watched(record="record"), range(1, 66))
    stored._watch._journal._record.folder = Path("record")  # no path of this machine is stored
    torch.save(stored.state_dict(), "wrapper.pt")
    stored.history().save("history.npz")
