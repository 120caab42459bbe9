"""Who waits for an accelerator, and what a step that never waits still does."""

import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from oracles import assert_close
from routes import Route, take
from tensors import holding
from torch.utils._python_dispatch import TorchDispatchMode
from waits import Waits

import funclip
from funclip import bridge
from funclip.bridge._callback import Callback
from funclip.bridge._compat.torch_amp import UNSCALED, Scaling

with_float64 = pytest.mark.parametrize("route", [Route.DEVICE, Route.HOST], ids=str)


def model():
    return holding(torch.randn(30, 30), torch.randn(7))


def wrapped(clipping=None, fused=False, **options):
    inner = torch.optim.SGD(model(), momentum=0.9, fused=fused)
    if clipping is None:
        return bridge.stabilize(inner, **options)
    return bridge.GradientClippingOptimizer(inner, clipping, **options)


def scheduled():
    return funclip.clip_by_global_norm(lambda _: 1.0)


def with_a_loss(optimizer):
    return lambda: optimizer.step(value=torch.ones(()))


def under_a_scaler(optimizer):
    scaler = torch.amp.GradScaler("cpu", 2.0)
    scaler.scale(torch.ones(()))
    return lambda: (scaler.step(optimizer, value=torch.ones(())), scaler.update())


def in_a_callback(fused, is_scaled=False):
    callback = Callback.stabilize()
    optimizer = torch.optim.AdamW(model(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", 2.0) if is_scaled else None
    callback._bind(torch.nn.ParameterList(), [optimizer], None, None)
    steps = iter(range(1, 100))

    def step():
        callback._note_loss(torch.ones(()) if scaler is None else scaler.scale(torch.ones(())))
        with callback._stepping:
            callback._clip(0, next(steps), scaler)
            if scaler is not None:
                scaler.step(optimizer)
                scaler.update()
        callback._end_step()
        callback._log_line(is_written=False)

    return step


# Each caller, and whether it waits: with a JAX for the device, and with any other.
CALLERS = {
    "drop-in": (lambda: partial(bridge.clip_grad_norm_, model(), 1.0), 0, 0),
    "total norm": (lambda: partial(bridge.get_total_norm, model(), "inf"), 0, 0),
    "drop-in that raises": (lambda: partial(bridge.clip_grad_norm_, model(), 1.0, 2, True), 1, 1),
    "Clipper": (lambda: bridge.Clipper(model(), funclip.clip_by_global_norm(1.0)), 0, 0),
    "Clipper with a rule": (lambda: bridge.Clipper(model(), funclip.zclip()), 0, 1),
    "fused": (lambda: with_a_loss(wrapped(fused=True)), 0, 0),
    "fused, no incidents": (lambda: wrapped(fused=True, incidents=False).step, 0, 0),
    "fused, a mode": (lambda: wrapped("norm", fused=True, max_gradient=1.0).step, 0, 0),
    "fused, scaled": (lambda: under_a_scaler(wrapped(fused=True)), 0, 0),
    "fused callback": (partial(in_a_callback, fused=True), 0, 0),
    "fused callback, scaled": (partial(in_a_callback, fused=True, is_scaled=True), 0, 0),
    "fused, a schedule": (lambda: wrapped(scheduled(), fused=True).step, 0, 1),
    "not fused": (lambda: with_a_loss(wrapped()), 1, 1),
    "callback": (partial(in_a_callback, fused=False), 1, 1),
    "never skips": (lambda: wrapped("norm", max_gradient=1.0, skip_nonfinite=False).step, 0, 0),
    "never skips, a rule": (lambda: wrapped(funclip.zclip(), skip_nonfinite=False).step, 0, 1),
    "never skips, a schedule": (lambda: wrapped(scheduled(), skip_nonfinite=False).step, 1, 1),
}


@with_float64
@pytest.mark.parametrize("who", CALLERS)
def test_who_waits(monkeypatch, route, who):
    take(route, monkeypatch)
    make_step, on_device, on_host = CALLERS[who]
    waits = Waits(monkeypatch)
    step = make_step()
    counts = [waits.during(step) for _ in range(12)]
    assert set(counts[1:]) == {on_device if route is Route.DEVICE else on_host}


@with_float64
def test_a_long_run_never_waits_to_count_its_skips(monkeypatch, route):
    take(route, monkeypatch)
    waits = Waits(monkeypatch)
    optimizer = wrapped(fused=True, max_consecutive_skips=10)
    assert not any([waits.during(optimizer.step) for _ in range(30)][1:])


def clipped_on(route, values, limit, order, scaling):
    """What the engine does to the gradients, and what its state then says."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        take(route, monkeypatch)
        params = holding(*([x] for x in values))
        inner = torch.optim.AdamW(params, fused=True)
        tx = funclip.clip_by_global_norm(limit, norm_type=order, track_leaves=True)
        optimizer = bridge.GradientClippingOptimizer(inner, tx, skip_nonfinite=True)
        result = optimizer._engine.clip(scaling, fused=optimizer._fused)
        answer = result.figures.answer
        metrics = optimizer.metrics()
    verdict = answer.read()
    assert (verdict.skipped, result.found_inf) == (metrics["skipped"], metrics["skipped"])
    return verdict, float(answer.factor.value[0]) * float(answer.factor.shift[0])


AWKWARD = st.sampled_from(
    [0.0, math.nan, math.inf, 1e-30, 3e38, *np.nextafter(np.float32(1), [0, 2])]
)


@given(
    values=st.lists(AWKWARD | st.floats(2.0**-20, 2.0**20, width=32), min_size=3, max_size=3),
    limit=st.sampled_from([0.0, 1e-30, 1.0, math.inf]),
    order=st.sampled_from([2, 1, "inf"]),
    found_inf=st.sampled_from([None, 0.0, 1.0]),
)
@example([1.0, 0.0, 0.0], 1.0, 2, None)
@example([1 + 2.0**-23, 0.0, 0.0], 1.0, 2, None)
@example([1 - 2.0**-24, 0.0, 0.0], 1.0, 2, None)
@example([0.0, 0.0, 0.0], 0.0, 2, None)
@example([3e38, 3e38, 0.0], 1.0, 2, None)
@example([3e38, 1.0, 0.0], 1e-30, 2, None)
@example([math.inf, 1.0, 0.0], math.inf, 2, None)
@example([math.nan, math.inf, 0.0], 1.0, "inf", None)
def test_torch_and_decide_give_one_answer(values, limit, order, found_inf):
    scaling = UNSCALED if found_inf is None else Scaling(torch.tensor(8.0), torch.tensor(found_inf))
    ours, our_factor = clipped_on(Route.HOST, values, limit, order, scaling)
    theirs, their_factor = clipped_on(Route.DEVICE, values, limit, order, scaling)
    assert ours.skipped == theirs.skipped
    assert_close(ours.grad_norm, theirs.grad_norm, 3e-7)
    if not theirs.skipped:
        assert_close([*ours, our_factor], [*theirs, their_factor], 1e-6, 1e-37)
        if sum(x != 0 for x in values) <= 1:  # so no sum was rounded
            assert (ours.clip_scale == 1) == (theirs.clip_scale == 1)


@with_float64
def test_the_state_that_follows_late_is_that_of_the_cpu(monkeypatch, route):
    def run():
        params = holding(torch.zeros(5), torch.zeros(2))
        optimizer = bridge.stabilize(torch.optim.AdamW(params, fused=True), 3.0, track_leaves=True)
        for step in range(11):
            for p in params:
                p.grad = torch.full_like(p, math.nan if step in (2, 9) else step / 4)
            optimizer.step(value=1.0)
        figures = optimizer.metrics() | optimizer.leaf_norms()
        return list(figures), [*figures.values(), *params, optimizer.history()["grad_norm"]]

    names, expected = run()
    take(route, monkeypatch)
    late_names, late = run()
    assert late_names == names
    assert_close(late, expected, 1e-6)


@with_float64
def test_a_skip_that_nobody_asked_for_is_told_late(monkeypatch, caplog, route):
    take(route, monkeypatch)
    params = holding([math.nan])
    inner = torch.optim.AdamW(params, fused=True)
    optimizer = bridge.GradientClippingOptimizer(inner, funclip.clip_by_global_norm(1.0))
    for _ in range(5):
        assert not caplog.text
        optimizer.step()
        params[0].grad = torch.ones(1)
    assert "a step was skipped" in caplog.text


@with_float64
def test_a_hook_of_the_optimizer_sees_clipped_gradients(monkeypatch, route):
    take(route, monkeypatch)
    params = holding([3, 4])
    inner = torch.optim.AdamW(params, fused=True)
    seen = []
    inner.register_step_pre_hook(lambda *_: seen.append(params[0].grad.clone()))
    bridge.stabilize(inner).step()
    assert_close(seen, [0.6, 0.8])


@with_float64
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_one_launch_scales_all_tensors(monkeypatch, route, dtype):
    """These two overloads have a multi-tensor kernel, if a factor has the tensors' dtype."""
    launches = Counter()

    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._foreach_mul_.Tensor:
                assert (args[1].dtype, args[1].ndim) == (dtype, 0)
            if function._schema.is_mutable:
                launches[str(function)] += 1
            return function(*args, **kwargs or {})

    take(route, monkeypatch)
    params = holding(*(torch.ones(n, dtype=dtype) for n in range(1, 9)))
    clipper = bridge.Clipper(params, funclip.clip_by_global_norm(3.0))
    with Launches():
        clipper()
    unscale = "aten._amp_foreach_non_finite_check_and_unscale_.default"
    assert launches == {unscale if dtype == torch.float16 else "aten._foreach_mul_.Tensor": 1}
    assert_close(params[0].grad.float(), [0.5], 1e-3)
