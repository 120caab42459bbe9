"""Other tools' logs. Each is made here, in the shape that its tool writes."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close
from peers import need
from runs import between, brief, learning, noise

import funclip
from funclip.__main__ import main

STEPS = list(range(10, 3001, 10))
LOSSES = (learning() * between(200, 200, 4)).tolist()
NORMS = noise().tolist()
ROWS = list(zip(STEPS, LOSSES, NORMS, strict=True))


def lines(header, row):
    return "\n".join([*filter(None, [header]), *(row(*x) for x in ROWS)]) + "\n"


def json_lines(row, copies=1):
    return lines("", lambda *x: "\n".join([json.dumps(row(*x))] * copies))


PLAIN = lines("step,loss,grad_norm", "{},{},{}".format)
LOGS = {
    "plain.csv": PLAIN,
    "metrics.csv": lines(
        "epoch,grad_2.0_norm/w,grad_2.0_norm_total,lr-AdamW,step,train_loss_epoch,train_loss_step,"
        "val_loss",
        lambda n, loss, norm: f",,,0.1,{n},,,\n0,1,{norm},,{n},,{loss},\n0,,,,{n},3,,4",
    ),
    "wandb.csv": lines(
        '"Step","a, b - train/loss","a, b - train/loss__MIN","a, b - train/grad_norm"',
        '"{0}","{1}","0","{2}"'.format,
    ),
    "history.csv": lines(
        ",_step,_runtime,train/loss,eval/loss,train/grad_norm", "7,{},1.5,{},,{}".format
    ),
    "run-.-tag-train_loss.csv": lines("Wall time,Step,Value", "1575618724.7,{},{}".format),
    "trainer_log.jsonl": json_lines(
        lambda n, loss, _: {
            "current_steps": n,
            "total_steps": 9,
            "loss": loss,
            "elapsed": "0:32:48",
        }
    ),
    "logging.jsonl": json_lines(
        lambda n, loss, norm: {
            "loss": loss,
            "grad_norm": norm,
            "global_step/max_steps": f"{n}/3000",
        },
        copies=4,
    )
    + '{"train_loss": 3.0, "global_step": 3000, "log_history": []}\nDone.\n{"loss": 2.',
    "scalars.json": json_lines(
        lambda n, loss, norm: {"loss": loss, "loss_cls": 1, "grad_norm": norm, "iter": 1, "step": n}
    ),
}
SAVED_ANOTHER_WAY = {
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": PLAIN.replace(",", " , "),
    "a byte order mark": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "capitals": PLAIN.upper().replace("GRAD_NORM", "Grad Norm"),
    "empty rows": "\n" + PLAIN.replace("\n", "\n,,\n\n"),
    "a title": "The loss of my run,,\n\n" + PLAIN,
    "the header again": PLAIN.replace("\n1000,", "\nstep,loss,grad_norm\n1000,"),
}


def loaded(folder, name, text, **columns):
    (folder / name).write_text(text, "utf-8", newline="")
    return funclip.History.load(folder / name, **columns)


def assert_is_the_run(history, has_norm=True):
    assert history["step"].tolist() == STEPS
    assert_close(history["loss"], LOSSES)
    assert ("grad_norm" in history) == has_norm
    assert not has_norm or np.allclose(history["grad_norm"], NORMS)
    assert brief(history) == [(2000, "loss_rise", 1)]


@pytest.mark.parametrize("name", LOGS)
def test_each_tool_s_log_gives_the_run(tmp_path, name):
    has_norm = name not in ("run-.-tag-train_loss.csv", "trainer_log.jsonl")
    assert_is_the_run(loaded(tmp_path, name, LOGS[name]), has_norm)
    assert_is_the_run(funclip.History.load(tmp_path), has_norm)


@pytest.mark.parametrize("way", SAVED_ANOTHER_WAY)
def test_how_a_table_was_saved_changes_nothing(tmp_path, way):
    assert_is_the_run(loaded(tmp_path, "log.csv", SAVED_ANOTHER_WAY[way]))


@pytest.mark.parametrize("header", ["epoch,loss,val_loss", "epoch,train_loss,eval_loss"])
def test_keras_and_timm_count_epochs(tmp_path, header):
    history = loaded(tmp_path, "log.csv", f"{header}\n0,3,9\n1,2,9\n2,1,9\n")
    assert (history["step"].tolist(), history["loss"].tolist()) == ([0, 1, 2], [3, 2, 1])


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("epoch,loss\n0,4\n0,3\n1,2\n1,1\n", [1, 2, 3, 4]),
        ("epoch,step,loss\n0,1,4\n0,2,3\n1,1,2\n1,2,1\n", [1, 2, 3, 4]),
        ("epoch,step,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n", [0, 1, 2, 3]),
    ],
)
def test_no_line_is_lost_where_steps_are_missing_or_start_again_in_each_epoch(
    tmp_path, text, steps
):
    history = loaded(tmp_path, "log.csv", text)
    assert (history["step"].tolist(), history["loss"].tolist()) == (steps, [4, 3, 2, 1])


def test_a_blank_is_no_nan_and_a_norm_may_be_logged_less_often(tmp_path):
    text = lines("step,loss,grad_norm", lambda n, x, norm: f"{n},{x},{norm if n % 70 == 0 else ''}")
    history = loaded(tmp_path, "log.csv", text + "3010,nan,\n")
    assert [(x.step, x.kind) for x in history.incidents()] == [
        (2000, "loss_rise"),
        (3010, "nonfinite"),
    ]


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(4, 9)), min_size=1, max_size=4))
def test_after_resumes_each_line_is_kept_or_set_aside(tmp_path_factory, stretches):
    steps = [
        2 * (first + n) + i % 2 for i, (first, count) in enumerate(stretches) for n in range(count)
    ]
    kept = []
    for line, step in enumerate(steps):
        kept = [x for x in kept if x[0] < step] + [(step, line)]
    text = "step,loss\n" + "".join(f"{step},{line}\n" for line, step in enumerate(steps))
    history = loaded(tmp_path_factory.mktemp("log"), "log.csv", text)
    assert list(zip(history["step"], history["loss"], strict=True)) == kept
    every = np.concatenate([x["loss"] for x in (history, *history.given_up())])
    assert sorted(every) == list(range(len(steps)))


def test_a_choice_of_columns_is_asked_for_and_taken(tmp_path, capsys):
    text = lines("tokens,train/ce_loss,train/z_loss,gn", "{},{},0.1,{}".format)
    with pytest.raises(ValueError, match=r"\['train/ce_loss', 'train/z_loss'\].*--loss, or loss="):
        loaded(tmp_path, "log.csv", text)
    with pytest.raises(ValueError, match=r"no column of numbers 'ce', only \['tokens'"):
        loaded(tmp_path, "log.csv", text, loss="ce")
    columns = {"loss": "train/ce_loss", "grad_norm": "gn", "step": "tokens"}
    assert_is_the_run(history := loaded(tmp_path, "log.csv", text, **columns))
    history.save(tmp_path / "run.npz")
    assert_is_the_run(funclip.History.load(tmp_path / "run.npz"))
    options = "--loss train/ce_loss --grad-norm gn --step tokens"
    main(["report", str(tmp_path / "log.csv"), *options.split()])
    printed = " ".join(capsys.readouterr().out.split())
    assert "'tokens' for the step, 'train/ce_loss' for the loss, 'gn' for the gradient" in printed


def test_each_run_of_an_export_has_a_report(tmp_path, capsys):
    text = lines(
        "Step,hurt - loss,hurt - loss__MAX,short - loss,short - loss__MAX",
        lambda n, loss, _: f"{n},{loss},9," + ("2,9" if n < 100 else ","),
    )
    with pytest.raises(ValueError, match=r"several runs: \['hurt', 'short'\]"):
        loaded(tmp_path, "log.csv", text)
    assert_is_the_run(loaded(tmp_path, "log.csv", text, loss="hurt - loss"), has_norm=False)
    main(["report", str(tmp_path / "log.csv"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [x["name"] for x in found["runs"]] == ["hurt", "short"]
    assert [(x["name"], x["step"]) for x in found["incidents"]] == [("hurt", 2000)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Epoch 1, step 10, loss 2.31\nEpoch 1, step 20, loss 2.2\n", "not a console's text"),
        ("{'loss': 2.3, 'epoch': 0.1}\n{'loss': 2.2, 'epoch': 0.2}\n", "not a console's text"),
        ("[INFO] step=10 loss=2.3\n", "not a console's text"),
        ("\0\1\2" * 99_999, "not a console's text"),
        ("step,loss\n1,2.5\n2,tensor(2.4)\n", "Row 3 has 'tensor.2.4.' as its 'loss'"),
        ("step,loss\n1,2.5\n,2.4\n", "Row 3 has no whole number"),
        ("step,loss\n1,2,5\n", "Line 2 .* more cells"),
        ("step,loss,loss\n1,2,5\n", "two columns of one name"),
        ("step,loss\n" + "".join(f"{9 - n},1\n" for n in range(9)), "goes back 8 times"),
    ],
    ids=range(9),
)
def test_what_is_no_log_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(tmp_path, "train.log", text)


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard_s_files_and_their_folder_over_a_resume(tmp_path, capsys, new_style):
    board = need("torch.utils.tensorboard")
    lost = [(step, math.nan, 1.0) for step in STEPS[150:170]]
    for n, rows in enumerate([ROWS[:150] + lost, ROWS[150:]]):
        with board.SummaryWriter(tmp_path / "runs" / "a", filename_suffix=f".{n}") as writer:
            writer.add_text("args", "text")
            for step, loss, norm in rows:
                writer.add_scalar("train/loss", loss, step, new_style=new_style)
                writer.add_scalar("train/grad_norm", norm, step, new_style=new_style)
            writer.add_scalar("train/train_loss", 3.0, step)
    with board.SummaryWriter(tmp_path / "runs" / "validation") as writer:
        writer.add_scalar("accuracy", 0.5, 1)
    for n, count in enumerate((9, 10)):  # both within one second
        file = next(tmp_path.glob(f"runs/a/*.{n}"))
        file.rename(file.with_name(f"events.out.tfevents.1700000000.host.7.{count}.{n}"))
    assert_is_the_run(history := funclip.History.load(tmp_path))
    assert [x.kind for x in history.given_up()[0].incidents()] == ["nonfinite"]
    assert len(funclip.History.load(next(tmp_path.glob("runs/a/*.1")))) == 150
    main(["report", str(tmp_path)])
    printed = " ".join(capsys.readouterr().out.split())
    assert "steps 1,510 to 1,700, which had nonfinite" in printed
    assert "damage" not in printed
    (file := next(tmp_path.glob("runs/a/*.1"))).write_bytes(file.read_bytes()[:-3])
    assert "has text or damage" in funclip.History.load(file)._repr_html_()


def test_the_report_says_which_lines_it_passed_over(tmp_path):
    history = loaded(tmp_path, "log.jsonl", '{"loss": 2}\n\n{"loss": nan}\n{"loss": 1}\n')
    assert "passed over, at row 3." in history._repr_html_()


def test_epochs_that_go_back_are_a_resume(tmp_path):
    history = loaded(tmp_path, "log.csv", "epoch,loss\n0,9\n1,8\n2,1\n3,1\n2,7\n3,6\n4,5\n")
    assert history["loss"].tolist() == [9, 8, 7, 6, 5]
    assert history.given_up()[0]["step"].tolist() == [2, 3]


def test_tensorboard_s_export_as_json(tmp_path):
    text = json.dumps([[1575618724.7, step, loss] for step, loss, _ in ROWS])
    assert_is_the_run(loaded(tmp_path, "run-.-tag-loss.json", text), has_norm=False)


def test_a_folder_of_versions_gives_each_one_s_record_or_else_its_log(tmp_path, capsys):
    for name in ("version_0", "version_1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.csv").write_text(PLAIN)
    history = funclip.History(record=tmp_path / "version_1" / "funclip-record")
    history.record({"grad_norm": noise() * between(121, 121, math.nan)})
    assert len(history)
    main(["report", str(tmp_path), "--json"])
    found = [(x["name"], x["step"]) for x in json.loads(capsys.readouterr().out)["incidents"]]
    assert found == [("version_0/metrics.csv", 2000), ("version_1", 121)]


def test_the_report_tells_of_a_gap(tmp_path):
    history = loaded(tmp_path, "log.csv", "it,loss\n1,1\n2,1\n3,1\n34,1\n35,1\n")
    assert "no rows between steps 3 and 34" in history._repr_html_()
