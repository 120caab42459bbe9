from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funclip

INDICES = np.repeat([1, 2, 1, 3, 1, 5], [16, 33, 16, 1024, 1025, 1])
OFFSETS = np.array([0, 16, 49, 65, 1089, 2114, 2115])
TABLES = [0, 0, 1]


def stats(indices=INDICES, offsets=OFFSETS, tables=TABLES, **options):
    return funclip.embedding_input_stats(indices, offsets, feature_table_map=tables, **options)


@pytest.mark.parametrize("convert", [np.array, jnp.array, np.ndarray.tolist])
def test_a_row_on_each_side_of_each_boundary(convert):
    indices = convert(INDICES)
    expected = False, 3, 2, 352.5, 2115, 5, (2, 16.5), (2, 528.5), (1, 1025)
    assert stats(indices, convert(OFFSETS)) == expected
    assert np.array_equal(indices, INDICES)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=4), st.integers(0, 5), st.integers(0, 999))
def test_64_bit_ids_agree_with_a_counter(tables, batch, seed):
    rng = np.random.default_rng(seed)
    offsets = np.append(0, rng.integers(0, 30, len(tables) * batch).cumsum())
    ids = rng.choice(np.array([1, 1 + 2**32, 2**63 + 1, 2**64 - 1], np.uint64), offsets[-1])
    owners = np.repeat(np.repeat(tables, batch), np.diff(offsets))
    hits = Counter(zip(owners.tolist(), ids.tolist(), strict=True)).values()
    found = stats(ids, offsets, tables)
    few = [n for n in hits if n <= 32]
    assert (found.batch_size, found.num_unique_indices) == (batch, len(hits))
    assert found.warp_per_row == (len(few), np.mean(few) if few else -1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": OFFSETS[:-1]}, "3 features x batch"),
        ({"offsets": []}, "3 features x batch"),
        ({"offsets": OFFSETS + 1}, "from 0 to"),
        ({"offsets": OFFSETS[[0, 2, 1, 3, 4, 5, 6]].astype(np.uint32)}, "not decrease"),
        ({"indices": -INDICES}, "indices must not be negative"),
        ({"indices": INDICES * 1.0}, "indices must be integers"),
        ({"indices": INDICES[None]}, "indices must be a vector"),
        ({"tables": []}, "feature_table_map"),
        ({"per_sample_weights": np.ones(3)}, "per_sample_weights"),
    ],
)
def test_malformed_input(options, message):
    with pytest.raises(ValueError, match=message):
        stats(**options)


@pytest.mark.parametrize("owner", ["FUNCLIP", "FBGEMM"])
def test_the_monitor_logs_the_first_and_every_100th_call_inside_jit(monkeypatch, caplog, owner):
    monkeypatch.setenv(f"{owner}_DEBUG_PRINT_INPUT_STATS", "1")
    monitor = funclip.EmbeddingMonitor(TABLES)
    step, counts = jax.jit(lambda indices: monitor(indices, OFFSETS, jnp.ones(2115))), []
    for _ in range(101):
        step(INDICES)
        jax.effects_barrier()
        counts.append(len(caplog.messages))
    assert counts == [1] * 100 + [2]
    assert caplog.messages[0] == str(stats(per_sample_weights=INDICES))


def test_off_the_monitor_adds_nothing_to_the_program():
    assert not jax.make_jaxpr(funclip.EmbeddingMonitor(TABLES))(INDICES, OFFSETS).eqns


def test_the_monitor_reports_a_malformed_batch_and_goes_on(caplog):
    funclip.EmbeddingMonitor(TABLES, name="user", every=1)(-INDICES, OFFSETS)
    assert caplog.messages[0].startswith("[TBE='user'] TBE_DEBUG: malformed batch: indices")
