import jax
import jax.numpy as jnp
import optax
import pytest
from oracles import assert_close

import funclip

GRADS = jnp.array([3.0, 4.0])


def test_named_values_tell_before_from_after():
    clipper = funclip.clip_by_global_norm(1.0)
    _, state = clipper.update(GRADS, clipper.init(GRADS))
    expected = {
        "grad_norm": 5,
        "clipped_grad_norm": 1,
        "clip_scale": 0.2,
        "clip_threshold": 1,
        "clip_rate": 1,
    }
    assert jax.jit(funclip.metrics)(state) == pytest.approx(expected)


@pytest.mark.parametrize(
    "clip", [funclip.clip_by_global_norm, funclip.clip_by_leaf_norm, funclip.clip_by_value]
)
def test_clip_rate_is_the_share_of_steps_clipped(clip):
    clipper = clip(1.0)
    state, update = clipper.init(1.0), jax.jit(clipper.update)
    assert funclip.metrics(state)["clip_rate"] == 0
    for value in [0.5, 1.0, 1.001, 7.0, jnp.nan]:
        _, state = update(value, state)
    assert_close(funclip.metrics(state)["clip_rate"], 0.4)


def test_depth_and_parameter_names_do_not_matter():
    params = {"grad_norm": GRADS, "clip_scale": jnp.zeros(1)}
    inner = optax.chain(optax.identity(), funclip.clip_by_global_norm(1.0), optax.adam(0.1))
    tx = optax.MultiSteps(optax.apply_if_finite(inner, 1), 1)
    assert funclip.metrics(tx.update(params, tx.init(params))[1])["grad_norm"] == 5


def test_clippers_in_a_chain_are_told_apart_by_position():
    tx = optax.chain(funclip.clip_by_value(3.0), funclip.clip_by_global_norm(1.0))
    found = funclip.metrics(tx.update(GRADS, tx.init(GRADS))[1])
    assert_close([found["0/grad_norm"], found["1/grad_norm"]], [5, 18**0.5])


def test_a_state_without_a_clipper_is_an_error():
    with pytest.raises(ValueError, match="no funclip clipper"):
        funclip.metrics(optax.adam(0.1).init(GRADS))
