"""The clipper's state survives every usual way of saving an optimizer."""

import copy
import pickle
from pathlib import Path

import optax
import pytest
import torch
from oracles import assert_close, true_norm
from peers import need
from resuming import (
    DCP_OPTIONS,
    END,
    STOP,
    load_distributed,
    loss_at,
    save_distributed,
    train,
    wrapped,
)
from tensors import grads_of, holding, mlp
from torch.distributed.checkpoint import DefaultLoadPlanner

import funclip
from funclip import bridge

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:TypedStorage"
)
SAVED = Path(__file__).parent.parent / "saved"


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=0.1)


def started(make, steps=0):
    model = mlp()
    train(model, optimizer := make(model), 0, steps)
    return model, optimizer


def assert_ends_as_if_unbroken(make, model, optimizer):
    assert_close(train(model, optimizer, STOP, END), list(started(make, END)[0].parameters()), 0)


def test_the_spike_shows_a_lost_history():
    model, optimizer = started(lambda model: wrapped(adam(model)), STOP)
    forgetful = wrapped(optimizer._optimizer)
    with pytest.raises(AssertionError):
        assert_ends_as_if_unbroken(lambda model: wrapped(adam(model)), model, forgetful)


@pytest.mark.parametrize("kind", DCP_OPTIONS)
def test_distributed_checkpoint(kind, tmp_path):
    def make(model):
        return wrapped(adam(model), skip_above=funclip.spike_limit(4))

    save_distributed(*started(make, STOP), kind, tmp_path)
    load_distributed(*(resumed := started(make)), kind, tmp_path)
    assert_ends_as_if_unbroken(make, *resumed)


def test_saving_an_optimizer_without_state_is_no_step(tmp_path):
    def make(model):
        clipper = funclip.clip_by_global_norm(optax.ema(0.5))
        return bridge.GradientClippingOptimizer(torch.optim.SGD(model.parameters(), 0.01), clipper)

    save_distributed(*(going := started(make, STOP)), "sharded", tmp_path)
    assert_ends_as_if_unbroken(make, *going)


def test_a_distributed_checkpoint_from_before_the_history_was_kept(tmp_path):
    old = started(adam, STOP)
    save_distributed(*old, "sharded", tmp_path)
    model, optimizer = started(lambda model: wrapped(adam(model)))
    planner = DefaultLoadPlanner(allow_partial_load=True)
    load_distributed(model, optimizer, "sharded", tmp_path, planner=planner)
    assert_close(optimizer.state_dict()["state"], old[1].state_dict()["state"], 0)


def keyed(torchrec, model):
    return torchrec.KeyedOptimizerWrapper(
        dict(model.named_parameters()), lambda params: torch.optim.Adam(params, 0.01, eps=0.1)
    )


@pytest.mark.parametrize("nesting", ["outside", "inside", "both", "under warm-up"])
def test_torchrecs_combined_optimizer(torchrec, nesting, tmp_path):
    def make(model):
        inner = keyed(torchrec, model)
        if nesting in ("inside", "both"):
            inner = torchrec.CombinedOptimizer([("dense", inner)])
        optimizer = wrapped(inner)
        if nesting == "under warm-up":
            optimizer = torchrec.WarmupOptimizer(optimizer, [], lr=0.01)
        if nesting != "inside":
            optimizer = torchrec.CombinedOptimizer([optimizer])
        optimizer.init_state()
        optimizer.zero_grad()
        return optimizer

    model, optimizer = started(make, STOP)
    torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "saved")
    resumed = started(make)
    for part, state in zip(resumed, torch.load(tmp_path / "saved", weights_only=True), strict=True):
        part.load_state_dict(state)
    assert_ends_as_if_unbroken(make, *resumed)


def test_a_combined_checkpoint_from_before_the_history_was_kept(torchrec):
    _, old = started(lambda model: torchrec.CombinedOptimizer([keyed(torchrec, model)]), STOP)
    inner = keyed(torchrec, mlp())
    inner.init_state()
    torchrec.CombinedOptimizer([inner]).load_state_dict(old.state_dict())  # before it is wrapped
    assert_close(wrapped(inner).state_dict()["state"], old.state_dict()["state"], 0)


@pytest.mark.filterwarnings("ignore")
def test_accelerates_save_state(tmp_path):
    def make(model):
        make.accelerator = need("accelerate").Accelerator(cpu=True)
        return make.accelerator.prepare(model, wrapped(adam(model)))[1]

    started(make, STOP)
    make.accelerator.save_state(tmp_path)
    resumed = started(make)
    make.accelerator.load_state(tmp_path)
    assert_ends_as_if_unbroken(make, *resumed)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("kind", ["plain", "several", "keyed"])
def test_a_copy_is_an_independent_twin(twin, kind):
    def make(model):
        if kind == "keyed":
            return wrapped(keyed(need("torchrec.optim"), model))
        inner = adam(model) if kind == "plain" else [adam(model[0]), adam(model[2])]
        optimizer = wrapped(inner, skip_above=lambda step: 1e9)
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)  # it patches `step`
        return optimizer

    original = started(make, STOP)
    assert_ends_as_if_unbroken(make, *twin(original))
    assert_ends_as_if_unbroken(make, *original)


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["fast", "general"])
def test_a_pickled_clipper_goes_on(wrap):
    model = mlp()
    clipper = bridge.Clipper(model, wrap(funclip.adagc(warmup_steps=1)))
    loss_at(model, 0).backward()
    clipper()
    results = []
    for m, clip in (pickle.loads(pickle.dumps((model, clipper))), (model, clipper)):
        m.zero_grad()
        loss_at(m, 6).backward()
        results.append((clip(), grads_of(m.parameters())))
    assert_close(*results, 0)


def by_name(names, tx=None, **options):
    sizes = {"a": 0.1, "b": 0.5}
    named = {name: holding([sizes.get(name[-1], 1)])[0] for name in names}
    tx = tx or funclip.adagc(warmup_steps=1, track_leaves=True)
    return named, bridge.Clipper(named, tx, **options)


@pytest.mark.parametrize("names", [["b", "a"], ["module._orig_mod.b", "module._orig_mod.a"]])
def test_histories_follow_names(names):
    _, first = by_name("ab")
    first()
    named, second = by_name(names)
    second.load_state_dict(first.state_dict())
    assert_close(list(second.leaf_norms().values()), [0.5, 0.1])
    for p in named.values():
        p.grad.fill_(100)
    second()
    assert_close(grads_of(named.values()), [0.52, 0.104])


def test_histories_of_other_names_are_refused():
    with pytest.raises(ValueError, match="other names"):
        by_name("ac")[1].load_state_dict(by_name("ab")[1].state_dict())


def test_a_saved_state_with_names_goes_on():
    named, clipper = by_name("ba")
    clipper.load_state_dict(torch.load(SAVED / "format-2" / "adagc.pt", weights_only=True))
    for p in named.values():
        p.grad.fill_(100)
    clipper()
    assert_close(grads_of(named.values()), [0.52, 0.104])


@pytest.mark.parametrize(
    ("clipper", "keeps_history"),
    [
        (funclip.autoclip(50, window=8, track_leaves=True), True),
        (funclip.autoclip(50, window=9), False),
        (funclip.adagc(max_norm=1e9), False),
    ],
)
def test_another_clipper_keeps_the_moments_if_told_to(clipper, keeps_history):
    model, old = started(lambda model: wrapped(adam(model)), STOP)
    with pytest.raises(ValueError, match="restart_on_mismatch"):
        bridge.GradientClippingOptimizer(adam(model), clipper).load_state_dict(old.state_dict())
    new = bridge.GradientClippingOptimizer(adam(model), clipper, restart_on_mismatch=True)
    with pytest.warns(UserWarning, match="start anew"):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_close(new.state_dict()["state"], old.state_dict()["state"], 0)
    loss_at(model, 6).backward()
    new.step()
    assert (true_norm(grads_of(model.parameters())) < 100) == keeps_history
