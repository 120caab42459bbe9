"""The wrapper's warnings."""

import pytest
import torch
from tensors import batch, holding, mlp

import funclip
from funclip import bridge
from funclip._incidents.detector import Detector


def train(model, optimizer, steps, faults=None, history=None):
    """`faults` has, by step, a factor for the gradient of the first bias."""
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        model[0].bias.grad *= (faults or {}).get(step, 1)
        optimizer.step()
        if history is not None:
            history.record(optimizer.metrics(), optimizer.leaf_norms())


@pytest.mark.parametrize("fused", [False, True])
def test_one_line_warns_of_each_incident_and_names_its_layer(cpu_route, caplog, fused):
    model = mlp()
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters(), fused=fused), model=model)
    train(model, optimizer, 40, {20: 1e4, 39: torch.nan, 40: torch.nan})
    found = [(x.step, x.kind, x.length, x.layers[0]) for x in optimizer.incidents()]
    assert found == [(20, "spike", 1, "0.bias"), (39, "nonfinite", 2, "0.bias")]
    spike, nan = caplog.messages
    assert all(words in spike for words in ("step 20", "clipped to", "'0.bias'"))
    assert all(words in nan for words in ("step 39", "skipped", "'0.bias'"))


def test_layers_are_in_the_models_order_whatever_the_optimizers_groups():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=n != 1) for n in range(3)))
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    optimizer = bridge.stabilize(torch.optim.AdamW(groups), model=model)
    for last in (1.0, torch.nan):
        for size, p in zip([last, 2 * last, 3 * last, 4, 5], model.parameters(), strict=True):
            p.grad = torch.full_like(p, size / p.numel() ** 0.5)
        optimizer.step()
    first = {name: x[0] for name, x in optimizer.history().leaf_columns().items()}
    assert list(first) == list(dict(model.named_parameters()))
    assert list(first.values()) == pytest.approx([1, 2, 3, 4, 5])
    assert list(optimizer.incidents()[0].layers) == ["1.weight", "0.bias", "0.weight"]


def test_a_history_finds_what_the_wrapper_does():
    model, history = mlp(), funclip.History()
    inner = torch.optim.SGD(model.named_parameters())
    optimizer = bridge.stabilize(inner, max_norm=1e-3, track_leaves=True)
    train(model, optimizer, 130, {110: 1e4, 120: torch.inf}, history)
    assert [x.kind for x in optimizer.incidents()] == ["throttled", "spike", "nonfinite"]
    assert list(map(str, history.incidents())) == list(map(str, optimizer.incidents()))


def test_a_device_is_read_a_few_steps_late(on_device, caplog):
    model = mlp()
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters(), fused=True))
    train(model, optimizer, 4, {1: torch.nan})
    assert not caplog.messages
    train(model, optimizer, 1)
    assert len(caplog.messages) == 1


def test_it_can_be_turned_off(caplog):
    optimizer = bridge.stabilize(torch.optim.SGD(holding([torch.nan])), incidents=False)
    optimizer.step()
    assert not caplog.messages
    with pytest.raises(ValueError, match="incidents=True"):
        optimizer.incidents()


@pytest.mark.parametrize("way", ["step", "unscale", "clip early"])
def test_a_scaler_s_overflows_are_no_incidents(caplog, way):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()))
    for step in range(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(batch(step)).float().square().mean()
        scaler.scale(loss).backward()
        if way != "step":
            scaler.unscale_(optimizer)
        if way == "clip early":
            optimizer.clip_grad_norm_()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.metrics()["skipped_total"] > 3
    assert optimizer.incidents() == caplog.messages == []


def test_a_run_that_only_skips_is_heard_of(caplog):
    inner = torch.optim.SGD([("w", *holding([torch.nan]))])
    optimizer = bridge.stabilize(inner, max_consecutive_skips=None)
    for _ in range(100):
        optimizer.step()
    assert [x.kind for x in optimizer.incidents()] == ["stalled"]
    assert len(caplog.messages) == 3
    with pytest.raises(ValueError, match="torch's wrapper checks by itself"):
        funclip.check_skips(optimizer)
    with pytest.raises(ValueError, match="In torch, call"):
        funclip.metrics(optimizer)


def test_incidents_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(Detector.__init__, "__defaults__", (None, "", False, 2))
    optimizer = bridge.stabilize(torch.optim.SGD(params := holding([1.0])))
    for step in range(1, 901):
        params[0].grad.fill_(1 if step % 300 else torch.nan)
        optimizer.step()
    assert [x.step for x in optimizer.incidents()] == [600, 900]


def regress(model, optimizer, steps, wrong=(), way="value"):
    """The targets of the `wrong` steps have another sign."""
    for step in steps:
        x = batch(step)

        def closure(x=x, sign=-1 if step in wrong else 1):
            optimizer.zero_grad()
            loss = (model(x) - sign * (3 + 0.5 * x[:, :3].sin())).square().mean()
            loss.backward()
            return loss

        if way == "closure":
            optimizer.step(closure)
        else:
            loss = closure()
            optimizer.step(value=loss.item() if way == "number" else loss)
            loss.detach().zero_()  # as a loop that reuses a tensor for its sum would


@pytest.mark.parametrize("way", ["value", "number", "closure"])
def test_wrong_labels_are_a_rise_of_the_loss(cpu_route, way):
    model = mlp()
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters(), 0.03, fused=True))
    regress(model, optimizer, range(1, 71), wrong=range(60, 65), way=way)
    (incident,) = optimizer.incidents()
    assert (incident.step, incident.kind) == (60, "loss_rise")
    assert incident.loss == pytest.approx(36, 0.2)
    assert "skip_loss_above=" in incident.advice


def test_steps_that_are_skipped_for_their_loss_say_so():
    model = mlp()
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters(), 0.03), skip_loss_above=20.0)
    regress(model, optimizer, range(1, 90), wrong=range(60, 80))
    (incident,) = optimizer.incidents()
    assert "20 steps were skipped for the loss" in str(incident)


def test_a_jump_in_the_rate_is_seen_in_the_optimizer():
    model = mlp()
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters(), 0.03))
    regress(model, optimizer, range(1, 60))
    optimizer.param_groups[0]["lr"] *= 100
    regress(model, optimizer, range(60, 70))
    (incident,) = optimizer.incidents()
    assert "lower learning rate" in incident.advice
    assert "learning rate had grown 100x" in incident.account


def test_a_layer_without_a_gradient_is_told_of_unless_it_is_frozen():
    model = torch.nn.ModuleDict({"net": mlp(), "unused": torch.nn.Linear(1, 1)})
    model["net"][0].requires_grad_(False)
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()), model=model)
    regress(model["net"], optimizer, range(120))
    assert [x.layers for x in optimizer.incidents()] == [["unused.weight", "unused.bias"]]


@pytest.mark.parametrize("value", [torch.ones(2), "1.5", 1j])
def test_a_value_that_is_no_loss_is_refused_before_the_step(value):
    optimizer = bridge.stabilize(torch.optim.SGD(params := holding([5.0])))
    with pytest.raises(ValueError, match="value must be the loss"):
        optimizer.step(value=value)
    assert params[0].grad == 5
    optimizer.step(lambda: value)  # a closure may return anything
    assert "loss" not in optimizer.history()


def test_weights_that_are_not_finite_are_named_and_no_row_is_blamed(cpu_route):
    def run(dtype):
        layers = torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1)
        model = torch.nn.Sequential(*layers).to(dtype)
        inner = torch.optim.Adam(model.parameters())
        optimizer = bridge.stabilize(inner, model=model, track_examples=True)
        for step in range(8):
            optimizer.zero_grad()
            loss = model(torch.tensor([0, 1 + step])).float().square().mean()
            loss.backward()
            optimizer.step(value=loss)
        return optimizer

    (incident,) = (optimizer := run(torch.float16)).incidents()
    assert (incident.step, incident.kind, incident.examples) == (2, "nonfinite", ())
    assert "These weights are not finite: '0.weight'" in incident.account
    assert all(x.step == 1 for x in optimizer.suspects())
    assert "keep them in float32" in incident.advice
    assert run(torch.float32).incidents() == []


@pytest.mark.parametrize("unscales", [False, True])
def test_a_loss_scale_that_falls_below_one_is_told_of(cpu_route, unscales):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 8.0)
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters(), fused=True))
    for step in range(1, 61):
        optimizer.zero_grad()
        scaler.scale(loss := model(batch(step)).square().mean()).backward()
        model[0].bias.grad *= torch.nan if step % 10 == 0 else 1
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer, value=loss)
        scaler.update()
    incident = optimizer.incidents()[0]
    assert (incident.step, incident.kind) == (50, "nonfinite")
    assert "The loss scale has fallen to 0.5." in incident.account


@pytest.mark.parametrize("incidents", [False, True])
def test_a_clip_before_unscaling_is_told_of(caplog, incidents):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()), incidents=incidents)
    for step in range(30):
        optimizer.zero_grad()
        scaler.scale(model(batch(step)).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert ["were all 1.53e-05." in message for message in caplog.messages] == [True]


def test_on_incident_comes_once_after_the_step_and_no_sooner_for_a_rank_that_waits(cpu_route):
    def calls(waits):
        model, seen = mlp(), []
        inner = torch.optim.AdamW(model.parameters(), fused=True)

        def note(incident):
            seen.append((incident.step, incident.kind, int(inner.state[model[0].bias]["step"])))

        optimizer = bridge.stabilize(inner, on_incident=note)
        for step in range(1, 41):
            train(model, optimizer, 1, {1: 1e4} if step in (20, 21) else {})
            if waits:
                optimizer.incidents()
        return seen

    assert (
        calls(waits=True)
        == calls(waits=False)
        == [(20, "spike", 24 if cpu_route.name in ("DEVICE", "HOST") else 20)]
    )


def test_on_incident_may_raise_and_the_run_may_go_on():
    def stop(incident):
        raise InterruptedError(incident.kind)

    model = mlp()
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()), on_incident=stop)
    with pytest.raises(InterruptedError, match="spike"):
        train(model, optimizer, 30, {20: 1e4})
    train(model, optimizer, 10)
    assert (len(optimizer.history()), len(optimizer.incidents())) == (30, 1)
    with pytest.raises(ValueError, match="on_incident needs incidents"):
        bridge.stabilize(torch.optim.AdamW(model.parameters()), on_incident=stop, incidents=False)


def test_rl_is_kept_in_the_record(tmp_path):
    optimizer = bridge.stabilize(torch.optim.Adam(holding([1.0])), rl=True, record=tmp_path)
    for step in range(60):
        optimizer.step(value=1 + step**2)
    assert optimizer.incidents() == funclip.History.load(tmp_path).incidents() == []
    assert "reinforcement learning" in funclip.History.load(tmp_path)._repr_html_()
    assert funclip.History.load(tmp_path, rl=False).incidents()[0].kind == "loss_rise"
