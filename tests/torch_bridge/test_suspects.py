"""Which examples a step's gradient came from, in a plain loop."""

import copy
import math
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close
from peers import need
from suspects import (
    Regressor,
    bias_norms,
    language_model,
    rows,
    table,
    texts,
    token_losses,
    trained,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import funclip
from funclip import bridge
from funclip.__main__ import main
from funclip._incidents.suspects import Lineup, Suspect
from funclip.bridge._suspects.batches import Batch, on_host


def tracking(model, rate=0.0, **options):
    trained = [p for p in model.parameters() if p.requires_grad]
    inner = torch.optim.AdamW(trained, rate or 1e-30, fused=True)
    return bridge.stabilize(inner, model=model, **{"track_examples": True} | options)


def train(model, optimizer, steps, bad=None, micro_batches=2, scaler=None, way=None):
    """`bad` has the bad rows by (step, micro-batch)."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        optimizer.zero_grad()
        total = 0
        for n in range(micro_batches):
            x, labels = table(8, (bad or {}).get((step, n), ()), seed=10 * step + n)
            with torch.autocast("cpu", enabled=way == "autocast"):
                loss = model(x.requires_grad_(), labels)["loss"] / micro_batches
            scaler.scale(loss).backward()
            total += loss.detach()
        if way in ("unscale", "clip early"):
            scaler.unscale_(optimizer)
        if way == "clip early":
            optimizer.clip_grad_norm_(value=total)
        scaler.step(optimizer, value=total)
        scaler.update()
    return optimizer


def places(suspects):
    return [(x.step, x.rank, x.micro_batch, x.row, x.index) for x in suspects]


def ratios(optimizer, step=1):
    of_step = [x for x in optimizer.suspects(100) if x.step == step]
    return np.array([x.ratio for x in sorted(of_step, key=lambda x: (x.micro_batch, x.row))])


def assert_proportional(found, expected, rtol=1e-4):
    expected = np.asarray(expected.detach())
    assert_close(found, expected / np.median(expected), rtol)


@pytest.mark.parametrize("way", ["plain", "autocast", "reentrant", "non-reentrant", "frozen"])
def test_a_bad_row_is_named_and_the_weights_are_the_same(cpu_route, caplog, way):
    def run(**options):
        model = Regressor()
        if way.endswith("reentrant"):
            model.run = partial(checkpoint, use_reentrant=way == "reentrant")
        model.blocks.requires_grad_(way != "frozen")
        optimizer = tracking(model, 1e-3, **options)
        return model, train(model, optimizer, range(1, 31), {(20, 1): [5]}, way=way)

    (model, optimizer), (twin, _) = run(), run(track_examples=False)
    assert_close(model.state_dict(), twin.state_dict(), 0)
    (incident,), (first, second, *_) = optimizer.incidents(), optimizer.suspects()
    assert places([first]) == [(20, 0, 1, 5, None)]
    assert first.ratio > 50 > 3 > second.ratio
    assert (incident.examples[0], incident.spread) == (first, "few")
    assert "Largest example: row 5 of micro-batch 1 of step 20 (" in caplog.messages[0]
    (_, labels), _ = optimizer.batches()[first.step][first.micro_batch]
    assert labels[first.row].abs() == 300


def test_a_spike_from_all_the_examples_says_so():
    model = Regressor()
    optimizer = train(model, tracking(model), range(1, 31))
    model.head.weight.data *= 30  # as after a step that went astray
    (incident,) = train(model, optimizer, [31]).incidents()
    assert incident.spread == "all"
    assert "It came from all the examples." in incident.account


def test_a_bad_row_stands_out_where_its_step_does_not():
    model = Regressor()
    optimizer = tracking(model)
    for step in range(1, 21):
        x, labels = table(512, [7] * (step == 15), seed=step)
        optimizer.zero_grad()
        model(x, labels + 3)["loss"].backward()
        optimizer.step()
    assert (optimizer.incidents(), places(optimizer.suspects(1))) == ([], [(15, 0, 0, 7, None)])
    assert len(optimizer.suspects(1000)) == 100


@given(st.lists(st.lists(st.integers(2, 12), min_size=1, max_size=4), min_size=1, max_size=3))
def test_the_figure_is_that_of_each_text_s_own_mean_loss(lengths_by_micro_batch):
    transformers = need("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=1, n_positions=12)
    model = transformers.GPT2LMHeadModel(config).eval()
    batches = [texts(lengths, seed) for seed, lengths in enumerate(lengths_by_micro_batch)]
    losses = torch.cat([token_losses(model(**x).logits, x["labels"]) for x in batches])
    expected, optimizer = bias_norms(model, losses), tracking(model)
    for batch in batches:
        model(**batch).loss.backward()
    optimizer.step()
    assert_proportional(ratios(optimizer), expected)


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_an_encoder_s_loss_counts_each_text_once(pooling):
    transformers = need("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    model, batch = transformers.BertModel(config).eval(), texts([3, 20, 9, 14])
    mask = batch["attention_mask"]

    def losses():
        states = model(batch["input_ids"], mask).last_hidden_state
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return ((mean if pooling == "mean" else states[:, 0])[:, 0] - torch.arange(4)).square()

    expected, optimizer = bias_norms(model, losses()), tracking(model)
    losses().mean().backward()
    optimizer.step()
    assert_proportional(ratios(optimizer), expected)


def convnet(norm):
    torch.manual_seed(0)
    blocks = [x for n in (3, 4) for x in (nn.Conv2d(n, 4, 3), norm(), nn.ReLU(inplace=True))]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1))


@pytest.mark.parametrize("norm", [partial(nn.GroupNorm, 2, 4), partial(nn.BatchNorm2d, 4)])
def test_a_convnet(norm):
    model, images = convnet(norm).eval(), torch.randn(5, 3, 8, 8)
    expected, optimizer = bias_norms(model, model(images)[:, 0].square()), tracking(model)
    model(images).square().mean().backward()
    optimizer.step()
    assert_proportional(ratios(optimizer), expected)


@pytest.mark.parametrize("norm", [partial(nn.GroupNorm, 2, 4), partial(nn.BatchNorm2d, 4)])
def test_an_example_that_is_not_finite_comes_first(norm):
    optimizer = tracking(model := convnet(norm))
    for step in range(1, 9):
        images, targets = torch.randn(5, 3, 8, 8), torch.zeros(5, 1)
        images[3, 0, 4, 4] = math.nan if step == 7 else 0
        targets[1] = 1e6 * (step == 2)
        optimizer.zero_grad()
        (model(images) - targets).square().mean().backward()
        optimizer.step()
    first, second = optimizer.suspects(2)
    assert (first.step, first.row, first.ratio, second.step, second.row) == (7, 3, math.inf, 2, 1)
    assert "row 3 of micro-batch 0 of step 7 (not finite)" in str(optimizer.incidents()[-1])


def test_spoiled_weights_are_blamed_on_no_example():
    optimizer = train(model := Regressor(), tracking(model), range(1, 9))
    model.head.weight.data.fill_(math.nan)
    (incident,) = train(model, optimizer, [9]).incidents()
    assert (incident.examples, optimizer.suspects(1)[0].ratio < 5) == ((), True)


@pytest.mark.parametrize("way", ["step", "unscale", "clip early"])
def test_a_loss_scale_moves_no_figure(cpu_route, way):
    scaler = torch.amp.GradScaler("cpu", 2.0**128 - 2.0**104, 8.0, 2.0**-100, growth_interval=2)
    scaled = train(model := Regressor(), tracking(model), range(9), scaler=scaler, way=way)
    plain = train(model := Regressor(), tracking(model), range(1, 9))
    assert scaled.metrics()["skipped_total"] == 1
    assert all(math.isfinite(x.ratio) for x in scaled.suspects(100))
    assert_close(ratios(scaled, step=9), ratios(plain, step=8), 0.05)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the method is getting another name
def test_lora_under_the_library_s_own_checkpointing():
    peft = need("peft")
    for is_reentrant in (True, False):
        model = language_model()
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).train()
        optimizer = tracking(model)
        for step in range(1, 4):
            for micro_batch in range(2):
                batch = texts([24] * 4, seed=step + micro_batch)
                batch["labels"][2, : -1 if (step, micro_batch) == (3, 1) else 0] = -100
                model(**batch, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert places(optimizer.suspects(1)) == [(3, 0, 1, 2, None)]
        assert len(optimizer.suspects(100)) == 24


def test_passes_are_told_apart_in_any_order_and_others_are_passed_over():
    optimizer = tracking(model := Regressor())
    model(*table(4, [0]))["loss"].backward()
    optimizer.zero_grad()
    losses = [model(*table(4, bad))["loss"] for bad in ([], [3])]
    with torch.no_grad():
        model(*table(9))
    torch.autograd.grad(losses[0], list(model.parameters()), create_graph=True)
    for loss in losses:
        loss.backward()
    optimizer.step()
    assert places(optimizer.suspects(1)) == [(1, 0, 1, 3, None)]
    assert len(optimizer.suspects()) == 8


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x.transpose(0, 1))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Linear(8, 8), "needs normalization layers"),
        (lambda: nn.TransformerEncoderLayer(8, 1), "'self_attn' has batch_first=False"),
        (lambda: torch.compile(nn.LayerNorm(8), backend="eager"), "compiled"),
        (TimeFirst, r"a batch of 2 .* shape \(3, 2, 8\)"),
        (lambda: nn.Sequential(nn.LayerNorm(8).requires_grad_(False), nn.Linear(8, 8)), "below"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused(make, cause):
    model = make()
    before = copy.deepcopy(model.state_dict())

    def run():
        optimizer = tracking(model, 1.0)
        model(torch.randn(2, 3, 8)).square().sum().backward()
        optimizer.step()

    with pytest.raises(ValueError, match=cause):
        run()
    assert_close(model.state_dict(), before, 0)


class WithLoss(Regressor):
    """It trains through a method, and so is never called itself."""

    def loss(self, x, labels):
        return self.forward(x, labels)["loss"]


def example_norms(model, *tables):
    losses = [
        model.forward(x[None], y[None])["loss"] for t in tables for x, y in zip(*t, strict=True)
    ]
    return bias_norms(model, losses)


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("evaluate", ["loss", "__call__"])
def test_an_evaluation_at_another_batch_size_stops_nothing(evaluate, has_gradients):
    expected, optimizer = example_norms(model := WithLoss(), table(8, [5])), tracking(model)
    for step in range(1, 4):
        with torch.set_grad_enabled(has_gradients):
            getattr(model, evaluate)(*table(3))
        optimizer.zero_grad()
        model.loss(*table(8, [5])).backward()
        optimizer.step()
        assert_proportional(ratios(optimizer, step), expected)


def test_nor_does_an_evaluation_of_other_layers():
    (model := WithLoss()).average = nn.BatchNorm1d(8)
    optimizer = tracking(model)
    with torch.no_grad():
        model.average(table(3)[0])
    model.loss(*table(8, [5])).backward()
    optimizer.step()
    assert places(optimizer.suspects(1)) == [(1, 0, 0, 5, None)]


@pytest.mark.parametrize("way", ["plain", "reentrant", "non-reentrant"])
@pytest.mark.parametrize("backward", ["once", "in reverse", "twice"])
@pytest.mark.parametrize("is_called", [False, True])
def test_micro_batches_are_numbered_by_their_calls(is_called, backward, way):
    tables = [table(4 + n % 3, [n % 4] * (n == 0), seed=n) for n in range(10)]
    expected, optimizer = example_norms(model := WithLoss(), *tables), tracking(model)
    if way != "plain":
        model.run = partial(checkpoint, use_reentrant=way == "reentrant")
    call = (lambda *x: model(*x)["loss"]) if is_called else model.loss
    losses = [call(x.requires_grad_(), labels) for x, labels in tables]
    in_turn = {"once": [sum(losses)], "in reverse": losses[::-1], "twice": [sum(losses)] * 2}
    for loss in in_turn[backward]:
        loss.backward(retain_graph=True)
    optimizer.step()
    assert places(optimizer.suspects(1)) == [(1, 0, 0, 0, None)]
    assert_proportional(ratios(optimizer), expected)


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8), nn.LayerNorm(8)

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo's own, at a graph break
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("way", ["wrapped", "in place", "function", "forward", "one layer"])
@pytest.mark.parametrize("make", [Breaking, lambda: nn.Sequential(*Breaking().children())])
def test_a_model_that_is_compiled_later_is_refused_at_its_next_step(make, way, steps):
    torch.compiler.reset()
    optimizer = tracking(model := make())
    for _ in range(steps):
        model(torch.randn(2, 8)).sum().backward()
        optimizer.step()
    if way in ("in place", "one layer"):
        (model if way == "in place" else next(model.children())).compile(backend="eager")
        call = model
    else:
        what = {"wrapped": model, "function": lambda x: model(x), "forward": model.forward}[way]
        call = torch.compile(what, backend="eager")
    call(torch.randn(2, 8)).sum().backward()
    with pytest.raises(ValueError, match="compiled"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore")  # the Trainer has much to say about a CPU
def test_a_trainer_that_compiles_is_refused(tmp_path):
    torch.compiler.reset()
    _, callback = trained(tmp_path, Regressor(), rows(24, [17]))
    assert callback.suspects(1)[0].index == 17
    with pytest.raises(ValueError, match="compile"):
        trained(tmp_path, Regressor(), rows(24, [17]), torch_compile_backend="eager")


def test_one_micro_batch_that_cannot_be_followed_is_refused():
    class Flattening(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x).flatten(0, -2)

    optimizer = tracking(model := Flattening(8))
    model(torch.randn(2, 8)).sum().backward()
    optimizer.step()
    for shape in ((2, 8), (2, 3, 8)):
        model(torch.randn(shape)).sum().backward()
    with pytest.raises(ValueError, match=r"a batch of 2 .* shape \(6, 8\)"):
        optimizer.step()


def test_a_batch_may_hold_anything():
    x = torch.ones(3, 2)
    packed = nn.utils.rnn.pack_sequence([torch.ones(3)])
    prompts = [{"prompt": [{"role": "user", "content": "Hi"}], "answer": None}]
    inputs = {0: prompts, "x": UserDict(y=UserDict(z=x)), None: (object(), "a"), "packed": packed}
    batch = Batch.of(inputs)
    x += 1
    kept = on_host(batch.inputs)
    assert (batch.size, kept[0], kept[None]) == (3, prompts, (None, "a"))
    assert kept["x"]["y"]["z"].sum() == kept["packed"].data.sum() * 2 == 6
    assert [Batch.of(x).size for x in (prompts, None, "text")] == [0, 0, 0]


def test_what_it_needs_is_named():
    inner = torch.optim.SGD((model := Regressor()).parameters())
    with pytest.raises(ValueError, match="needs the model"):
        bridge.stabilize(inner, track_examples=True)
    with pytest.raises(ValueError, match="needs incidents"):
        tracking(model, incidents=False)
    with pytest.raises(ValueError, match="track_examples=True"):
        bridge.stabilize(inner).suspects()


def test_a_copy_of_the_model_is_not_followed():
    optimizer = tracking(model := convnet(partial(nn.BatchNorm2d, 4)))
    copy.deepcopy(model)(torch.randn(3, 3, 8, 8)).sum().backward()
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    assert len(optimizer.suspects()) == 2


def test_suspects_outlast_a_resume_and_reach_the_report_without_the_data(tmp_path, capsys):
    bad = {(12, 0): [1], (24, 1): [2], (36, 0): [3]}
    optimizer = train(model := Regressor(), tracking(model, record=tmp_path), range(1, 21), bad)
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, range(21, 31), bad).load_state_dict(saved)
    assert list(optimizer.batches()) == [12]
    (optimizer := tracking(model := Regressor(), record=tmp_path)).load_state_dict(saved)
    train(model, optimizer, range(31, 41), bad).history().save(tmp_path / "run.npz")
    assert {(x.step, x.row) for x in optimizer.suspects(2)} == {(12, 1), (26, 3)}
    for history in map(funclip.History.load, (tmp_path, tmp_path / "run.npz")):
        assert history.suspects() == optimizer.suspects()
        assert history.incidents() == optimizer.incidents()
        assert {x.step for x in history[:20].suspects()} <= set(range(21))
        assert "time first" in history._repr_html_().partition("<h3>Suspects</h3>")[2]
    main(["report", str(tmp_path)])
    assert optimizer.suspects()[0].size in capsys.readouterr().out.partition("Suspects")[2]


def test_only_the_last_incidents_keep_their_batches():
    optimizer = tracking(model := Regressor())
    steps = [20, 40, 60, 400, 700]
    train(model, optimizer, range(1, 705), {(step, 0): [0] for step in steps}, micro_batches=1)
    assert list(optimizer.batches()) == steps[1:]


@pytest.mark.parametrize(
    ("largest", "typical", "spread"),
    [(49, 1, "few"), (148, 2.5, "few"), (10, 3, "all"), (200, 20, "all"), (3, 1, None)],
)
def test_few_or_all(largest, typical, spread):
    assert Lineup([Suspect(1, 0, 0, 0, None, largest)], typical, size=6).spread() == spread
