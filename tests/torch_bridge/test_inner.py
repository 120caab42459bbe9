"""The wrapper around unusual optimizers, and several: clipped once, or the user is told why not."""

import inspect
import math

import pytest
import torch
from oracles import assert_close, true_norm
from peers import need
from tensors import batch, grads_of, holding, mlp

import funclip
from funclip import bridge
from funclip.bridge import GradientClipping, GradientClippingOptimizer

NORM = GradientClipping.NORM


def around(kind, values=(3, 4)):
    params = holding(list(values))
    return params, GradientClippingOptimizer(kind(params, 1.0), NORM, 1.0)


class NeedsClosure(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


class NeedsPhase(torch.optim.SGD):
    def step(self, closure=None, *, phase):
        self.phase = phase
        return super().step(closure)


class IgnoresClosure(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


class TakesNothing(torch.optim.SGD):
    def step(self):
        super().step()


class Duck:
    def __init__(self, params, rate):
        self.param_groups = [{"params": params, "lr": rate}]

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data -= p.grad


@pytest.mark.parametrize("kind", [NeedsClosure, IgnoresClosure, TakesNothing, Duck])
@pytest.mark.parametrize("closure", [None, lambda: 7.0])
def test_any_signature_steps_on_clipped_gradients(kind, closure):
    params, optimizer = around(kind)
    assert optimizer.step(closure) == (closure and 7.0)
    assert_close(params, [0.4, 0.2], rtol=1e-5)


def test_arguments_and_attributes_reach_the_inner_optimizer():
    params = holding([3, 4])
    optimizer = GradientClippingOptimizer(inner := NeedsPhase(params), NORM)
    optimizer.step(phase=1)
    assert optimizer.phase == 1
    optimizer.phase = 2
    assert (inner.phase, "phase" in vars(optimizer)) == (2, False)


def test_a_closure_that_is_passed_on_and_never_called_raises():
    class Delegates(IgnoresClosure):
        def step(self, closure=None):
            super().step(closure)

    params, optimizer = around(Delegates)
    with pytest.raises(RuntimeError, match="never called its closure"):
        optimizer.step(lambda: 0.0)
    assert params[0].tolist() == [1, 1]


@pytest.mark.parametrize("closure", [None, lambda: 0.0])
def test_gradients_made_inside_the_step_are_refused(closure):
    class Makes(torch.optim.SGD):
        def step(self, closure=None):
            if closure is not None:
                closure()
            self.param_groups[0]["params"][0].grad = torch.full((2,), self.size)
            super().step()

    params, optimizer = around(Makes)
    optimizer._optimizer.size = 100.0
    with pytest.raises(RuntimeError, match="replaces gradients"):
        optimizer.step(closure)
    optimizer.size = 0.0  # as some do for the parameters that have no gradient
    optimizer.step(closure)
    assert params[0].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore")
def test_opacus_goes_outside():
    opacus = need("opacus")
    model = opacus.GradSampleModule(mlp())
    options = {"noise_multiplier": 100.0, "max_grad_norm": 1.0, "expected_batch_size": 4}
    inner = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="give the wrapper to Opacus"):
        GradientClippingOptimizer(opacus.optimizers.DPOptimizer(inner, **options), NORM)
    private = opacus.optimizers.DPOptimizer(GradientClippingOptimizer(inner, NORM, 1.0), **options)
    model(batch(0)).sum().backward()
    private.step()
    assert_close(true_norm(grads_of(model.parameters())), 1)


class Proxy:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)


@pytest.mark.parametrize("way", ["unscale the inner", "proxy", "proxy, unscaled", "unscale both"])
def test_a_scaler_unscales_once(way):
    params, scaler = holding(None), torch.amp.GradScaler("cpu")
    inner = torch.optim.SGD(params, 1.0)
    given = optimizer = GradientClippingOptimizer(inner, NORM, 1.0)
    scaler.scale(params[0] @ torch.tensor([0.3, 0.4])).backward()
    if way.startswith("proxy"):
        given = Proxy(optimizer)
    for target in {"proxy": [], "proxy, unscaled": [given], "unscale both": [inner, given]}.get(
        way, [inner]
    ):
        scaler.unscale_(target)
    if way == "unscale both":
        with pytest.raises(RuntimeError, match="unscaled twice"):
            scaler.step(given)
        assert params[0].tolist() == [1, 1]
    else:
        scaler.step(given)
        assert_close([params, optimizer.last_total_grad_norm], [0.7, 0.6, 0.5])


def test_an_edit_through_data_after_an_early_clip_is_clipped():
    params, optimizer = around(torch.optim.SGD)
    optimizer.clip_grad_norm_()
    params[0].grad.data.mul_(100)
    optimizer.step()
    assert_close(params, [0.4, 0.2], rtol=1e-5)


def test_limits_from_torch_and_from_python():
    params, limit = holding([3, 4]), torch.tensor(1.0, dtype=torch.bfloat16, requires_grad=True)
    clipper = funclip.clip_by_global_norm(limit)
    GradientClippingOptimizer(torch.optim.SGD(params), clipper, skip_above=limit * 9).step()
    assert_close(params[0].grad, [0.6, 0.8])
    branching = funclip.clip_by_global_norm(lambda step: 1.0 if step < 10 else 2.0)
    with pytest.raises(TypeError, match=r"jnp\.where"):
        bridge.Clipper(params, branching)()


def test_it_has_all_that_torchrecs_wrapper_has(torchrec):
    dummy = need("torchrec.optim.test_utils").DummyKeyedOptimizer
    results = []
    for module in (bridge, torchrec):
        params = holding([3, 4], None, [], [12])
        inner = dummy(dict(zip("abcd", params, strict=True)), {}, [{"params": params}])
        optimizer = module.GradientClippingOptimizer(inner, module.GradientClipping.NORM, 6.5)
        norm, grads = optimizer.compute_total_grad_norm()
        optimizer.set_optimizer_step(3)
        optimizer.update_hyper_parameters({})
        optimizer.save_param_groups(True)
        optimizer.step()
        saved = optimizer.state_dict()["param_groups"]
        results.append(
            (norm, grads, optimizer.last_total_grad_norm, saved[0]["params"] == [*"abcd"])
        )
        public = {name for name in dir(optimizer) if not name.startswith("_")}
        ours = optimizer if module is bridge else ours  # noqa: F821
    assert_close(*results)
    assert {name for name in public if not hasattr(ours, name)} == set()
    assert inspect.signature(ours.compute_total_grad_norm).parameters == {}


def muon_and_adamw(model, fused=False):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    first = (
        torch.optim.SGD(matrices, 0.02, 0.9, fused=True)
        if fused
        else torch.optim.Muon(matrices, 0.02)
    )
    return [first, torch.optim.AdamW(vectors, 0.01, eps=0.1, fused=fused)]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_several_optimizers_share_one_norm_and_one_verdict(device, fused, scaled):
    model, twin = mlp().to(device), mlp().to(device)
    inner, bare = muon_and_adamw(model, fused), muon_and_adamw(twin, fused)
    optimizer = GradientClippingOptimizer(inner, NORM, 0.5, skip_nonfinite=True)
    scaler = torch.amp.GradScaler(device, 1024.0, enabled=scaled)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (optimizer, *bare)]
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(model(batch(step).to(device)).square().sum()).backward()
        if step == 2:
            model[2].bias.grad[0] = math.nan  # which only the second optimizer holds
        else:
            twin.zero_grad()
            twin(batch(step).to(device)).square().sum().backward()
            bridge.clip_grad_norm_(twin.parameters(), 0.5)
            for o in bare:
                o.step()
        scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
    assert_close(list(model.parameters()), list(twin.parameters()), 1e-4, 1e-5)


def test_several_optimizers_call_a_closure_once_and_save_as_one():
    model, calls = mlp(), []
    optimizer, resumed = (GradientClippingOptimizer(muon_and_adamw(model), NORM) for _ in "ab")
    optimizer.step(lambda: calls.append(model(batch(0)).sum().backward()))
    resumed.load_state_dict(optimizer.state_dict())
    assert len(calls) == 1
    assert_close(*([o.state[p] for p in model.parameters()] for o in (optimizer, resumed)), 0)
    with pytest.raises(ValueError, match="groups of"):
        resumed.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: [], ValueError, "at least one"),
        (lambda p: [torch.optim.SGD(p), torch.optim.Adam(p)], ValueError, "only one of them"),
        (lambda p: [torch.optim.LBFGS(p)], ValueError, "LBFGS"),
        (lambda p: p, TypeError, "got Parameter"),
    ],
)
def test_bad_lists_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        GradientClippingOptimizer(make(holding([1])), NORM)
