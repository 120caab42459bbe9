import logging
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import UNBOUNDED, assert_close, noisy_gradients, rough_gradients, stabilized_sgd

import funclip

START = jnp.array([3.0, -1.0, 2.0, 0.5])
unbounded = partial(funclip.stabilize, **UNBOUNDED)


def run(optimizer, grads, params=START, state=None):
    """Each step's limit and weights."""

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), (state.clip_state.clip_threshold, params)

    return jax.lax.scan(step, (params, state or optimizer.init(params)), grads)[1]


@jax.jit
def run_sgd(grads, params, rate):
    return run(unbounded(optax.sgd(rate, 0.9)), grads, params)


@given(st.integers(0, 2**31), st.sampled_from([1e-4, 1e-2, 3.0]), st.sampled_from([0, 1, 100]))
def test_sgd_follows_the_docstring(seed, rate, size):
    grads = rough_gradients(seed)
    ours = zip(*run_sgd(grads, size * START, rate), strict=True)
    for found, (limit, weights) in zip(
        ours, stabilized_sgd(size * START, grads, rate), strict=True
    ):
        assert_close(found[1], weights, 2e-3, 2e-3)
        if limit is not None:
            assert_close(found[0], limit, 2e-3)


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_the_scale_of_the_loss_changes_nothing(scale):
    grads = rough_gradients(0)
    scaled, plain = run_sgd(scale * grads, START, 0.1 / scale)[1], run_sgd(grads, START, 0.1)[1]
    assert_close(scaled, plain, 1e-6, 1e-7)  # some weights cross zero


@pytest.mark.parametrize("inner", [optax.adamw, optax.lion, optax.adafactor, optax.contrib.muon])
def test_an_optimizer_that_normalizes_has_no_bound_on_its_step(inner):
    grads, params = rough_gradients(1).reshape(-1, 2, 2), START.reshape(2, 2)
    found = [run(unbounded(inner(0.1), max_step=x), grads, params) for x in (0.005, None)]
    assert_close(found[0][1], found[1][1], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("inner", "gain"),
    [
        (optax.sgd(10.0, 0.9, nesterov=True), 19),
        (optax.inject_hyperparams(optax.sgd)(10.0), 10),
        (optax.apply_if_finite(optax.chain(optax.zero_nans(), optax.sgd(10.0)), 3), 10),
        (optax.partition({0: optax.sgd(10.0), 1: optax.adam(1e-3, eps=1e-4)}, [0, 1]), 10 * 3 / 5),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_sgd_is_found_inside_any_optimizer(inner, gain, dtype):
    params, grads = (list(jnp.array(x, dtype)) for x in ([6.0, 8.0], [3.0, 4.0]))
    optimizer = unbounded(inner)
    _, state = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    assert_close(state.clip_state.clip_threshold, 0.005 * 10 / gain, 1e-2)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_loss_scaling_and_accumulation_leave_the_limits_as_they_are(dtype):
    grads, inner = np.tile(np.float32([[1, 2, 3, 4], [5, 1, 0, 2]]), (12, 1)), optax.sgd(0.1, 0.9)
    options = {"loss_scale": funclip.LossScale(1024.0), "accumulate": 2, "track_updates": True}
    found = run(unbounded(inner, **options), (1024 * grads).repeat(2, 0).astype(dtype))
    assert_close([x[1::2] for x in found], run(unbounded(inner), grads), 1e-5)


def test_the_trial_logs_nothing():
    seen = []

    def update(grads, params):
        jax.debug.callback(seen.append, grads)
        return grads

    run(funclip.stabilize(optax.chain(optax.stateless(update), optax.sgd(0.1))), jnp.ones((1, 4)))
    jax.effects_barrier()
    assert len(seen) == 1


def test_it_can_be_differentiated():
    def final(rate):
        return run_sgd(jnp.asarray(rough_gradients(0, steps=8)), START, rate)[1][-1].sum()

    assert np.isfinite(jax.grad(final)(0.1))


def test_refusals():
    optimizer = funclip.stabilize(optax.sgd(0.1))
    with pytest.raises(ValueError, match="stabilize needs params"):
        optimizer.update(START, optimizer.init(START))
    for bad in (0, -1.0, np.inf, np.nan):
        with pytest.raises(ValueError, match="max_step must be positive and finite"):
            funclip.stabilize(optax.sgd(0.1), max_step=bad)
    for options in (
        *({"min_norm": x} for x in (-1.0, np.inf, np.nan, None, "Auto")),
        *({"max_norm": x} for x in (0, -1.0, np.nan, "1")),
        {"max_norm": 1.0, "min_norm": 2.0},
    ):
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
            funclip.stabilize(optax.sgd(0.1), **options)
    with pytest.raises(ValueError, match="optimizer must be an optax transformation"):
        funclip.stabilize(optax.sgd)


@pytest.mark.usefixtures("x64", "strict")
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_other_dtypes_and_leaves_under_the_debug_flags(dtype):
    params = {"w": jnp.array([6.0, 8.0], dtype), "frozen": None, "empty": jnp.zeros(0, dtype)}
    optimizer = unbounded(optax.sgd(10.0), float64=True, track_leaves=True)
    with jax.debug_nans(True), jax.debug_infs(True):
        _, state = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
        _, state = optimizer.update(params, state, params)
    assert_close(state.clip_state.clip_threshold, 0.005)


def test_its_state_has_a_released_form():
    inner = optax.adam(0.1)
    released = funclip.guard(funclip.autoclip(window=32), inner)
    ours, theirs = (jax.eval_shape(x.init, START) for x in (funclip.stabilize(inner), released))
    assert ours == theirs


def test_frozen_weights_do_not_count():
    inner = optax.partition({0: optax.sgd(10.0), 1: optax.set_to_zero()}, [0, 1])
    params, optimizer = [START, jnp.ones(100_000)], unbounded(inner)
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert_close(updates[0], -0.005 * START, 1e-5)


def limits(inner, norms, params=100 * START, **options):
    grads = np.multiply.outer(np.float32(norms), np.float32([0.5] * 4)).reshape(-1, *params.shape)
    return np.array(run(funclip.stabilize(inner, **options), grads, params)[0])


@given(st.integers(0, 2**31), st.sampled_from([0.01, 0.2, 30.0]))
def test_under_adam_the_limit_is_the_median_s_between_the_floor_and_the_cap(seed, size):
    grads = size * rough_gradients(seed, steps=60)[3:]
    norms = np.linalg.norm(grads, axis=1)
    found, norms = np.array(run_adam(grads))[np.isfinite(norms)], norms[np.isfinite(norms)]
    medians = [np.median(norms[: i + 1][-32:].clip(max=1)) for i in range(20, len(norms))]
    assert_close(found[20:], np.clip(1.5 * np.array(medians), 0.3, 1), 1e-5)
    assert_close(found[:13], np.full(13, 0.3))


@jax.jit
def run_adam(grads):
    return run(funclip.stabilize(optax.adam(0.1)), grads)[0]


def opaque_sgd(rate):
    def update(grads, params):
        return jax.pure_callback(lambda g: np.float32(-rate) * np.asarray(g), grads, grads)

    return optax.stateless(update)


WARM_UP = optax.linear_schedule(0.0, 1e-4, 10)
NORMALIZED, PROPORTIONAL, OTHER = (0.3, 1), (1, 150), (1, 1)
KINDS = {
    "adamw": (optax.adamw(WARM_UP), NORMALIZED),
    "lion": (optax.lion(1e-4), NORMALIZED),
    "adafactor": (optax.adafactor(1e-4, min_dim_size_to_factor=2), NORMALIZED),
    "muon": (optax.contrib.muon(1e-4), NORMALIZED),
    "lamb": (optax.lamb(1e-4), NORMALIZED),
    "injected": (optax.inject_hyperparams(optax.adam)(1e-4), NORMALIZED),
    "in a branch": (optax.apply_if_finite(optax.rmsprop(1e-4), 1), NORMALIZED),
    "sgd": (optax.sgd(WARM_UP, 0.9), PROPORTIONAL),
    "decayed": (optax.chain(optax.add_decayed_weights(0.1), optax.sgd(1e-4)), PROPORTIONAL),
    "centralized": (optax.chain(optax.centralize(), optax.sgd(1e-4)), PROPORTIONAL),
    "radam, which starts as sgd": (optax.radam(1e-4), OTHER),
    "clipped": (optax.chain(optax.clip(0.1), optax.sgd(1e-4)), OTHER),
    "opaque": (opaque_sgd(1e-4), OTHER),
}


@pytest.mark.parametrize(("inner", "expected"), KINDS.values(), ids=KINDS)
def test_the_floor_and_the_cap_follow_the_kind(inner, expected):
    found = limits(inner, [0.01] * 32 + [100] * 32, 100 * START.reshape(2, 2))
    assert_close([found[31], found[-1]], expected, 1e-5)


def test_a_mix_gets_a_limit_of_1_and_frozen_leaves_are_no_mix():
    for other, expected in ((optax.sgd(1e-4), OTHER), (optax.set_to_zero(), NORMALIZED)):
        optimizer = funclip.stabilize(optax.partition({0: optax.adam(0.1), 1: other}, [0, 1]))
        grads = jnp.repeat(jnp.array([0.01, 100]), 32)
        found = run(optimizer, [grads, grads], [jnp.ones(()), jnp.ones(())])[0]
        assert_close([found[31], found[-1]], expected)


def test_the_step_of_an_unknown_optimizer_is_still_bounded():
    assert_close(limits(opaque_sgd(10.0), [5.0], START, min_norm=0), [0.0005 * 14.25**0.5], 1e-5)


@pytest.mark.parametrize(
    ("rate", "norm", "expected"),
    [(0.03, 12, 1), (1e-4, 3, 1), (1e-4, 8, 4), (1e-3, 100, 30), (1e-6, 1e3, 1500)],
)
def test_sgd_s_cap_lifts_only_for_large_norms_at_a_small_rate(rate, norm, expected):
    assert_close(limits(optax.sgd(rate), [norm] * 25)[-1], expected, 1e-4)


@pytest.mark.parametrize("inner", [optax.adam(1e-4), optax.sgd(1e-6)], ids=["adam", "sgd"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_norm": 0.05, "max_norm": 5.0}, [0.05, 5]),
        ({"max_norm": 0.1}, [0.1, 0.1]),
        ({"min_norm": 200.0}, [200, 200]),
        ({"min_norm": 0, "max_norm": None}, [0.015, 150]),
    ],
    ids=str,
)
def test_the_options_set_the_floor_and_the_cap(inner, options, expected):
    found = limits(inner, [0.01] * 32 + [100] * 40, **options)
    assert_close([found[31], found[-1]], expected, 1e-5)


def test_a_slow_divergence_is_capped():
    assert limits(optax.adam(1e-3), 0.5 * 1.01 ** np.arange(600)).max() == 1


def test_a_sparse_reward_is_learned():
    def loss(logits, key):
        log_policy, arms = (
            jax.nn.log_softmax(logits),
            jax.random.categorical(key, logits, shape=(4,)),
        )
        return 0.01 * jnp.exp(log_policy) @ log_policy - jnp.mean((arms == 7) * log_policy[arms])

    def chance(optimizer):
        def step(carry, key):
            updates, state = optimizer.update(jax.grad(loss)(carry[0], key), carry[1], carry[0])
            return (carry[0] + updates, state), None

        start, keys = 0.01 * jnp.cos(jnp.arange(100.0)), jax.random.split(jax.random.key(0), 1500)
        return jax.nn.softmax(jax.lax.scan(step, (start, optimizer.init(start)), keys)[0][0])[7]

    assert chance(funclip.stabilize(optax.adam(0.05))) > 0.98
    assert chance(unbounded(optax.adam(0.05))) < 0.05  # so the floor is what does it


def test_the_step_bound_stops_at_the_floor():
    assert limits(optax.sgd(1.0), [0.8] * 25, jnp.zeros(4)).tolist() == [1] * 25


def test_noise_and_momentum_are_not_taken_for_the_gradient_s_step():
    inner = optax.chain(optax.add_noise(1.0, 0.0, key=0), optax.sgd(0.01, 0.9))
    found = limits(inner, [1e-7] * 25, **UNBOUNDED)
    assert_close(found[-1], 1.5e-7, 1e-5)


@pytest.mark.parametrize("inner", [optax.adamw, optax.contrib.muon])
def test_an_optimizer_that_normalizes_pays_for_no_trial(inner):
    params = {"w": jnp.ones((64, 64)), "b": jnp.ones(64)}
    ours, bare = (
        str(jax.make_jaxpr(x.update)(params, x.init(params), params)).count("[64,64]")
        for x in (funclip.stabilize(inner(0.1)), funclip.guard(funclip.autoclip(), inner(0.1)))
    )
    assert ours == bare


def test_adam_needs_no_params_and_takes_float16():
    params, optimizer = START.astype("float16"), funclip.stabilize(optax.adam(0.1, eps=1e-4))
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params))
    assert updates.dtype == jnp.float16
    assert (np.sign(updates) == -np.sign(params)).all()


@pytest.mark.parametrize(("inner", "limit"), [(optax.sgd(10.0), 0.0005), (optax.adam(1.0), 0.015)])
def test_lookahead(inner, limit):
    optimizer = unbounded(optax.lookahead(inner, 3, 0.5), track_leaves=True, track_updates=True)
    params = optax.LookaheadParams.init_synced({"w": START})
    _, state = jax.jit(optimizer.update)(params.fast, optimizer.init(params), params)
    assert_close(state.clip_state.clip_threshold, limit * 14.25**0.5, 1e-5)


@pytest.mark.parametrize("options", [{}, UNBOUNDED], ids=str)
@pytest.mark.parametrize(("inner", "size"), [(optax.sgd(10.0), 1e38), (optax.adafactor(0.1), 1e15)])
def test_a_huge_but_finite_gradient_is_clipped(inner, size, options):
    optimizer = funclip.stabilize(inner, **options)
    updates, state = jax.jit(optimizer.update)(jnp.full(4, size), optimizer.init(START), START)
    assert funclip.metrics(state)["stepped"]
    assert ((updates < 0) & (updates >= -5.001)).all()


@pytest.mark.parametrize("max_step", [0.005, None])
@pytest.mark.parametrize("inner", [optax.sgd, optax.adamw, optax.inject_hyperparams(optax.lion)])
def test_a_rate_of_nan_is_skipped_and_reported_as_the_optimizer_s(inner, max_step):
    optimizer = funclip.stabilize(inner(lambda step: jnp.sqrt(0.5 - step)), max_step=max_step)
    state, update = optimizer.init(START), jax.jit(optimizer.update)
    for _ in range(3):
        updates, state = update(START, state, START)
    found = {k: x for k, x in funclip.metrics(state).items() if k.startswith("skipped_") and x}
    assert found == {"skipped_bad_update": 1, "skipped_total": 2, "skipped_streak": 2}
    assert not updates.any()
    with pytest.raises(
        RuntimeError, match=r"gradient is finite, but the optimizer's.*learning rate"
    ):
        funclip.check_skips(state, 2, START)


@pytest.mark.parametrize("grad", [1.0, jnp.nan])
def test_a_weight_of_nan_is_named(grad):
    params, optimizer = {"good": 1.0, "bad": jnp.nan}, funclip.stabilize(optax.sgd(0.1))
    _, state = optimizer.update({"good": grad, "bad": grad}, optimizer.init(params), params)
    with pytest.raises(RuntimeError, match=r"Weights that hold a NaN: 'bad'\."):
        funclip.check_skips(state, 1, params)


def test_under_multi_steps_it_points_to_accumulate(caplog):
    funclip.stabilize(optax.adam(0.1)).init(START)
    assert not caplog.records
    optimizer = optax.MultiSteps(funclip.stabilize(optax.adam(0.1)), 2)
    state, update = optimizer.init(START), jax.jit(optimizer.update)
    assert [(x.levelno, "accumulate=k" in x.message) for x in caplog.records] == [
        (logging.WARNING, True)
    ]
    for factor in (np.nan, 1.0, 1.0, 1.0):
        _, state = update(factor * START, state, START)
    with pytest.raises(RuntimeError, match="accumulate=k"):
        funclip.check_skips(state, 2)


def test_a_state_of_version_0_2_goes_on_without_a_jolt():
    grads, params, old = noisy_gradients(15, 140), jnp.ones(64), unbounded(optax.adam(1e-3))
    state = jax.lax.scan(lambda s, g: old.update(g, s)[::-1], old.init(params), grads[:100])[0]
    found = [
        run(x, grads[100:], params, state)[1] for x in (old, funclip.stabilize(optax.adam(1e-3)))
    ]
    assert_close(found[1] - 1, found[0] - 1, 0, 5e-4)
