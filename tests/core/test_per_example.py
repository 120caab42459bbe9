"""The bound of `clipped_grad`, its options, and its refusals."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, true_norm, wide
from peers import need
from per_example import assert_same_gradient, clipped_mean, each_gradient, normal

import funclip
from funclip._per_example.choices import AUTO_MULTIPLE

D = 32
PARAMS, X = {"w": normal(D, D), "b": normal(D)}, normal(5, 2, D)


def loss(params, x):
    return jnp.sin(x @ params["w"] + params["b"]).sum()


EXAMPLES = each_gradient(loss, PARAMS, X)
LIMIT = float(np.median(list(map(true_norm, EXAMPLES))))


def bilinear(w, pair):
    """Its gradient is the sum over tokens of the outer products of the pair."""
    return jnp.sum((pair[0] @ w) * pair[1])


@settings(max_examples=150)
@given(
    st.sampled_from([1, 4]),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
    st.tuples(st.integers(-30, 30), st.integers(-30, 30)).filter(lambda e: abs(sum(e)) <= 30),
    st.floats(-8, 0),
    st.floats(-6, 1),
    st.integers(0, 1000),
)
def test_no_example_adds_more_than_the_limit(tokens, dtype, sizes, gap, excess, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, tokens, D))
    if tokens > 1:  # the second half nearly undoes the first
        a[2:], b[2:] = a[:2], -b[:2] * (1 + 10**gap * rng.standard_normal((2, D)))
    pair = [jnp.asarray(x * 10.0**e, dtype)[None] for x, e in zip((a, b), sizes, strict=True)]
    exact = wide(pair[0][0]).T @ wide(pair[1][0])
    gross = true_norm(pair[0]) * true_norm(pair[1])
    limit = np.float32(max(true_norm(exact), 1e-9 * gross) * 10**excess)
    grad_fn = funclip.clipped_grad(bilinear_in(dtype), max(limit, 1e-30), reduction="sum")
    grads, report = grad_fn(jnp.zeros((D, D)), pair)
    assert true_norm(grads) <= max(limit, 1e-30) * (1 + 2e-6)
    # float32 itself knows a sum that cancels no better than this.
    assert_close(report.grad_norms[0], true_norm(exact), 2e-5, 2e-7 * gross + 1e-36)
    assert_close(true_norm(grads), min(max(limit, 1e-30), float(report.grad_norms[0])), 5e-5, 1e-35)


def in_bfloat16(w, pair):
    return bilinear(w.astype(jnp.bfloat16), pair)


def bilinear_in(dtype):
    return bilinear if dtype == jnp.float32 else in_bfloat16


def test_tied_uses_that_cancel_are_bounded_and_spoil_no_other_example():
    def tied(table, example):
        ids, x = example
        return 1e6 * (table[ids] @ x[0] - (table @ x[1])[ids]).sum()

    x = normal(3, 1, D).repeat(2, 1) * np.float32([[[1], [1.00001]], [[0], [1e-6]], [[1], [1]]])
    params, batch = normal(64, D), (np.array([[3], [5], [7]]), x)
    grads, report = funclip.clipped_grad(tied, 1.0, reduction="sum")(params, batch)
    assert funclip.clipped_grad(tied, 1.0).dense_leaves(params, batch) == {}
    assert_close([true_norm(grads[3]), true_norm(grads[5])], [1, 1], 1e-5)
    assert true_norm(grads[7]) <= 1
    assert_close(report.grad_norms[0], 10 * true_norm(x[0, 0]), 0.02)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("tokens", "limit"), [(1, 1.0), (2, math.inf)])
def test_a_non_finite_example_adds_nothing_and_shows(bad, tokens, limit):
    x = X[:, :tokens].copy()
    x[1, 0, 0] = bad
    grad_fn = funclip.clipped_grad(loss, limit, reduction="sum")
    grads, report = grad_fn(PARAMS, x)
    good = each_gradient(loss, PARAMS, np.delete(x, 1, 0))
    assert_same_gradient(grads, [4 * g for g in clipped_mean(good, limit)])
    assert np.isfinite(report.grad_norms).tolist() == [True, False, True, True, True]
    assert np.isfinite(report.noise)


@pytest.mark.parametrize("size", [None, 2])
def test_aux_arguments_keys_masks_and_microbatches(size, strict):
    def noisy(params, x, shift, *, key, mode):
        noise = jax.random.normal(key, x.shape) if mode == "train" else 0
        return jnp.sin((x + noise) @ params["w"] + shift).sum() + params["b"].sum(), {
            "first": x[0, 0]
        }

    key, mask, x = jax.random.key(1), np.array([1, 1, 0, 1, 1]), X.copy()
    x[2] = math.nan
    grad_fn = funclip.clipped_grad(noisy, 30.0, has_aux=True, microbatch_size=size)
    grads, report = grad_fn(PARAMS, x, 0.5, key=key, mask=mask, mode="train")

    def one(params, pair):
        return noisy(params, pair[0], 0.5, key=pair[1], mode="train")[0]

    real = x[mask == 1], jax.random.split(key, 5)[np.flatnonzero(mask)]
    examples = each_gradient(one, PARAMS, real)
    assert_same_gradient(grads, clipped_mean(examples, 30))
    assert_close(report.grad_norms, np.insert(list(map(true_norm, examples)), 2, 0), 1e-5)
    assert_close(report.losses, np.insert(jax.vmap(one, (None, 0))(PARAMS, real), 2, 0), 1e-5)
    assert_close(report.aux["first"], x[:, 0, 0])
    assert true_norm(grad_fn(PARAMS, x, 0.5, key=key, mask=0 * mask, mode="train")[0]) == 0


def test_a_traced_limit_compiles_once_and_a_bad_one_gives_nan(compiles):
    step = jax.jit(lambda limit: funclip.clipped_grad(loss, limit)(PARAMS, X)[0])
    for limit in (LIMIT, 0.0, math.inf):
        assert_same_gradient(step(limit), clipped_mean(EXAMPLES, limit))
    assert np.isnan(wide(step(-1.0)["w"])).all()
    assert len(compiles) == 1


def test_the_noise_scale():
    flat = np.array(
        [np.concatenate([x.ravel() for x in clipped_mean([e], LIMIT)]) for e in EXAMPLES]
    )
    noise = flat.var(0, ddof=1).sum()
    signal = np.square(flat.mean(0)).sum() - noise / 5
    report = funclip.clipped_grad(loss, LIMIT)(PARAMS, X)[1]
    assert_close(report[3:], (noise, signal, noise / signal), 1e-4)
    drawn = 2 + 3 * np.random.default_rng(0).standard_normal((4096, 8), np.float32)
    grad_fn = funclip.clipped_grad(jnp.dot, math.inf)
    assert_close(grad_fn(jnp.zeros(8), drawn * 1e20)[1].noise_scale, 9 / 4, 0.05)
    assert np.isnan(grad_fn(jnp.zeros(8), drawn[:1])[1].noise_scale)


def test_under_loss_scaling_an_overflow_backs_off_and_a_bad_example_does_not():
    def half(params, x):
        return loss(optax.tree.cast(params, jnp.float16), x.astype(jnp.float16))

    def step(scale, x):
        scaling = funclip.LossScale(scale)
        tx = funclip.guard(
            funclip.clip_by_global_norm(math.inf), optax.identity(), loss_scale=scaling
        )
        grads, report = funclip.clipped_grad(half, LIMIT)(PARAMS, x, opt_state=tx.init(PARAMS))
        updates, state = jax.jit(tx.update)(grads, tx.init(PARAMS))
        return updates, report.grad_norms, state.loss_scale

    updates, norms, scale = step(256.0, X)
    assert_same_gradient(updates, clipped_mean(EXAMPLES, LIMIT), 5e-3)
    assert_close([norms, scale], [*map(true_norm, EXAMPLES), 256], 5e-3)
    assert step(256.0, jnp.asarray(X).at[0].set(math.nan))[2] == 256
    assert step(2.0**17, X)[2] == 2.0**16


def test_python_floats_may_be_weights_and_the_loss_need_not_hash():
    @dataclasses.dataclass
    class Loss:
        def __call__(self, params, x):
            return params["w"] * x

    assert_close(funclip.clipped_grad(Loss(), 2.0)({"w": 1.0}, jnp.array([1.0, 5.0]))[0], [1.5])


def test_no_gradient_is_held_for_each_example():
    params, x = {"w": normal(512, 512), "b": normal(512)}, normal(64, 4, 512)
    program = jax.jit(funclip.clipped_grad(loss, 1.0)).lower(params, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 6 * params["w"].nbytes


def test_an_mlp_holds_little_more_than_its_factors():
    def mlp(layers, x):
        for w, b in layers:
            x = jnp.tanh(x @ w + b)
        return x.sum()

    layers, x = [(normal(512, 512), normal(512))] * 3, normal(64, 512)
    program = jax.jit(funclip.clipped_grad(mlp, 1.0)).lower(layers, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 7.5 * x.nbytes  # there are six


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(platform):
    export = jax.export.export(jax.jit(funclip.clipped_grad(loss, 1.0)), platforms=[platform])
    assert "callback" not in export(PARAMS, X).mlir_module()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda f: f(lambda p, x: x @ p["w"], 1.0)(PARAMS, X),
            TypeError,
            r"scalar, but gave.*\[2,32\]",
        ),
        (lambda f: f(lambda p, x: (loss(p, x), 1), 1.0)(PARAMS, X), TypeError, "need has_aux"),
        (lambda f: f(loss, 1.0, has_aux=True)(PARAMS, X), TypeError, "a pair"),
        (lambda f: f(loss, 1.0)(PARAMS, {"x": X, "y": X[1:]}), ValueError, "'x': 5, 'y': 4"),
        (lambda f: f(loss, 1.0)(PARAMS, {"x": X, "y": 1.0}), ValueError, "'y': None"),
        (lambda f: f(loss, 1.0)(PARAMS, {}), ValueError, "empty"),
        (lambda f: f(loss, 1.0)(PARAMS, X, mask=np.ones(4)), ValueError, "mask must"),
        (lambda f: f(loss, 1.0)(PARAMS, X, mask=np.full(5, 0.5)), ValueError, "mask must"),
        (lambda f: f(loss, 1.0)({"_overwrite_with_gradient": 1.0}, X), ValueError, "fp8"),
        (lambda f: f(loss, -1.0), ValueError, "max_norm"),
        (lambda f: f(loss, 1.0, reduction="max"), ValueError, "reduction"),
        (lambda f: f(loss, 1.0, microbatch_size=0), ValueError, "microbatch_size"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(funclip.clipped_grad)


@pytest.mark.parametrize("size", [None, 2])
def test_a_batch_with_no_good_example_is_skipped(size):
    weights, batch = jnp.ones(2), jnp.full((3, 2), jnp.nan)
    grads, _ = funclip.clipped_grad(jnp.dot, 1.0, microbatch_size=size)(weights, batch)
    tx = funclip.stabilize(optax.adamw(0.1))
    updates, state = tx.update(grads, tx.init(weights), weights)
    assert (updates.tolist(), funclip.metrics(state)["skipped"]) == ([0, 0], 1)
    # A sum keeps its bound, whatever the examples are.
    assert not funclip.clipped_grad(jnp.dot, 1.0, reduction="sum")(weights, batch)[0].any()


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 2}, {"reduction": "sum"}], ids=str)
def test_an_empty_batch_gives_zeros(options):
    grad_fn = funclip.clipped_grad(
        lambda w, x, key: (jnp.log(w @ x), x), 1.0, has_aux=True, **options
    )
    grads, report = grad_fn(jnp.ones(2), jnp.ones((0, 2)), key=jax.random.key(0))
    assert grads.tolist() == [0, 0]
    assert [x.shape for x in report[:3]] == [(0,), (0,), (0, 2)]


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_auto_is_a_multiple_of_the_median_of_the_norms_that_count(microbatch_size):
    batch = jnp.array([0, 0, 0, 1, 2, 3, 1000, jnp.nan, 5000])[:, None]
    grad_fn = funclip.clipped_grad(
        jnp.dot, "auto", reduction="sum", microbatch_size=microbatch_size
    )
    grads, _ = grad_fn(jnp.ones(1), batch, mask=np.arange(9) < 8)
    assert grads[0] == pytest.approx(1 + 2 + 3 + 2 * AUTO_MULTIPLE)


def test_auto_is_refused_for_one_example_and_has_a_floor():
    grad_fn = funclip.clipped_grad(jnp.dot, "auto", microbatch_size=1)
    with pytest.raises(ValueError, match="never clip just one"):
        grad_fn(jnp.ones(2), jnp.ones((1, 2)))
    grads, _ = grad_fn(jnp.ones(1), jnp.array([[1e-4], [1e-4], [1e-4], [0.8]]))
    assert grads[0] == pytest.approx(0.8003 / 4)


@pytest.mark.parametrize(("limit", "mask"), [("auto", None), (1.0, np.array([True, False]))])
def test_what_needs_the_whole_batch_is_refused_under_pmap(limit, mask):
    def on_device(x, reduction="mean"):
        return funclip.clipped_grad(jnp.dot, limit, reduction=reduction)(jnp.ones(3), x, mask=mask)

    with pytest.raises(ValueError, match="Under pmap"):
        jax.pmap(on_device)(jnp.ones((1, 2, 3)))


def test_nnx_whole_is_refused_if_it_has_more_than_weights():
    nnx = need("flax.nnx")
    grad_fn = funclip.clipped_grad(lambda model, x: model(x).sum(), 1.0)
    with pytest.raises(ValueError, match=r"a BatchStat.*nnx\.split"):
        grad_fn(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.ones((4, 2)))
