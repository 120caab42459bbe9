import copy
import inspect
import math

import optax
import pytest
import torch
from catalog import adaptive
from oracles import assert_close, true_norm
from tensors import batch, grads_of, holding, mlp

import funclip
from funclip import bridge
from funclip.bridge import GradientClipping, GradientClippingOptimizer
from funclip.bridge._grads import gradients

NORM, VALUE, NONE = GradientClipping


def backward(model, step):
    model.zero_grad()
    weight = next(model.parameters())
    loss = model(batch(step).to(weight)).square().sum()
    loss.backward()
    return loss


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()


def test_the_signature_begins_with_torchrecs(torchrec):
    def described(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, str(p.default)) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert described(GradientClippingOptimizer) == described(torchrec.GradientClippingOptimizer)


@pytest.mark.parametrize("mode", ["NORM", "VALUE", "NONE"])
@pytest.mark.parametrize("order", [1, 2, "inf"])
@pytest.mark.parametrize("track", [False, True])
def test_it_agrees_with_torchrec(torchrec, mode, order, track):
    results = []
    for module in (bridge, torchrec):
        model = mlp()
        keyed = torchrec.KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.Adam)
        optimizer = module.GradientClippingOptimizer(
            keyed, module.GradientClipping[mode], norm_type=order, track_grad_norm=track
        )
        combined = torchrec.CombinedOptimizer([optimizer])
        train(model, combined, range(3))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        norm = optimizer.last_total_grad_norm
        assert (norm is None) == (mode != "NORM" and not track)
        results.append(
            (norm, dict(optimizer.params), optimizer.state_dict(), combined.state_dict())
        )
    assert_close(*results, rtol=1e-4)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("limit", [0.0, 0.5, 1e9])
def test_it_gives_the_weights_of_clip_then_step(device, kind, fused, limit):
    model, twin = mlp().to(device), mlp().to(device)
    optimizer = GradientClippingOptimizer(kind(model.parameters(), 0.1, fused=fused), NORM, limit)
    bare = kind(twin.parameters(), 0.1)
    bare.register_step_pre_hook(
        lambda *_: [torch.nn.utils.clip_grad_norm_(twin.parameters(), limit)].clear()
    )
    train(model, optimizer, range(3))
    train(twin, bare, range(3))
    assert_close(*([(p, p.grad) for p in m.parameters()] for m in (model, twin)), 1e-4, 1e-5)


def test_a_fused_optimizer_does_the_multiply(monkeypatch):
    monkeypatch.delattr(gradients, "multiply_")
    params = holding([3, 4])
    inner = torch.optim.SGD(params, 1.0, fused=True)
    GradientClippingOptimizer(inner, NORM, 1.0).step()
    assert_close(params, [0.4, 0.2], rtol=1e-5)
    assert not hasattr(inner, "grad_scale")


def test_a_meta_parameter_does_not_stop_the_others_being_clipped(device):
    params = holding(torch.ones(2, device="meta"), torch.tensor([3.0, 4.0], device=device))
    optimizer = GradientClippingOptimizer(torch.optim.SGD(params, 1.0), NORM, 1.0, skip_above=9.0)
    optimizer.step()
    assert_close([optimizer.last_total_grad_norm, params[1].grad], [5, 0.6, 0.8])
    params[1].grad[0] = math.nan
    optimizer.step()
    assert_close(params[1], [0.4, 0.2], rtol=1e-5)


def test_with_only_meta_parameters_nothing_is_measured():
    inner = torch.optim.SGD(holding(torch.ones(2, device="meta")))
    optimizer = GradientClippingOptimizer(inner, NORM, 1.0)
    optimizer.step()
    assert optimizer.last_total_grad_norm is None


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
@pytest.mark.usefixtures("cpu_route")
def test_a_closures_gradients_are_clipped_and_its_loss_returned(kind):
    model, twin = mlp(), mlp()

    def by_hand():
        loss = backward(twin, 0)
        bridge.clip_grad_norm_(twin.parameters(), 0.5)
        return loss

    optimizer = GradientClippingOptimizer(kind(model.parameters(), 0.1), NORM, 0.5)
    assert optimizer.step(lambda: backward(model, 0)) == kind(twin.parameters(), 0.1).step(by_hand)
    assert_close(list(model.parameters()), list(twin.parameters()))


@pytest.mark.usefixtures("cpu_route")
def test_schedulers_groups_and_zero_grad():
    first, second = holding([3], [4])
    inner = torch.optim.SGD([first], 1.0)
    clipper = funclip.clip_by_global_norm(optax.linear_schedule(3.0, 1.0, 1), track_leaves=True)
    optimizer = GradientClippingOptimizer(inner, clipper)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    scheduler.step()
    optimizer.add_param_group({"params": [second]})
    optimizer.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert_close([optimizer.last_total_grad_norm, first, second], [5, -2.3, 0.2], rtol=1e-5)
    optimizer.zero_grad()
    assert grads_of([first, second]) == [None, None]


def test_a_group_is_refused_where_each_leaf_has_a_history():
    first, second = holding([3], [4])
    clipper = funclip.clip_by_leaf_norm(optax.ema(0.9))
    optimizer = GradientClippingOptimizer(torch.optim.SGD([first]), clipper)
    with pytest.raises(ValueError, match="none can be added"):
        optimizer.add_param_group({"params": [second]})
    assert len(optimizer.param_groups) == 1


def test_hooks_run_once_and_around_the_clipping():
    params, seen = holding([3, 4]), []
    optimizer = GradientClippingOptimizer(torch.optim.SGD(params), NORM, 1.0)
    optimizer.register_step_pre_hook(lambda *_: seen.append(true_norm(params[0].grad)))
    optimizer.register_step_post_hook(lambda *_: seen.append(true_norm(params[0].grad)))
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(2))
    optimizer.register_state_dict_post_hook(lambda _, saved: {**saved, "mark": 3})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved.pop("mark")))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append(4))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(seen, [5, 1, 2, 3, 4])


@pytest.mark.usefixtures("cpu_route")
def test_a_checkpoint_resumes_exactly(tmp_path):
    def start():
        model = mlp()
        inner = torch.optim.Adam(model.parameters(), 0.1)
        return model, GradientClippingOptimizer(
            inner, adaptive(), skip_above=funclip.spike_limit(4)
        )

    (model, optimizer), (twin, resumed) = start(), start()
    train(model, optimizer, range(3))
    torch.save(optimizer.state_dict(), tmp_path / "saved")
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(torch.load(tmp_path / "saved", weights_only=True))
    train(model, optimizer, range(3, 6))
    train(twin, resumed, range(3, 6))
    assert_close(
        (model.state_dict(), optimizer.metrics()), (twin.state_dict(), resumed.metrics()), 0
    )


def test_checkpoints_pass_to_and_from_the_bare_optimizer():
    model = mlp()
    bare = torch.optim.Adam(model.parameters(), 0.25)
    train(model, bare, [0])
    optimizer = GradientClippingOptimizer(torch.optim.Adam(model.parameters()), adaptive())
    optimizer.load_state_dict(copy.deepcopy(bare.state_dict()))
    train(model, optimizer, [1])
    bare.load_state_dict(optimizer.state_dict())
    assert (optimizer.param_groups[0]["lr"], bare.state[model[0].bias]["step"]) == (0.25, 2)


def test_a_checkpoint_of_another_clipper_changes_nothing():
    saved = GradientClippingOptimizer(torch.optim.SGD(holding([1]), 0.5), adaptive()).state_dict()
    optimizer = GradientClippingOptimizer(torch.optim.SGD(holding([1]), 0.25), NORM)
    with pytest.raises(ValueError, match="another clipper"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clipping": "sideways"}, "clipping"),
        ({"clipping": NORM, "max_gradient": -1}, "max_gradient"),
        ({"norm_type": "fro"}, "norm_type"),
        ({"clipping": adaptive(), "max_gradient": 1.0}, "don't apply"),
        ({"skip_above": math.nan}, "skip_above"),
        ({"max_consecutive_skips": 0}, "max_consecutive_skips"),
    ],
)
def test_bad_settings_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        GradientClippingOptimizer(torch.optim.SGD(holding([1])), **options)


@pytest.mark.usefixtures("cpu_route")
def test_gradients_clipped_ahead_of_the_step_are_judged_and_clipped_once():
    params = holding([30, 40])
    inner = torch.optim.SGD(params, 1.0, fused=True)
    optimizer = GradientClippingOptimizer(inner, NORM, 1.0, skip_above=10.0)
    assert optimizer.clip_grad_norm_() == 50
    optimizer.step()
    assert_close([params, optimizer.last_total_grad_norm], [1, 1, 50])

    params[0].grad = torch.tensor([3.0, 4.0])
    optimizer.clip_grad_norm_()
    assert_close(params[0].grad, [0.6, 0.8])
    params[0].grad *= 2  # as a further backward would
    optimizer.step()
    assert_close([params, optimizer.last_total_grad_norm], [0.4, 0.2, 2], rtol=1e-5)


def test_an_emptied_history_is_refused():
    optimizer = GradientClippingOptimizer(torch.optim.SGD(holding([1])), adaptive())
    with pytest.raises(ValueError, match="not the state_dict"):
        optimizer.load_state_dict({**optimizer.state_dict(), "funclip": {}})
