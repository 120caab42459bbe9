"""After `migrate_state`, a run goes on as if it had always had the new optimizer."""

import jax
import jax.numpy as jnp
import optax
import pytest
from catalog import make
from oracles import assert_close, assert_same_bits

import funclip

PARAMS = {"a": jnp.array([1.0, 2.0]), "b": jnp.array([30.0])}
ADAMW = optax.adamw(optax.linear_schedule(0.1, 0.01, 10))
THEIRS = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
OURS = funclip.guard(make("global"), ADAMW)
SPLIT = optax.partition({"a": ADAMW, "b": optax.sgd(0.1, 0.9)}, {"a": "a", "b": "b"})


def in_groups(clipper):
    return funclip.clip_by_group({"a": clipper, "b": clipper}, {"a": "a", "b": "b"})


def run(tx, sizes, state=None, params=PARAMS):
    updates, state, update = None, state or tx.init(params), jax.jit(tx.update)
    for size in sizes:
        updates, state = update(jax.tree.map(lambda x, s=size: x * s, params), state, params)
    return updates, state


def moved(old, new, sizes=(0.01, 0.02), params=PARAMS):
    return funclip.migrate_state(run(old, sizes)[1], new.init(params))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (THEIRS, OURS),
        (THEIRS, optax.chain(make("global"), ADAMW)),
        (optax.apply_if_finite(THEIRS, 3), OURS),
        (optax.MultiSteps(THEIRS, 2), funclip.guard(make("global"), ADAMW, accumulate=2)),
        (optax.MultiSteps(THEIRS, 3), optax.MultiSteps(optax.chain(make("global"), ADAMW), 3)),
        (OURS, funclip.guard(make("global", track_leaves=True), ADAMW, track_updates=True)),
        (optax.chain(optax.clip(9.0), SPLIT), funclip.guard(funclip.clip_by_value(9.0), SPLIT)),
        (optax.chain(make("autoclip"), ADAMW), funclip.guard(make("autoclip"), ADAMW)),
        (
            optax.chain(funclip.adagc(warmup_steps=1, track_leaves=True), ADAMW),
            funclip.guard(funclip.adagc(warmup_steps=1, track_leaves=True), ADAMW),
        ),
    ],
    ids=[
        "guard",
        "chain",
        "finite",
        "accumulate",
        "midway",
        "options",
        "partition",
        "window",
        "adagc",
    ],
)
def test_the_run_goes_on_unchanged(old, new):
    before, after = [0.01, 1.0, -0.02, 0.03], [2.0, -0.01]
    state = moved(old, new, before)
    assert jax.tree.structure(state) == jax.tree.structure(new.init(PARAMS))
    assert_close(run(new, after, state)[0], run(old, before + after)[0], 1e-5)


def test_skips_and_the_loss_scale_are_kept_but_no_scale_enters_a_guard_without_one():
    state = moved(optax.apply_if_finite(THEIRS, 3), OURS, [jnp.nan, 1.0, jnp.nan])
    assert (state.skip_state.skipped_total, state.skip_state.skipped_streak) == (2, 1)
    scaled = funclip.guard(make("global"), ADAMW, loss_scale=funclip.LossScale(8.0))
    pairs = (scaled, scaled), (scaled, OURS), (OURS, scaled)
    assert [moved(*pair, [jnp.inf]).loss_scale for pair in pairs] == [4, 1, 8]


def test_each_leafs_history_follows_its_name():
    clipper, renamed = make("adagc", track_leaves=True), {"z": PARAMS["a"], "b": PARAMS["b"]}
    old = run(clipper, [0.01])[1]
    with pytest.warns(UserWarning, match="start anew"):
        state = funclip.migrate_state(old, clipper.init(renamed))
    assert_close(state.rule_state, ([old.rule_state.reference_norms[1], 0], [1, 0]))
    groups = funclip.clip_by_group({"all": make("adagc")}, "all")
    with pytest.warns(UserWarning, match="start anew"):
        state = moved(groups, groups, [0.01], renamed)
    assert_close(state.rule_state.by_label["all"].rule_state.reference_norms, [0.3, 0])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (make("adagc"), make("adagc")),  # nothing shows whose the entries are
        (make("zclip"), make("autoclip")),
        (make("autoclip"), make("autoclip", window=5)),
        (make("autoclip"), in_groups(make("autoclip"))),
        (make("adagc", track_leaves=True), in_groups(make("adagc"))),
    ],
)
def test_a_history_that_does_not_fit_starts_anew_with_a_warning(old, new):
    with pytest.warns(UserWarning, match="start anew"):
        state = moved(old, new)
    assert_same_bits(state.rule_state, new.init(PARAMS).rule_state)


@pytest.mark.parametrize(
    ("old", "new", "params", "message"),
    [
        (THEIRS, funclip.guard(make("global"), optax.lion(0.1)), PARAMS, "Adam.*would be lost"),
        (THEIRS, OURS, {"z": PARAMS["a"], "b": PARAMS["b"]}, "mu/a' has no place"),
        (THEIRS, OURS, {**PARAMS, "a": jnp.ones(3)}, r"float32\[2\], and would not go whole"),
        (THEIRS, OURS, optax.tree.cast(PARAMS, jnp.bfloat16), "would not go whole"),
        (THEIRS, optax.chain(OURS, optax.scale_by_schedule(abs)), PARAMS, "ambiguous"),
        (optax.MultiSteps(THEIRS, 3), OURS, PARAMS, "partway through"),
    ],
)
def test_what_would_be_lost_is_refused(old, new, params, message):
    with pytest.raises(ValueError, match=message):
        moved(old, new, params=params)


def test_groups_inherit_a_schedule_s_count():
    clipper = funclip.clip_by_leaf_norm(lambda n: 1 / (1 + n))
    state = moved(clipper, in_groups(clipper))
    assert_close(run(in_groups(clipper), [9.0], state)[0], run(clipper, [0.01, 0.02, 9.0])[0])


def test_helpers_reach_the_optimizer_through_inner_state():
    inner = optax.contrib.schedule_free_adamw(0.1)
    state, bare = run(funclip.guard(make("global"), inner), [0.01])[1], run(inner, [0.01])[1]
    find = optax.contrib.schedule_free_eval_params
    assert_close(find(state.inner_state, PARAMS), find(bare, PARAMS))


def test_a_loss_scale_that_has_fallen_to_one_starts_anew():
    scaled = funclip.guard(make("global"), ADAMW, loss_scale=funclip.LossScale(8.0))
    assert moved(scaled, scaled, [jnp.inf] * 4).loss_scale == 8
