"""The wrapper's warnings."""

import pytest
import torch
from tensors import batch, holding, mlp

import funclip
from funclip import bridge


def train(model, optimizer, steps, faults=None, history=None):
    """`faults` has, by step, a factor for the gradient of the first bias."""
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        model[0].bias.grad *= (faults or {}).get(step, 1)
        optimizer.step()
        if history is not None:
            history.record(funclip.metrics(optimizer), funclip.leaf_norms(optimizer))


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


def test_a_run_that_only_skips_is_heard_of_and_fails_check_skips(caplog):
    inner = torch.optim.SGD([("w", *holding([torch.nan]))])
    optimizer = bridge.stabilize(inner, max_consecutive_skips=None)
    funclip.check_skips(optimizer)
    for _ in range(100):
        optimizer.step()
    assert [x.kind for x in optimizer.incidents()] == ["nonfinite", "stalled"]
    assert len(caplog.messages) == 4
    with pytest.raises(RuntimeError, match=r"last 100 steps.*'w'"):
        funclip.check_skips(optimizer)


def test_incidents_take_bounded_memory():
    optimizer = bridge.stabilize(torch.optim.SGD(params := holding([1.0])))
    for step in range(2010):
        params[0].grad.fill_(torch.nan if step % 2 else 1)
        optimizer.step()
    assert [x.step for x in optimizer.incidents()] == list(range(12, 2011, 2))
