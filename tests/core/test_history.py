"""A History: what it takes, what it gives, and its files."""

import json
import math
import pickle
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close
from peers import need
from runs import NASTY, STEPS, between, brief, learning, noise, recorded

import funclip

SAVED = Path(__file__).parents[1] / "saved"
GRADS = {"blocks": [{"w": jnp.array([3.0, -4.0])}], "head": jnp.array([12.0])}
TRACKED = funclip.clip_by_global_norm(6.5, track_leaves=True)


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
        with pytest.raises(ValueError, match=r"damaged|no header"):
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


def test_save_keeps_a_file_private(tmp_path):
    (path := tmp_path / "run.npz").touch(0o600)
    recorded(noise()).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_history_that_was_pickled_with_its_detector_opens():
    history = pickle.loads((SAVED / "history-62241bc" / "scanned.pickle").read_bytes())
    assert history["run"].tolist() == [0] * 40 + [1] * 40 + [0, 1]
    assert history["step"].tolist() == [*range(1, 41)] * 2 + [41, 41]
    assert_close(history.leaf_columns()["w"][[0, 69, 81]], [1, 400, 0])
    assert [(x.run, x.step, x.layers) for x in history.incidents()] == [(1, 30, ["w"])]


@pytest.mark.parametrize("at_once", [True, False])
def test_micro_steps_have_the_number_of_the_optimizer_s_step(at_once):
    tx, params = funclip.stabilize(optax.adam(0.1), accumulate=4), jnp.ones(1)

    @jax.jit
    def step(state, size):
        state = tx.update(params * size, state, params)[1]
        return state, funclip.metrics(state) | {"loss": size}

    sizes, state, history = np.ones(242, "f"), tx.init(params), funclip.History()
    sizes[[157, 197]] = 4001, np.nan
    for chunk in np.split(sizes, [7] if at_once else 242):
        state, metrics = jax.lax.scan(step, state, chunk)
        history.record(metrics)
        history.incidents()
    assert history["step"].tolist() == [1 + call // 4 for call in range(242)]
    assert brief(history) == [(40, "spike", 1), (50, "nonfinite", 1)]
    assert history.incidents()[0].loss == 1001
    ax = funclip.plot_norms(history, need("matplotlib.figure").Figure().subplots())
    assert "skipped (1)" in [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("through_a_file", [False, True])
def test_after_a_rollback_the_later_rows_are_set_aside(tmp_path, caplog, through_a_file):
    norms = noise() * between(50, 50, 1e3) * between(250, 250, 1e3)
    history = recorded(norms, {"w": norms})
    assert len(history.incidents()) == 2
    if through_a_file:
        history[:].save(tmp_path / "run")
        history = funclip.History.load(tmp_path / "run")
    again = noise(1, 30) * between(20, 20, 1e3, steps=30)
    history.record({"grad_norm": again}, {"w": again}, step=201)
    history.record({"grad_norm": 1.0})
    assert history["step"].tolist() == list(range(1, 232))
    assert_close(history.leaf_columns()["w"], [*norms[:200], *again, 0])
    assert [x.step for x in history.incidents()] == [50, 220]
    assert ["from step 300 to 201" in message for message in caplog.messages] == [True]
    history.save(tmp_path / "again")
    for kept in (history, funclip.History.load(tmp_path / "again")):
        (lost,) = kept.given_up()
        assert_close([lost["grad_norm"], lost.leaf_columns()["w"]], [norms[200:]] * 2)
        assert [x.step for x in lost.incidents()] == [250]
        assert "over steps 201 to 300, which had spike at step 250" in kept._repr_html_()


def test_other_rows_for_earlier_steps_are_no_rollback():
    history = funclip.History()
    history.record({"actor/grad_norm": noise()})
    history.record({"critic/grad_norm": noise()}, step=1)
    history.record({"eval_loss": 1.0}, step=100)
    history.record({"critic/grad_norm": 1.0}, step=STEPS)
    assert len(history) == 2 * STEPS + 2


@given(st.lists(st.tuples(st.integers(1, 30), st.sets(st.sampled_from("abc"))), max_size=12))
def test_the_rows_are_those_of_a_plain_list(calls):
    history, rows = funclip.History(), []
    for n, (step, keys) in enumerate(calls):
        row = {"step": step, "grad_norm": 1.0 + n} | dict.fromkeys(keys, -1.0 - n)
        history.record(row)
        is_rollback = bool(rows) and step < rows[-1]["step"]
        rows = [x for x in rows if x["step"] < step or not is_rollback] + [row]
    assert [{k: x for k, x in row.items() if not math.isnan(x)} for row in history] == rows


def trainer_rows(**at_step_400):
    rows = []
    for step, loss, norm in zip(range(10, 610, 10), learning(), noise(), strict=False):
        row = {"step": step, "epoch": step / 600, "learning_rate": 1e-4, "loss": float(loss)}
        rows.append(row | {"grad_norm": float(norm)} | (at_step_400 if step == 400 else {}))
        rows += [{"step": step, "epoch": step / 600, "eval_loss": 3.0}] * (step % 100 == 0)
    return [*rows, {"step": 600, "epoch": 1.0, "train_runtime": 5.0, "train_loss": 3.0}]


def of_rows(rows):
    history = funclip.History()
    for row in rows:
        history.record(row)
    return history


def test_nulls_text_and_lists_in_a_trainer_s_rows_are_passed_over():
    odd = {"note": "x", "per_class": [0.1, 0.2], "more": {"a": 1}, "kl": None, "grad_norm": "900"}
    history = of_rows(trainer_rows(**odd))
    assert list(history.columns()) == list(of_rows(trainer_rows()).columns())
    assert brief(history) == [(400, "spike", 1)]
    assert brief(of_rows(trainer_rows(grad_norm=None))) == []
    with pytest.raises(TypeError, match="'loss' must be a number, but is 'high'"):
        history.record({"loss": "high"})


@pytest.mark.parametrize("way", ["plain", "nullable", "by step", "in two parts"])
def test_in_a_data_frame_a_nan_is_a_blank_and_inf_is_not(way):
    frame = need("pandas").DataFrame(trainer_rows(grad_norm=900.0))
    frame.loc[frame["step"] == 500, "loss"] = math.inf
    frame.loc[frame["step"] == 200, "grad_norm"] = math.nan
    frame = frame.convert_dtypes() if way == "nullable" else frame
    frame = frame.set_index("step") if way == "by step" else frame
    history = of_rows([frame[:30], frame[30:]] if way == "in two parts" else [frame])
    assert [(x.step, x.kind) for x in history.incidents()] == [(400, "spike"), (500, "nonfinite")]
    assert "a NaN counts as a blank" in history._repr_html_()


def test_a_nan_rate_hides_no_skips():
    is_bad = np.arange(100) >= 22
    nans = np.where(is_bad, np.nan, 1)
    history = recorded(nans, learning_rate=nans, skipped=is_bad, clip_scale=nans)
    assert brief(history) == [(23, "stalled", 78)]
    assert "Skipped: 78" in history._repr_html_()


@pytest.mark.parametrize("name", ["train/loss", "train_loss"])
def test_the_usual_names_are_read_and_the_report_says_so(name):
    history = of_rows(
        {"_step": 10 * n, name: 9.0 if n == 40 else 2 + n % 2 / 99} for n in range(60)
    )
    assert brief(history) == [(400, "loss_rise", 1)]
    assert_close(history["loss"], history[name])
    page = history._repr_html_().replace("&#x27;", "'")
    assert f"'{name}' for the loss. It has no gradient norm" in page


def test_a_row_of_evaluation_does_not_set_the_steps_back():
    history = funclip.History()
    for epoch in (1, 2, 3):
        history.record({"grad_norm": noise(steps=100)})
        history.record({"val_loss": 1.0}, step=epoch)
    assert len(history) == 303
    assert history[np.isfinite(history["grad_norm"])]["step"].tolist() == list(range(1, 301))


def test_the_steps_of_nested_scans():
    values, history = np.arange(160.0).reshape(10, 4, 4), funclip.History()
    with pytest.raises(ValueError, match="nested=True"):
        history.record({"grad_norm": values})
    history.record({"grad_norm": jnp.array(values)}, {"w": values}, nested=True)
    assert_close([history["grad_norm"], history["step"] - 1], [np.arange(160)] * 2)


def test_a_loaded_history_warns_only_of_what_is_new(tmp_path, caplog):
    recorded(noise() * between(50, 50, 1e3)).save(tmp_path / "run")
    history = funclip.History.load(tmp_path / "run")
    history.record({"grad_norm": noise(1) * between(200, 200, 1e3)})
    assert [x.step for x in history.incidents(warn=True)] == [50, 500]
    assert ["at step 500" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("ours", [{}, {"grad_norm_max": 1.5, "recent_skips": 1, "skipped": 1}])
def test_one_overflow_in_a_trainer_s_log_is_no_alarm(ours):
    assert brief(of_rows(trainer_rows(grad_norm=math.inf, **ours))) == []


@pytest.mark.parametrize("lost", [{"grad_norm": math.nan, "loss": 0}, {"recent_skips": 10}])
def test_a_trainer_s_log_shows_a_stall(lost):
    rows = [x | lost if x["step"] >= 400 and "loss" in x else x for x in trainer_rows()]
    assert brief(of_rows(rows)) == [(400, "stalled", 201)]


def test_a_log_without_norms_still_has_its_loss():
    rows = [{k: x for k, x in row.items() if k != "grad_norm"} for row in trainer_rows(loss=90)]
    assert brief(of_rows(rows)) == [(400, "loss_rise", 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trainer_state_loads_from_its_file_or_folder(tmp_path, encoding):
    for name, rows in (("checkpoint-90", []), ("checkpoint-600", trainer_rows(grad_norm=900))):
        (tmp_path / name).mkdir()
        text = json.dumps({"global_step": 600, "log_history": rows}, indent=2)
        (file := tmp_path / name / "trainer_state.json").write_text(text, encoding)
    for path in (file, file.parent, tmp_path):
        assert brief(funclip.History.load(path)) == [(400, "spike", 1)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"log_history": [{"loss": 1', "is damaged"),
        ('{\n"model_type": "gpt2"}', 'no "log_history"'),
        ('[{"step": 1, "loss": 1}, {"step": 2, "loss": "oops"}]', "Row 2 .*'oops'"),
    ],
)
def test_another_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        funclip.History.load(tmp_path / "state.json")
    with pytest.raises(FileNotFoundError, match="no record"):
        funclip.History.load(tmp_path)


def test_columns_rows_and_slices_are_what_a_pandas_user_expects():
    norms = noise() * between(50, 50, 1e3) * between(250, 250, 1e3)
    history = recorded(norms, {"w": norms}, loss=learning())
    frame = need("pandas").DataFrame(history)
    assert frame.equals(need("pandas").DataFrame(history.columns()))
    assert history[-1] == frame.iloc[-1].to_dict()
    assert_close(history["loss"], learning())
    assert ("loss" in history, "los" in history) == (True, False)
    for rows in (slice(248, None), slice(-52, -1), history["step"] > 248):
        assert need("pandas").DataFrame(history[rows]).equals(frame[rows].reset_index(drop=True))
        assert_close(history[rows].leaf_columns()["w"], norms[rows])
        assert history[rows].incidents() == history.incidents()[1:]
    assert len(history[5:5]) == 0
    assert repr(history) == "<History of 300 rows: 'grad_norm', 'loss'>"
    with pytest.raises(KeyError, match=r"'los'.*'loss'"):
        history["los"]
    with pytest.raises(IndexError):
        history[STEPS]
