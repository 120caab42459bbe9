"""States that don't fit their gradients, and JAX's tools around a step."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import grouped, make
from oracles import assert_close

import funclip

X = jnp.array([3.0, 4.0])


def guarded(clipper=None, optimizer=None, **options):
    return funclip.guard(clipper or make("global"), optimizer or optax.sgd(1.0), **options)


ACCUMULATING = guarded(accumulate=2)


@pytest.mark.parametrize(
    ("tx", "made_for", "given", "message"),
    [
        (ACCUMULATING, {"a": X, "b": None}, {"a": None, "b": X}, "leaf 'b' of shape"),
        (ACCUMULATING, {"a": X, "b": X}, {"a": X, "b": None}, "leaf 'b' of shape"),
        (ACCUMULATING, {"a": X}, {"a": X[:1]}, r"leaf 'a' of shape \(1,\)"),
        (ACCUMULATING, {"a": X.astype(jnp.int8)}, {"a": X}, "leaf 'a' of shape"),
        (ACCUMULATING, optax.LookaheadParams.init_synced(X), X, "For lookahead"),
        (make("adagc"), [X], [X] * 3, "3 leaves, but the state was made for 1"),
        (make("adagc"), [X] * 3, [X], "1 leaves, but the state was made for 3"),
        (
            grouped(1.0, track_leaves=True),
            [X] * 3,
            [X] * 2,
            "2 leaves, but the state was made for 3",
        ),
        (funclip.clip_by_leaf_norm(optax.ema(0.9)), [X], [X] * 2, "2 leaves, but"),
    ],
)
def test_another_tree_than_init_saw_is_refused(tx, made_for, given, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(tx.update, given, tx.init(made_for))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (make("global"), make("global", track_leaves=True), "without track_leaves"),
        (make("global"), grouped(1.0), "has the groups"),
        (guarded(), ACCUMULATING, "without accumulate"),
        (guarded(), guarded(skip_loss_above=1.0), "without skip_loss_above"),
        (guarded(track_updates=True), guarded(), "with track_updates"),
    ],
)
def test_a_state_of_other_settings_is_refused(old, new, message):
    with pytest.raises(ValueError, match=f"{message}.*migrate_state"):
        jax.eval_shape(new.update, X, old.init(X))


def test_accumulation_passes_over_integer_weights():
    params = {"w": X, "quantized": X.astype(jnp.int8), "none": None}
    grads = {**params, "quantized": np.zeros(2, jax.dtypes.float0)}
    tx = guarded(optimizer=optax.identity(), accumulate=2)
    state = tx.update(grads, tx.init(params), params)[1]
    assert_close(tx.update(grads, state, params)[0]["w"], [0.6, 0.8])


@pytest.mark.parametrize("flag", [jax.debug_nans, jax.debug_infs], ids=["nans", "infs"])
@pytest.mark.parametrize("mode", ["jit", "eager", "disable_jit"])
def test_a_healthy_step_passes_the_debug_flags(flag, mode):
    clippers = {"a": funclip.zclip(max_norm=None), "b": make("unitwise"), "c": make("autoclip")}
    clipper = funclip.clip_by_group(clippers, ["a", "b", "c"], track_leaves=True)
    limits = {
        "skip_above": funclip.spike_limit(4),
        "skip_loss_above": funclip.spike_limit(4, robust=True),
    }
    tx, tree = (
        optax.chain(make("adagc"), guarded(clipper, track_updates=True, **limits)),
        [X, X, 0 * X],
    )

    def step(tree):
        updates, state = tx.update(tree, tx.init(tree), tree, value=1.0)
        ratios = funclip.leaf_norms(state, tree, of="update_ratios")
        return funclip.global_norm(updates, -1), funclip.metrics(state), ratios, state

    with flag(True), jax.disable_jit() if mode == "disable_jit" else contextlib.nullcontext():
        _, found, *_ = (jax.jit(step) if mode == "jit" else step)(tree)
    assert found["1/stepped"] == 1


def test_profiler_names_inside_the_guarded_optimizer_are_kept():
    inner = optax.stateless(jax.named_scope("inner_step")(lambda g, _: jnp.sin(g)))
    tx = guarded(optimizer=inner)
    lowered = jax.jit(jax.named_scope("outer")(tx.update)).lower(X, tx.init(X))
    assert "outer/inner_step/sin" in lowered.compile().as_text()


def test_the_guarded_optimizer_may_write_to_a_ref():
    seen = jax.new_ref(jnp.zeros(2))
    tx = guarded(optimizer=optax.stateless(lambda g, _: jax.ref.swap(seen, ..., g)))
    jax.jit(lambda x: tx.update(x, tx.init(x)))(X)
    assert_close(seen[...], [0.6, 0.8])


def test_each_of_several_runs_is_logged_and_recorded_by_itself(caplog):
    tx = guarded(make("global", track_leaves=True, layer_axes=0))

    def run(size):
        def step(state, factor):
            _, state = tx.update(X * size * factor, state)
            return state, (funclip.metrics(state), funclip.leaf_norms(state, X))

        return jax.lax.scan(step, tx.init(X), jnp.array([1.0, 2.0, 3.0]))

    state, found = jax.vmap(run)(jnp.array([1.0, 10.0]))
    with caplog.at_level(logging.INFO, "funclip"):
        funclip.log_grad_norm(state, every=1)
    assert [(x.split()[5], x.split()[-1]) for x in caplog.messages] == [
        ("total=15", "run=0"),
        ("total=150", "run=1"),
    ]
    history = funclip.History()
    history.record(*found, run_axis=0)
    history.record(*jax.tree.map(jnp.transpose, found), run_axis=1)
    history.record(funclip.metrics(state), funclip.leaf_norms(state, X), run_axis=0)
    assert history.columns()["run"].tolist() == [0, 0, 0, 1, 1, 1] * 2 + [0, 1]
    second = history.run(1)
    assert second.columns()["step"].tolist() == list(range(1, 8))
    assert_close(second.columns()["grad_norm"], [50, 100, 150, 50, 100, 150, 150])
    assert_close(second.leaf_columns()["[0]"], [30, 60, 90, 30, 60, 90, 90])
    with pytest.raises(ValueError, match="always or never"):
        history.record({"grad_norm": 1.0})
    with pytest.raises(ValueError, match="pass run_axis"):
        funclip.History().record(*found)
