import math

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from oracles import assert_close, true_norm
from tensors import batch, holding, mlp

import funclip
from funclip import bridge
from funclip.bridge import GradientClipping, GradientClippingOptimizer
from funclip.bridge._distributed.gradients import collect
from funclip.bridge._distributed.groups import Groups
from funclip.bridge._engine.fused import Fused
from funclip.bridge._grads import gradients

NORM, VALUE, NONE = GradientClipping
BY_HAND = {NORM: torch.nn.utils.clip_grad_norm_, VALUE: torch.nn.utils.clip_grad_value_}


def train(device, mode, fused, wrapped, unscale_first):
    """Two optimizers on one scaler, two micro-batches a step, and a scale that overflows often."""
    model = mlp().to(device)
    scaler = torch.amp.GradScaler(device, 2.0**17, growth_interval=2)
    optimizers = [
        torch.optim.AdamW(model[i].parameters(), 0.01, eps=0.1, fused=fused) for i in (0, 2)
    ]
    if wrapped:
        optimizers = [GradientClippingOptimizer(inner, mode, 0.5) for inner in optimizers]
    scales = []
    for step in range(10):
        model.zero_grad()
        for micro in range(2):
            with torch.autocast(device, torch.float16):
                loss = model(batch(2 * step + micro).to(device)).float().square().sum() / 2
            scaler.scale(loss).backward()
        for optimizer in optimizers:
            if unscale_first:
                scaler.unscale_(optimizer)
            if not wrapped and mode in BY_HAND:
                BY_HAND[mode](optimizer.param_groups[0]["params"], 0.5)
            scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return list(model.parameters()), scales


@pytest.mark.parametrize("mode", GradientClipping)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_it_gives_the_weights_of_torchs_recipe(device, mode, fused, unscale_first):
    weights, scales = train(device, mode, fused, True, unscale_first)
    expected_weights, expected_scales = train(device, mode, fused, False, True)
    assert scales == expected_scales
    assert scales != sorted(scales, reverse=True) != scales[::-1], "it must both shrink and grow"
    assert_close(weights, expected_weights, atol=1e-5)


def scaled_step(optimizer, scaler, values):
    optimizer.zero_grad()
    scaler.scale(optimizer.param_groups[0]["params"][0] @ torch.tensor(values)).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.usefixtures("cpu_route")
def test_the_norm_is_unscaled_and_an_overflow_moves_no_history(general):
    params, scaler = holding([0, 0]), torch.amp.GradScaler("cpu", 65536.0)
    clipper = funclip.clip_by_global_norm(optax.chain(optax.ema(0.9), optax.scale(2.0)))
    inner = torch.optim.SGD(params, 1.0)
    optimizer = GradientClippingOptimizer(inner, optax.chain(clipper) if general else clipper)
    scaled_step(optimizer, scaler, [0.3, 0.4])
    found = optimizer.metrics()
    assert_close([found["grad_norm"], found["clip_scale"], found["loss_scale"]], [0.5, 1, 65536])

    def history():
        return {k: x for k, x in optimizer.state_dict()["funclip"]["state"].items() if "rule" in k}

    before = history()
    scaled_step(optimizer, scaler, [1e35, 1.0])
    assert_close(
        [params, optimizer.last_total_grad_norm, scaler.get_scale()], [0.7, 0.6, math.inf, 32768]
    )
    assert before
    assert_close(history(), before, rtol=0)


def test_one_pass_unscales_and_clips(monkeypatch):
    passes, multiply = [], gradients.multiply_
    monkeypatch.setattr(gradients, "multiply_", lambda *args: passes.append(multiply(*args)))
    params = holding([0, 0])
    optimizer = GradientClippingOptimizer(torch.optim.SGD(params), NORM, 1.0)
    scaled_step(optimizer, torch.amp.GradScaler("cpu"), [3.0, 4.0])
    assert_close([len(passes), params[0].grad], [1, 0.6, 0.8])


def test_float16_gradients_are_not_unscaled_into_underflow():
    params, scaler = holding(torch.ones(2).half()), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with pytest.raises(ValueError, match="float16 gradients"):
        scaler.step(GradientClippingOptimizer(torch.optim.SGD(params), NORM))


@pytest.mark.parametrize("fused", [False, True])
def test_it_skips_the_steps_that_guard_skips(device, fused):
    rule, clipper = funclip.spike_limit(8), funclip.clip_by_global_norm(optax.ema(0.5))
    params = holding(torch.zeros(1, device=device))
    inner = torch.optim.Adam(params, 0.1, fused=fused)
    optimizer = GradientClippingOptimizer(inner, clipper, skip_above=rule)
    tx, weight = funclip.guard(clipper, optax.adam(0.1), skip_above=rule), jnp.ones(1)
    state = tx.init(weight)
    for value in [1, 1.2, math.nan, 0.9, 1.1, 50, math.inf, 1]:
        params[0].grad.fill_(value)
        optimizer.step()
        updates, state = tx.update(jnp.full(1, value, "float32"), state)
        weight += updates
        assert_close(params, weight, rtol=1e-4)
        for key in ("skipped", "skipped_total", "skipped_streak", "clip_rate", "clip_threshold"):
            assert_close(optimizer.metrics()[key], funclip.metrics(state)[key])
    assert optimizer.metrics()["skipped_total"] == 3


@pytest.mark.usefixtures("cpu_route")
def test_a_skipped_closure_returns_its_loss_and_a_streak_raises():
    params = holding(torch.tensor([math.nan, 1]).bfloat16())
    inner = torch.optim.AdamW(params)
    optimizer = GradientClippingOptimizer(inner, max_consecutive_skips=2)
    assert optimizer.step(lambda: 7.0) == 7.0
    with pytest.raises(RuntimeError, match="last 2 steps were all skipped"):
        optimizer.step()
    assert (params[0].tolist(), inner.state) == ([1, 1], {})


PENALTIES = [{}, {"target": 1, "power": 2, "per_example": True}, {"power": 2, "per_example": True}]


@pytest.mark.parametrize("options", PENALTIES, ids=["plain", "WGAN-GP", "R1"])
def test_the_penalty_agrees_with_jax_and_finite_differences(options):
    def penalty(w, x):
        return bridge.gradient_penalty((x @ w).tanh().sum(1), x, **options)

    def in_jax(w, x):
        return funclip.gradient_penalty(lambda x: jnp.tanh(x @ w).sum(1), x, **options)

    w, x = torch.randn(6, 2, requires_grad=True), batch(0).requires_grad_()
    value, slopes = jax.value_and_grad(in_jax)(w.detach().numpy(), x.detach().numpy())
    assert_close(
        [penalty(w, x), *torch.autograd.grad(penalty(w, x), w)], [value, slopes], 1e-4, 1e-6
    )
    assert torch.autograd.gradcheck(penalty, (w.double(), x.double()))


@pytest.mark.parametrize("power", [1, 2])
def test_the_penalty_at_zero_with_unused_and_frozen_inputs(power):
    w, unused = torch.zeros(2, requires_grad=True), torch.ones(3, requires_grad=True)
    penalty = bridge.gradient_penalty(w @ w, [w, unused, torch.ones(1)], target=1, power=power)
    penalty.backward()
    assert_close([penalty, w.grad], [(-1) ** power, 0, 0])


def half_penalty(model, size, scaler, enabled=True):
    x = batch(0).requires_grad_()
    with torch.autocast("cpu", torch.float16, enabled):
        scores = model(x).float() * size
    return bridge.gradient_penalty(scores, x, scaler=scaler, per_example=True)


@pytest.mark.parametrize(("size", "scale"), [(1.0, 256.0), (1e-8, 2.0**30)])
def test_a_scaled_float16_penalty_agrees_with_float32(size, scale):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", scale)
    exact, penalty = half_penalty(model, size, None, False), half_penalty(model, size, scaler)
    assert penalty.dtype == torch.float32
    assert_close(penalty, exact, rtol=5e-3)
    assert (half_penalty(model, size, None) == 0) == (size < 1), "unscaled, it underflows"
    (slopes,) = torch.autograd.grad(scaler.scale(penalty), model[0].weight)
    (expected,) = torch.autograd.grad(exact, model[0].weight)
    assert true_norm(slopes / scale - expected) < 0.01 * true_norm(expected)


def test_an_overflow_in_the_inner_gradient_skips_the_step():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**20)
    optimizer = GradientClippingOptimizer(torch.optim.SGD(model.parameters()), NORM, 1.0)
    scaler.scale(1e-9 * half_penalty(model, 1.0, scaler)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**19
    assert_close(list(model.parameters()), list(mlp().parameters()), rtol=0)


@pytest.mark.parametrize(
    "options", [{"target": -1}, {"power": 0.5}, {"scaler": 1024.0}, {"per_example": True}]
)
def test_bad_penalty_settings(options):
    x = torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match=next(iter(options))):
        bridge.gradient_penalty(x * x, x, **options)


def test_the_loss_scale_follows_torchs_step_for_step():
    settings = dict(init_scale=1000.0, growth_factor=3.0, backoff_factor=0.7, growth_interval=3)  # noqa: C408
    params, scaler = holding([0]), torch.amp.GradScaler("cpu", **settings)
    optimizer = torch.optim.SGD(params)
    clipper = funclip.clip_by_global_norm(1.0)
    tx = funclip.guard(clipper, optax.sgd(0.1), loss_scale=funclip.LossScale(**settings))
    state, update = tx.init(jnp.zeros(1)), jax.jit(tx.update)
    for overflow in (torch.rand(200) < 0.3).tolist():
        value = math.inf if overflow else 1.0
        scaled_step(optimizer, scaler, [value])
        _, state = update(jnp.array([value]), state)
        assert_close(funclip.metrics(state)["loss_scale"], scaler.get_scale(), rtol=1e-5)


@pytest.mark.usefixtures("cpu_route")
def test_an_optimizer_without_gradients_may_share_the_scaler():
    used, unused = (GradientClippingOptimizer(torch.optim.SGD(holding(None)), NORM) for _ in "ab")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(used.param_groups[0]["params"][0].sum()).backward()
    for optimizer in (used, unused):
        scaler.step(optimizer)
    assert_close([used.last_total_grad_norm, unused.last_total_grad_norm], [2**0.5, 0])


@pytest.mark.usefixtures("cpu_route")
def test_skip_nonfinite_alone():
    params = holding([math.inf, 1])
    GradientClippingOptimizer(torch.optim.SGD(params), VALUE, skip_nonfinite=True).step()
    assert params[0].tolist() == [1, 1]


def test_clipping_by_hand_before_unscaling_is_an_error():
    params, scaler = holding(None), torch.amp.GradScaler("cpu")
    optimizer = GradientClippingOptimizer(torch.optim.SGD(params), NORM)
    scaler.scale(params[0].sum()).backward()
    optimizer.clip_grad_norm_()
    with pytest.raises(RuntimeError, match="unscale_ first"):
        scaler.step(optimizer)


def test_float16_with_a_factor_for_each_leaf_is_refused():
    """Only one factor for all can be folded into the fused step, which unscales in float32."""
    params = holding(*torch.full((2, 1), 2e-8 * 2**16).half())
    inner, scaler = torch.optim.AdamW(params, fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with pytest.raises(ValueError, match="float16 gradients"):
        scaler.step(bridge.GradientClippingOptimizer(inner, funclip.clip_by_leaf_norm(1.0)))


def test_the_factor_is_folded_only_where_the_fused_step_reads_it():
    params = holding([1.0])
    fused, found = Fused([torch.optim.Adam(params, fused=True)]), collect(params, Groups())
    assert fused.takes(found)
    found.kinds = [found.kinds[0]._replace(device=torch.device("mps"))]
    assert not fused.takes(found)
