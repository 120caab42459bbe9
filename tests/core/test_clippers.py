import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from oracles import assert_close, assert_same_bits, true_norm, wide

import funclip
from funclip._steps.apply import scale
from funclip._steps.limits import Factor

pytestmark = pytest.mark.usefixtures("strict")
FIXED = [funclip.clip_by_global_norm, funclip.clip_by_leaf_norm, funclip.clip_by_value]
BY_NORM = FIXED[:2]


def once(clipper, grads):
    return jax.jit(clipper.update)(grads, clipper.init(grads))


def limits(clipper, norms):
    state, update, found = clipper.init(jnp.zeros(1)), jax.jit(clipper.update), []
    for norm in norms:
        _, state = update(jnp.array([norm], jnp.float32), state)
        found.append(float(state.clip_threshold))
    return found, state


@pytest.mark.parametrize("clip", BY_NORM)
@pytest.mark.parametrize(
    ("values", "limit", "expected"),
    [
        (np.full(100, 1e20, np.float32), 1.0, 0.1),
        (np.full(4, 200, np.float16), 1.0, 0.5),
        (np.full(40_000, 1e36, np.float32), 1e-3, 5e-6),  # the factor itself is subnormal
        (np.full(4, 1e-25, np.float32), 1e-25, 5e-26),
        (np.zeros(3, np.float32), 0.0, 0),
        (np.ones(3, np.float32), 0.0, 0),
        (np.full(1, 3 + 4j, np.complex64), 1.0, 0.6 + 0.8j),
    ],
)
def test_known_values(clip, values, limit, expected):
    updates, _ = once(clip(limit), values)
    assert updates.dtype == values.dtype
    assert_close(updates, expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (funclip.clip_by_global_norm, optax.clip_by_global_norm),
        (funclip.clip_by_value, optax.clip),
    ],
)
@given(seed=st.integers(0, 999), limit=st.floats(0.01, 10))
def test_agrees_with_optax(ours, theirs, seed, limit):
    rng = np.random.default_rng(seed)
    grads = {"w": rng.standard_normal((4, 3), np.float32), "b": rng.standard_normal(3, np.float32)}
    updates, state = ours(limit).update(grads, ours(limit).init(grads))
    assert_close(updates, theirs(limit).update(grads, ())[0])
    assert_close(state.clipped_grad_norm, true_norm(updates))


@pytest.mark.parametrize("order", [2, 1, math.inf, -1])
@given(seed=st.integers(0, 999), limit=st.floats(0.01, 5))
def test_leaf_clipping_agrees_with_numpy(order, seed, limit):
    rng = np.random.default_rng(seed)
    grads = [rng.standard_normal(n, np.float32) for n in (1, 5, 0, 20)]
    clipper = funclip.clip_by_leaf_norm(limit, norm_type=order)
    updates, state = clipper.update(grads, clipper.init(grads))
    assert_close(updates, [wide(g) * limit / max(limit, true_norm(g, order)) for g in grads])
    assert_close(state.grad_norm, true_norm(grads, order))
    assert_close(state.clipped_grad_norm, true_norm(updates, order))


def test_each_leaf_may_have_its_own_limit():
    updates, state = once(funclip.clip_by_leaf_norm(np.array([1.0, 2.0])), [5.0, 5.0])
    assert_close((updates, state.clip_threshold), [1, 2, 2])
    with pytest.raises(ValueError, match="one for each of 3 leaves"):
        once(funclip.clip_by_leaf_norm(np.array([1.0, 2.0])), [5.0, 5.0, 5.0])


def test_a_tiny_leaf_beside_a_huge_one_keeps_its_norm():
    grads = [jnp.full(40_000, 1e-25), jnp.full(40_000, 1e25), jnp.zeros(40_000)]
    _, state = once(funclip.clip_by_global_norm(1.0, track_leaves=True), grads)
    assert_close(state.leaf_grad_norms, [2e-23, 2e27, 0])


@pytest.mark.parametrize("clip", FIXED)
def test_unclipped_leaves_come_back_bit_for_bit(clip):
    grads = [
        np.array([1e-41, -0.0, 0.1], np.float32),
        np.array([6e-8, 0.3], np.float16),
        np.array([1e-39, 0.3], jnp.bfloat16),
    ]
    assert_same_bits(once(clip(1.0), grads)[0], grads)


@pytest.mark.parametrize("clip", FIXED)
@pytest.mark.parametrize("value", [1e30, math.inf, math.nan])
def test_an_infinite_limit_only_measures(clip, value):
    grads = jnp.array([value, 1.0])
    updates, state = once(clip(math.inf), grads)
    assert_same_bits(updates, grads)
    assert_close((state.grad_norm, state.clip_count, state.clip_scale), [value, 0, 1])


@pytest.mark.parametrize("clip", BY_NORM)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_bad_values_stay_visible(clip, bad):
    updates, state = once(clip(1.0), jnp.array([bad, 1.0]))
    assert jnp.isnan(updates[0])
    assert_close(state.grad_norm, bad)


def test_eps_is_added_to_the_norm():
    assert_close(once(funclip.clip_by_global_norm(1.0, eps=3.0), 5.0)[0], 5 / 8)


def test_a_schedule_follows_the_step():
    found, _ = limits(funclip.clip_by_global_norm(optax.linear_schedule(4, 1, 3)), [9] * 5)
    assert_close(found, [4, 3, 2, 1, 1])


def test_a_rule_turns_norms_into_limits_and_forgets_bad_steps():
    rule = optax.chain(optax.ema(0.5, debias=False), optax.scale(2.0))
    with jax.numpy_dtype_promotion("standard"):
        found, state = limits(funclip.clip_by_global_norm(rule), [4, math.nan, math.inf, 8])
    assert_close([found[0], found[3], state.step_count], [4, 10, 4])


@pytest.mark.parametrize("clip", FIXED)
@pytest.mark.parametrize("limit", [-1, math.nan, np.array(-1.0), jnp.array(math.nan)])
def test_bad_limits_are_refused(clip, limit):
    with pytest.raises(ValueError, match=r"max_(norm|value) must be zero or more"):
        clip(limit)


@pytest.mark.parametrize("clip", FIXED)
def test_a_negative_limit_found_while_tracing_flips_nothing(clip):
    updates, state = once(clip(lambda step: -1.0), jnp.array([3.0, 4.0]))
    assert updates.tolist() == [0, 0]
    assert jnp.isnan(state.clip_threshold)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: funclip.clip_by_global_norm("1"), TypeError, "max_norm"),
        (lambda: funclip.clip_by_global_norm(None), TypeError, "max_norm"),
        (lambda: funclip.clip_by_global_norm(np.ones(2)), ValueError, "dimensions"),
        (lambda: funclip.clip_by_global_norm(1, eps=-1), ValueError, "eps"),
        (lambda: funclip.clip_by_leaf_norm(1, norm_type="two"), ValueError, "norm_type"),
        (lambda: once(funclip.clip_by_value(1), {"z": 1j}), TypeError, "'z' is complex"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_state_for_another_tree_is_refused():
    clipper = funclip.clip_by_global_norm(1.0, track_leaves=True)
    with pytest.raises(ValueError, match="2 leaves, but the state was made for 1"):
        clipper.update([1.0, 2.0], clipper.init([1.0]))


@pytest.mark.parametrize("clip", FIXED)
@pytest.mark.parametrize("limit", [1.0, 100.0])
def test_derivatives_match_finite_differences(clip, limit, x64):
    def clipped(grads, limit):
        updates, state = once(clip(limit), grads)
        return updates, state.grad_norm

    check_grads(jax.jit(clipped), ([jnp.array([0.5, -2.0]), jnp.zeros(2)], limit), order=2)


@pytest.mark.parametrize("clip", FIXED)
@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_derivative_at_zero_is_the_identity(clip, limit):
    jacobian = jax.jacrev(lambda g: once(clip(limit), g)[0])(jnp.zeros(2))
    assert_close(jacobian, np.eye(2))


@pytest.mark.parametrize("join", [optax.chain, funclip.guard])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_copy_of_the_gradients_is_held_before_adamw(join, dtype):
    params = [jax.ShapeDtypeStruct((512, 512), dtype)] * 4
    optimizer = join(funclip.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.numpy_dtype_promotion("standard"):
        state = jax.eval_shape(optimizer.init, params)
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512


def test_bfloat16_is_rounded_and_differentiated_as_by_a_plain_cast():
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    with np.errstate(invalid="ignore"):
        grads = every[~(abs(every.astype(np.float32)) < 1e-30)]  # with NaN and inf
    factor = Factor(jnp.float32(0.3), jnp.float32(1))
    expected = (jnp.asarray(grads, jnp.float32) * 0.3).astype(jnp.bfloat16)
    assert_close(scale(grads, factor).astype(jnp.float32), expected.astype(jnp.float32), rtol=0)
    assert_close(jax.grad(scale)(jnp.bfloat16(2), factor), jnp.bfloat16(0.3))
