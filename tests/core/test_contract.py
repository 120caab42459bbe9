"""What every transformation must do. A new one gets these tests by joining `catalog.CLIPPERS`."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import CLIPPERS, EVERY, make
from oracles import assert_close, assert_same_bits, true_norm

import funclip
from funclip._base.states import HISTORIES

PARAMS = {"w": jnp.full((2, 3), 0.5), "b": jnp.array([1.0, -1.0])}
GRADS = {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.array([3.0, -4.0])}
NORM = true_norm(GRADS)


@pytest.fixture(params=EVERY)
def name(request):
    return request.param


@pytest.fixture
def clipper(name):
    return make(name)


def once(tx, grads=GRADS, params=PARAMS):
    return jax.jit(tx.update)(grads, tx.init(params), params)


def test_the_catalog_lists_every_clipper():
    functions = [f for f in map(vars(funclip).get, funclip.__all__) if inspect.isfunction(f)]
    clippers = {f for f in functions if "track_leaves" in inspect.signature(f).parameters}
    wrappers = {funclip.clip_by_group, funclip.stabilize}  # each has a test file of its own
    assert clippers == {factory for factory, _ in CLIPPERS.values()} | wrappers


def test_it_clips_and_keeps_the_unclipped_norm(clipper, strict):
    _, start = jax.jit(clipper.update)(PARAMS, clipper.init(PARAMS), PARAMS)
    updates, state = clipper.update(GRADS, start, params=PARAMS, unknown="ignored")
    assert isinstance(clipper, optax.GradientTransformationExtraArgs)
    assert true_norm(updates) < NORM
    assert_close(optax.tree.get_all_with_path(state, "grad_norm")[0][1], NORM)
    assert_close(state.clipped_grad_norm, true_norm(updates))
    assert_close((updates, state), jax.jit(clipper.update)(GRADS, start, PARAMS))


def test_chain(clipper):
    updates, state = once(optax.chain(clipper, optax.scale_by_schedule(lambda _: 2.0)))
    assert_close(updates, jax.tree.map(lambda x: 2 * x, once(clipper)[0]))
    assert optax.tree.get(state, "count") == 1  # none of our fields is in the way


def test_multi_steps_clips_once_after_averaging(clipper):
    tx = optax.MultiSteps(clipper, 2)
    state, update = tx.init(PARAMS), jax.jit(tx.update)
    for weight in (10.0, -8.0):
        updates, state = update(jax.tree.map(lambda g, w=weight: g * w, GRADS), state, PARAMS)
    assert_close((updates, state.inner_opt_state), once(clipper))


def test_apply_if_finite(clipper):
    tx = optax.apply_if_finite(clipper, 3)
    updates, state = once(tx)
    assert_close(updates, once(clipper)[0])
    _, after = tx.update(jax.tree.map(lambda g: g * jnp.nan, GRADS), state, PARAMS)
    assert_same_bits(after.inner_state, state.inner_state)


def test_masked_leaves_are_neither_counted_nor_changed(clipper):
    updates, state = once(optax.masked(clipper, {"w": False, "b": True}))
    assert_same_bits(updates["w"], GRADS["w"])
    assert_close(funclip.metrics(state)["grad_norm"], 5)


def test_partition(name):
    parts = {label: make(name, track_leaves=True) for label in ("actor", "critic", "unused")}
    found = funclip.metrics(once(optax.partition(parts, {"w": "actor", "b": "critic"}))[1])
    assert_close([found[f"{label}/grad_norm"] for label in parts], [55**0.5, 5, 0])


def test_inject_hyperparams(name):
    factory, arguments = EVERY[name]
    updates, state = once(optax.inject_hyperparams(factory)(*arguments))
    assert_close((updates, state.inner_state), once(make(name)))


def test_tree_map_params_finds_only_the_moments(name):
    tx = optax.chain(make(name, track_leaves=True), optax.trace(0.9))
    _, state = once(tx)
    mapped = optax.tree_map_params(tx, jnp.ones_like, state)
    assert_same_bits(mapped[0], state[0])
    assert_close(mapped[1].trace, jax.tree.map(jnp.ones_like, PARAMS))


def test_scan_and_vmap_agree_with_a_loop(clipper):
    batch = jax.tree.map(lambda g: jnp.stack([g, 0 * g, 1e20 * g]), GRADS)
    each = [jax.tree.map(lambda g, i=i: g[i], batch) for i in range(3)]
    start, update = clipper.init(PARAMS), jax.jit(clipper.update)
    mapped = jax.jit(jax.vmap(lambda g: clipper.update(g, start, PARAMS)))(batch)
    last, _ = jax.lax.scan(lambda s, g: clipper.update(g, s, PARAMS)[::-1], start, batch)
    state = start
    for i, grads in enumerate(each):
        assert_close(jax.tree.map(lambda x, i=i: x[i], mapped), update(grads, start, PARAMS))
        _, state = update(grads, state, PARAMS)
    assert_close(last, state)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("wide_mode", [False, True])
def test_dtypes_are_kept_and_the_state_is_stable(name, dtype, wide_mode, strict):
    with jax.enable_x64(wide_mode or dtype == jnp.float64):
        clipper, tree = make(name, track_leaves=True), optax.tree.cast(GRADS, dtype)
        start = clipper.init(tree)
        updates, state = jax.eval_shape(clipper.update, tree, start, tree)
    assert {x.dtype for x in jax.tree.leaves(updates)} == {np.dtype(dtype)}
    assert state.grad_norm.dtype == (jnp.float64 if dtype == jnp.float64 else jnp.float32)
    for old, new in zip(jax.tree.leaves(start), jax.tree.leaves(state), strict=True):
        assert (old.shape, old.dtype, old.weak_type) == (new.shape, new.dtype, new.weak_type)
        assert old.dtype.itemsize >= 4 or old.dtype == bool


def test_second_derivatives_are_finite_at_zero(clipper):
    def size(grads):
        return jnp.square(once(clipper, grads, jnp.ones(2))[0]).sum()

    assert_close(jax.jit(jax.hessian(size))(jnp.zeros(2)), 2 * np.eye(2))


def test_odd_leaves_pass_through(name):
    params = {**PARAMS, "none": None, "empty": jnp.zeros((0, 2)), "index": jnp.arange(2)}
    grads = {**params, **GRADS, "index": np.zeros(2, jax.dtypes.float0)}
    clipper = make(name, track_leaves=True)
    updates, state = clipper.update(grads, clipper.init(params), params)
    assert_close(state.grad_norm, NORM)
    assert (updates["none"], updates["empty"].shape) == (None, (0, 2))
    assert updates["index"] is grads["index"]


def test_an_empty_tree(name):
    updates, state = once(make(name, track_leaves=True), {}, {})
    assert (updates, state.grad_norm, state.clip_scale) == ({}, 0, 1)
    assert all(x.size for x in jax.tree.leaves(state))


def test_the_state_can_be_donated(clipper):
    _, state = jax.jit(clipper.update, donate_argnums=1)(GRADS, clipper.init(PARAMS), PARAMS)
    assert_close(state.grad_norm, NORM)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_it_lowers_without_a_callback_and_only_the_cpu_branches(clipper, platform):
    dtypes = (jnp.float16, jnp.bfloat16, jnp.float32)
    tree = [jax.ShapeDtypeStruct((1024, 512), dtype) for dtype in dtypes]
    export = jax.export.export(jax.jit(clipper.update), platforms=[platform])
    text = export(tree, clipper.init(tree), tree).mlir_module()
    assert "custom_call" not in text
    # The switch on the platform has a second branch too, but with no work in it.
    branches = re.search(r"stablehlo.while|}, {\s+%", text)
    assert platform == "cpu" or not branches


@pytest.mark.parametrize("name", CLIPPERS)
def test_each_history_is_of_a_kind_that_is_checked_for_damage(name):
    history = make(name).init(jnp.ones(2)).rule_state
    assert isinstance(history, HISTORIES) or not jax.tree.leaves(history)
