"""Training stacks on every rank of a real gloo group. `test_ranks.py` starts them."""

import copy
import io
import logging
import math
import os
import pickle
import warnings
from contextlib import nullcontext

import healing
import pytest
import suspects
import torch
import torch.distributed as dist
from catalog import make
from oracles import assert_close, true_norm
from rank_cases import NORM, collectives_run, mesh, mine, parallel, whole
from resuming import END, STOP, load_distributed, save_distributed, train, wrapped
from tensors import batch, holding, mlp
from torch.distributed.fsdp import fully_shard

import funclip
from funclip import bridge
from funclip.bridge._callback import Callback


def two_optimizers(model):
    return wrapped(
        [
            torch.optim.AdamW(model[0].parameters(), 0.01, eps=0.1),
            torch.optim.SGD(model[2].parameters(), 0.01, momentum=0.9),
        ]
    )


def train_and_save(kind, folder):
    model = parallel("fsdp2")
    train(model, optimizer := two_optimizers(model), 0, STOP)
    save_distributed(model, optimizer, kind, folder)
    dist.barrier()


def resume(kind, folder):
    model, twin = parallel("fsdp2"), mlp()
    load_distributed(model, optimizer := two_optimizers(model), kind, folder)
    weights = [whole(p) for p in train(model, optimizer, STOP, END)]
    assert_close(weights, train(twin, two_optimizers(twin), 0, END), rtol=1e-4, atol=1e-6)


def sharded_recommender():
    """A table that all ranks copy, one that rank 0 holds, and one with a fused optimizer."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            tables = [
                torchrec.EmbeddingBagConfig(8, 4, name, feature_names=[name])
                for name in ("copied", "held", "fused")
            ]
            self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
            self.head = torch.nn.Linear(12, 1)

        def forward(self, features):
            return self.head(self.bags(features).values()).square().sum() * 100

    torch.manual_seed(0)
    model = Model()
    placements = {
        "copied": sharding_plan.data_parallel(),
        "held": sharding_plan.table_wise(0, compute_kernel="dense"),
        "fused": sharding_plan.table_wise(1, compute_kernel="fused"),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        model.bags, placements, local_size=2, device_type="cpu"
    )
    cpu = torch.device("cpu")
    features = torchrec.KeyedJaggedTensor(
        list(placements),
        torch.tensor(mine([1, 1, 2, 3, 4, 4], [1, 5, 2, 2, 6, 7])),
        lengths=torch.ones(6, dtype=torch.int32),
    )
    return DistributedModelParallel(model, device=cpu, plan=ShardingPlan({"bags": plan})), features


def a_sharded_recommender_is_clipped_and_watched():
    with warnings.catch_warnings(action="ignore"):
        from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
        from torchrec.optim.optimizers import in_backward_optimizer_filter

        model, features = sharded_recommender()
    named = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(dict(named), lambda params: torch.optim.SGD(params, 1.0))
    held = named["bags.embedding_bags.held.weight"]
    assert held.numel() == mine(32, 0)
    groups = {held: [dist.group.WORLD]}
    combined, fixed = CombinedOptimizer([model.fused_optimizer, dense]), make("global")
    with mine(nullcontext(), pytest.raises(ValueError, match=r"fused\.weight'\] step during")):
        bridge.GradientClippingOptimizer(combined, NORM, param_to_pgs=groups)
    for clip in (
        bridge.GradientClippingOptimizer(dense, NORM).step,
        bridge.GradientClippingOptimizer(dense, "value").step,
        lambda: bridge.clip_grad_norm_(named.values(), 1.0),
    ):
        with pytest.raises(ValueError, match="param_to_pgs"):
            clip()
    optimizer = bridge.GradientClippingOptimizer(dense, fixed, param_to_pgs=groups)
    aside = funclip.clip_by_group({False: fixed, True: None}, lambda name: "fused" in name)
    clipper = bridge.Clipper(dict(model.named_parameters()), aside, param_to_pgs=groups)

    logger, handler = logging.getLogger("funclip"), logging.StreamHandler(log := io.StringIO())
    logger.addHandler(handler)
    with bridge.monitor_embeddings(model, every=1):
        model(features).backward()
    logger.removeHandler(handler)
    lines = [line for line in log.getvalue().splitlines() if "TBE_DEBUG" in line]
    names = sorted(line.split("'")[1].split("module.")[-1] for line in lines)
    assert names == ["bags.copied", mine("bags.held", "bags.fused")], log.getvalue()
    assert f"total num indices 4 num unique indices {mine(2, 3)}" in "".join(lines)

    before = {name: (p.detach().clone(), p.grad.clone()) for name, p in named.items() if p.numel()}
    everyones = [None, None]
    dist.all_gather_object(everyones, {name: grad for name, (_, grad) in before.items()})
    expected = true_norm(everyones[0] | everyones[1])
    assert expected > 10
    optimizer.step()
    assert_close(optimizer.last_total_grad_norm, expected)
    for name, (weight, grad) in before.items():
        assert_close(named[name].as_subclass(torch.Tensor), weight - grad / expected, 1e-5, 1e-7)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(clipper(), 1, 1e-5)


def a_copy_is_split_over_the_same_groups():
    params = holding(mine([3], [4]))
    clipper = bridge.Clipper(params, funclip.adagc(), param_to_pgs={params[0]: [dist.group.WORLD]})
    twins, twin = copy.deepcopy((params, clipper))
    twins[0].grad = params[0].grad.clone()
    assert twin() == 5
    with pytest.raises(TypeError, match="Process groups"):
        pickle.dumps(clipper)


def bad_data_on_one_rank_is_told_and_recorded_by_the_first(folder):
    told = []
    callback = Callback.stabilize(on_incident=lambda incident: told.append((step, incident.step)))
    params = holding([1.0])
    callback._bind(torch.nn.ParameterList(), [torch.optim.SGD(params)], None, folder / mine(*"ab"))
    for step in range(1, 51):
        callback._note_loss(torch.tensor(2.0 + mine(0, 10) * (step > 40)))
        callback._clip(0, step, scaler=None)
        callback._end_step()
    assert told == [(41, 41)]
    assert [(x.step, x.kind, x.loss) for x in callback.incidents()] == [(41, "loss_rise", 7)]
    assert len(callback.history()) == 50
    dist.barrier()
    assert [x.name for x in folder.iterdir()] == ["a"]


def all_ranks_heal_alike(strategy, fault):
    """Only one rank has the bad shard."""
    model = healing.Regression(
        mine((), healing.SHARD) if fault == "data" else (), torch.nn.LayerNorm
    )
    if strategy == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for part in (model.net[0], model):
            fully_shard(part, mesh=mesh("dp"))
    optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()), model=model, heal=True)
    for step in range(1, healing.END):
        optimizer.param_groups[0]["lr"] = healing.jumping(step if fault == "steps" else 0)
        optimizer.zero_grad()
        (loss := model([step], dist.get_rank())["loss"]).backward()
        optimizer.step(value=loss)
        if step % 3 == 0:
            healing.held_out(model)
        if step % 7 == dist.get_rank():
            optimizer.incidents()
    found = [(x.step, x.cause, x.healing) for x in optimizer.incidents()]
    dist.all_gather_object(everyones := [None, None], found)
    assert everyones[0] == everyones[1]
    assert (found[0][1], healing.held_out(model) < 0.6) == (fault, True)


def a_bad_row_on_another_rank_is_named_with_no_collective(strategy, folder):
    def run(track_examples):
        model = suspects.Regressor()
        if strategy == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for part in (*model.blocks, model):
                fully_shard(part, mesh=mesh("dp"))
        options = {"track_examples": True, "record": folder} if track_examples else {}
        optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters()), model=model, **options)

        def step(number):
            bad = mine([], [5] * (number == 20))
            loss = model(*suspects.table(8, bad, seed=2 * number + dist.get_rank()))["loss"]
            loss.backward()
            optimizer.step(value=loss)
            optimizer.zero_grad()

        for number in range(1, 25):
            step(number)
        return optimizer, collectives_run(lambda: step(25)), list(map(whole, model.parameters()))

    (optimizer, count, weights), (_, bare_count, bare_weights) = run(True), run(False)
    assert count == bare_count
    assert_close(weights, bare_weights, 0)
    if dist.get_rank() == 0:  # by itself, as in a script's "if rank == 0"
        (incident,), (first,) = optimizer.incidents(), optimizer.suspects(1)
        assert (first.step, first.rank, first.row, incident.spread) == (20, 1, 5, "few")
        assert "row 5 of micro-batch 0 of step 20 on rank 1" in str(incident)
        assert funclip.History.load(folder).suspects(1) == [first]


def the_trainer_s_rows_are_named_on_every_rank(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    bad, settings = [3, 17, 58, 83, 99], {"gradient_accumulation_steps": 2, "save_steps": 3}
    for resume in (None, str(folder / "checkpoint-3")):
        with warnings.catch_warnings(action="ignore"):
            data = suspects.rows(101, bad)
            _, callback = suspects.trained(
                folder, suspects.Regressor(), data, resume=resume, **settings
            )
        assert sorted(x.index for x in callback.suspects(5)) == bad
        assert {x.rank for x in callback.suspects(5)} == {0, 1}
        dist.barrier()
        assert funclip.History.load(folder).suspects(5) == callback.suspects(5)


def the_mixin_without_a_limit_has_the_trainer_s_weights(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    settings = {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.5}
    data, weights = suspects.passages(range(3, 27)), []
    for limit in (None, math.inf):
        with warnings.catch_warnings(action="ignore"):
            model, options = (
                suspects.language_model(),
                {"collator": suspects.padded, "limit": limit},
            )
            weights.append(suspects.trained(folder, model, data, **options, **settings)[0].model)
    assert_close(*(x.state_dict() for x in weights), 1e-4, 1e-6)


def a_refusal_on_one_rank_reaches_all():
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    y = model(batch(0))
    with pytest.raises(ValueError, match=mine("examples mix", "Another rank has refused")):
        bridge.clipped_backward(mine(y.cumsum(0), y).square().sum(1), model, 1.0)
    assert all(p.grad is None for p in model.parameters())
    bridge.clipped_backward(model(batch(0)).sum(1), model, 1.0)
    assert all(p.grad.isfinite().all() for p in model.parameters())

    static = torch.nn.parallel.DistributedDataParallel(mlp(), static_graph=True)
    with pytest.raises(ValueError, match="static_graph"):
        bridge.clipped_backward(static(batch(0)).sum(1), static, 1.0)
