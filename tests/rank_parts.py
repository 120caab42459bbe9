"""Stacked layers, groups and the loss, on every rank of a real gloo group."""

import logging.handlers
import math
from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from catalog import make
from oracles import assert_close, true_norm
from rank_cases import mesh, mine, whole
from tensors import batch, holding, mlp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from waits import Waits

import funclip
from funclip import bridge


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = torch.nn.Parameter(torch.randn(3, 4, 6))  # split unevenly
        self.late = torch.nn.Parameter(torch.randn(4, 2))
        self.head = torch.nn.Linear(2, 1)

    def forward(self, x):
        return self.head(torch.einsum("eoi,bi->bo", self.experts, x).tanh() @ self.late)


def fsdp2_splits_the_layers():
    axes = {"experts": 0, "late": 1, "head": None}
    labels = {"experts": "stacked", "late": "late", "head.weight": "head", "head.bias": "aside"}
    for names in (("adagc", "leaf", "global"), ("unitwise", "global", "value")):
        clippers = dict(zip(("stacked", "late", "head"), map(make, names), strict=True))
        tx = funclip.clip_by_group(
            clippers | {"aside": None}, labels, layer_axes=axes, track_leaves=True
        )
        found = []
        for model in (Experts(), fully_shard(Experts(), mesh=mesh("dp"))):
            model(batch(0)).square().sum().backward()
            (clipper := bridge.Clipper(model, tx))()
            metrics = {
                k: x for k, x in clipper.metrics().items() if not k.startswith(("sh", "rep"))
            }
            found.append(
                ([whole(p.grad) for p in model.parameters()], metrics, clipper.leaf_norms())
            )
        assert_close(*found, 1e-5, 1e-7)


def a_group_spans_pipeline_stages():
    named = mine({"a": [3.0], "b": [[0.0, 5]] * 2}, {"c": [4.0]})
    named = dict(zip(named, holding(*named.values()), strict=True))
    clippers = {"ends": make("global"), "middle": funclip.clip_by_value(2.0)}
    labels = {"a": "ends", "b": "middle", "c": "ends"}
    tx = funclip.clip_by_group(clippers, labels, layer_axes=0)
    assert_close(bridge.Clipper(named, tx, pipeline_group=dist.group.WORLD)(), 75**0.5)
    assert_close([p.grad for p in named.values()], mine([0.6, 0, 2, 0, 2], [0.8]))


def a_distributed_checkpoint_needs_no_loss():
    model = fully_shard(Experts(), mesh=mesh("dp"))
    inner = torch.optim.AdamW(model.named_parameters())
    optimizer = bridge.GradientClippingOptimizer(inner, make("global"), skip_loss_above=1.0)
    assert get_optimizer_state_dict(model, optimizer)["state"]
    assert optimizer.metrics()["stepped"] == 0


def ranks_with_different_losses_reach_one_verdict():
    def wrapper(**options):
        inner = torch.optim.SGD(holding([0.5]), 1.0)
        return bridge.GradientClippingOptimizer(
            inner, make("global"), skip_loss_above=2.0, **options
        )

    optimizer = wrapper()
    for losses, skipped in (((0.0, 3.0), 0), ((0.0, 5.0), 1), ((math.nan, 0.0), 1)):
        optimizer.step(value=mine(*losses))
        assert optimizer.metrics()["skipped_loss"] == skipped
    with pytest.raises(ValueError, match="on every rank"):
        optimizer.step(value=mine(None, 1.0))
    (staged := wrapper(pipeline_group=dist.group.WORLD)).step(value=mine(None, 3.0))
    assert staged.metrics()["judged_loss"] == 3


def shards_have_one_norm_and_one_verdict_with_no_flag():
    (shard,) = holding(mine([3.0], [4.0]))
    inner, groups = torch.optim.SGD([shard], 1.0), {shard: [dist.group.WORLD]}
    for mode in ("norm", "value"):
        shard.data.fill_(1)
        optimizer = bridge.GradientClippingOptimizer(inner, mode, 1.0, param_to_pgs=groups)
        for grads in ((3.0, 4.0), (math.nan, 4.0)):
            shard.grad.fill_(mine(*grads))
            optimizer.step()
        assert_close(shard, mine(0.4, 0.2) if mode == "norm" else 0, 1e-5)


def every_rank_s_scaler_backs_off():
    for way in ("step", "unscale", "clip early"):
        shard, replica = holding(None, None)
        inner, scaler = torch.optim.SGD([shard, replica], 1.0), torch.amp.GradScaler("cpu", 8.0)
        optimizer = bridge.stabilize(inner, param_to_pgs={shard: [dist.group.WORLD]})
        scaler.scale(shard.sum() * mine(1, 1e38) + replica.sum()).backward()
        if way != "step":
            scaler.unscale_(optimizer)
        if way == "clip early":
            optimizer.clip_grad_norm_()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), replica.tolist()) == (4, [1, 1])


def a_nan_in_one_rank_s_shard_that_is_set_aside_skips_on_all():
    model = fully_shard(Experts(), mesh=mesh("dp"))
    labels = {"experts": "aside", "late": "on", "head": "on"}
    tx = funclip.clip_by_group({"on": make("global"), "aside": None}, labels)
    optimizer = bridge.GradientClippingOptimizer(torch.optim.SGD(model.named_parameters()), tx)
    model(batch(0)).square().sum().backward()
    model.experts.grad.to_local().mul_(mine(1, math.nan))
    optimizer.step()
    assert optimizer.metrics()["skipped_nonfinite"]


def one_rank_warns_of_a_fault_on_another():
    model, lines = fully_shard(Experts(), mesh=mesh("dp")), logging.handlers.BufferingHandler(9)
    optimizer = bridge.stabilize(torch.optim.Adam(model.parameters()), model=model)
    logging.getLogger("funclip").addHandler(lines)
    model(batch(0)).square().sum().backward()
    model.experts.grad.to_local().mul_(math.nan if dist.get_rank() else 1)
    optimizer.step()
    assert [(x.kind, x.layers) for x in optimizer.incidents()] == [("nonfinite", ["experts"])]
    logging.getLogger("funclip").removeHandler(lines)
    assert len(lines.buffer) == (dist.get_rank() == 0)


def examples_are_clipped_under_ddp():
    """Two micro-batches a step, twice. On the second step one rank has no examples."""
    alone, model = mlp(), torch.nn.parallel.DistributedDataParallel(mlp())

    def examples(rank, step, micro):
        return batch(4 * step + 2 * rank + micro, 0 if rank and step else 3)

    for step in range(2):
        model.zero_grad()
        for micro in range(2):
            with nullcontext() if micro else model.no_sync():
                losses = model(examples(dist.get_rank(), step, micro)).square().sum(1)
                bridge.clipped_backward(losses, model, 0.5, reduction="sum")
        expected = [torch.zeros_like(p) for p in alone.parameters()]
        for x in torch.cat([examples(rank, step, micro) for rank in (0, 1) for micro in (0, 1)]):
            grads = torch.autograd.grad(alone(x).square().sum(), list(alone.parameters()))
            torch._foreach_add_(expected, grads, alpha=min(1, 0.5 / true_norm(grads)) / 2)
        assert_close([p.grad for p in model.parameters()], expected, 1e-4, 1e-6)

    sharded = fully_shard(mlp(), mesh=mesh("dp"))
    for given in (lambda: sharded, lambda: sharded.parameters()):
        with pytest.raises(ValueError, match="FSDP"):
            bridge.clipped_backward(sharded(batch(0)).sum(1), given(), 1.0)


def an_overflow_that_only_one_rank_s_scaler_saw_stops_all():
    def clamp(optimizer, shard):
        shard.grad.clamp_(-1, 1)

    def clip_early(optimizer, shard):
        optimizer.clip_grad_norm_()

    for after_unscaling in (clamp, clip_early):
        shard, replica = holding(None, None)
        inner, scaler = torch.optim.SGD([shard, replica], 1.0), torch.amp.GradScaler("cpu", 8.0)
        optimizer = bridge.GradientClippingOptimizer(
            inner, "norm", 1.0, param_to_pgs={shard: [dist.group.WORLD]}, skip_nonfinite=False
        )
        scaler.scale(shard.sum() * mine(1, 1e38) + replica.sum()).backward()
        scaler.unscale_(optimizer)
        after_unscaling(optimizer, shard)
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), shard.tolist(), replica.tolist()) == (4, [1, 1], [1, 1])


def a_shard_that_is_replaced_must_be_listed_again():
    old, new = holding(mine([3.0], [4.0]), mine([6.0], [8.0]))
    inner, groups = torch.optim.SGD([old]), {old: [dist.group.WORLD]}
    optimizer = bridge.stabilize(inner, param_to_pgs=groups)
    optimizer.step()
    inner.param_groups[0]["params"] = [new]
    with pytest.raises(ValueError, match="was replaced"):
        optimizer.step()
    groups[new] = [dist.group.WORLD]
    optimizer.step()
    assert optimizer.last_total_grad_norm == 10


def groups_of_the_same_ranks_may_be_listed_in_any_order():
    params = holding(mine([1.0], [2.0]), mine([2.0], [4.0]))
    pairs = [(p, [dist.new_group()]) for p in params]
    assert bridge.clip_grad_norm_(params, 9, param_to_pgs=dict(mine(pairs, pairs[::-1]))) == 5


def under_fsdp2_a_fused_step_skips_without_a_wait():
    twin = Experts()
    model = fully_shard(deepcopy(twin), mesh=mesh("dp"))
    optimizer = bridge.stabilize(torch.optim.Adam(model.parameters(), 0.1, eps=0.1, fused=True))
    plain = torch.optim.Adam(twin.parameters(), 0.1, eps=0.1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        waits = Waits(monkeypatch)
        for step in range(8):
            optimizer.zero_grad()
            model(batch(step)).square().sum().backward()
            is_bad = step in (0, 7)
            if is_bad and dist.get_rank() == 1:
                next(model.parameters()).grad.to_local().fill_(math.nan)
            # The ranks agree on the first step, and look at the weights when its NaN arrives.
            assert waits.during(optimizer.step) == 0 or step in (0, 4)
            if not is_bad:
                plain.zero_grad()
                twin(batch(step)).square().sum().backward()
                torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
                plain.step()
    assert_close([p.full_tensor() for p in model.parameters()], list(twin.parameters()), 1e-4, 1e-6)
    assert optimizer.metrics()["skipped_total"] == 2
