"""Settings that would give a wrong result give the right one, or are refused."""

import copy
import math

import numpy as np
import optax
import pytest
import torch
from oracles import assert_close
from peers import need
from tensors import batch, holding, mlp

import funclip
from funclip import bridge
from funclip.bridge import GradientClipping, GradientClippingOptimizer

NORM, VALUE, NONE = GradientClipping


@pytest.mark.parametrize("clipping", [NORM, VALUE, funclip.zclip(), optax.clip(1.0)], ids=range(4))
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_wrapper_that_clips_skips_and_says_so_once(device, caplog, clipping, bad):
    params = holding(torch.tensor([bad, 1.0], device=device))
    inner = torch.optim.Adam(params)
    optimizer = GradientClippingOptimizer(inner, clipping)
    for _ in range(2):
        params[0].grad[0] = bad
        optimizer.step()
    assert (params[0].tolist(), inner.state) == ([1, 1], {})
    assert ["was skipped" in x and "model=" in x for x in caplog.messages] == [True]
    if isinstance(clipping, GradientClipping):
        assert optimizer.state_dict() == torch.optim.Adam(params).state_dict()


@pytest.mark.parametrize("options", [{}, {"clipping": NORM, "skip_nonfinite": False}], ids=str)
def test_one_that_does_not_clip_or_is_told_not_to_skip_steps(options):
    params = holding([math.nan])
    GradientClippingOptimizer(torch.optim.SGD(params), **options).step()
    assert params[0].isnan()


@pytest.mark.parametrize("options", [{"max_gradient": 0.1}, {"norm_type": 2.0}], ids=str)
def test_a_setting_beside_a_transformation_is_refused_even_at_its_default(options):
    with pytest.raises(ValueError, match="don't apply"):
        GradientClippingOptimizer(torch.optim.SGD(holding([1])), funclip.zclip(), **options)


def test_a_limit_without_a_mode_is_refused():
    class Subclass(GradientClippingOptimizer):
        def __init__(self, optimizer, limit):
            super().__init__(optimizer, max_gradient=limit)

    inner = torch.optim.SGD(holding([1]))
    with pytest.raises(ValueError, match="nothing would be clipped"):
        GradientClippingOptimizer(inner, max_gradient=1.0)
    with pytest.raises(ValueError, match="nothing would be clipped"):
        Subclass(inner, 1.0)
    GradientClippingOptimizer(inner, clipping=NONE, max_gradient=1.0)


@pytest.mark.parametrize(
    "tx",
    [
        funclip.guard(funclip.clip_by_global_norm(1.0), optax.identity()),
        optax.chain(funclip.stabilize(optax.sgd(1.0))),
    ],
)
def test_a_guard_is_no_transformation(tx):
    with pytest.raises(ValueError, match=r"bridge\.stabilize"):
        bridge.Clipper(holding([1]), tx)
    with pytest.raises(ValueError, match=r"bridge\.stabilize"):
        GradientClippingOptimizer(torch.optim.SGD(holding([1])), tx)


@pytest.mark.parametrize("kind", [lambda x: x, lambda x: filter(torch.is_tensor, x)], ids="gf")
def test_a_spent_iterator_is_refused(kind):
    torch.optim.SGD(parameters := kind(mlp().parameters()))
    with pytest.raises(ValueError, match="nothing left in it"):
        bridge.Clipper(parameters, funclip.zclip())
    with pytest.raises(ValueError, match="nothing left in it"):
        bridge.clip_grad_norm_(parameters, 1.0)


LIMITS = {
    "max_gradient": lambda inner, x: GradientClippingOptimizer(inner, NORM, x),
    "stabilize": bridge.stabilize,
    "skip_above": lambda inner, x: bridge.stabilize(inner, skip_above=x),
    "a group's": lambda inner, x: GradientClippingOptimizer(
        inner, funclip.clip_by_group({0: funclip.clip_by_value(x)}, 0)
    ),
}


@pytest.mark.parametrize("name", LIMITS)
@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_a_limit_that_is_changed_in_place_is_refused(name, array):
    params, limit = holding([0.5]), array(1.0)
    optimizer = LIMITS[name](torch.optim.SGD(params, 1.0), limit)
    optimizer.step()
    limit *= 0.25
    with pytest.raises(ValueError, match=r"changed to 0\.25.*schedule"):
        optimizer.step()
    assert (params[0].item(), params[0].grad.item()) == (0.5, 0.5)


def step_in_hooks(parameters):
    def step(p):
        p.data -= p.grad
        p.grad = None

    for p in parameters:
        p.register_post_accumulate_grad_hook(step)


def fuse_in_backward(parameters):
    optim = need("torch.distributed.optim")
    optim._apply_optimizer_in_backward(torch.optim.SGD, parameters, {"lr": 1.0})


@pytest.mark.parametrize("attach", [step_in_hooks, fuse_in_backward])
@pytest.mark.parametrize("when", ["before", "after"])
def test_parameters_that_step_in_the_backward_pass_must_be_left_out(attach, when):
    def one_step(make):
        model = mlp()
        if when == "before":
            attach(model[0].parameters())
        step = make(model)
        if when == "after":
            attach(model[0].parameters())
        model(batch(0)).sum().backward()
        step()
        return model

    def wrapper(model, tx):
        return GradientClippingOptimizer(torch.optim.SGD(model.named_parameters()), tx).step

    fixed = funclip.clip_by_global_norm(0.5)
    for make in (lambda model: wrapper(model, fixed), lambda model: bridge.Clipper(model, fixed)):
        with pytest.raises(ValueError, match=r"\['0.weight', '0.bias'\] step during the backward"):
            one_step(make)
    aside = funclip.clip_by_group({"on": fixed, "off": None}, {"0": "off", "2": "on"})
    head = one_step(lambda model: wrapper(model, aside))[2]
    assert_close(torch.nn.utils.get_total_norm([head.weight.grad, head.bias.grad]), 0.5)


def test_a_hook_that_only_looks_is_allowed_and_ours_go():
    model, (unused,) = mlp(), holding(None)
    parameters = [*model.parameters(), unused]
    for p in parameters:
        p.register_post_accumulate_grad_hook(lambda p: None)
    optimizer = bridge.stabilize(torch.optim.SGD(parameters))
    model(batch(0)).sum().backward()
    optimizer.step()
    assert [len(p._post_accumulate_grad_hooks) for p in parameters] == [1] * 5


@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_a_nan_in_a_group_set_aside_is_skipped(cpu_route, scale):
    tx = funclip.clip_by_group({"a": funclip.zclip(), "b": None}, {"a": "a", "b": "b"})
    a, b = holding([0.5], [math.nan])
    optimizer = GradientClippingOptimizer(torch.optim.SGD([("a", a), ("b", b)], 1.0), tx)
    scaler = torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert (a.item(), b.item(), optimizer.metrics()["skipped_nonfinite"]) == (1, 1, 1)


@pytest.mark.parametrize("incidents", [False, True])
@pytest.mark.parametrize("clips_first", [False, True])
def test_a_loop_that_clips_first_is_told_once(cpu_route, caplog, incidents, clips_first):
    model = mlp()
    inner = torch.optim.AdamW(model.parameters())
    optimizer = GradientClippingOptimizer(inner, funclip.zclip(), incidents=incidents)
    for step in range(50):
        optimizer.zero_grad()
        model(batch(step)).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3 if clips_first else math.inf)
        optimizer.step()
    assert ["were all 0.3." in x for x in caplog.messages] == [True] * clips_first


def test_a_history_of_another_norm_type_is_refused():
    def clipper(order, **options):
        return bridge.Clipper(holding([3, 4]), funclip.autoclip(norm_type=order), **options)

    (old := clipper(1))()
    saved = old.state_dict()
    with pytest.raises(ValueError, match=r"norm_type 1\.0, not 2\.0"):
        clipper(2).load_state_dict(saved)
    with pytest.warns(UserWarning, match="rule_state"):
        (new := clipper(2, restart_on_mismatch=True)).load_state_dict(saved)
    new()
    assert new.metrics()["clip_threshold"] == 5


class SharpnessAware(torch.optim.Optimizer):
    """Foret et al., arXiv 2010.01412: the gradient is taken a little way uphill."""

    def __init__(self, params, makes_first_pass=True):
        super().__init__(params, {})
        self.base = torch.optim.SGD(self.param_groups, 0.1, 0.9)
        (self.weight,), self.makes_first_pass = params, makes_first_pass

    @torch.no_grad()
    def first_step(self):
        self.state[self.weight]["start"] = self.weight.clone()
        self.weight += 0.05 * self.weight.grad / self.weight.grad.norm()

    @torch.no_grad()
    def second_step(self):
        self.weight.copy_(self.state[self.weight]["start"])
        self.base.step()

    def step(self, closure):
        if self.makes_first_pass:
            closure()
        self.first_step()
        loss = closure()
        self.second_step()
        return loss


def test_a_sharpness_aware_optimizer_s_two_methods_are_refused():
    params = holding([60.0, 80.0])
    optimizer = bridge.stabilize(SharpnessAware(params))
    for method in (optimizer.first_step, optimizer.second_step):
        with pytest.raises(RuntimeError, match="without clipping"):
            method()
    assert params[0].tolist() == [1, 1]


SEVERAL_PASSES = {
    "sharpness-aware": SharpnessAware,
    "the first pass is the user's": lambda params: SharpnessAware(params, makes_first_pass=False),
    "lbfgs": lambda params: torch.optim.LBFGS(params, 0.1, max_iter=3),
}


def step_with_passes(optimizer, bad_pass=None):
    (weight,), passes = optimizer.param_groups[0]["params"], iter(range(99))

    def closure():
        optimizer.zero_grad()
        loss = (weight**4 @ torch.tensor([60.0, 80.0])) * (
            math.nan if next(passes) == bad_pass else 1
        )
        loss.backward()
        return loss

    if not getattr(optimizer, "makes_first_pass", True):
        closure()
    optimizer.step(closure)


@pytest.mark.parametrize("name", SEVERAL_PASSES)
@pytest.mark.parametrize("bad_pass", [0, 1])
@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_nan_in_either_pass_leaves_all_as_it_was(name, bad_pass, good_steps):
    params = holding(None)
    optimizer = bridge.stabilize(inner := SEVERAL_PASSES[name](params), max_consecutive_skips=2)
    for _ in range(good_steps):
        step_with_passes(optimizer)
    before = copy.deepcopy((params, inner.state_dict()["state"]))
    step_with_passes(optimizer, bad_pass)
    torch.testing.assert_close((params, inner.state_dict()["state"]), before, rtol=0, atol=0)
    assert optimizer.state_dict()["funclip"]["state"]["clip_state/step_count"] == good_steps + 1
    with pytest.raises(RuntimeError, match="last 2 steps were all skipped"):
        step_with_passes(optimizer, bad_pass)
    torch.testing.assert_close(params, before[0], rtol=0, atol=0)


def test_by_a_closure_a_sharpness_aware_step_is_clipped():
    params = holding(None)
    step_with_passes(bridge.stabilize(SharpnessAware(params)))
    assert_close((params[0] - 1).norm(), 0.1, 1e-5)
