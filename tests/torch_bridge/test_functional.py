import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import ORDERS, assert_close, true_norm, wide
from tensors import grads_of, holding, mlp

from funclip import bridge

shapes = st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=5)


def limits(most):
    return st.floats(0, most, width=32, allow_subnormal=False)  # XLA reads those as zero


def twins(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    grads = [torch.randn(shape, generator=generator) for shape in shapes]
    return holding(*grads, None), holding(*(g.clone() for g in grads), None)


@pytest.mark.parametrize("name", sorted(n for n in bridge.__all__ if hasattr(torch.nn.utils, n)))
def test_signatures_begin_with_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (bridge, torch.nn.utils)
    )
    positional = [(p.name, p.default) for p in ours.values() if p.kind != p.KEYWORD_ONLY]
    assert positional[: len(theirs)] == [(p.name, p.default) for p in theirs.values()]


@pytest.mark.parametrize("order", ORDERS)
@given(shapes=shapes, seed=st.integers(0, 999), limit=limits(20), foreach=st.booleans())
@pytest.mark.usefixtures("cpu_route")
def test_clip_grad_norm_agrees_with_torch(order, shapes, seed, limit, foreach):
    ours, theirs = twins(shapes, seed)
    norm = bridge.clip_grad_norm_(ours, limit, order, foreach=foreach)
    # Of order 0 torch counts tensors, not values, and its 40th powers underflow.
    flat = torch.cat([g.flatten() for g in grads_of(theirs[:-1])]).double()
    if order in (0, 40):
        expected = torch.linalg.vector_norm(flat, order).float()
        torch.nn.utils.clip_grads_with_norm_(theirs, limit, expected)
    else:
        expected = torch.nn.utils.clip_grad_norm_(theirs, limit, order)
    torch.testing.assert_close(norm, expected, rtol=1e-5, atol=0)
    assert_close(grads_of(ours), grads_of(theirs), rtol=1e-5, atol=1e-37)


@given(shapes=shapes, seed=st.integers(0, 999), limit=limits(3))
@pytest.mark.usefixtures("cpu_route")
def test_the_other_functions_agree_with_torch(shapes, seed, limit):
    results = []
    for module, params in zip((bridge, torch.nn.utils), twins(shapes, seed), strict=True):
        module.clip_grad_value_(params, limit)
        norm = module.get_total_norm(grads_of(params[:-1]), "inf")
        module.clip_grads_with_norm_(params, limit / 2, norm)
        results.append((norm, grads_of(params)))
    assert_close(*results, atol=1e-37)


@pytest.mark.parametrize(
    ("value", "count", "dtype", "limit"),
    [
        (1e20, 100, torch.float32, 1),
        (1e36, 40_000, torch.float32, 1),
        (1e-25, 4, torch.float32, 1),
        (1e-25, 40_000, torch.float32, 1),
        (200, 4, torch.float16, 1),
        (60_000, 40_000, torch.float16, 0.1),  # the factor is zero in float16
        (1e30, 40_000, torch.bfloat16, 1),
        (1e200, 40_000, torch.float64, 1),
        (1e200, 4, torch.complex128, 1),
    ],
)
def test_extreme_magnitudes(device, value, count, dtype, limit):
    params = holding(torch.full((count,), value, dtype=dtype, device=device))
    expected = true_norm(grads_of(params))
    norm = bridge.clip_grad_norm_(params, limit)
    assert (norm.shape, norm.device) == ((), params[0].device)
    assert norm.dtype == torch.promote_types(dtype.to_real(), torch.float32)
    assert_close(norm, expected)
    assert_close(true_norm(grads_of(params)), min(expected, limit), rtol=8 * torch.finfo(dtype).eps)


def test_a_long_sum_does_not_drift():
    grad = torch.randn(10**8)
    expected = math.sqrt(sum(part.double().square().sum() for part in grad.chunk(100)))
    assert_close(bridge.get_total_norm(grad), expected)


def test_a_sum_of_bfloat16_leaves_is_kept_wide():
    grads = [torch.tensor(16.0).bfloat16()] + [torch.ones(1).bfloat16() for _ in range(256)]
    assert_close(bridge.get_total_norm(grads), math.sqrt(512))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.usefixtures("cpu_route")
def test_every_order_over_large_small_and_empty_tensors(order):
    grads = [torch.randn(n) for n in (0, 1, 300, 10**6)] + [torch.randn(999) for _ in range(300)]
    assert_close(bridge.get_total_norm(grads, order), true_norm(grads, order))
    for bad in (math.inf, math.nan):
        grads[3][123_456] = bad
        assert_close(bridge.get_total_norm(grads, order), bad)


@pytest.mark.usefixtures("cpu_route")
def test_nothing_to_measure():
    assert bridge.clip_grad_norm_([], 1.0) == 0
    assert bridge.clip_grad_norm_(holding(None), 1.0, -1) == 0
    bridge.clip_grad_value_(holding(None), 1.0)


@pytest.mark.usefixtures("cpu_route")
def test_zero_over_zero():
    params = holding([0, 0])
    assert_close((bridge.clip_grad_norm_(params, 0), params[0].grad), [0, 0, 0])


@pytest.mark.usefixtures("cpu_route")
def test_an_infinite_limit_only_measures():
    params = holding([math.inf, 4])
    assert_close(
        (bridge.clip_grad_norm_(params, math.inf), params[0].grad), [math.inf, math.inf, 4]
    )


@pytest.mark.usefixtures("cpu_route")
def test_a_value_limit_beyond_the_dtype():
    params = holding(torch.tensor([60_000.0]).half())
    bridge.clip_grad_value_(params, 1e6)
    assert params[0].grad == 60_000


def test_a_tied_weight_is_counted_and_scaled_once(device):
    params = holding(torch.tensor([3.0, 4.0], device=device))
    assert bridge.clip_grad_norm_(params * 2, 1.0) == 5
    assert_close(params[0].grad, [0.6, 0.8])


def test_two_parameters_with_one_gradient_scale_it_once(device):
    grad = torch.tensor([3.0, 4.0], device=device)
    assert_close(bridge.clip_grad_norm_(holding(grad, grad.view(2, 1)), 1.0), 50**0.5)
    assert_close(grad, np.array([3, 4]) / 50**0.5)


def test_gradients_in_place_of_parameters_are_refused():
    with pytest.raises(ValueError, match="not their gradients"):
        bridge.clip_grad_norm_(grads_of(holding([3, 4])), 1.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: bridge.clip_grad_norm_(p, -1), ValueError, "max_norm"),
        (lambda p: bridge.clip_grad_norm_(p, math.nan), ValueError, "max_norm"),
        (lambda p: bridge.clip_grad_norm_(p, None), TypeError, "max_norm"),
        (lambda p: bridge.clip_grad_norm_(p, 1, "fro"), ValueError, "norm_type"),
        (lambda p: bridge.clip_grad_norm_([*p, "bias"], 1), TypeError, "not str"),
        (lambda p: bridge.clip_grad_norm_(mlp(), 1), TypeError, r"model.parameters\(\)"),
        (lambda p: bridge.clip_grad_norm_(mlp().named_parameters(), 1), TypeError, "not tuple"),
        (lambda p: bridge.clip_grad_norm_(3, 1), TypeError, "not int"),
        (lambda p: bridge.clip_grad_value_(p, -1), ValueError, "clip_value"),
        (lambda p: bridge.clip_grad_value_(p + holding(torch.tensor(1j)), 1), TypeError, "complex"),
        (lambda p: bridge.clip_grads_with_norm_(p, 1, None), TypeError, "total_norm"),
        (lambda p: bridge.get_total_norm(torch.arange(3)), TypeError, "int64"),
        (
            lambda p: bridge.clip_grad_norm_(p + holding([math.nan]), 1, error_if_nonfinite=True),
            RuntimeError,
            "non-finite",
        ),
    ],
)
@pytest.mark.usefixtures("cpu_route")
def test_bad_input_leaves_the_gradients_untouched(call, error, message):
    params = holding([3, 4])
    with pytest.raises(error, match=message):
        call(params)
    assert wide(params[0].grad).tolist() == [3, 4]


def test_an_empty_generator_gets_torch_s_own_words():
    with pytest.warns(UserWarning, match="generator") as caught:
        [module.clip_grad_norm_((p for p in ()), 1.0) for module in (bridge, torch.nn.utils)]
    assert str(caught[0].message) == str(caught[1].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_total_norm_has_the_dtype_that_is_asked_for(dtype, compiled):
    norm = bridge.get_total_norm
    norm = torch.compile(norm, fullgraph=True, backend="eager") if compiled else norm
    grads = [torch.randn(5000).bfloat16(), torch.randn(7)]
    found = norm(grads, dtype=dtype)
    assert found.dtype == dtype
    assert_close(found, true_norm(grads), rtol=8 * torch.finfo(dtype).eps)


def test_a_norm_in_integers_is_refused():
    with pytest.raises(TypeError, match="dtype"):
        bridge.get_total_norm(torch.ones(2), dtype=torch.int32)
