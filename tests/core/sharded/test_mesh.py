import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import CLIPPERS, make
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import assert_close, assert_same_bits, true_norm

import funclip

SPECS = {"x": P("x"), "y": P(None, "y"), "xy": P("x", "y"), "both": P(("x", "y")), "none": P()}
RNG = np.random.default_rng(0)
GRADS = {name: RNG.standard_normal((8, 4), np.float32) for name in SPECS}
PARAMS = {name: RNG.standard_normal((8, 4), np.float32) for name in SPECS}


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind))


def placed(tree, mesh):
    return {name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in tree.items()}


def once(tx):
    def step(grads, params):
        updates, state = tx.update(grads, tx.init(params), params)
        found = funclip.metrics(state)
        return updates, {k: v for k, v in found.items() if not k.startswith(("shard", "repl"))}

    return step


def mapped(function, out_specs=P(), arguments=1, **options):  # noqa: B008
    specs = (SPECS,) * arguments
    return jax.jit(
        jax.shard_map(function, mesh=mesh_of(), in_specs=specs, out_specs=out_specs, **options)
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", CLIPPERS)
def test_jit_keeps_the_sharding_and_gathers_nothing(kind, name):
    step, mesh = jax.jit(once(make(name))), mesh_of(kind)
    expected = step(GRADS, PARAMS)
    with jax.set_mesh(mesh):
        grads, params = placed(GRADS, mesh), placed(PARAMS, mesh)
        compiled = step.lower(grads, params).compile()
        updates, found = compiled(grads, params)
    assert_close((updates, found), expected)
    assert all(updates[k].sharding.is_equivalent_to(grads[k].sharding, 2) for k in SPECS)
    assert "all-reduce" in compiled.as_text()
    assert not any(op in compiled.as_text() for op in ("all-gather", "all-to-all", "-permute"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("dtype", "order"), [("bfloat16", 2), ("float16", 2), ("float32", "inf")])
def test_large_leaves_are_not_gathered_either(kind, dtype, order):
    mesh = mesh_of(kind)
    grads = placed({name: jnp.ones((1024, 512), dtype) for name in SPECS}, mesh)
    norm = jax.jit(lambda g: funclip.global_norm(g, order, shard_specs=SPECS))
    compiled = norm.lower(grads).compile()
    assert_close(compiled(grads), true_norm(grads, float(order)))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_example_of_a_sharded_batch(kind, dtype):
    mesh, clipper = mesh_of(kind), funclip.clip_by_global_norm(1.0)
    batch = jnp.asarray(GRADS["xy"], dtype)

    @jax.jit
    def per_example(batch):
        clipped = jax.vmap(lambda g: clipper.update(g, clipper.init(g)))(batch)
        return clipped, funclip.gradient_penalty(lambda x: (x * x).sum(), batch, per_example=True)

    expected = per_example(batch)
    with jax.set_mesh(mesh):
        assert_close(per_example(jax.device_put(batch, P("x", "y"))), expected)


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("name", CLIPPERS)
def test_shard_map_agrees_with_one_device(checked, name):
    step = mapped(once(make(name, shard_specs=SPECS)), (SPECS, P()), 2, check_vma=checked)
    assert_close(step(GRADS, PARAMS), jax.jit(once(make(name)))(GRADS, PARAMS))


@pytest.mark.parametrize("order", [2, 1, 0, -1, 40, math.inf, -math.inf])
def test_every_order_is_the_same_on_every_device(order):
    norm = mapped(lambda g: funclip.global_norm(g, order, shard_specs=SPECS)[None], P(("x", "y")))
    for size in (1, 1e30):
        grads = {name: x * np.float32(size) for name, x in GRADS.items()}
        assert_close(norm(grads), [true_norm(grads, order)] * 4)
        assert len(set(norm(grads).tolist())) == 1
    for bad in (math.nan, math.inf):
        grads["xy"][7, 3] = bad
        assert_close(norm(grads), [bad] * 4)


def test_the_sharded_and_the_replicated_part_are_reported():
    clipper = funclip.clip_by_global_norm(1.0, shard_specs=SPECS)
    found = mapped(lambda g: funclip.metrics(clipper.update(g, clipper.init(g))[1]))(GRADS)
    assert_close(found["replicated_grad_norm"], true_norm(GRADS["none"]))
    assert_close(found["sharded_grad_norm"], true_norm({**GRADS, "none": None}))


def test_pmap_with_a_prefix_counts_replicas_once():
    grads = {"experts": [jnp.array([3.0, 4.0]), jnp.zeros((2, 3))], "dense": jnp.full(2, 12.0)}
    specs = {"experts": P("i"), "dense": None}
    assert_close(
        jax.pmap(lambda g: funclip.global_norm(g, shard_specs=specs), "i")(grads), [13, 13]
    )


def test_a_gathered_copy_is_counted_once():
    def norm(grads):
        whole = jax.lax.all_gather(grads["x"], "x", tiled=True)
        return funclip.global_norm(whole, shard_specs=P())

    assert_close(mapped(norm)(GRADS), true_norm(GRADS["x"]))


def test_only_the_manual_axes_of_a_partial_map_are_reduced():
    specs = {"xy": P("x", "y")}
    norm = jax.shard_map(
        lambda g: funclip.global_norm(g, shard_specs=specs),
        mesh=mesh_of(),
        in_specs=P("x"),
        out_specs=P(),
        axis_names={"x"},
    )
    assert_close(jax.jit(norm)(placed({"xy": GRADS["xy"]}, mesh_of())), true_norm(GRADS["xy"]))


def test_the_full_specs_serve_a_masked_clipper():
    tx = optax.masked(make("global", shard_specs=SPECS), {name: name != "xy" for name in SPECS})
    _, found = mapped(once(tx), (SPECS, P()), 2)(GRADS, PARAMS)
    assert_close(found["grad_norm"], true_norm({**GRADS, "xy": None}))


def test_the_derivative_counts_each_element_once():
    slopes = jax.grad(mapped(lambda g: funclip.global_norm(g, shard_specs=SPECS)))(GRADS)
    assert_close(slopes, {name: x / true_norm(GRADS) for name, x in GRADS.items()})


@pytest.mark.parametrize(
    ("specs", "error", "message"),
    [
        (None, ValueError, "'both' varies over.*Pass shard_specs"),
        (P("z"), ValueError, "axis 'z'"),
        ({"x": P("x")}, ValueError, "no entry for leaf 'both'"),
        ("x", TypeError, "PartitionSpec"),
    ],
)
def test_missing_or_wrong_specs_are_not_passed_over(specs, error, message):
    with pytest.raises(error, match=message):
        mapped(lambda g: funclip.global_norm(g, shard_specs=specs))(GRADS)


@pytest.mark.parametrize("route", ["shard_map", "explicit"])
def test_a_nan_in_one_shard_makes_every_device_skip(route):
    clipper = make("global", shard_specs=SPECS)
    tx = funclip.guard(clipper, optax.adamw(0.1), loss_scale=funclip.LossScale(4.0), accumulate=2)

    def two_calls(grads, params):
        _, state = tx.update(params, tx.init(params), params)
        updates, state = tx.update(grads, state, params)
        return (updates, state.inner_state[0].mu), funclip.metrics(state)

    def run(grads):
        if route == "shard_map":
            return mapped(two_calls, ((SPECS, SPECS), P()), 2)(grads, PARAMS)
        with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
            return jax.jit(two_calls)(placed(grads, mesh), placed(PARAMS, mesh))

    _, found = run(GRADS)
    assert_close(found["grad_norm"], true_norm([GRADS[k] + PARAMS[k] for k in SPECS]) / 8)
    spoiled = {**GRADS, "xy": GRADS["xy"].copy()}
    spoiled["xy"][0, 0] = math.nan
    moved, found = run(spoiled)
    assert_same_bits(moved, (jax.tree.map(np.zeros_like, GRADS),) * 2)
    assert (found["skipped"], found["loss_scale"]) == (1, 2)
