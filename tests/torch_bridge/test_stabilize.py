import io
import pickle

import numpy as np
import optax
import pytest
import torch
from oracles import assert_close, rough_gradients, stabilized_sgd

from funclip import bridge

START = [3.0, -1.0, 2.0, 0.5]


def stabilized(kind, rates, device="cpu", **options):
    halves = [x.clone().requires_grad_() for x in torch.tensor(START, device=device).split(2)]
    groups = [{"params": [x], "lr": rate} for x, rate in zip(halves, rates, strict=True)]
    return bridge.stabilize(kind(groups, **options))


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
    assert_close(weight.grad.norm(), 0.005 * np.linalg.norm(START) / 10, 1e-5)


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
    bridge.stabilize(torch.optim.SGD([weight, torch.ones(1000)], 10.0)).step()
    assert_close(weight, 0.995 * np.array(START))


def test_refusals():
    with pytest.raises(TypeError, match=r"For optax, use funclip\.stabilize"):
        bridge.stabilize(optax.sgd(0.1))
    with pytest.raises(ValueError, match="clips already"):
        bridge.stabilize(stabilized(torch.optim.SGD, (1.0, 1.0)))
