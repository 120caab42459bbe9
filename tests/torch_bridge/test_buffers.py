"""Given the model, the wrapper keeps its buffers finite, and otherwise leaves them alone."""

import copy
import gc
import pickle

import pytest
import torch
from oracles import assert_close
from tensors import batch
from torch import nn

from funclip import bridge


class Averaging(nn.Module):
    """Its buffer changes with no sign."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(10**5))

    def forward(self, x):
        self.average.data.lerp_(x.detach().square().mean(), 0.1)
        return x


def stabilized(model, part=None, **options):
    return bridge.stabilize(torch.optim.AdamW((part or model).parameters(), **options), model=model)


def normalizing(**options):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), Averaging())
    return model, stabilized(model, **options)


def train(model, optimizer, steps):
    for step in range(steps):
        model.zero_grad()
        model(batch(step)).square().mean().backward()
        optimizer.step()


def floats(model):
    return [x.clone() for x in model.buffers() if x.is_floating_point()]


def assert_a_nan_batch_leaves_no_trace(model, optimizer):
    before = floats(model)
    model(batch(0) * torch.nan).sum().backward()
    optimizer.step()
    assert_close(floats(model), before, 0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_nan_batch_leaves_no_trace(cpu_route, steps, fused):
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
def test_a_copy_keeps_its_own_buffers(duplicate):
    model, optimizer = duplicate(normalizing())
    train(model, optimizer, 2)
    assert_a_nan_batch_leaves_no_trace(model, optimizer)


def test_the_user_s_changes_outlast_a_skip(cpu_route):
    model, _ = normalizing()
    for name in ("pruning", "attention", "queue"):
        model.register_buffer(name, torch.ones(4))
    train(model, optimizer := stabilized(model), 2)
    model.pruning[:3], model.attention[0], model.queue = 0, -torch.inf, torch.arange(7.0)
    model(batch(0) * torch.nan).sum().backward()
    optimizer.step()
    assert optimizer.metrics()["skipped"]
    assert model.pruning.tolist() == [0, 0, 0, 1]
    assert model.attention.tolist() == [-torch.inf, 1, 1, 1]
    assert model.queue.tolist() == list(range(7))


def test_an_optimizer_that_seldom_steps_has_recent_statistics():
    model, _ = normalizing()
    seldom, often = stabilized(model, model[1]), stabilized(model, model[0])
    train(model, often, 20)
    assert_a_nan_batch_leaves_no_trace(model, seldom)
    assert_a_nan_batch_leaves_no_trace(model, often)


@pytest.mark.parametrize("way", ["healthy", "skipped", "overflow"])
def test_a_gan_s_generator_can_go_on_after_the_critic_s_step(cpu_route, way):
    gan = nn.ModuleList([nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)])
    generator, critic = gan
    optimizer = stabilized(gan, critic, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=way == "overflow")
    for step in range(2):
        fake = generator(batch(step))
        factor = {"healthy": 1, "skipped": torch.nan, "overflow": 1e35}[way]
        scaler.scale(critic(fake.detach()).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.metrics()["skipped"] == (way != "healthy")
        critic(fake).sum().backward()
    assert generator[0].weight.grad.isfinite().all()


def test_a_step_that_is_taken_is_repaired_too(cpu_route):
    model, optimizer = normalizing()
    train(model, optimizer, 2)
    variance = model[1].running_var.clone()
    model(batch(0) * 1e21).square().mean().backward()
    assert model[1].running_var.isinf().all()
    optimizer.step()
    assert not optimizer.metrics()["skipped"]
    assert_close(model[1].running_var, variance, 0)


def test_a_wide_layer_that_was_frozen_and_an_expanded_buffer(cpu_route):
    model = nn.Sequential(nn.Linear(6, 2**14 + 1), nn.BatchNorm1d(2**14 + 1).eval())
    model.register_buffer("expanded", torch.ones(1).expand(3, 3))
    train(model, optimizer := stabilized(model), 1)
    train(model.train(), optimizer, 1)
    assert_a_nan_batch_leaves_no_trace(model, optimizer)


def test_a_cache_stays_and_a_buffer_may_go_or_change_its_dtype():
    model, _ = normalizing()
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    model.register_buffer("mask", torch.zeros(2))
    train(model, optimizer := stabilized(model), 1)
    model.cache += torch.inf
    del model.mask
    model[2].average = model[2].average.double()
    model[2].forward = lambda x: x
    assert_a_nan_batch_leaves_no_trace(model, optimizer)
    assert model.cache.isinf()


def test_the_hooks_go_with_the_wrapper():
    model, optimizer = normalizing()
    train(model, optimizer, 1)
    del optimizer
    gc.collect()
    assert not model[1]._load_state_dict_post_hooks


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model():
    model = torch.jit.script(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)))
    assert_a_nan_batch_leaves_no_trace(model, stabilized(model))


@pytest.mark.parametrize("has_model", [False, True])
def test_without_the_model_the_warning_points_to_it(caplog, has_model):
    model = nn.BatchNorm1d(6)
    optimizer = bridge.stabilize(
        torch.optim.SGD(model.parameters()), model=[None, model][has_model]
    )
    model(batch(0) * torch.nan).sum().backward()
    optimizer.step()
    assert ["pass model=" in x for x in caplog.messages] == [not has_model]


def test_the_hook_in_a_model_that_was_pickled_whole_still_opens():
    hook = pickle.loads(b"cfunclip.bridge._step.buffers\n_OnLoad\n(tR.")
    (layer := torch.nn.Linear(1, 1)).register_load_state_dict_post_hook(hook)
    assert not layer.load_state_dict(layer.state_dict()).missing_keys
