"""States that the release wrote with real checkpointers resume to the release's own numbers.

The files are never rewritten. Running this module on a release writes a folder of them.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_close
from peers import need
from saved_states import AFTER, IN_JAX, fresh, jax_step, warmed

import funclip

SAVED = Path(__file__).parent.parent / "saved" / "format-1-checkpointers"


def from_pickle(like):
    return pickle.loads((SAVED / "states.pickle").read_bytes())


def from_msgpack(like):
    return need("flax.serialization").from_bytes(like, (SAVED / "states.msgpack").read_bytes())


def from_orbax(like):
    with need("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        return checkpointer.restore(SAVED / "orbax", like)


def from_torch(like):
    return pytest.importorskip("torch").load(SAVED / "states.pt", weights_only=False)


def next_steps(states):
    return {name: jax_step(name, state, AFTER) for name, state in states.items()}


def numbers(step):
    updates, state = step
    found = funclip.metrics(state)
    return [*updates["w"], found["grad_norm"], found["clip_threshold"], found["clip_rate"]]


@pytest.mark.filterwarnings("ignore")  # orbax remarks on shardings
@pytest.mark.parametrize("load", [from_pickle, from_msgpack, from_orbax, from_torch])
def test_every_state_resumes(load):
    expected = dict(np.load(SAVED / "next.npz"))
    steps = next_steps(load({name: fresh(name) for name in expected}))
    assert_close({name: np.array(numbers(step)) for name, step in steps.items()}, expected)


def test_pickled_settings_and_histories_load():
    scaling, history, stats = pickle.loads((SAVED / "objects.pickle").read_bytes())
    assert scaling == funclip.LossScale(8.0)
    assert history.columns()["grad_norm"].tolist() == [5]
    assert stats.num_unique_indices == 1


if __name__ == "__main__":
    folder, states = Path(sys.argv[1]).resolve(), {name: warmed(name) for name in IN_JAX}
    folder.mkdir()
    (folder / "states.pickle").write_bytes(pickle.dumps(states))
    (folder / "states.msgpack").write_bytes(need("flax.serialization").to_bytes(states))
    need("torch").save(states, folder / "states.pt")
    with need("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", states)
    np.savez(folder / "next.npz", **{k: numbers(step) for k, step in next_steps(states).items()})
    history = funclip.History()
    history.record({"grad_norm": 5.0})
    stats = funclip.embedding_input_stats([7], [0, 1], feature_table_map=[0])
    (folder / "objects.pickle").write_bytes(pickle.dumps((funclip.LossScale(8.0), history, stats)))
