"""The wrapper's warnings, and the buffers that it restores."""

import copy
import gc
import pickle

import pytest
import torch
from oracles import assert_close
from tensors import batch, holding, mlp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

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
    optimizer = bridge.stabilize(torch.optim.SGD([("w", *holding([torch.nan]))]))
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


class Averaging(nn.Module):
    """Has a large buffer that changes with no sign, and one that never changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(10**5))
        self.register_buffer("table", torch.ones(10**5 + 1))

    def forward(self, x):
        self.average.data.lerp_(x.detach().square().mean(), 0.1)
        return x


def normalizing(**options):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), Averaging())
    return model, bridge.stabilize(torch.optim.AdamW(model.parameters(), **options), model=model)


def assert_a_nan_batch_leaves_no_trace(model, optimizer):
    before = [x.clone() for x in model.buffers() if x.is_floating_point()]
    model(batch(0) * torch.nan).sum().backward()
    optimizer.step()
    assert_close([x for x in model.buffers() if x.is_floating_point()], before, 0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_skipped_step_restores_the_buffers(cpu_route, steps, fused):
    model, optimizer = normalizing(fused=fused)
    train(model, optimizer, steps)
    assert bool(model[1].running_mean.any()) == bool(steps)
    for _ in range(2):
        assert_a_nan_batch_leaves_no_trace(model, optimizer)
        train(model, optimizer, 1)


def test_what_the_model_loads_is_not_undone():
    (model, optimizer), other = normalizing(), normalizing()
    train(*other, 3)
    model.load_state_dict(other[0].state_dict())
    assert_a_nan_batch_leaves_no_trace(model, optimizer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_restores_its_own_buffers(duplicate):
    model, optimizer = duplicate(normalizing())
    train(model, optimizer, 2)
    assert_a_nan_batch_leaves_no_trace(model, optimizer)


def test_a_large_constant_costs_nothing_and_the_hooks_go_with_the_wrapper():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            flat = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
            seen.update(x.numel() for x in flat if isinstance(x, torch.Tensor))
            return function(*args, **kwargs or {})

    (model, optimizer), seen = normalizing(), set()
    train(model, optimizer, 1)
    with Sizes():
        optimizer.step()
    assert (10**5 in seen, 10**5 + 1 in seen) == (True, False)
    del optimizer
    gc.collect()
    assert not model[1]._load_state_dict_post_hooks


def test_a_cache_stays_and_a_buffer_may_go():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    model.register_buffer("mask", torch.zeros(2))
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()), model=model)
    train(model, optimizer, 1)
    model.cache += 1
    del model.mask
    train(model, optimizer, 2, {1: torch.nan})
    assert model.cache.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_s_buffers_are_restored():
    model = torch.jit.script(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)))
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()), model=model)
    assert_a_nan_batch_leaves_no_trace(model, optimizer)
