"""A stacked model gets the numbers of the same model unstacked."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalog import make
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import ORDERS, assert_close, true_norm
from peers import need

import funclip

RNG = np.random.default_rng(0)
SHAPES = {"bias": (3, 4), "experts": (2, 3, 4, 2), "head": (4, 2), "late": (4, 3, 2)}
AXES = {"bias": 0, "experts": (0, 1), "head": None, "late": -2}
PARAMS, GRADS = ({k: RNG.standard_normal(s, np.float32) for k, s in SHAPES.items()} for _ in "pg")


def unstacked(tree):
    layers = {"head": tree["head"]}
    for i in range(3):
        layers |= {f"bias[{i}]": tree["bias"][i], f"late[{i}]": tree["late"][:, i]}
        layers |= {f"experts[{n}][{i}]": tree["experts"][n, i] for n in range(2)}
    return layers


def steps(tx, params, sequence):
    state, update = tx.init(params), jax.jit(tx.update)
    for grads in sequence:
        updates, state = update(grads, state, params)
    return updates, funclip.metrics(state), jax.jit(funclip.leaf_norms)(state, params)


@pytest.mark.parametrize("name", ["global", "leaf", "value", "adagc", "unitwise"])
def test_every_clipper_treats_layers_as_leaves(name, strict):
    options = {"track_leaves": True} | ({"warmup_steps": 1} if name == "adagc" else {})
    sequence = [PARAMS, GRADS]
    updates, *found = steps(make(name, layer_axes=AXES, **options), PARAMS, sequence)
    expected = steps(make(name, **options), unstacked(PARAMS), map(unstacked, sequence))
    assert list(found[1]) == list(expected[2])
    assert_close((unstacked(updates), *found), expected, 2e-6)


def test_one_layers_spike_leaves_the_others_their_gradient():
    calm = jnp.full((12, 4), 0.01)
    clipper = funclip.adagc(warmup_steps=2, layer_axes=0, track_leaves=True)
    updates, _, norms = steps(clipper, {"w": calm}, [{"w": calm}] * 2 + [{"w": calm.at[3].mul(90)}])
    assert_close(updates["w"], calm.at[3].mul(1.04))
    assert funclip.leaf_report(norms).splitlines()[1].endswith("'w[3]'")


@settings(max_examples=12)
@given(
    st.sampled_from(ORDERS),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
    st.lists(st.sampled_from([0, 1e-30, 1, 1e30]), min_size=3, max_size=3),
)
def test_each_layer_has_its_own_range(order, dtype, sizes):
    x = jnp.asarray(GRADS["late"] * np.float32(sizes)[:, None], dtype)
    clipper = funclip.clip_by_leaf_norm(math.inf, norm_type=order, layer_axes=1, track_leaves=True)
    _, state = jax.jit(clipper.update)(x, clipper.init(x))
    assert_close(state.leaf_grad_norms, [true_norm(x[:, i], order) for i in range(3)], 3e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_large_layers_are_accurate_and_not_copied(dtype):
    x = jnp.full((8, 1024, 512), 0.3, dtype)
    clipper = funclip.clip_by_leaf_norm(1.0, layer_axes=0, track_leaves=True)
    compiled = jax.jit(clipper.update).lower(x, clipper.init(x)).compile()
    assert_close(compiled(x, clipper.init(x))[1].leaf_grad_norms, [true_norm(x[0])] * 8)
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 2


@pytest.mark.parametrize("order", ["2", "inf"])
def test_derivatives_are_those_of_the_unstacked_model(order):
    def slopes(clipper, split):
        def size(grads):
            updates, state = clipper.update(split(grads), clipper.init(split(grads)))
            return sum(jnp.sum(x**3) for x in jax.tree.leaves(updates)) + state.grad_norm

        return jax.jit(jax.grad(size))(GRADS["late"])

    stacked = slopes(funclip.clip_by_leaf_norm(1.0, norm_type=order, layer_axes=1), lambda x: x)
    apart = slopes(
        funclip.clip_by_leaf_norm(1.0, norm_type=order), lambda x: jnp.unstack(x, axis=1)
    )
    assert_close(stacked, apart, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("axes", "names"),
    [
        (
            lambda tree: jax.tree.map(lambda x: 0 if x.ndim > 1 else None, tree),
            ["0[0]", "0[1]", "1"],
        ),
        ((1, None), ["0[0]", "1"]),
        ((1, 0), ["0[0]", "1[0]"]),
        ([(0, 1), None], ["0[0][0]", "0[1][0]", "1"]),
    ],
    ids=["function", "prefix", "tuple for a tuple", "tuple for a leaf"],
)
def test_ways_to_give_the_axes(axes, names):
    tree = jnp.ones((2, 1)), jnp.ones(1)
    state = make("global", layer_axes=axes, track_leaves=True).init(tree)
    assert list(funclip.leaf_norms(state, tree)) == names


def test_layers_are_named_under_a_mask_in_errors_and_in_the_heat_map():
    clipper = make("adagc", layer_axes=AXES, track_leaves=True)
    tx = optax.masked(funclip.guard(clipper, optax.adam(0.1)), {k: k == "bias" for k in SHAPES})
    spoiled = {**GRADS, "bias": jnp.asarray(GRADS["bias"]).at[2, 0].set(math.nan)}
    _, state = jax.jit(tx.update)(spoiled, tx.init(PARAMS))
    with pytest.raises(RuntimeError, match=r"Not finite: 'bias\[2\]'"):
        funclip.check_skips(state, 1, PARAMS)
    history = funclip.History()
    history.record(funclip.metrics(state), funclip.leaf_norms(state, PARAMS))
    labels = funclip.plot_run(history).axes[-1].get_yticklabels()
    assert [label.get_text() for label in labels] == ["bias[0]", "bias[1]", "bias[2]"]
    assert jax.tree.leaves(optax.tree_map_params(tx, jnp.ones_like, state))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_dict_or_a_module_can_describe_an_equinox_model():
    eqx = need("equinox")
    layers = eqx.filter_vmap(lambda key: eqx.nn.Linear(2, 2, key=key))
    model = layers(jax.random.split(jax.random.key(0), 2))
    for axes in (
        {"weight": 0, "bias": None},
        jax.tree.map(lambda x: x.ndim % 2 - 1 if x.ndim == 3 else None, model),
    ):
        state = make("leaf", layer_axes=axes, track_leaves=True).init(model)
        assert list(funclip.leaf_norms(state, model)) == ["weight[0]", "weight[1]", "bias"]


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ({"bais": 0}, ValueError, "no entry for leaf 'bias'"),
        (2, ValueError, r"don't fit leaf 'bias' of shape \(3, 4\)"),
        ((0, -2), ValueError, "don't fit leaf 'bias'"),
        (lambda name: 0 if "w" in name else None, ValueError, "called once, with the tree"),
        (True, TypeError, "must hold ints"),
    ],
)
def test_bad_axes_are_named(axes, error, message):
    with pytest.raises(error, match=message):
        make("global", layer_axes=axes).init(PARAMS)


def test_layer_axes_may_name_only_the_stacked_leaves():
    grads = {"blocks": {"w": jnp.array([[3.0, 4.0], [0.0, 0.5]])}, "head": jnp.array([6.0, 8.0])}
    tx = funclip.clip_by_leaf_norm(1.0, layer_axes={"blocks": 0})
    clipped, _ = tx.update(grads, tx.init(grads))
    assert_close(
        clipped, {"blocks": {"w": np.array([[0.6, 0.8], [0, 0.5]])}, "head": np.array([0.6, 0.8])}
    )
    with pytest.raises(ValueError, match="'block' names none"):
        funclip.clip_by_leaf_norm(1.0, layer_axes={"block": 0}).init(grads)
