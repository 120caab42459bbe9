import logging
import math
from contextlib import suppress

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from oracles import assert_close, true_norm
from peers import need
from tensors import batch, holding, mlp

import funclip
from funclip import bridge

TRACKED = funclip.clip_by_global_norm(1.0, track_leaves=True)


@pytest.mark.usefixtures("cpu_route")
def test_the_variable_turns_on_every_route(monkeypatch, caplog):
    monkeypatch.setenv("FUNCLIP_LOG_GRAD_NORM", "true")
    bridge.clip_grad_norm_(holding([3, -8]), 2.0, "inf")
    bridge.Clipper(holding([3, -8]), funclip.clip_by_global_norm(2.0, norm_type="inf"))()
    inner = torch.optim.SGD(holding([3, -8]))
    bridge.GradientClippingOptimizer(inner, bridge.GradientClipping.NORM, 2.0, "inf").step()
    bridge.Clipper(holding([1]), TRACKED, log_every=0)()
    assert len(caplog.messages) == 3
    assert all("sharded=0 replicated=8 total=8 limit=2 factor=0.25" in m for m in caplog.messages)


@pytest.mark.parametrize("tx", [TRACKED, optax.scale(1.0)], ids=["fast", "general"])
def test_step_numbers_go_on_after_a_checkpoint(caplog, tx):
    first, second = (bridge.Clipper(holding([1]), tx, log_every=2) for _ in range(2))
    for _ in range(3):
        first()
    second.load_state_dict(first.state_dict())
    second()
    assert [line.split()[2] for line in caplog.messages] == ["step=2", "step=4"]


@pytest.mark.parametrize("tx", [TRACKED, optax.chain(TRACKED)], ids=["fast", "general"])
def test_leaves_are_named_as_parameters(device, tx):
    model = mlp().to(device)
    inner = torch.optim.SGD(model.named_parameters())
    clipper, wrapper = bridge.Clipper(model, tx), bridge.GradientClippingOptimizer(inner, tx)
    history = funclip.History()
    for owner, run in ((clipper, clipper), (wrapper, wrapper.step)):
        model(batch(0).to(device)).sum().backward()
        expected = {name: true_norm(p.grad) for name, p in model.named_parameters()}
        run()
        history.record(owner.metrics(), owner.leaf_norms())
        assert {k: x[-1] for k, x in history.leaf_columns().items()} == pytest.approx(expected)


@pytest.mark.usefixtures("cpu_route")
def test_errors_name_the_leaves():
    model = mlp()
    model(batch(0)).sum().backward()
    model[2].bias.grad[0] = math.nan
    named = r"Not finite: '2.bias'\."
    with pytest.raises(RuntimeError, match=named):
        bridge.Clipper(model, funclip.clip_by_value(1.0), error_if_nonfinite=True)()
    inner = torch.optim.SGD(model.named_parameters())
    with pytest.raises(RuntimeError, match=named):
        bridge.GradientClippingOptimizer(inner, skip_above=9.0, max_consecutive_skips=1).step()


def test_metrics_go_straight_into_tensorboard(tmp_path):
    events = need("tensorboard.backend.event_processing.event_accumulator")
    tx, grads = funclip.guard(TRACKED, optax.sgd(1.0)), jnp.array([3.0, 4.0])
    wrapper = bridge.GradientClippingOptimizer(torch.optim.SGD(holding([3, 4])), TRACKED)
    wrapper.step()
    both = {"jax": funclip.metrics(tx.update(grads, tx.init(grads))[1]), "torch": wrapper.metrics()}
    with need("torch.utils.tensorboard").SummaryWriter(tmp_path) as writer:
        for side, metrics in both.items():
            for name, value in metrics.items():
                writer.add_scalar(f"{side}/{name}", float(value), 1)
    read = events.EventAccumulator(str(tmp_path)).Reload()
    for side, metrics in both.items():
        assert_close({name: read.Scalars(f"{side}/{name}")[0].value for name in metrics}, metrics)


def line(indices, offsets, tables=(0,), weights=None):
    options = {"feature_table_map": tables, "per_sample_weights": weights}
    return str(funclip.embedding_input_stats(indices, offsets, **options))


def test_the_monitor_reads_every_input_form_and_comes_off(caplog):
    table, bag = torch.nn.Embedding(9, 2), torch.nn.EmbeddingBag(9, 2, mode="sum")
    last = torch.nn.EmbeddingBag(9, 2, include_last_offset=True)
    ids = torch.tensor([1, 1, 2, 5])
    jagged = torch.nested.nested_tensor([ids[:1], ids[1:]], layout=torch.jagged)
    calls = [
        (lambda: table(ids.view(2, 1, 2)), line(ids, [0, 2, 4])),
        (lambda: table(input=ids[0]), line([1], [0, 1])),
        (
            lambda: bag(ids.view(2, 2), per_sample_weights=torch.ones(2, 2)),
            line(ids, [0, 2, 4], weights=ids),
        ),
        (lambda: bag(ids.int(), offsets=torch.tensor([0, 1, 1]).int()), line(ids, [0, 1, 1, 4])),
        (lambda: last(ids, torch.tensor([0, 4])), line(ids, [0, 4])),
        (lambda: last(jagged), line(ids, [0, 1, 4])),
    ]
    with bridge.monitor_embeddings(torch.nn.ModuleList([table, bag, last]), every=1):
        for call, expected in calls:
            call()
            assert caplog.messages[-1].endswith(f"'] {expected}")
    table(ids)
    assert len(caplog.messages) == len(calls)


def test_off_the_monitor_attaches_nothing():
    table = torch.nn.Embedding(9, 2)
    bridge.monitor_embeddings(table)
    assert not table._forward_pre_hooks
    with pytest.raises(ValueError, match="has no"):
        bridge.monitor_embeddings(mlp())


def fbgemm_tables(tables):
    ops = need("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    table = 500, 4, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    return ops.SplitTableBatchedEmbeddingBagsCodegen([table] * 2, tables)


@pytest.mark.parametrize(("pooling", "weighted"), [(3, False), (900, True)])
def test_the_line_is_fbgemms(monkeypatch, caplog, pooling, weighted):
    monkeypatch.setenv("FBGEMM_DEBUG_PRINT_INPUT_STATS", "1")
    caplog.set_level(logging.INFO)
    module, rng = fbgemm_tables([0, 0, 1]), np.random.default_rng(0)
    offsets = torch.tensor([0, *rng.integers(0, pooling, 3 * 16)]).cumsum(0)
    indices = torch.tensor(rng.zipf(1.3, int(offsets[-1])) % 500)
    # FBGEMM's print shifts the indices in place, and its look-up then fails on them.
    with bridge.monitor_embeddings(module), suppress(RuntimeError):
        module(indices, offsets, torch.ones(len(indices)) if weighted else None)
    ours, theirs = (message for message in caplog.messages if "TBE_DEBUG" in message)
    assert theirs.endswith(f"] {ours}")


def test_fbgemms_variable_batch_sizes(caplog):
    module = fbgemm_tables([0, 1])
    with bridge.monitor_embeddings(module, every=1):
        module(
            torch.tensor([7, 7, 7, 7]),
            torch.tensor([0, 1, 2, 4]),
            batch_size_per_feature_per_rank=[[1], [2]],
        )
    assert line([7] * 4, [0, 1, 1, 2, 4], [0, 1]) in caplog.messages
