import copy
import io
import pickle
from functools import cache, partial

import jax
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    OLD_RUNS,
    UNBOUNDED,
    assert_close,
    noisy_gradients,
    rough_gradients,
    stabilized_sgd,
)
from tensors import holding

import funclip
from funclip import bridge
from funclip._steps.limits import StepRule

START = [3.0, -1.0, 2.0, 0.5]


def stabilized(kind, rates, device="cpu", **options):
    halves = [x.clone().requires_grad_() for x in torch.tensor(START, device=device).split(2)]
    groups = [{"params": [x], "lr": rate} for x, rate in zip(halves, rates, strict=True)]
    return bridge.stabilize(kind(groups, **options), **UNBOUNDED)


def step(optimizer, grad, scaler=None):
    weights = [group["params"][0] for group in optimizer.param_groups]
    optimizer.zero_grad()
    loss = torch.cat(weights) @ torch.tensor(grad).to(weights[0])
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return torch.cat(weights).detach()


@pytest.mark.parametrize("rates", [(1e-4, 1e-4), (0.3, 0.001), (0.0, 2.0)], ids=str)
@pytest.mark.parametrize("scaled", [False, True])
def test_sgd_follows_the_docstring(device, rates, scaled):
    grads = rough_gradients(0)
    optimizer = stabilized(torch.optim.SGD, rates, device, momentum=0.9, fused=scaled)
    scaler = torch.amp.GradScaler(device, 1024.0, enabled=scaled)
    expected = stabilized_sgd(START, grads, np.repeat(rates, 2))
    for grad, (limit, weights) in zip(grads, expected, strict=True):
        assert_close(step(optimizer, grad, scaler), weights, 1e-4, 1e-5)
        if limit is not None:
            assert_close(optimizer.metrics()["clip_threshold"], limit, 1e-4)


def test_nesterov_counts_and_adam_is_unbounded():
    nesterov = stabilized(torch.optim.SGD, (10.0, 10.0), momentum=0.9, nesterov=True)
    adam = stabilized(torch.optim.Adam, (10.0, 10.0))
    for optimizer, limit in ((nesterov, 0.005 * np.linalg.norm(START) / 19), (adam, 0.015 * 5)):
        step(optimizer, [3.0, 0, 0, 4])
        assert_close(optimizer.metrics()["clip_threshold"], limit, 1e-5)


def test_clipping_early_and_a_missing_gradient():
    optimizer = stabilized(torch.optim.SGD, (10.0, 1.0))
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.tensor([3.0, 4.0])
    optimizer.clip_grad_norm_()
    assert_close(weight.grad.norm(), 0.005 * np.linalg.norm(START[:2]) / 10, 1e-5)


def test_it_resumes_and_pickles():
    grads = rough_gradients(2)
    first, loaded = (stabilized(torch.optim.SGD, (1e-3, 1e-3), momentum=0.9) for _ in range(2))
    for grad in grads[:10]:
        step(first, grad)
    torch.save(first.state_dict(), saved := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    copies = [first, loaded, pickle.loads(pickle.dumps(first))]
    for optimizer in copies:
        step(optimizer, [1.0, 2, 3, 4])
    limits = [optimizer.metrics()["clip_threshold"] for optimizer in copies]
    assert_close(limits[1:], limits[:1] * 2, 0)


def test_frozen_weights_do_not_count():
    weight = torch.tensor(START, requires_grad=True)
    weight.grad = weight.detach().clone()
    bridge.stabilize(torch.optim.SGD([weight, torch.ones(1000)], 10.0), min_norm=0).step()
    assert_close(weight, 0.995 * np.array(START))


def test_refusals():
    with pytest.raises(TypeError, match=r"For optax, use funclip\.stabilize"):
        bridge.stabilize(optax.sgd(0.1))
    with pytest.raises(ValueError, match="clips already"):
        bridge.stabilize(stabilized(torch.optim.SGD, (1.0, 1.0)))


@cache
def in_jax(options):
    def update(grads, state, params, rates):
        inner = optax.partition({i: optax.sgd(x) for i, x in enumerate(rates)}, [0, 1, 2])
        optimizer = funclip.stabilize(inner, **dict(options))
        updates, state = optimizer.update(grads, state or optimizer.init(params), params)
        return optax.apply_updates(params, updates), state

    return jax.jit(update)


def triples(*values):
    return st.lists(st.sampled_from(values), min_size=3, max_size=3)


@given(
    triples(0, 1, 1, 1, 1e4, -np.inf, np.nan),
    triples(0.0, 1e-5, 1e-5, 0.01, 10.0, 10.0, np.nan),
    st.lists(triples(None, 0, 1e-3, 1, 1, 50, 50, 1e38, np.nan), min_size=1, max_size=4),
    st.sampled_from([(), (("min_norm", 0),), tuple(UNBOUNDED.items())]),
)
def test_both_frameworks_take_the_same_steps(sizes, rates, steps, options):
    params, state = [np.float32([size, 0.5 * size]) for size in sizes], None
    weights = [torch.tensor(x, requires_grad=True) for x in params]
    groups = [{"params": [x], "lr": 1.0} for x in weights]
    optimizer = bridge.stabilize(torch.optim.SGD(groups), **dict(options))
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for sizes in steps:
        grads = [np.float32([1, -0.5]) * (size or 0) for size in sizes]
        params, state = in_jax(options)(grads, state, params, rates)
        for weight, grad, size in zip(weights, grads, sizes, strict=True):
            weight.grad = None if size is None else torch.tensor(grad)
        optimizer.step()
        ours, theirs = optimizer.metrics(), funclip.metrics(state)
        keys = [key for key in theirs if key.startswith("skipped")]
        assert [ours[key].item() for key in keys] == [theirs[key].item() for key in keys]
        assert_close(weights, params, 1e-4, 1e-9)


KINDS = {
    "adamw": (torch.optim.AdamW, 0.3, 1),
    "muon": (torch.optim.Muon, 0.3, 1),
    "adafactor": (torch.optim.Adafactor, 0.3, 1),
    "rmsprop": (torch.optim.RMSprop, 0.3, 1),
    "adagrad": (torch.optim.Adagrad, 0.3, 1),
    "sgd": (torch.optim.SGD, 1, 150),
    "unknown": (torch.optim.ASGD, 1, 1),
    "a mix": (lambda x, lr: [torch.optim.Muon(x[:1], lr), torch.optim.SGD(x[1:], lr)], 1, 1),
}


@pytest.mark.parametrize(("kind", "floor", "cap"), KINDS.values(), ids=KINDS)
def test_the_floor_and_the_cap_follow_the_kind(kind, floor, cap):
    weights = holding([[0.0] * 4] * 4, [[0.0] * 3] * 3)
    optimizer = bridge.stabilize(kind(weights, lr=1e-4))
    for norm, expected in ((0.01, floor), (100, cap)):
        for _ in range(32):
            for weight in weights:
                weight.grad.fill_(norm / 5)
            optimizer.step()
        assert_close(optimizer.metrics()["clip_threshold"], expected, 1e-5)


@pytest.mark.parametrize("rate", [10.0, torch.tensor(10.0)], ids=str)
def test_dampening_counts(device, rate):
    optimizer = stabilized(torch.optim.SGD, (rate, rate), device, momentum=0.9, dampening=0.9)
    for gain in (1, 0.1):  # torch doesn't dampen the first gradient
        room = torch.cat([group["params"][0] for group in optimizer.param_groups]).norm()
        step(optimizer, [3.0, 0, 0, 4])
        assert_close(optimizer.metrics()["clip_threshold"], 0.005 * room / 10 / gain, 1e-5)


def test_a_weight_of_nan_is_skipped_and_named(caplog):
    good, bad = holding([1.0], [1.0])
    bad.data.fill_(torch.nan)
    inner = torch.optim.SGD([("good", good), ("bad", bad)], 0.1)
    optimizer = bridge.stabilize(inner, max_consecutive_skips=4)
    for _ in range(3):
        optimizer.step()
    assert ["hold a NaN: 'bad'." in x.message for x in caplog.records] == [True, True]
    with pytest.raises(RuntimeError, match=r"hold a NaN: 'bad'\."):
        optimizer.step()
    assert good.item() == 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_rate_of_nan_is_skipped_under_adam_too(device, fused):
    optimizer = stabilized(torch.optim.Adam, (0.1, 0.1), device, fused=fused)
    optimizer.param_groups[1]["lr"] = np.nan
    assert step(optimizer, [1.0, 2, 3, 4]).tolist() == START
    assert optimizer.metrics()["skipped_bad_update"] == 1


def test_the_rule_in_a_pickle_of_version_0_2_is_still_given_the_relative_step():
    rule = StepRule(lambda _: (), lambda norm, state, _, **extra: (extra["relative_step"], state))
    inner = torch.optim.SGD(holding([3.0, 4.0, 0, 0]), 0.1)
    optimizer = bridge.GradientClippingOptimizer(inner, funclip.clip_by_global_norm(rule))
    optimizer.step()
    assert_close(optimizer.metrics()["clip_threshold"], 0.1 * 5 / 2)


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw, a short memory": partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0),
    "adafactor": torch.optim.Adafactor,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "sgd, dampened": partial(torch.optim.SGD, momentum=0.5, dampening=0.5),
    "muon beside adam": lambda x, lr: [torch.optim.Muon(x[:1], lr), torch.optim.Adam(x[1:], lr)],
}


def lengths(optimizer, grads):
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    for grad in torch.tensor(grads, dtype=torch.float64):
        before = [x.detach().clone() for x in weights]
        weights[0].grad, weights[1].grad = grad[:48].view(8, 6), grad[48:]
        optimizer.step()
        yield [(a - b).norm().item() for a, b in zip(weights, before, strict=True)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_moving_in_keeps_the_length_of_the_updates(name):
    def make():
        shapes = (8, 6), (16,)
        weights = [torch.full(x, 10.0, dtype=torch.float64, requires_grad=True) for x in shapes]
        return OPTIMIZERS[name](weights, lr=1e-3)

    new = bridge.stabilize(make())
    fresh = copy.deepcopy(new.state_dict())
    for limit, norm in OLD_RUNS[:: 1 if name == "adam" else 3]:
        old = bridge.GradientClippingOptimizer(make(), bridge.GradientClipping.NORM, limit)
        list(lengths(old, noisy_gradients(norm, 60)))
        for saved in (fresh, old.state_dict()):
            new.load_state_dict(copy.deepcopy(saved))
        ratios = np.divide(*(list(lengths(x, noisy_gradients(norm, 70, 1))) for x in (new, old)))
        assert 0.7 < ratios.min() <= ratios.max() < 1.4, (limit, norm)


def test_an_optimizer_that_has_stepped_moves_in_and_resumes(device):
    (weight,) = holding(torch.tensor([3.0, 4.0], device=device))
    inner = torch.optim.Adam([weight], 0.1)
    inner.step()
    first, second = (bridge.stabilize(x) for x in (inner, torch.optim.Adam([weight], 0.1)))
    for optimizer in (first, second):
        weight.grad = torch.tensor([30.0, 40.0], device=device)
        optimizer.step()
        assert_close(optimizer.metrics()["clip_threshold"], 5, 1e-4)
        second.load_state_dict(copy.deepcopy(first.state_dict()))


def test_sgd_without_momentum_moves_in_with_no_warm_up():
    inner = torch.optim.SGD(holding([30.0, 40.0]), 1e-6)
    optimizer = bridge.stabilize(inner)
    optimizer.load_state_dict(inner.state_dict())
    optimizer.step()
    assert optimizer.metrics()["clip_scale"] == 1
