import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import CLIPPERS, make
from jax.test_util import check_grads
from oracles import assert_close, assert_same_bits, true_norm

import funclip
from funclip._base.parts import Norms
from funclip._steps.decide import decide

PARAMS = {"a": jnp.array([1.0, 2.0]), "b": jnp.array([3.0, -1.0])}
GOOD = {"a": jnp.array([0.5, 1.0]), "b": jnp.array([3.0, 4.0])}


def spoiled(value):
    return {**GOOD, "a": jnp.array([value, 1.0])}


def guarded(**options):
    return funclip.guard(make("global"), optax.sgd(1.0), **options)


def run(tx, grads, params=PARAMS):
    """Each step's updates and state."""
    state, update, steps = tx.init(params), jax.jit(tx.update), []
    for g in grads:
        steps.append(update(g, state, params))
        state = steps[-1][1]
    return steps


def over_norms(tx, norms):
    def step(state, norm):
        _, state = tx.update(norm, state)
        return state, funclip.metrics(state)

    return jax.lax.scan(step, tx.init(jnp.zeros(())), jnp.array(norms, jnp.float32))[1]


@pytest.mark.parametrize("name", CLIPPERS)
def test_a_bad_step_is_reported_and_leaves_no_trace(name):
    tx = funclip.guard(make(name), optax.adamw(0.1, weight_decay=0.5))
    steps = run(tx, [GOOD, spoiled(math.nan), spoiled(math.inf), GOOD])
    for count, (updates, state) in enumerate(steps[1:3], 1):
        found = funclip.metrics(state)
        assert_close(found["grad_norm"], [math.nan, math.inf][count - 1])
        assert (found["skipped"], found["skipped_total"], found["skipped_streak"]) == (
            1,
            count,
            count,
        )
        assert_same_bits(updates, jax.tree.map(jnp.zeros_like, GOOD))
        assert_same_bits(*((s.inner_state, s.clip_state.rule_state) for s in (state, steps[0][1])))
    plain = optax.chain(make(name), optax.adamw(0.1, weight_decay=0.5))
    assert_close(steps[3][0], run(plain, [GOOD, GOOD])[1][0])
    assert funclip.metrics(steps[3][1])["skipped_streak"] == 0


@pytest.mark.parametrize("name", CLIPPERS)
def test_loss_scaling_changes_neither_updates_nor_metrics(name):
    tx = funclip.guard(
        make(name, track_leaves=True), optax.sgd(1.0), loss_scale=funclip.LossScale()
    )
    grads = jax.grad(lambda p: funclip.scale_loss(optax.tree.vdot(p, GOOD), tx.init(p)))(PARAMS)
    assert_close(true_norm(grads), 65536 * true_norm(GOOD))
    ((updates, state),) = run(tx, [grads])
    ((expected, plain),) = run(optax.chain(make(name, track_leaves=True), optax.sgd(1.0)), [GOOD])
    assert_close((updates, state.clip_state), (expected, plain[0]))


def test_float16_gradients_are_unscaled_in_the_weights_dtype():
    tx = guarded(loss_scale=funclip.LossScale())
    ((updates, _),) = run(tx, [jnp.array([2.0**-14], jnp.float16)], jnp.zeros(1))
    assert_close(updates, -(2.0**-30))


def test_the_scale_has_a_floor_and_never_overflows():
    found = over_norms(guarded(loss_scale=funclip.LossScale(8.0, min_scale=2.0)), [math.inf] * 3)
    assert found["loss_scale"].tolist() == [4, 2, 2]
    found = over_norms(guarded(loss_scale=funclip.LossScale(2.0**126, growth_interval=1)), [1] * 2)
    assert found["loss_scale"].tolist() == [2.0**127] * 2


def test_a_spike_moves_neither_the_clippers_rule_nor_the_scale():
    clipper = funclip.clip_by_global_norm(optax.ema(0.5))
    tx = funclip.guard(clipper, optax.sgd(1.0), skip_above=10.0, loss_scale=funclip.LossScale(2.0))
    found = over_norms(tx, [2, 200, 2])
    assert_close(
        [found["skipped"], found["clip_threshold"][2], found["loss_scale"][2]], [0, 1, 0, 1, 2]
    )
    assert found["clip_rate"][2] == 0


def test_a_schedule_may_set_the_spike_limit():
    found = over_norms(guarded(skip_above=optax.linear_schedule(4, 1, 3)), [2.5] * 4)
    assert found["skipped"].tolist() == [0, 0, 1, 1]


def test_a_bad_limit_skips_the_step():
    tx = funclip.guard(funclip.clip_by_global_norm(lambda _: -1.0), optax.sgd(1.0))
    assert over_norms(tx, [1])["skipped"] == 1


def limit_without_spikes(recent):
    median = np.median(recent)
    *others, a, b, c, d = sorted(recent, key=lambda norm: abs(norm - median))
    mean, deviation = np.mean(others), np.std(others, ddof=1)
    kept = others + [x for x in (a, b, c, d) if abs(x - mean) <= 6 * deviation]
    return np.mean(kept) + 6 * np.std(kept, ddof=1)


@pytest.mark.parametrize("size", [1, 1e-20, 1e25])
def test_the_spike_limit_agrees_with_plain_python(size):
    rng = np.random.default_rng(0)
    norms = rng.lognormal(0, 0.2, 1000) * rng.choice([1, 30, math.nan], 1000, p=[0.96, 0.01, 0.03])
    norms = (norms * size).astype(np.float32).tolist()
    history, expected = [], []
    for norm in norms:
        expected.append(limit_without_spikes(history[-128:]) if len(history) >= 64 else math.inf)
        history += [norm] if math.isfinite(norm) else []
    rule = funclip.spike_limit()
    limits = over_norms(funclip.clip_by_global_norm(rule), norms)["clip_threshold"]
    assert_close(limits, np.array(expected), rtol=2e-6)
    skipped = over_norms(guarded(skip_above=rule), norms)["skipped"]
    assert skipped.tolist() == [not n <= limit for n, limit in zip(norms, expected, strict=True)]


def test_a_lasting_shift_becomes_the_new_normal():
    skipped = over_norms(guarded(skip_above=funclip.spike_limit()), [0.1] * 200 + [7] * 200)[
        "skipped"
    ]
    assert np.flatnonzero(skipped).tolist() == [200, 201, 202, 203, 204]


def test_a_window_of_another_length_is_refused():
    state = guarded(skip_above=funclip.spike_limit(16)).init(PARAMS)
    with pytest.raises(ValueError, match="window of 16 norms, but window is 128"):
        guarded(skip_above=funclip.spike_limit()).update(GOOD, state)


def test_a_streak_raises_on_the_host():
    steps = run(guarded(), [spoiled(math.nan), GOOD, spoiled(math.nan), spoiled(math.nan)])
    funclip.check_skips(steps[2][1], 2)
    with pytest.raises(RuntimeError, match=r"last 2 steps were all skipped.*nan"):
        funclip.check_skips(steps[3][1], 2)


def test_accumulation_clips_once_and_recovers_from_a_nan():
    tx = guarded(accumulate=2, loss_scale=funclip.LossScale(2.0))
    micro = [20, -18, math.nan, 2, 10, -9]  # the last two are at the halved scale
    steps = run(tx, [jnp.float32(g) for g in micro], jnp.zeros(()))
    assert [float(updates) for updates, _ in steps] == [0, -0.5, 0, 0, 0, -0.5]
    found = funclip.metrics(steps[-1][1])
    assert (found["grad_norm"], found["skipped_total"], found["loss_scale"]) == (0.5, 1, 1)


def test_half_precision_gradients_accumulate_in_float32():
    grads = [jnp.bfloat16(g) for g in (256, 1, 1, -256)]
    updates, _ = run(guarded(accumulate=4), grads, jnp.zeros((), jnp.bfloat16))[-1]
    assert (updates, updates.dtype) == (-0.5, jnp.bfloat16)


def test_guards_are_reported_apart_and_compose_with_optax():
    tx = optax.partition({"a": guarded(accumulate=1), "b": guarded()}, {"a": "a", "b": "b"})
    ((_, state),) = run(tx, [spoiled(math.nan)])
    assert (funclip.metrics(state)["a/skipped"], funclip.metrics(state)["b/skipped"]) == (1, 0)
    with pytest.raises(ValueError, match=r"one funclip\.guard"):
        funclip.scale_loss(1.0, state)
    tx = guarded(accumulate=2, skip_above=funclip.spike_limit())
    mapped = optax.tree_map_params(tx, jnp.ones_like, tx.init(PARAMS))
    assert_close(mapped.grad_mean, [1] * 4)
    for platform in ("cuda", "tpu"):
        jax.export.export(jax.jit(tx.update), platforms=[platform])(GOOD, mapped)


@pytest.mark.parametrize(
    "wrap",
    [
        optax.chain,
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: optax.masked(tx, {"a": True, "b": True}),
        lambda tx: optax.inject_hyperparams(lambda size: optax.chain(tx, optax.scale(size)))(1.0),
    ],
    ids=["chain", "apply_if_finite", "masked", "inject_hyperparams"],
)
def test_a_guard_steps_and_skips_alike_inside_optaxs_wrappers(wrap):
    tx, grads = guarded(skip_above=10.0), [GOOD, spoiled(100.0), GOOD]
    wrapped, bare = ([(u, funclip.metrics(s)) for u, s in run(t, grads)] for t in (wrap(tx), tx))
    assert_close([(u, {k: found[k] for k in bare[0][1]}) for u, found in wrapped], bare)
    assert [found["skipped"] for _, found in wrapped] == [0, 1, 0]


@pytest.mark.parametrize(
    ("make_it", "argument"),
    [
        (lambda: funclip.guard(optax.clip_by_global_norm(1), optax.sgd(1)), "clipper"),
        (lambda: funclip.guard(make("global"), optax.sgd), "optimizer"),
        (lambda: funclip.guard(make("global"), optax.MultiSteps(optax.sgd(1), 2)), "accumulate"),
        (lambda: guarded(skip_above=-1), "skip_above"),
        (lambda: guarded(loss_scale=1024.0), "loss_scale"),
        (lambda: guarded(accumulate=0), "accumulate"),
        (lambda: funclip.LossScale(init_scale=0), "init_scale"),
        (lambda: funclip.LossScale(growth_factor=1), "growth_factor"),
        (lambda: funclip.LossScale(backoff_factor=1), "backoff_factor"),
        (lambda: funclip.LossScale(growth_interval=0.5), "growth_interval"),
        (lambda: funclip.LossScale(min_scale=0), "min_scale"),
        (lambda: funclip.spike_limit(window=10**6), "window"),
        (lambda: funclip.spike_limit(deviations=-1), "deviations"),
        (lambda: funclip.check_skips(make("global").init(1.0)), "opt_state"),
        (lambda: funclip.gradient_penalty(jnp.sum, 1.0, target=1, power=1.5), "power"),
        (lambda: funclip.gradient_penalty(jnp.sum, 1.0, target=-1), "target"),
        (lambda: funclip.gradient_penalty(jnp.sum, 1.0, per_example=True), "per_example"),
    ],
)
def test_bad_settings_are_named(make_it, argument):
    with pytest.raises(ValueError, match=argument):
        make_it()


W, X = (np.random.default_rng(0).standard_normal(shape) for shape in [(3, 2), (4, 3)])


def penalty(w, dtype, size=1.0, **options):
    def critic(x):
        return jnp.tanh(x.astype(dtype) @ w.astype(dtype)).sum(1).astype(w.dtype) * size

    return funclip.gradient_penalty(critic, X.astype(w.dtype), **options)


@pytest.mark.parametrize(
    ("target", "power", "per_example"), [(0, 1, False), (1, 2, True), (0, 2, True)]
)
def test_the_penalty_agrees_with_numpy_and_finite_differences(target, power, per_example, x64):
    options = {"target": target, "power": power, "per_example": per_example}
    norms = np.linalg.norm(np.cosh(X @ W) ** -2 @ W.T, axis=1 if per_example else None)
    assert_close(penalty(W, float, **options), np.mean((norms - target) ** power), rtol=1e-12)
    check_grads(jax.jit(lambda w: penalty(w, float, **options)), (W,), order=1)


@pytest.mark.parametrize("power", [1, 2])
def test_the_penalty_at_zero_with_unused_inputs(power):
    def at(w):
        tree = {"w": w, "unused": jnp.ones(3), "label": jnp.arange(2)}
        return funclip.gradient_penalty(lambda t: t["w"] @ t["w"], tree, target=1, power=power)

    assert_close(jax.value_and_grad(at)(jnp.zeros(2)), [(-1) ** power, 0, 0])


@pytest.mark.parametrize(("size", "scale", "skips"), [(1, 256, 0), (1e-8, 2**30, 0), (1, 2**20, 1)])
def test_a_scaled_float16_penalty_is_right_or_skipped(size, scale, skips):
    w, tx = jnp.asarray(W, jnp.float32), guarded(loss_scale=funclip.LossScale(scale))
    state = tx.init(w)
    exact, slopes = jax.value_and_grad(penalty)(w, jnp.float32, size)
    grads = jax.grad(
        lambda w: funclip.scale_loss(penalty(w, jnp.float16, size, opt_state=state), state)
    )(w)
    assert funclip.metrics(tx.update(grads, state)[1])["skipped"] == skips
    if not skips:
        assert_close(penalty(w, jnp.float16, size, opt_state=state), exact, rtol=5e-3)
        assert true_norm(grads / scale - slopes) < 0.01 * true_norm(slopes)
        assert (penalty(w, jnp.float16, size) == 0) == (size < 1), "unscaled, it underflows"


@pytest.mark.parametrize(
    "inner",
    [
        optax.adafactor(0.1),
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.lion(0.1)),
        optax.contrib.schedule_free_adamw(0.1),
        optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), 1),
        optax.GradientTransformation(lambda p: (p, p, 0.0), lambda g, s, p: (s[0], (g, g, 1.0))),
    ],
    ids=["factored", "random key", "schedule-free", "with a branch", "one array twice"],
)
def test_any_optimizer_steps_as_if_the_bad_step_never_came(inner):
    steps = run(funclip.guard(make("global"), inner), [GOOD, spoiled(math.nan), PARAMS, GOOD])
    expected = run(optax.chain(make("global"), inner), [GOOD, PARAMS, GOOD])
    assert_close([steps[i][0] for i in (0, 2, 3)], [updates for updates, _ in expected], 1e-5, 1e-7)


def test_counters_saturate():
    tx, most = guarded(), jnp.int32(2**31 - 1)
    state = tx.init(PARAMS)
    state = state._replace(
        clip_state=state.clip_state._replace(step_count=most, clip_count=most),
        skip_state=state.skip_state._replace(skipped_total=most, skipped_streak=most),
    )
    good, bad = (tx.update(grads, state)[1] for grads in (GOOD, spoiled(math.nan)))
    assert good.clip_state.step_count == good.clip_state.clip_count == most
    assert bad.skip_state.skipped_total == bad.skip_state.skipped_streak == most


def test_one_bad_limit_among_many_skips_the_step():
    grads = [jnp.ones(1)] * 5000
    limits = jnp.ones(5000).at[1234].set(-1)
    policy = funclip.clip_by_leaf_norm(lambda _: limits).recipe.policy
    state = policy.init_judging(funclip.clip_by_leaf_norm(lambda _: limits).init(grads))
    norms = Norms(jnp.sqrt(5000.0), jnp.ones(5000), jnp.zeros(()), jnp.zeros(()))
    assert jax.jit(lambda: decide(policy, norms, state, {})[0].skipped)()


@pytest.mark.parametrize(
    "options", [{}, {"skip_loss_above": jnp.inf, "loss_scale": funclip.LossScale()}]
)
def test_under_accumulate_the_optimizer_sees_the_mean_loss(options):
    inner = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    tx, weights = funclip.stabilize(inner, accumulate=3, **options), jnp.ones(2)
    state, update = tx.init(weights), jax.jit(tx.update)
    for loss in [9.0, 9.0, 9.0, 1.0, 2.0, 6.0]:
        _, state = update(weights, state, weights, value=loss)
    assert state.inner_state[1].best_value == pytest.approx(3)
