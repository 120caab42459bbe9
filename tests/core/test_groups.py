import collections

import jax
import jax.numpy as jnp
import optax
import pytest
from catalog import make
from oracles import assert_close, assert_same_bits, true_norm
from peers import need

import funclip

LABELS = {"actor": "actor", "critic": "critic", "scales": "aside"}
GRADS = {
    "actor": {"b": jnp.array([3.0]), "w": jnp.array([[4.0], [0.0]])},
    "critic": jnp.array([12.0, 0.0]),
    "scales": jnp.float16(448),
}
PARAMS = jax.tree.map(jnp.ones_like, GRADS)


def grouped(actor="global", critic="leaf", **options):
    clippers = {"actor": make(actor), "critic": make(critic), "aside": None}
    return funclip.clip_by_group(clippers, LABELS, **options)


def run(tx, sequence):
    state, update = tx.init(PARAMS), jax.jit(tx.update)
    for grads in sequence:
        updates, state = update(grads, state, PARAMS)
    return updates, state


@pytest.mark.parametrize("pair", [("global", "autoclip"), ("adagc", "value"), ("unitwise", "leaf")])
def test_each_group_is_clipped_as_by_its_clipper_alone(pair, strict):
    alone = {"actor": make(pair[0]), "critic": make(pair[1]), "aside": optax.identity()}
    expected, theirs = run(optax.partition(alone, LABELS), [PARAMS, GRADS])
    updates, state = run(grouped(*pair), [PARAMS, GRADS])
    found, theirs = funclip.metrics(state), funclip.metrics(theirs)
    assert_close((updates, {name: found[name] for name in theirs}), (expected, theirs))
    assert_close(found["grad_norm"], 13)
    assert_close(found["clipped_grad_norm"], true_norm([updates["actor"], updates["critic"]]))
    assert found["clip_rate"] == 1


def test_a_group_set_aside_is_unscaled_and_not_measured():
    tx = funclip.guard(
        grouped(track_leaves=True), optax.identity(), loss_scale=funclip.LossScale(2.0)
    )
    for aside, unscaled in ((jnp.float16(448), jnp.float16(224)), (jnp.int32(7), jnp.int32(7))):
        grads = {**GRADS, "scales": aside}
        updates, state = jax.jit(tx.update)(grads, tx.init(grads), grads)
        assert_same_bits(updates["scales"], unscaled)
        assert_close([funclip.metrics(state)[k] for k in ("grad_norm", "skipped")], [6.5, 0])
        norms = jax.jit(funclip.leaf_norms)(state, grads)
        assert norms == {"actor/b": 1.5, "actor/w": 2, "critic": 6}


def test_there_is_one_verdict_and_a_skip_moves_no_groups_history():
    tx = funclip.guard(grouped("adagc", "autoclip"), optax.sgd(1.0), skip_above=12.5)
    _, before = run(tx, [PARAMS])
    updates, after = run(tx, [PARAMS, GRADS])
    assert true_norm(updates) == 0
    for label in ("actor", "critic"):
        old, new = (state.clip_state.rule_state.by_label[label] for state in (before, after))
        assert_same_bits(*((x.rule_state, x.clip_count) for x in (new, old)))
    assert funclip.metrics(after)["critic/grad_norm"] == 12


def test_one_groups_bad_limit_skips_the_step():
    clippers = {"actor": funclip.clip_by_global_norm(lambda _: -1.0), "critic": make("global")}
    clipper = funclip.clip_by_group(clippers | {"aside": None}, LABELS)
    _, state = run(funclip.guard(clipper, optax.sgd(1.0)), [GRADS])
    assert funclip.metrics(state)["skipped_bad_limit"] == 1


def test_a_member_may_bring_its_own_layers_and_labels_may_be_a_function(caplog):
    actor = make("leaf", layer_axes={"actor": {"w": 0, "b": None}}, track_leaves=True)
    clippers = {0: actor, 1: make("global"), 2: make("global")}
    clipper = funclip.clip_by_group(clippers, lambda tree: {k: int(k != "actor") for k in tree})
    _, state = run(clipper, [GRADS])
    assert list(funclip.leaf_norms(state, GRADS))[:3] == ["actor/b", "actor/w[0]", "actor/w[1]"]
    assert funclip.metrics(state)["2/grad_norm"] == 0
    funclip.log_grad_norm(state, every=1)
    assert "total=5 limit=1 factor=0.282843 of='0'" in caplog.messages[1]


def test_a_field_called_value_is_not_taken_for_the_box_of_a_flax_variable():
    grads = collections.namedtuple("Agent", "policy value")(jnp.float32(3), jnp.float32(4))
    clippers = {"actor": make("global"), "critic": make("global")}
    for labels in ({"policy": "actor", "value": "critic"}, grads._make(clippers)):
        clipper = funclip.clip_by_group(clippers, labels)
        assert (
            funclip.metrics(clipper.update(grads, clipper.init(grads))[1])["critic/grad_norm"] == 4
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_flax_fp8_scales_are_no_gradients():
    nn, x = need("flax.linen"), jnp.full((1, 2), 448.0)
    model = nn.Dense(1, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    variables = model.init(jax.random.key(0), x)
    grads = jax.jit(jax.grad(lambda v: model.apply(v, x).sum()))(variables)
    fp8 = "_overwrite_with_gradient"
    assert true_norm(grads[fp8]) > 448
    labels = {"params": "weights", fp8: "fp8"}
    by_label = funclip.clip_by_group(
        {"weights": make("global", track_leaves=True), "fp8": None}, labels
    )
    for clipper in (
        by_label,
        make("global", track_leaves=True),
        make("unitwise", track_leaves=True),
    ):
        tx = funclip.guard(clipper, optax.identity(), accumulate=2)
        state, update = tx.init(variables), jax.jit(tx.update)
        updates, state = update(grads, update(grads, state, variables)[1], variables)
        assert_same_bits(updates[fp8], grads[fp8])
        assert_close(funclip.metrics(state)["grad_norm"], true_norm(grads["params"]))
        assert list(funclip.leaf_norms(state, variables)) == ["params/bias", "params/kernel"]

    create = need("flax.training.train_state").TrainState.create
    state = create(apply_fn=None, params=variables, tx=make("global", track_leaves=True))
    state = state.apply_gradients(grads=grads)
    norms = funclip.leaf_norms(state, state.params)
    assert_close(norms["params/kernel"], true_norm(grads["params"]["kernel"]))


@pytest.mark.parametrize(
    ("clippers", "labels", "message"),
    [
        ({"a": None}, "a", "at least one clipper"),
        ({"a": optax.clip(1.0)}, "a", "clipper of 'a' must be"),
        ({"a": make("global"), "b": make("leaf", norm_type=1)}, "a", "one norm_type"),
        ({1: make("global"), "1": None}, 1, "differ as text"),
        ({"a": make("global")}, "b", "'actor/b' has the label 'b'"),
        ({"a": make("global")}, {"actor": "a"}, "no entry for leaf 'critic'"),
        ({"a": make("global"), "b": None}, "b", "every leaf aside"),
        ({"a": make("global"), "b": None}, lambda name: "ab"["w" in name], "called once"),
    ],
)
def test_bad_groups_are_named(clippers, labels, message):
    with pytest.raises(ValueError, match=message):
        funclip.clip_by_group(clippers, labels).init(PARAMS)
