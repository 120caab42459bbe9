"""Histories follow parameters and checkpoints as users change them."""

import copy
import gc
import weakref

import pytest
import torch
from oracles import assert_close
from tensors import holding
from torch.nn.utils import prune

import funclip
from funclip import bridge


def fill(model, **sizes):
    for name, p in model.named_parameters():
        p.grad = torch.full_like(p, sizes[name.removesuffix("_orig")])


@pytest.mark.parametrize("copied", [False, True])
def test_histories_follow_tensors_that_are_renamed(copied):
    model = torch.nn.Linear(1, 1)
    clipper = bridge.Clipper(model, funclip.adagc(warmup_steps=1, max_norm=1e3))
    fill(model, weight=100, bias=0.01)
    clipper()
    model, clipper = copy.deepcopy((model, clipper)) if copied else (model, clipper)
    prune.identity(model, "weight")
    fill(model, weight=100, bias=0.01)
    clipper()
    assert_close([model.weight_orig.grad.item(), model.bias.grad.item()], [100, 0.01])


def test_parameters_that_were_replaced_are_let_go():
    optimizer = bridge.stabilize(torch.optim.SGD(holding([1.0])))
    optimizer.step()
    old = weakref.ref(optimizer.param_groups[0]["params"][0])
    optimizer.param_groups[0]["params"] = holding([2.0])
    gc.collect()
    assert old() is None
    optimizer.step()
    assert optimizer.last_total_grad_norm == 2


def stepped(tx):
    inner = torch.optim.Adam(holding([3.0], [4.0]))
    optimizer = bridge.GradientClippingOptimizer(inner, tx, skip_nonfinite=True)
    optimizer.step()
    return optimizer


def test_a_history_that_was_dropped_starts_anew():
    optimizer = stepped(funclip.autoclip())
    saved = optimizer.state_dict()
    del saved["funclip"]
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["funclip"]["state"]["clip_state/step_count"] == 0


@pytest.mark.parametrize("wrong", [3, "text", [1], {1: 2}, torch.ones(2), b"bytes"], ids=repr)
@pytest.mark.parametrize("path", ["", "format", "state", "state.clip_state/grad_norm"])
def test_a_wrong_type_under_any_key_is_refused(path, wrong):
    optimizer = stepped(funclip.autoclip())
    saved = node = optimizer.state_dict()
    *above, last = ["funclip", *filter(None, path.split("."))]
    for key in above:
        node = node[key]
    node[last] = wrong
    with pytest.raises(ValueError, match="state"):
        optimizer.load_state_dict(saved)


def test_a_reference_of_zero_is_refused():
    optimizer = stepped(funclip.adagc())
    saved = optimizer.state_dict()
    saved["funclip"]["state"]["clip_state/rule_state/reference_norms"][0] = 0
    with pytest.raises(ValueError, match="holds a zero"):
        optimizer.load_state_dict(saved)


def muon_and_adamw():
    matrix, vector = holding(torch.ones(2, 2), [1.0])
    return torch.optim.Muon([matrix]), torch.optim.AdamW([vector])


def test_one_cycle_schedules_several_as_it_does_each():
    joined, apart = muon_and_adamw(), muon_and_adamw()
    optimizers = [bridge.GradientClippingOptimizer(joined), *apart]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(x, 0.1, 10) for x in optimizers]
    for _ in range(4):
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    for ours, theirs in zip(joined, apart, strict=True):
        assert_close(list(ours.state.values()), list(theirs.state.values()), 0)


def test_the_state_of_several_can_be_cleared():
    optimizer = bridge.GradientClippingOptimizer(parts := muon_and_adamw())
    optimizer.step()
    assert len(optimizer.state) == 2
    optimizer.state.clear()
    assert not any(part.state for part in parts)


def test_an_interrupt_leaves_no_scale_behind(monkeypatch):
    inner = torch.optim.AdamW(holding([80.0]), fused=True)
    optimizer, scaler = bridge.stabilize(inner), torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(torch.ones(()))
    release = optimizer._fused.release

    def interrupted():
        monkeypatch.undo()
        assert "grad_scale" in vars(inner)
        raise KeyboardInterrupt

    monkeypatch.setattr(optimizer._fused, "release", interrupted)
    with pytest.raises(KeyboardInterrupt):
        scaler.step(optimizer)
    assert optimizer._fused.release == release
    assert not hasattr(optimizer, "grad_scale")
