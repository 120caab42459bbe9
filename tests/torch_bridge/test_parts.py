"""Stacked layers, groups and limits on the loss, against the core and against plain tensors."""

import math
import pickle

import jax
import optax
import pytest
import torch
from catalog import make
from oracles import assert_close, true_norm
from tensors import grads_of, holding

import funclip
from funclip import bridge

SHAPES = {"actor.experts": (2, 3, 4), "actor.bias": (3,), "critic.weight": (4,), "frozen": (2,)}
LABELS = {"actor": "actor", "critic": "critic", "frozen": "aside"}
AXES = {"actor.experts": 1, "actor.bias": None, "critic": None}


def model(device="cpu", names=SHAPES):
    grads = {name: torch.randn(shape).to(device) for name, shape in SHAPES.items()}
    return dict(zip(names, holding(*map(grads.get, names)), strict=True))


def grouped(actor="adagc", critic="global", labels=LABELS, **options):
    clippers = {"actor": make(actor), "critic": make(critic), "aside": None}
    return funclip.clip_by_group(clippers, labels, layer_axes=AXES, **options)


@pytest.mark.parametrize("pair", [("adagc", "global"), ("leaf", "value"), ("unitwise", "autoclip")])
def test_groups_and_layers_agree_with_the_core(device, pair):
    named, tx = model(device), grouped(*pair, track_leaves=True)
    weights = {k: p.numpy(force=True) for k, p in named.items()}
    grads = {k: p.grad.numpy(force=True).copy() for k, p in named.items()}
    update = jax.jit(lambda: tx.update(grads, tx.init(weights), weights, output_axis_first=True))
    expected, state = update()
    clipper = bridge.Clipper(named, tx)
    clipper()
    assert_close({k: p.grad for k, p in named.items()}, expected, 2e-6)
    found, theirs = clipper.metrics(), funclip.metrics(state)
    assert_close({name: found[name] for name in theirs}, theirs, 2e-6)
    assert list(clipper.leaf_norms())[:2] == ["actor.experts[0]", "actor.experts[1]"]
    assert_close(clipper.leaf_norms(), funclip.leaf_norms(state, weights), 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["leaf", "unitwise"])
def test_a_stacked_tensor_is_clipped_as_its_layers(cpu_route, name, dtype):
    grad = torch.randn(2, 3, 4, 5, dtype=dtype)
    stacked, apart = holding(grad.clone()), holding(*grad.flatten(0, 1).clone())
    bridge.Clipper(stacked, make(name, layer_axes={"0": (0, 1)}))()
    bridge.Clipper(apart, make(name))()
    assert_close(stacked[0].grad.flatten(0, 1), torch.stack(grads_of(apart)))


def label_of(name):
    return "aside" if name == "frozen" else name.split(".")[0]


@pytest.mark.parametrize(
    "labels",
    [
        label_of,
        lambda name: "actor" if "actor" in name else "critic" if "critic" in name else "aside",
        lambda named: {name: label_of(name) for name in named},
        {f"module.{name}": label_of(name) for name in SHAPES},
    ],
    ids=["a name", "a name, by `in`", "all names", "dict"],
)
def test_ways_to_give_the_labels(labels):
    named = {f"module.{name}": p for name, p in model().items()}
    expected = true_norm(named["module.critic.weight"].grad)
    clipper = bridge.Clipper(named, grouped(labels=labels))
    clipper()
    assert_close(clipper.metrics()["critic/grad_norm"], expected)


def test_labels_need_names_and_errors_name_the_layer():
    clippers = {"a": make("global"), "b": make("global")}
    with pytest.raises(ValueError, match="without names"):
        bridge.Clipper(holding([1]), funclip.clip_by_group(clippers, lambda name: "a"))
    with pytest.raises(ValueError, match=r"no entry.*without names"):
        bridge.Clipper(holding([1]), grouped())
    named = model()
    named["actor.experts"].grad[1, 2, 0] = math.nan
    with pytest.raises(RuntimeError, match=r"Not finite: 'actor.experts\[2\]'"):
        bridge.Clipper(named, grouped(), error_if_nonfinite=True)()


def test_under_a_scaler_what_is_set_aside_is_unscaled_but_not_clipped(cpu_route):
    named = dict(zip("ab", holding([0], [0]), strict=True))
    tx = funclip.clip_by_group({"a": make("global"), "b": None}, {"a": "a", "b": "b"})
    optimizer = bridge.GradientClippingOptimizer(torch.optim.SGD(named.items(), 1, fused=True), tx)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(3 * named["a"].sum() + 4 * named["b"].sum()).backward()
    scaler.step(optimizer)
    assert_close([*named.values(), optimizer.last_total_grad_norm], [0, -3, 3])


def test_a_groups_history_follows_names_through_a_checkpoint():
    def wrapper(named, labels=LABELS):
        inner = torch.optim.SGD(named.items(), 0.1)
        limit = funclip.spike_limit(4, robust=True)
        return bridge.GradientClippingOptimizer(
            inner, grouped(labels=labels), skip_loss_above=limit
        )

    def history(optimizer):
        state = optimizer.state_dict()["funclip"]["state"]
        return state["clip_state/rule_state/by_label/actor/rule_state/reference_norms"]

    first, second = wrapper(named := model()), wrapper(model(names=list(SHAPES)[::-1]))
    first.step(value=-1.0)
    named["actor.bias"].grad[0] = math.nan
    first.step(value=-2.0)
    second.load_state_dict(first.state_dict())
    assert_close(history(second), history(first).roll(1))
    assert_close(pickle.loads(pickle.dumps(second)).metrics(), first.metrics())
    relabelled = wrapper(model(), {**LABELS, "actor.bias": "critic", "critic": "actor"})
    with pytest.raises(ValueError, match="other names"):
        relabelled.load_state_dict(first.state_dict())


@pytest.mark.parametrize("way", ["value", "closure", "early"])
def test_the_wrapper_judges_the_loss_as_guard_does(device, way):
    losses, options = [-3, -2.5, -2.9, 50, math.nan, -2.8], {"skip_above": 9.0}
    options["skip_loss_above"] = funclip.spike_limit(4, robust=True)
    (p,) = holding(torch.tensor([0.5], device=device))
    inner = torch.optim.SGD([p], 1.0, fused=True)
    optimizer = bridge.GradientClippingOptimizer(inner, make("global"), **options)
    tx = funclip.guard(make("global"), optax.sgd(1.0), **options)
    state, update = tx.init(0.0), jax.jit(tx.update)
    for loss in map(float, losses):
        if way == "early":
            optimizer.clip_grad_norm_(value=loss)
        closure = (lambda x=loss: torch.tensor(x, requires_grad=True)) if way == "closure" else None
        optimizer.step(closure, value=loss if way == "value" else None)
        _, state = update(0.5, state, value=loss)
        found, theirs = optimizer.metrics(), funclip.metrics(state)
        del theirs["loss_scale"]
        assert_close({name: found[name] for name in theirs}, theirs)
    assert_close(p, -1)


def test_a_missing_loss_is_refused_before_anything_changes():
    (p,) = holding([3, 4])
    inner = torch.optim.SGD([p], 1.0)
    optimizer = bridge.GradientClippingOptimizer(inner, make("global"), skip_loss_above=1.0)
    with pytest.raises(ValueError, match=r"step\(value=loss\)"):
        optimizer.step()
    with pytest.raises(ValueError, match="real scalar"):
        optimizer.step(value=torch.ones(2))
    assert_close([p, p.grad], [1, 1, 3, 4])
