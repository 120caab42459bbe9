"""The plots, the view in a notebook, and the command."""

import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from peers import need
from runs import STEPS, between, learning, noise, recorded

import funclip
from funclip.__main__ import main

MARKUP = "<script>alert(1)</script>&\x1b[31m$\\nope$"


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
    assert labels == ["norm", "clipped (1)", "skipped (2)", "non-finite (1)", "spike", "nonfinite"]


def heat_map(history):
    need("matplotlib.pyplot").close(figure := funclip.plot_run(history))
    return figure.axes[-1]


def test_the_heat_map_labels_the_spiking_leaf_of_500_as_text():
    norms = np.ones((500, 3000))
    norms[337, 1234], norms[5, 5], norms[6] = 99, math.nan, 0
    history = funclip.History()
    history.record({"grad_norm": norms[0]}, {rf"$\nope{i}$": row for i, row in enumerate(norms)})
    ax = heat_map(history)
    ax.figure.draw_without_rendering()  # as mathtext, the names would raise here
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert r"$\nope337$" in labels
    assert len(labels) < 40
    assert [mesh.get_array().max() for mesh in ax.collections[:2]] == [99, 1]


@pytest.mark.parametrize("plot", [funclip.plot_norms, funclip.plot_run])
def test_an_empty_history_is_an_error(plot):
    with pytest.raises(ValueError, match="The history has no"):
        plot(funclip.History())


def test_rows_without_a_norm_are_not_marked_as_bad(ax):
    history = funclip.History()
    history.record({"grad_norm": 1.0})
    history.record({"validation_loss": 2.0}, step=1)
    funclip.plot_norms(history, ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["norm"]


@pytest.mark.parametrize("panel", ["norms", "layers"])
def test_the_plots_mark_incidents_above_the_panel(ax, panel):
    norms = noise() * between(41, 41, 1e3) * between(81, 81, np.nan)
    history = recorded(norms, {"w": norms})
    ax = funclip.plot_norms(history, ax) if panel == "norms" else heat_map(history)
    marks = {x.get_gid(): x for x in ax.lines if x.get_gid() in ("spike", "nonfinite")}
    assert {kind: set(x.get_xdata()) for kind, x in marks.items()} == {
        "spike": {41},
        "nonfinite": {81},
    }
    assert all(x.get_window_extent().y0 > ax.bbox.y1 for x in marks.values())
    assert not ax.texts  # captions would overprint


def test_a_trainer_s_log_lines_show_what_happened_between_them(ax):
    history = funclip.History()
    for step in range(10, 310, 10):
        peak, skips = (10187, 3) if step == 200 else (15, 0)
        history.record(
            {"step": step, "grad_norm": 14, "grad_norm_max": peak, "recent_skips": skips}
        )
    funclip.plot_norms(history, ax)
    assert ax.lines[0].get_ydata().max() == 10187
    assert "skipped (3)" in [text.get_text() for text in ax.get_legend().get_texts()]


def hurt():
    norms = noise() * between(200, 200, 1e3)
    leaves = {f"h_{i}": noise(i) for i in (1, 10, 2)} | {f"z{MARKUP}": norms}
    limit = {"clip_threshold": 2.0, "clip_scale": np.minimum(1, 2 / norms)}
    return recorded(norms, leaves, loss=learning(), **limit)


def test_a_run_is_drawn_with_its_loss_and_its_layers_in_order():
    figure = funclip.plot_run(hurt())
    need("matplotlib.pyplot").close(figure)
    loss, norm, layers = figure.axes
    np.testing.assert_allclose(loss.lines[0].get_ydata(), learning())
    assert set(norm.lines[1].get_ydata()) == {2}
    assert [x.get_text() for x in layers.get_yticklabels()][:3] == ["h_1", "h_2", "h_10"]


def test_two_runs_are_drawn_together(ax):
    figure = funclip.plot_run({"_before": hurt(), "$\\nope$": recorded(noise(1), loss=learning(1))})
    need("matplotlib.pyplot").close(figure)
    figure.draw_without_rendering()
    assert [x.get_text() for x in figure.legends[0].get_texts()][:2] == [
        "_before",
        "$\\nope$",
    ]
    for seed in (0, 1):
        funclip.plot_norms(recorded(noise(seed)), ax)
    assert len({line.get_color() for line in ax.lines}) == 2


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [x for name, x in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_notebook_the_terminal_and_the_page_say_the_same(tmp_path, capsys):
    (history := hurt()).save(tmp_path / "run.npz")
    main(["report", str(tmp_path / "run.npz"), "--html", str(tmp_path / "run.html")])
    printed = capsys.readouterr().out
    pages = [Page(history._repr_html_()), Page((tmp_path / "run.html").read_text("utf-8"))]
    line = str(history.incidents()[0]).removeprefix("funclip: ")
    for text in (printed, *(page.text for page in pages)):
        assert line in " ".join(text.split())
        assert re.search(r"(?s)Layers.*h_1.*h_2.*h_10.*<script>", text)
        assert "\x1b" not in text
    for page in pages:
        assert "script" not in page.tags
        assert [link[:15] for link in page.links] == ["data:image/png;"]


def test_the_report_counts_what_other_limits_would_have_clipped(tmp_path, capsys):
    (history := hurt()).save(tmp_path / "run.npz")
    main(["report", str(tmp_path / "run.npz")])
    rows = re.findall(r"(?m)^  ([\d.]+)( \(in use\))? +(\d+) +([\d.]+)%", capsys.readouterr().out)
    assert [limit for limit, in_use, *_ in rows if in_use] == ["2"]
    assert len(rows) > 4
    for limit, _, count, share in rows:
        assert int(count) == np.sum(history["grad_norm"] > float(limit))
        assert float(share) == pytest.approx(100 * int(count) / STEPS, abs=0.05)


@pytest.mark.parametrize(
    "rows",
    [
        [{"loss": 1.0}],
        [{"grad_norm": math.nan, "loss": math.nan}] * 9,
        [{"grad_norm": 0, "loss": 0}] * 9,
        [{"grad_norm": 10.0**n, "loss": (-9.0) ** n} for n in range(-20, 20)],
    ],
    ids=["one loss", "all NaN", "all zero", "wild"],
)
def test_an_odd_run_has_a_report_too(tmp_path, capsys, rows):
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    main(["report", str(tmp_path), str(tmp_path / "."), "--html", str(tmp_path / "run.html")])
    assert f"Steps 1 to {len(rows)} " in capsys.readouterr().out
    assert "img" in Page((tmp_path / "run.html").read_text("utf-8")).tags


def test_the_installed_command_names_the_cause_of_a_failure(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{"log_history": [{"eval_loss": 1}]}')
    command = [Path(sys.executable).with_name("funclip"), "report", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith("with --loss or --grad-norm.")


def test_long_names_keep_their_layer_numbers_in_a_plot():
    path = "base_model.model.transformer.h.{}.attn.c_attn.lora_{}.default.weight"
    history = funclip.History()
    history.record({"grad_norm": 1.0}, {path.format(n, x): 1.0 for n in range(2) for x in "AB"})
    labels = [x.get_text() for x in heat_map(history).get_yticklabels()]
    assert labels == ["0.lora_A", "0.lora_B", "1.lora_A", "1.lora_B"]


def test_stacked_layers_are_in_order_of_depth():
    names = [f"{x}[{i}]" for x in ("decoder/b", "decoder/w") for i in range(11)]
    history = funclip.History()
    history.record({"grad_norm": 1.0}, dict.fromkeys(names, 1.0) | {"head": 1.0})
    by_depth = [*(f"decoder/{x}[{i}]" for i in range(11) for x in "bw"), "head"]
    assert re.findall(r"<tr><td>([a-z].*?)</td>", history._repr_html_()) == by_depth
    ax = heat_map(history)
    assert [x.get_text() for x in ax.get_yticklabels()] == [by_depth[i] for i in ax.get_yticks()]


def test_the_rate_the_update_ratio_and_one_s_own_columns_are_drawn_with_plain_ticks():
    more = {"learning_rate": 3e-5 * noise(), "update_ratio": noise(1), "$kl": 1e7 * noise(2)}
    history = recorded(np.linspace(4, 7, STEPS), **more)
    need("matplotlib.pyplot").close(figure := funclip.plot_run(history, columns=["$kl"]))
    figure.draw_without_rendering()
    names = ["gradient norm", "learning rate", "update ratio", "$kl"]
    assert [ax.get_ylabel() for ax in figure.axes] == names
    for ax, values in zip(figure.axes[1:], more.values(), strict=True):
        np.testing.assert_allclose(ax.lines[0].get_ydata(), values, 1e-6)
    for ax in figure.axes:
        ticks = [float(x.get_text()) for x in ax.get_yticklabels(which="both") if x.get_text()]
        assert len([x for x in ticks if ax.get_ylim()[0] <= x <= ax.get_ylim()[1]]) > 1
    with pytest.raises(ValueError, match="no column 'kl'"):
        funclip.plot_run(history, columns=["kl"])
    need("matplotlib.pyplot").close("all")


def test_json_is_strict_and_has_the_incidents(tmp_path, capsys):
    recorded(noise() * between(41, 41, 1e3) * between(181, 181, np.nan)).save(
        path := tmp_path / "a"
    )
    main(["report", str(path), "--json"])
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [(x["name"], x["step"], x["kind"]) for x in found["incidents"]] == [
        (str(path), 41, "spike"),
        (str(path), 181, "nonfinite"),
    ]
    assert math.isnan(float(found["incidents"][1]["grad_norm"]))
    assert (found["suspects"], "It has no loss" in found["runs"][0]["account"]) == ([], True)


def test_a_stall_that_is_over_is_told_as_over():
    history = funclip.History()
    history.record({"grad_norm": np.repeat([1, np.nan], [50, 30]), "skipped": np.arange(80) >= 50})
    assert str(*history.incidents()).endswith("each step was skipped or lost.")
    history.record({"grad_norm": np.ones(50), "skipped": np.zeros(50)})
    assert "from step 51 to 80 training stood still" in str(*history.incidents())
    assert str(*history.incidents()).endswith("It passed.")


def test_the_command_shows_the_rate_and_says_if_the_run_never_came_back(tmp_path, capsys):
    for steps, is_over in [(110, False), (200, True)]:
        losses, history = np.repeat([2.0, 9.0, 2.0], [100, 10, 90])[:steps], funclip.History()
        history.record({"loss": losses, "grad_norm": 0 * losses + 1, "learning_rate": losses / 9})
        history.save(tmp_path / "run")
        main(["report", str(tmp_path / "run")])
        text = " ".join(capsys.readouterr().out.split())
        assert ("not over by the last step" not in text) == is_over
        assert re.search(r"learning_rate \S+ peaks of 0.222 to 1 ", text)


def test_the_command_may_be_piped_into_one_that_stops_reading(tmp_path):
    (history := funclip.History()).record({"grad_norm": np.ones(9)})
    history.save(tmp_path / "run")
    command = sys.executable, "-m", "funclip", "report", tmp_path / "run"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
