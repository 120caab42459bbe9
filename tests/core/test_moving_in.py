"""A run that takes up stabilize midway goes on as it would have."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import OLD_RUNS, assert_close, assert_same_bits, noisy_gradients

import funclip

PARAMS = {"w": jnp.full((8, 6), 10.0), "b": jnp.full(16, 10.0)}
OPTIMIZERS = {
    "adam": optax.adam(1e-3),
    "adamw, a short memory": optax.adamw(1e-3, b2=0.95, weight_decay=0),
    "injected": optax.inject_hyperparams(optax.adam)(1e-3, b2=0.99),
    "adafactor": optax.adafactor(1e-3, min_dim_size_to_factor=4),
    "rmsprop": optax.rmsprop(1e-3, 0.99, momentum=0.9),
    "lion": optax.lion(1e-3),
    "muon beside adam": optax.contrib.muon(1e-3),
    "sgd": optax.sgd(1e-3, 0.9),
    "sgd, less momentum": optax.sgd(0.1, 0.5),
}


def train(optimizer, state, grads):
    """The last state, and the length of each step's update of each leaf."""

    def step(state, grad):
        grad = {"w": grad[:48].reshape(8, 6), "b": grad[48:]}
        updates, state = optimizer.update(grad, state, PARAMS)
        return state, jnp.stack([jnp.linalg.norm(x) for x in updates.values()])

    return jax.lax.scan(step, state, grads)


def moved(inner, limit, grads, **options):
    old, new = (
        optax.chain(optax.clip_by_global_norm(limit), inner),
        funclip.stabilize(inner, **options),
    )
    state, _ = train(old, old.init(PARAMS), grads)
    return (old, state), (new, funclip.migrate_state(state, new.init(PARAMS)))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_updates_keep_their_length(name):
    inner, limits = OPTIMIZERS[name], jnp.array([limit for limit, _ in OLD_RUNS])
    grads = np.stack([noisy_gradients(norm, 400) for _, norm in OLD_RUNS])

    def old(limit, state, grads):
        return train(optax.chain(optax.clip_by_global_norm(limit), inner), state, grads)

    start = (optax.EmptyState(), inner.init(PARAMS))
    state, _ = jax.vmap(old, (0, None, 0))(limits, start, grads[:, :100])
    new = funclip.stabilize(inner)
    fresh = jax.vmap(lambda _: new.init(PARAMS))(limits)
    ours = jax.vmap(lambda *x: train(new, *x))(funclip.migrate_state(state, fresh), grads[:, 100:])
    ratios = ours[1] / jax.vmap(old)(limits, state, grads[:, 100:])[1]
    assert 0.7 < ratios.min() <= ratios.max() < 1.4


def test_skipped_and_empty_first_steps_do_not_disturb_it():
    _, (new, state) = moved(optax.adam(1e-3), 0.1, noisy_gradients(15, 50))
    grads = noisy_gradients(15, 6) * np.float32([np.nan, 0, 1, np.inf, 0, 1])[:, None]
    assert_close(train(new, state, grads)[0].clip_state.clip_threshold, 0.1, 0.02)


def test_the_inherited_limit_stops_a_divergence_and_follows_falling_norms():
    _, (new, state) = moved(optax.adam(1e-3), np.inf, noisy_gradients(15, 50))
    for growth, limit in ((1.05, 15), (0.95, 1)):
        grads = noisy_gradients(15, 200) * np.float32(growth ** np.arange(200))[:, None]
        assert_close(train(new, state, grads)[0].clip_state.clip_threshold, limit, 0.05)


@pytest.mark.parametrize("regularizer", [1e-4, 0.05])
def test_a_reward_after_moving_in_is_not_cut_to_the_regularizer_s_size(regularizer):
    _, (new, state) = moved(optax.adam(1e-3), 1.0, noisy_gradients(regularizer, 50))
    grads = np.concatenate([noisy_gradients(regularizer, 5), noisy_gradients(0.7, 1)])
    assert train(new, state, grads)[0].clip_state.clip_scale == 1


def test_sgd_without_momentum_has_no_warm_up_and_takes_the_old_limit_as_an_option():
    for limit, options in ((np.inf, {}), (5.0, {"max_norm": 5.0})):
        runs = moved(optax.sgd(1e-4), limit, noisy_gradients(100, 5), **options)
        assert_close(*(train(*x, noisy_gradients(100, 40, seed=1))[1] for x in runs), 1e-5)


def test_a_history_is_kept_and_an_optimizer_that_never_stepped_starts_fresh():
    new = funclip.stabilize(optax.adam(1e-3))
    fresh, (state, _) = new.init(PARAMS), train(new, new.init(PARAMS), noisy_gradients(1, 3))
    assert_same_bits(funclip.migrate_state(fresh.inner_state, fresh), fresh)
    kept = funclip.migrate_state(state, fresh)
    assert_same_bits(kept.clip_state.rule_state, state.clip_state.rule_state)


def test_autoclip_with_the_same_form_of_state_inherits_nothing():
    for inner in (optax.adam(1e-3), optax.sgd(1e-3)):
        (_, old), _ = moved(inner, 1.0, noisy_gradients(15, 5))
        new, grads = funclip.guard(funclip.autoclip(window=32), inner), noisy_gradients(15, 40)
        fresh = new.init(PARAMS)._replace(inner_state=old[1])
        assert_close(*(train(new, x, grads)[1] for x in (funclip.migrate_state(old, fresh), fresh)))
