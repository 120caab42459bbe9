"""Layers, groups, the loss and migration on a mesh."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import make
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import assert_close

import funclip

SPECS = {"layers": P("x", "y"), "experts": P(None, ("x", "y")), "head": P("y"), "aside": P("x")}
AXES = {"layers": 0, "experts": (0, 1), "head": None, "aside": None}
RNG = np.random.default_rng(0)
GRADS, PARAMS = ({k: RNG.standard_normal((4, 4, 2), np.float32) for k in SPECS} for _ in "gp")


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind))


def placed(tree, mesh):
    return {name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in tree.items()}


def optimizer(name, **options):
    clippers = {"stacked": make(name), "head": make("global"), "aside": None}
    labels = {"layers": "stacked", "experts": "stacked", "head": "head", "aside": "aside"}
    clipper = funclip.clip_by_group(clippers, labels, layer_axes=AXES, track_leaves=True, **options)
    return funclip.guard(clipper, optax.sgd(1.0), track_updates=name == "adagc")


def stepping(tx):
    def step(grads, params, state):
        updates, state = tx.update(grads, state, params)
        found = {
            k: x for k, x in funclip.metrics(state).items() if not k.startswith(("sha", "rep"))
        }
        return updates, (found, funclip.leaf_norms(state, params))

    return step


@pytest.mark.parametrize("name", ["adagc", "unitwise"])
def test_a_sharded_layer_axis_gives_the_numbers_of_one_device(name):
    tx = optimizer(name)
    step, state = jax.jit(stepping(tx)), tx.init(PARAMS)
    expected = step(GRADS, PARAMS, state)
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh := mesh_of(kind)):
            grads = placed(GRADS, mesh)
            found = step(grads, placed(PARAMS, mesh), state)
        assert_close(found, expected, 2e-6)
        assert found[0]["layers"].sharding.is_equivalent_to(grads["layers"].sharding, 3)
    tx = optimizer(name, shard_specs=SPECS)
    specs = {"in_specs": (SPECS, SPECS, P()), "out_specs": (SPECS, P())}
    step = jax.jit(jax.shard_map(stepping(tx), mesh=mesh_of(), **specs))
    assert_close(step(GRADS, PARAMS, tx.init(PARAMS)), expected, 2e-6)


def test_the_derivative_by_a_sharded_layer_axis():
    def slopes(wrap, **options):
        clipper = make("leaf", layer_axes=0, **options)
        clip = wrap(lambda x: clipper.update(x, clipper.init(x))[0])
        return jax.jit(jax.grad(lambda x: jnp.sum(clip(x) ** 3)))(GRADS["layers"])

    spec = SPECS["layers"]
    mapped = jax.shard_map(mesh=mesh_of(), in_specs=spec, out_specs=spec)
    assert_close(slopes(mapped, shard_specs=spec), slopes(lambda f: f), 1e-5, 1e-7)


def test_bfloat16_takes_one_all_reduce_for_all_leaves():
    rows = NamedSharding(mesh_of(), P(("x", "y")))
    grads = [jnp.ones((8, n), jnp.bfloat16, device=rows) for n in (1, 2, 3, 1, 2, 3)]
    clipper = make("global")
    text = jax.jit(clipper.update).lower(grads, clipper.init(grads)).compile().as_text()
    # Each rescue of sums that overflow has its own, in a deeper branch that is rarely taken.
    entry = text[text.index("\nENTRY") :]
    branches = ", ".join(re.findall(r"branch_computations={(.*?)}", entry)).split(", ")
    usual = [entry] + [x for x in text.split("\n\n") if x.partition(" ")[0] in branches]
    assert sum(x.count(" all-reduce(") for x in usual) == 1


@pytest.mark.parametrize("manual", [False, True])
def test_groups_share_one_all_reduce(manual):
    mesh, spec = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), P(None, "x")
    clippers = {"layers": make("adagc"), "experts": make("autoclip"), "head": make("global")}
    options = {"layer_axes": {**AXES, "experts": 0}, "shard_specs": spec if manual else None}
    clipper = funclip.clip_by_group(clippers | {"aside": None}, {k: k for k in SPECS}, **options)
    update = funclip.guard(clipper, optax.identity()).update
    if manual:
        update = jax.shard_map(update, mesh=mesh, in_specs=(spec, P()), out_specs=(spec, P()))
    state = funclip.guard(clipper, optax.identity()).init(GRADS)
    grads = jax.device_put(GRADS, NamedSharding(mesh, spec))
    text = jax.jit(update).lower(grads, state).compile().as_text()
    usual = text[text.index("\nENTRY") :]  # the branch for sums that overflow has its own
    assert len(re.findall(r" all-reduce\(", usual)) == 1
    assert "all-gather" not in text


@pytest.mark.parametrize("checked", [True, False])
def test_devices_with_different_losses_reach_one_verdict(checked):
    tx = funclip.guard(make("global"), optax.sgd(1.0), skip_loss_above=2.0)

    def skips(loss):
        _, state = tx.update(jnp.ones(()), tx.init(0.0), value=loss[0])
        return state.skip_state.skipped[None]

    every = P(("x", "y"))
    skips = jax.shard_map(skips, mesh=mesh_of(), in_specs=every, out_specs=every, check_vma=checked)
    assert jax.jit(skips)(jnp.array([0.0, 0, 0, 7])).tolist() == [0] * 4
    assert jax.jit(skips)(jnp.array([0.0, 0, 0, 9])).tolist() == [1] * 4


def test_migration_keeps_or_finds_the_sharding():
    adam, params = optax.adam(0.1), placed(PARAMS, mesh_of())
    old, tx = adam.init(params), funclip.guard(make("global"), adam)
    for before, after in ((old, tx.init(PARAMS)), (jax.device_get(old), tx.init(params))):
        moments = funclip.migrate_state(before, after).inner_state[0].mu
        assert all(moments[k].sharding == params[k].sharding for k in SPECS)


def test_a_nan_in_one_shard_that_is_set_aside_skips_on_all():
    specs = {"a": P(), "b": P(mesh_of().axis_names)}
    clipper = funclip.clip_by_group({"a": make("global"), "b": None}, {"a": "a", "b": "b"})
    tx = funclip.guard(clipper, optax.sgd(1.0))

    @jax.jit
    @jax.shard_map(mesh=mesh_of(), in_specs=(specs,), out_specs=specs)
    def update(grads):
        return tx.update(grads, tx.init(grads))[0]

    for last, expected in ((1.0, -1), (jnp.nan, 0)):
        updates = update({"a": jnp.ones(1), "b": jnp.ones(4).at[3].set(last)})
        assert_close(updates, [expected] * 5)


def test_stabilize_around_adam_has_one_limit_on_every_device():
    def update(grads, params, **options):
        tx = funclip.stabilize(optax.adam(optax.linear_schedule(0.1, 0, 9)), **options)
        updates, state = tx.update(grads, tx.init(params), params)
        return updates, state.clip_state.clip_threshold

    specs = {"mesh": mesh_of(), "in_specs": (SPECS, SPECS), "out_specs": (SPECS, P())}
    by_shard = jax.shard_map(lambda *trees: update(*trees, shard_specs=SPECS), **specs)
    assert_close(jax.jit(by_shard)(GRADS, PARAMS), jax.jit(update)(GRADS, PARAMS), 1e-5)
