import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, assert_same_bits, rough_gradients

import funclip

START = jnp.array([[3.0, -1.0], [2.0, 0.5]])
OPTIMIZERS = {
    "adam": optax.adam(0.1),
    "sgd": optax.sgd(0.1, 0.9),
    "muon": optax.contrib.muon(0.1),
}
SCHEDULE = optax.linear_schedule(2.0, 0.5, 20)


def gradients(seed, finite=False):
    grads = 0.3 * rough_gradients(seed).reshape(-1, 2, 2)
    return grads[np.isfinite(grads).all((1, 2))] if finite else grads


def run(optimizer, grads, params=START, state=None, read=lambda state: None):
    """The last weights and state, and what was read of each state."""

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), read(state)

    (params, state), seen = jax.lax.scan(step, (params, state or optimizer.init(params)), grads)
    return params, state, seen


def plain(inner, limit=1.0):
    return optax.chain(optax.clip_by_global_norm(limit), inner)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("limit", [(), (0.2,)], ids=["default", "0.2"])
def test_it_gives_the_weights_of_optax_s_clip_without_the_bad_step(name, limit):
    inner = OPTIMIZERS[name]
    ours, state, _ = run(funclip.stabilize(inner, *limit), gradients(0))
    assert_close(ours, run(plain(inner, *limit), gradients(0, finite=True))[0], 1e-5, 1e-5)
    assert funclip.metrics(state)["skipped_total"] == 1
    assert 0 < funclip.metrics(state)["clip_rate"] < 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_moving_in_mid_run_changes_no_weight(name):
    old, new = plain(OPTIMIZERS[name]), funclip.stabilize(OPTIMIZERS[name])
    params, state, _ = run(old, gradients(1, finite=True))
    moved, grads = funclip.migrate_state(state, new.init(params)), gradients(2, finite=True)
    assert_close(run(new, grads, params, moved)[0], run(old, grads, params, state)[0], 1e-5, 1e-5)


@jax.jit
def usual_norms(grads):
    optimizer = funclip.stabilize(optax.sgd(0.1))
    return run(optimizer, grads, read=lambda state: funclip.metrics(state)["usual_norm"])[2]


@given(st.integers(0, 2**31))
def test_usual_norm_is_the_median_of_the_last_32_before_clipping(seed):
    grads = gradients(seed)
    norms = np.linalg.norm(grads.astype(float), axis=(1, 2))
    so_far = (norms[: i + 1][np.isfinite(norms[: i + 1])] for i in range(len(norms)))
    assert_close(usual_norms(grads), [np.median(x[-32:]) if len(x) else 0 for x in so_far], 1e-5)


def test_each_run_under_vmap_has_its_usual_norm():
    optimizer, sizes = funclip.stabilize(optax.sgd(0.1)), jnp.array([0.0, 2.0, 30.0])
    states = jax.vmap(lambda grad: optimizer.update(grad, optimizer.init(grad))[1])(sizes)
    assert funclip.metrics(states)["usual_norm"].tolist() == [0, 2, 30]


@pytest.mark.parametrize(
    "limit", [SCHEDULE, optax.chain(optax.ema(0.9), optax.scale(2.0)), optax.scale(0.5)]
)
def test_a_schedule_or_a_rule_is_followed_as_by_guard(limit):
    inner, grads = optax.adam(0.1), gradients(0)
    ours, state, _ = run(funclip.stabilize(inner, limit), grads)
    assert_close(ours, run(funclip.guard(funclip.clip_by_global_norm(limit), inner), grads)[0])
    assert funclip.metrics(state)["usual_norm"] == usual_norms(grads)[-1]


def test_the_window_and_the_schedule_each_migrate():
    inner = optax.adam(0.1)
    fixed, scheduled = funclip.stabilize(inner), funclip.stabilize(inner, SCHEDULE)
    guarded = funclip.guard(funclip.clip_by_global_norm(SCHEDULE), inner)

    def moved(old, new):
        before = run(old, gradients(0))[1]
        after = funclip.migrate_state(before, new.init(START))
        return before.clip_state.rule_state, after.clip_state.rule_state

    before, after = moved(fixed, scheduled)
    assert_same_bits(after.window_state, before)
    before, after = moved(guarded, scheduled)
    assert after.limit_state.schedule_step == before.schedule_step == 44
    assert moved(scheduled, guarded)[1].schedule_step == 44
    assert_same_bits(*moved(scheduled, scheduled))
    before, after = moved(scheduled, fixed)
    assert_same_bits(after, before.window_state)
    for old, new in ((fixed, scheduled), (scheduled, fixed)):
        with pytest.raises(ValueError, match="migrate_state"):
            new.update(START, old.init(START))


@pytest.mark.parametrize(
    "options", [{"min_norm": 0.3}, {"max_step": None}, {"max_norm": "auto"}, {"max_norm": None}]
)
def test_a_setting_that_it_does_not_have_is_refused(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        funclip.stabilize(optax.sgd(0.1), **options)


@pytest.mark.parametrize("inner", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_it_does_to_the_gradients_only_what_guard_does(inner):
    params = {"w": jnp.ones((64, 64))}
    ours, guarded = (
        str(jax.make_jaxpr(x.update)(params, x.init(params), params)).count("[64,64]")
        for x in (funclip.stabilize(inner), funclip.guard(funclip.clip_by_global_norm(1.0), inner))
    )
    assert ours == guarded


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_loss_scaling_and_accumulation_change_no_weight(dtype):
    grads, inner = np.float32([[[1, 2], [3, 4]], [[5, 1], [0, 2]]] * 3), optax.sgd(0.1, 0.9)
    options = {"loss_scale": funclip.LossScale(1024.0), "accumulate": 2, "track_updates": True}
    found = run(funclip.stabilize(inner, **options), (1024 * grads).repeat(2, 0).astype(dtype))
    assert_close(found[0], run(funclip.stabilize(inner), grads)[0], 1e-5)


def test_it_can_be_differentiated():
    def final(wrap, grads, rate):
        return run(wrap(optax.sgd(rate, 0.9)), grads)[0].sum()

    slope = jax.grad(final, 2)
    expected = slope(plain, gradients(0, finite=True), 0.1)
    assert_close(slope(funclip.stabilize, gradients(0), 0.1), expected, 1e-4)


@pytest.mark.usefixtures("x64", "strict")
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_other_dtypes_and_leaves_under_the_debug_flags(dtype):
    params = {"w": jnp.array([6.0, 8.0], dtype), "frozen": None, "empty": jnp.zeros(0, dtype)}
    optimizer = funclip.stabilize(optax.sgd(10.0), float64=True, track_leaves=True)
    with jax.debug_nans(True), jax.debug_infs(True):
        _, state = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
        updates, state = optimizer.update(params, state, params)
        assert funclip.metrics(state)["usual_norm"] == 10
    assert_close(updates["w"], [-6, -8])


def test_lookahead():
    inner = optax.lookahead(optax.sgd(1.0), 3, 0.5)
    optimizer = funclip.stabilize(inner, track_leaves=True, track_updates=True)
    params = optax.LookaheadParams.init_synced({"w": START})
    _, state = jax.jit(optimizer.update)(params.fast, optimizer.init(params), params)
    assert_close(funclip.metrics(state)["update_norm"], 1)


def test_a_huge_but_finite_gradient_is_clipped():
    optimizer = funclip.stabilize(optax.sgd(10.0))
    updates, _ = jax.jit(optimizer.update)(jnp.full((2, 2), 1e38), optimizer.init(START))
    assert_close(updates, np.full((2, 2), -5))


def test_a_weight_of_nan_is_named():
    params, optimizer = {"good": 1.0, "bad": jnp.nan}, funclip.stabilize(optax.sgd(0.1))
    _, state = optimizer.update({"good": jnp.nan, "bad": jnp.nan}, optimizer.init(params), params)
    with pytest.raises(RuntimeError, match=r"Weights that are not finite: 'bad'\."):
        funclip.check_skips(state, 1, params)


def test_a_summed_loss_under_sgd_is_told_a_limit_that_mends_it():
    x = jax.random.normal(jax.random.key(0), (400, 256, 8))

    def loss(w, x):
        return jnp.sum(jnp.square(x @ (w - 1)))

    def train(*limit):
        optimizer, history = funclip.stabilize(optax.sgd(1e-4), *limit), funclip.History()

        def step(carry, x):
            updates, state = optimizer.update(jax.grad(loss)(carry[0], x), carry[1])
            return (carry[0] + updates, state), funclip.metrics(state)

        (w, _), seen = jax.lax.scan(step, (jnp.zeros(8), optimizer.init(jnp.zeros(8))), x)
        history.record(seen)
        return loss(w, x[0]), history.incidents()

    slow, (incident,) = train()
    assert incident.kind == "throttled"
    quick, incidents = train(float(str(incident).split("max_norm=")[1].split(",")[0]))
    assert quick < 1e-6 * slow
    assert not incidents


def test_a_clipper_is_no_limit():
    with pytest.raises(TypeError, match="not a clipper"):
        funclip.stabilize(optax.sgd(1.0), funclip.zclip())
