"""Each adaptive clipper against a plain-Python reading of its formula."""

import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import assert_close, assert_same_bits, true_norm

import funclip

PRESETS = {
    "autoclip": funclip.autoclip,
    "zclip": lambda: funclip.zclip(max_norm=None),
    "adagc": funclip.adagc,
}


def clipped(tx, norms):
    """The updates and limits for gradients that are single numbers, one a column of `norms`."""

    def step(state, grads):
        updates, state = tx.update(list(grads), state)
        return state, (jnp.stack(updates), state.clip_threshold)

    norms = jnp.asarray(norms, jnp.float32).reshape(len(norms), -1)
    _, (updates, limits) = jax.lax.scan(step, tx.init(list(norms[0])), norms)
    return np.squeeze(updates), np.asarray(limits)


def spiky(seed, shape):
    rng = np.random.default_rng(seed)
    norms = rng.lognormal(-0.5, 0.3, shape) * rng.choice([1, 20], shape, p=[0.98, 0.02])
    return norms.astype(np.float32)


def test_published_values():
    assert_close(clipped(funclip.autoclip(), [4, 2, 8, 1, 100])[1], [4, 2.2, 2.4, 1.3, 1.4])

    tx = funclip.zclip(warmup_steps=2, max_norm=None)
    state = tx.init(0.0)
    for norm in (0.9, 1.1, 2.0):
        _, state = tx.update(norm, state)
    mean, deviation = state.rule_state[:2]
    assert_close(
        [state.clip_threshold, mean, deviation**2], [1.0625006, 1.001875, 0.00981026], 2e-6
    )

    tx = funclip.adagc(warmup_steps=1)
    _, state = tx.update(10.0, tx.update(0.5, tx.init(0.0))[1])
    assert_close([state.clip_scale, state.rule_state.reference_norms], [0.052, 0.5002])


@pytest.mark.parametrize(("percentile", "window"), [(10, None), (0, 7), (100, 7), (62.5, 50)])
def test_autoclip(percentile, window):
    norms, size = spiky(0, 2500), window or 1000
    expected = [np.percentile(norms[max(0, t + 1 - size) : t + 1], percentile) for t in range(2500)]
    assert_close(clipped(funclip.autoclip(percentile, window=window), norms)[1], np.array(expected))


@pytest.mark.parametrize("cap", [1.0, None])
@pytest.mark.parametrize("size", [1, 1e25])
def test_zclip(cap, size):
    norms, top = (spiky(1, 3000) * size).tolist(), cap or math.inf
    m, v = statistics.mean(norms[:25]), statistics.pvariance(norms[:25])
    expected = [top] * 25
    for n in norms[25:]:
        z = (n - m) / (math.sqrt(v) + 1e-6)
        target = m + 2.5**2 * math.sqrt(v) / z if z > 2.5 else n
        expected.append(min(target, top))
        m = 0.97 * m + 0.03 * target
        v = 0.97 * v + 0.03 * (target - m) ** 2
    assert_close(clipped(funclip.zclip(max_norm=cap), norms)[1], np.array(expected), rtol=1e-5)


def test_adagc():
    norms, g, expected = spiky(2, (3000, 3)), [math.inf] * 3, []
    for step, row in enumerate(norms.tolist()):
        if step < 100:
            row = [n * min(1, 1 / math.hypot(*row)) for n in row]
            g = list(map(min, g, row))
        else:
            row = [min(n, 1.04 * reference) for n, reference in zip(row, g, strict=True)]
            g = [0.99 * reference + 0.01 * n for n, reference in zip(row, g, strict=True)]
        expected.append(row)
    assert_close(clipped(funclip.adagc(), norms)[0], np.array(expected), rtol=1e-5)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, 0])
def test_a_bad_or_empty_step_leaves_no_trace(name, bad):
    norms, places = spiky(3, 300), [0, 10, 10, 150]
    updates, _ = clipped(PRESETS[name](), np.insert(norms, places, bad))
    kept = np.delete(updates, np.arange(4) + places)
    assert_same_bits(kept, clipped(PRESETS[name](), norms)[0])


@pytest.mark.parametrize("name", PRESETS)
def test_training_wakes_after_a_warm_up_of_zeros(name):
    assert_close(clipped(PRESETS[name](), [0] * 200 + [0.5] * 200)[0][200:], 0.5)


def test_an_idle_leaf_wakes_beside_a_busy_one():
    norms = [[0.3, 0]] * 200 + [[0.3, 0.4]] * 150 + [[0.3, 0]] * 2000 + [[0.3, 0.4], [0.3, 40]]
    updates, _ = clipped(funclip.adagc(), norms)
    assert_close(updates[:-1], np.array(norms[:-1]))
    assert_close(updates[-1], [0.3, 0.416])


@pytest.mark.parametrize("later", [[5.0], [0.01, 5.0], [4.0, 5.0, 6.0]])
def test_zclip_recovers_from_a_constant_warm_up(later):
    norms = [0.01] * 25 + later * 100
    updates, _ = clipped(funclip.zclip(max_norm=None), [*norms, 500])
    assert_close(updates[-21:-1], np.array(norms[-20:]))
    assert updates[-1] < 7


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[(shape, None) for shape in [(), (5,), (1, 5), (4, 5), (3, 4, 5), (2, 3, 4, 5), (2,) * 5]],
        ((4, 5), 1),
        ((3, 4, 5), (0, -1)),
        ((3, 4, 5), 1),
    ],
)
def test_unitwise_clipping_agrees_with_optax(shape, axis):
    grads, params = jnp.array(np.random.default_rng(0).standard_normal((2, *shape), np.float32))
    for clipping, weights in [(0.01, params), (1.0, params), (1.0, 0 * params)]:
        ours = funclip.adaptive_grad_clip(clipping, axis=axis)
        updates, state = ours.update(grads, ours.init(weights), weights)
        assert_close(
            updates, optax.adaptive_grad_clip(clipping, axis=axis).update(grads, (), weights)[0]
        )
        assert_close(
            [state.grad_norm, state.clip_count], [true_norm(grads), (updates != grads).any()]
        )


def test_unitwise_clipping_takes_any_rank_and_magnitude():
    grads = np.ones((2,) * 6, np.float32) * np.float32([1e30, 0.25])
    clipper = funclip.adaptive_grad_clip(0.5)
    updates, _ = clipper.update(grads, clipper.init(grads), np.ones_like(grads))
    assert_close(updates, np.ones_like(grads) * [0.5, 0.25])


def unitwise(params, **options):
    clipper = funclip.adaptive_grad_clip(0.1, **options)
    return clipper.update(jnp.ones(2), clipper.init(jnp.ones(2)), params)


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: funclip.autoclip(101), "percentile"),
        (lambda: funclip.autoclip(math.nan), "percentile"),
        (lambda: funclip.autoclip(window=0), "window"),
        (lambda: funclip.autoclip(window=100_001), "window.*100000"),
        (lambda: funclip.zclip(decay=1), "decay"),
        (lambda: funclip.zclip(z_threshold=0), "z_threshold"),
        (lambda: funclip.zclip(eps=-1), "eps"),
        (lambda: funclip.zclip(warmup_steps=0), "warmup_steps"),
        (lambda: funclip.adagc(ratio=0.5), "ratio"),
        (lambda: funclip.adagc(max_norm=0), "max_norm"),
        (lambda: funclip.adaptive_grad_clip(-1), "clipping"),
        (lambda: unitwise(None), "needs params"),
        (lambda: unitwise(jnp.ones(2), axis=1), "axis"),
    ],
)
def test_settings_out_of_range(make, argument):
    with pytest.raises(ValueError, match=argument):
        make()
