"""One of two JAX processes. `test_sharded.py` starts both, and compares what they report."""

import json
import logging
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import assert_close, true_norm
from peers import need

import funclip

rank, address, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
MESH = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
SPECS = {"blocks": P(None, "x"), "gain": P(), "head": P("x")}
SHAPES = {"blocks": (2, 8, 3), "gain": (3,), "head": (8,)}
SPIKE, NAN, SAVE, END = 4, 6, 5, 8


def whole(step):
    """The faults are in the second process's half."""
    rng = np.random.default_rng(step)
    grads = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    grads["blocks"][1, -1] *= 1e25 if step == SPIKE else 1
    grads["head"][-1] *= np.nan if step == NAN else 1
    return grads


def spread(tree):
    def one(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(MESH, spec), x.__getitem__)

    return jax.tree.map(one, tree, SPECS)


def run(manual):
    axes = {"blocks": 0, "gain": None, "head": None}
    clipper = funclip.autoclip(50, window=8, layer_axes=axes, shard_specs=SPECS, track_leaves=True)
    optimizer = funclip.guard(clipper, optax.identity(), skip_above=100.0)
    update = optimizer.update
    if manual:
        update = jax.shard_map(update, mesh=MESH, in_specs=(SPECS, P()), out_specs=(SPECS, P()))

    @jax.jit
    def step(grads, state):
        updates, state = update(grads, state)
        funclip.log_grad_norm(state, every=END)
        return updates, state

    params, history = spread(whole(0)), funclip.History()
    assert not params["head"].is_fully_addressable
    start = jax.jit(optimizer.init, out_shardings=NamedSharding(MESH, P()))(params)
    state, checkpointer = start, need("orbax.checkpoint").StandardCheckpointer()
    for n in range(1, END + 1):
        updates, state = step(spread(whole(n)), state)
        metrics, norms = funclip.metrics(state), funclip.leaf_norms(state, params)
        history.record(metrics, norms)
        kept = 0 if n in (SPIKE, NAN) else float(metrics["clip_scale"])
        for shard in updates["blocks"].addressable_shards:
            assert_close(shard.data, whole(n)["blocks"][shard.index] * kept)
        if n == SPIKE:
            assert "'blocks[1]'" in funclip.leaf_report(norms, top=1)
            funclip.log_grad_norm(state, every=1)
        if n == NAN:
            with pytest.raises(RuntimeError, match="Not finite: 'head'"):
                funclip.check_skips(state, 1, params)
        if n == SAVE:
            funclip.check_skips(state, 1, params)
            checkpointer.save(folder / f"saved-{manual}", state)
            checkpointer.wait_until_finished()

    resumed = checkpointer.restore(folder / f"saved-{manual}", start)
    for n in range(SAVE + 1, END + 1):
        resumed = step(spread(whole(n)), resumed)[1]
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(x) for x in (resumed, state)]))

    columns, steps = history.columns(), range(1, END + 1)
    np.testing.assert_allclose(columns["grad_norm"], [true_norm(whole(n)) for n in steps], 1e-6)
    assert columns["skipped"].tolist() == [n in (SPIKE, NAN) for n in steps]
    assert_close(history.leaf_columns()["blocks[1]"][-1], true_norm(whole(END)["blocks"][1]))
    return {name: x.tolist() for name, x in (columns | history.leaf_columns()).items()}


logging.getLogger("funclip").addHandler(logging.FileHandler(folder / f"log-{rank}"))
(folder / f"report-{rank}").write_text(json.dumps([run(manual) for manual in (False, True)]))
jax.effects_barrier()
