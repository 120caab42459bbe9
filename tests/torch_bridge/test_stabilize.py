import copy
import io
import pickle
from functools import partial

import numpy as np
import optax
import pytest
import torch
from oracles import assert_close, rough_gradients
from tensors import holding

from funclip import bridge

OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "fused adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "muon": torch.optim.Muon,
}


def gradients(seed):
    return torch.tensor(0.3 * rough_gradients(seed)).view(-1, 2, 2)


def start(name, device="cpu"):
    weight = torch.tensor([[3.0, -1.0], [2.0, 0.5]], device=device, requires_grad=True)
    return OPTIMIZERS[name]([weight], lr=0.1)


def train(optimizer, grads, scaler=None):
    (weight,) = optimizer.param_groups[0]["params"]
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for grad in grads:
        optimizer.zero_grad()
        scaler.scale((weight * grad.to(weight)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight


def train_by_hand(optimizer, grads, limit=1.0):
    (weight,) = optimizer.param_groups[0]["params"]
    for grad in grads:
        weight.grad = grad.to(weight, copy=True)
        if torch.nn.utils.clip_grad_norm_(weight, limit).isfinite():
            optimizer.step()
    return weight


def assert_same_weights(name, ours, theirs):
    # Muon works in bfloat16, where the factor's last bit can change a rounding.
    assert_close(ours, theirs, 1e-5, 2e-3 if name == "muon" else 1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("limit", [(), (0.2,)], ids=["default", "0.2"])
@pytest.mark.parametrize("scaled", [False, True])
def test_it_gives_the_weights_of_torch_s_clip_without_the_bad_step(device, name, limit, scaled):
    optimizer, grads = bridge.stabilize(start(name, device), *limit), gradients(0)
    ours = train(optimizer, grads, torch.amp.GradScaler(device, 1024.0, enabled=scaled))
    assert_same_weights(name, ours, train_by_hand(start(name, device), grads, *limit))
    norms = grads.double().norm(dim=(1, 2))
    assert_close(optimizer.metrics()["usual_norm"], np.median(norms[norms.isfinite()][-32:]), 1e-5)
    assert optimizer.metrics()["skipped_total"] == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("way", ["wrap", "load"])
def test_moving_in_mid_run_changes_no_weight(name, way):
    old, new = start(name), start(name)
    for optimizer in (old, new):
        train_by_hand(optimizer, gradients(1))
    if way == "load":
        new.state.clear()
    new = bridge.stabilize(new)
    if way == "load":
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_same_weights(name, train(new, gradients(2)), train_by_hand(old, gradients(2)))


def test_a_schedule_resumes_and_pickles():
    schedule = optax.linear_schedule(2.0, 1.0, 10)
    first, loaded = (bridge.stabilize(start("sgd"), schedule) for _ in range(2))
    train(first, torch.ones(5, 2, 2))
    torch.save(first.state_dict(), saved := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    for optimizer in (first, loaded, pickle.loads(pickle.dumps(first))):
        train(optimizer, torch.full((1, 2, 2), 9.0))
        assert_close(
            [optimizer.metrics()[key] for key in ("clip_threshold", "usual_norm")], [1.5, 2]
        )


@pytest.mark.parametrize(
    "options", [{"min_norm": 0.3}, {"max_step": None}, {"max_norm": "auto"}, {"max_norm": None}]
)
def test_a_setting_that_it_does_not_have_is_refused(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        bridge.stabilize(start("sgd"), **options)


def test_refusals():
    with pytest.raises(TypeError, match=r"For optax, use funclip\.stabilize"):
        bridge.stabilize(optax.sgd(0.1))
    with pytest.raises(ValueError, match="clips already"):
        bridge.stabilize(bridge.stabilize(start("sgd")))


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_that_only_skips_raises_at_the_100th_step(device, fused):
    (weight,) = holding(torch.ones(1, device=device))
    optimizer = bridge.stabilize(torch.optim.Adam([("w", weight)], fused=fused))
    for value in [1] * 30 + [torch.nan] * 99 + [1] + [torch.nan] * 99:
        weight.grad.fill_(value)
        optimizer.step()
    resumed = bridge.stabilize(torch.optim.Adam([("w", weight)], fused=fused))
    resumed.load_state_dict(optimizer.state_dict())
    for each in (optimizer, resumed):
        with pytest.raises(RuntimeError, match=r"last 100 steps were all skipped.*'w'"):
            each.step()
    assert weight.isfinite()
