"""flax, equinox and orbax."""

import jax
import jax.numpy as jnp
import optax
import pytest
from catalog import CLIPPERS, make
from oracles import assert_close, assert_same_bits, true_norm
from peers import need

import funclip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = jnp.arange(6.0).reshape(2, 3)


def optimizer(name="adagc"):
    options = {"skip_above": funclip.spike_limit(4), "loss_scale": funclip.LossScale(1.0)}
    return funclip.guard(make(name, track_leaves=True), optax.adam(0.1), **options)


def assert_readable(state, params, grads, names):
    assert_close(funclip.metrics(state)["grad_norm"], true_norm(grads))
    norms = funclip.leaf_norms(state, params)
    assert list(norms) == names
    assert_close(list(norms.values()), [true_norm(g) for g in jax.tree.leaves(grads)])


def through_orbax(tree, like, directory):
    with need("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "saved", like)


def test_flax_train_state(tmp_path):
    model = need("flax.linen").Dense(2)
    params = model.init(jax.random.key(0), X)["params"]
    create = need("flax.training.train_state").TrainState.create
    start = create(apply_fn=model.apply, params=params, tx=optimizer())
    grads = jax.grad(lambda p: model.apply({"params": p}, X).sum())(params)
    step = jax.jit(lambda state: state.apply_gradients(grads=grads))
    state = step(start)
    assert_readable(state, params, grads, ["bias", "kernel"])
    assert_same_bits(step(through_orbax(state, start, tmp_path)), step(state))


@pytest.mark.parametrize("partitioned", [False, True])
@pytest.mark.parametrize("name", ["adagc", "unitwise"])
def test_nnx_optimizer(tmp_path, partitioned, name):
    nnx = need("flax.nnx")
    init, tx = nnx.initializers.lecun_normal(), optimizer(name)
    init = nnx.with_partitioning(init, (None, "x")) if partitioned else init

    def start():
        model = nnx.Sequential(nnx.Linear(3, 4, kernel_init=init, rngs=nnx.Rngs(0)))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda m: funclip.scale_loss(m(X).sum(), optimizer))(model)
        optimizer.update(model, grads)
        return grads

    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))):
        first, second = start(), start()
        grads, names = step(*first), ["layers/0/bias", "layers/0/kernel"]
        assert_readable(first[1], nnx.state(first[0], nnx.Param), grads, names)
        assert_readable(first[1].opt_state, first[0], grads, names)
        nnx.update(second, through_orbax(nnx.state(first), nnx.state(second), tmp_path))
        step(*first)
        step(*second)
    assert_same_bits(*(jax.tree.leaves(nnx.state(pair)) for pair in (first, second)))


def test_nnx_optimizer_with_layers_and_groups_moves_in_and_resumes(tmp_path):
    nnx, adam = need("flax.nnx"), optax.adam(0.1)
    model = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0))
    )
    clippers, labels = {"w": make("adagc"), "b": None}, {"kernel": "w", "bias": "b"}
    clipper = funclip.clip_by_group(clippers, labels, layer_axes=0, track_leaves=True)
    tx = funclip.guard(clipper, adam, skip_loss_above=1.0, track_updates=True)
    old, new = (nnx.Optimizer(model, x, wrt=nnx.Param) for x in (optax.chain(adam), tx))
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, grads, value=0.0))
    step(model, old)
    new.opt_state = funclip.migrate_state(old.opt_state, new.opt_state)
    step(model, new)
    assert optax.tree.get(nnx.pure(new.opt_state), "count") == 2
    saved = through_orbax(nnx.state(new), nnx.state(new), tmp_path)
    assert_same_bits(saved, nnx.state(new))
    assert funclip.leaf_norms(new, nnx.state(model)) == {"kernel[0]": 3, "kernel[1]": 3}


def test_equinox_with_a_filtered_tree(tmp_path):
    eqx = need("equinox")
    model, tx = (
        eqx.nn.MLP(3, "scalar", 4, 1, use_final_bias=False, key=jax.random.key(0)),
        optimizer(),
    )
    start = tx.init(eqx.filter(model, eqx.is_inexact_array))
    grads = eqx.filter_grad(lambda m: jax.vmap(m)(X).sum())(model)
    step = eqx.filter_jit(lambda state: tx.update(grads, state, model)[1])
    state = step(start)
    assert_readable(state, model, grads, ["layers/0/weight", "layers/0/bias", "layers/1/weight"])
    assert_same_bits(step(through_orbax(state, start, tmp_path)), step(state))


@pytest.mark.parametrize("name", CLIPPERS)
def test_every_state_resumes_exactly_from_orbax(tmp_path, name):
    tx = funclip.guard(make(name), optax.sgd(0.1), accumulate=2)
    step = jax.jit(lambda state, size: tx.update({"w": X * size}, state, {"w": X}))
    state = start = tx.init({"w": X})
    for size in (1.0, 3.0, 2.0):
        _, state = step(state, size)
    assert_same_bits(step(through_orbax(state, start, tmp_path), 9.0), step(state, 9.0))


def test_stabilize_under_nnx_and_equinox():
    nnx, eqx, tx = need("flax.nnx"), need("equinox"), funclip.stabilize(optax.sgd(1.0))
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    wrapper, grads = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.grad(lambda m: m(X).sum())(model)
    wrapper.update(model, grads)
    assert_close(funclip.metrics(wrapper)["usual_norm"], true_norm(grads), 1e-5)

    model = eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda m: m(X[1]).sum())(model)
    _, state = tx.update(grads, tx.init(eqx.filter(model, eqx.is_inexact_array)), model)
    assert_close(funclip.metrics(state)["usual_norm"], true_norm(grads), 1e-5)


@pytest.mark.parametrize("limit", [1.0, optax.constant_schedule(1.0)])
@pytest.mark.parametrize("whole", [False, True])
def test_an_nnx_optimizer_moves_into_stabilize(limit, whole):
    nnx, adam = need("flax.nnx"), optax.adamw(0.1)
    model, twin = (nnx.Linear(3, 4, rngs=nnx.Rngs(0)) for _ in "ab")
    plain = optax.chain(optax.clip_by_global_norm(1.0), adam)
    old = nnx.Optimizer(model, plain, wrt=nnx.Param)
    new = nnx.Optimizer(twin, funclip.stabilize(adam, limit), wrt=nnx.Param)
    gradient = nnx.grad(lambda m: jnp.sum(m(X) ** 2))
    old.update(model, gradient(model))
    nnx.update(twin, nnx.state(model))
    if whole:
        nnx.update(new, funclip.migrate_state(nnx.state(old), nnx.state(new)))
    else:
        new.opt_state = funclip.migrate_state(old.opt_state, new.opt_state)
    old.update(model, gradient(model))
    new.update(twin, gradient(twin))
    assert_close(nnx.state(twin), nnx.state(model), 1e-5, 1e-6)


@pytest.mark.parametrize("clipper", [optax.clip_by_global_norm(1.0), funclip.zclip()])
def test_the_state_of_an_nnx_optimizer_migrates_as_its_opt_state_does(clipper):
    nnx, adam = need("flax.nnx"), optax.adamw(optax.linear_schedule(0.1, 0, 9))
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)))
    tx = funclip.guard(funclip.zclip(track_leaves=True), adam, skip_above=funclip.spike_limit())
    old, new = (nnx.Optimizer(model, x, wrt=nnx.Param) for x in (optax.chain(clipper, adam), tx))
    old.update(model, nnx.grad(lambda m: m(X).sum())(model))
    expected = funclip.migrate_state(old.opt_state, new.opt_state)
    nnx.update(new, funclip.migrate_state(nnx.state(old), nnx.state(new)))
    assert_same_bits(jax.tree.leaves(new.opt_state), jax.tree.leaves(expected))
    assert new.step[...] == new.opt_state.inner_state[0].count[...] == 1
