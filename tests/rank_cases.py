"""Cases that run on every rank of a real gloo group. `test_ranks.py` starts them."""

import gc
import io
import math
import os
import traceback
import warnings
from contextlib import nullcontext, redirect_stderr
from datetime import timedelta
from functools import cache

import jax
import optax
import pytest
import torch
import torch.distributed as dist
from catalog import CLIPPERS, make
from oracles import assert_close, true_norm
from stacks import train_with_accelerate
from tensors import batch, grads_of, holding, mlp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import funclip
from funclip import bridge
from funclip.bridge._grads.devices import ACCELERATORS, HOST

ORDERS = [2, 1, math.inf, 0, -1]
NORM, VALUE = bridge.GradientClipping.NORM, bridge.GradientClipping.VALUE


def join(store, rank, size, cache):
    jax.config.update("jax_compilation_cache_dir", f"{cache}/rank-{rank}")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)


def failure_of(route, case, *arguments):
    ACCELERATORS[HOST] = route.value
    try:
        case(*arguments)
    except BaseException:  # pytest's own outcomes can't be pickled
        return traceback.format_exc()


@cache
def mesh(*names):
    return init_device_mesh(
        "cpu", (dist.get_world_size(),) if len(names) == 1 else (2, 2), mesh_dim_names=names
    )


def mine(*values):
    return values[dist.get_rank()]


def over_world(*params):
    return {p: [dist.group.WORLD] for p in params}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def with_dtensor(local, on, placements, held=None):
    """A parameter whose gradient is `local` here, or None; `held` is how that is placed."""
    parameter = torch.nn.Parameter(
        DTensor.from_local(torch.ones(len(local or [0])), on, placements)
    )
    if local is not None:
        parameter.grad = DTensor.from_local(torch.tensor(local).float(), on, held or placements)
    return parameter


def parallel(strategy):
    model = mlp()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if strategy.startswith("ddp"):
        views = strategy == "ddp with bucket views"
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
    if strategy == "tp":
        return parallelize_module(model, mesh("tp"), plan)
    if strategy == "tp beside plain":
        return parallelize_module(
            model, mesh("tp"), {"0": ColwiseParallel(output_layouts=Replicate())}
        )
    if strategy == "fsdp2 over tp":
        parallelize_module(model, mesh("dp", "tp")["tp"], plan)
        return fully_shard(model, mesh=mesh("dp", "tp")["dp"])
    return fully_shard(model, mesh=mesh("replicate", "shard") if strategy == "hsdp" else mesh("dp"))


def agrees_with_one_process(strategy):
    """On four ranks the last layer's three rows leave one shard empty; on two they are uneven."""
    models = parallel(strategy), mlp()

    def compare(clips):
        results = []
        for model, clip in zip(models, clips, strict=True):
            model.zero_grad()
            model(batch(0)).square().sum().backward()
            result = clip()
            assert all(type(x) is torch.Tensor for x in result)
            results.append((result, [whole(g) for g in grads_of(model.parameters())]))
        assert_close(*results, rtol=2e-5, atol=1e-7)
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, [x.item() for x in results[0][0]])
        assert all(values == everyones[0] for values in everyones)

    def in_two_steps(params):
        norm = bridge.get_total_norm(grads_of(params))
        bridge.clip_grads_with_norm_(params, 2.0, norm)
        bridge.clip_grad_value_(params, 0.1)
        return [norm]

    def with_metrics(clipper):
        return [clipper(), *(clipper.metrics()[key] for key in ("clipped_grad_norm", "clip_rate"))]

    for p in ORDERS:
        compare(
            [lambda m=m, p=p: [bridge.clip_grad_norm_(m.parameters(), 0.01, p)] for m in models]
        )
    compare([lambda m=m: in_two_steps(list(m.parameters())) for m in models])
    for name in CLIPPERS:
        clippers = [bridge.Clipper(model, make(name)) for model in models]
        if name == "unitwise" and strategy in ("tp", "fsdp2 over tp"):
            with pytest.raises(ValueError, match=r"'2.weight': its units are split"):
                clippers[0]()
            continue
        compare([lambda c=c: with_metrics(c) for c in clippers])


def plain_shards():
    params = holding(mine([3, -7], [2, 5]))
    assert bridge.clip_grad_norm_(params, 9, "inf", param_to_pgs=over_world(*params)) == 7

    shard, copy = holding(mine([3], [4]), [12])
    groups = over_world(shard)
    assert_close(bridge.get_total_norm(grads_of([shard, copy]), param_to_pgs=groups), 13)
    clipper = bridge.Clipper([shard, copy], funclip.clip_by_global_norm(6.5), param_to_pgs=groups)
    assert_close([clipper(), shard.grad, copy.grad], [13, mine(1.5, 2), 6])
    found = clipper.metrics()
    assert_close([found["sharded_grad_norm"], found["replicated_grad_norm"]], [5, 12])


def the_log_line_has_the_rank_and_both_parts():
    shard, copy = holding(mine([3, -7], [2, 5]), [4])
    tx = funclip.clip_by_global_norm(3.5, norm_type="inf")
    with redirect_stderr(io.StringIO()) as stderr:
        bridge.Clipper([shard, copy], tx, param_to_pgs=over_world(shard), log_every=1)()
    expected = "step=1 sharded=7 replicated=4 total=7 limit=3.5 factor=0.5"
    assert stderr.getvalue() == f"grad_norm rank={dist.get_rank()} {expected}\n"


def ranks_may_hold_different_tables():
    params = holding(*mine([[3]], [[2], [2, 2, 2]]))
    groups = over_world(*params)
    assert_close(bridge.clip_grad_norm_(params, 9, param_to_pgs=groups), 5)
    with pytest.raises(ValueError, match="must list the same parameters"):
        bridge.Clipper(params, funclip.clip_by_leaf_norm(1.0), param_to_pgs=groups)


def a_rank_with_nothing():
    for order in [*ORDERS, -math.inf]:
        expected = true_norm([3.0, 4.0, 12.0], order)
        for nothing in ([], None):
            params = holding(*mine([[3, 4], [12]], [nothing, nothing]))
            norm = bridge.clip_grad_norm_(params, 99, order, param_to_pgs=over_world(params[0]))
            assert_close(norm, expected)
        params = [
            with_dtensor(mine([3, 4], None), mesh("dp"), [Shard(0)]),
            with_dtensor(mine([12], None), mesh("dp"), [Replicate()]),
        ]
        assert_close(bridge.clip_grad_norm_(params, 99, order), expected)
    for name in CLIPPERS:
        for p, values in zip(params, ([3, 4], [12]), strict=True):
            if p.grad is not None:
                p.grad.to_local().copy_(torch.tensor(values))
        assert_close(bridge.Clipper(params, make(name))(), 13)


def bad_values_on_one_rank():
    for order in ORDERS:
        for bad in (math.nan, math.inf):
            for where in (0, 1):  # in a shard, and in a copy
                grads = [[1.0], [1.0]]
                grads[where] = mine([1.0], [bad])
                params = holding(*grads)
                groups = over_world(params[0])
                named = mine("Largest", f"Not finite: '{where}'")
                with pytest.raises(RuntimeError, match=f"On this rank: {named}"):
                    bridge.clip_grad_norm_(params, 1, order, True, param_to_pgs=groups)
                assert_close(bridge.clip_grad_norm_(params, 1, order, param_to_pgs=groups), bad)
    params = holding(mine([3e30], [4e30]))
    assert_close(bridge.clip_grad_norm_(params, 1, param_to_pgs=over_world(*params)), 5e30)


def partial_gradients():
    def partial(op, second=(-7, 3)):
        local = mine([10, 1], second and list(second))
        parameter = with_dtensor(local or [0, 0], mesh("dp"), [Replicate()], [Partial(op)])
        parameter.grad = parameter.grad if local else None
        return parameter

    params = [partial("sum"), partial("avg")]
    assert_close(bridge.clip_grad_norm_(params, 31.25**0.5 / 2), 31.25**0.5)
    assert_close([whole(p.grad) for p in params], [1.5, 2, 0.75, 1], rtol=1e-5)
    bridge.clip_grad_value_(params, 1.75)
    assert_close([whole(p.grad) for p in params], [1.5, 1.75, 0.75, 1], rtol=1e-5)
    assert params[0].grad.placements == (Partial("sum"),)
    assert_close(bridge.clip_grad_norm_(partial("sum", None), 99), 101**0.5)
    with pytest.raises(ValueError, match="Redistribute"):
        bridge.clip_grad_norm_(partial("max"), 1)


def pipeline_stages():
    options = {"pipeline_group": dist.group.WORLD}
    params = holding(*mine([[3]], [[0], [4]]))
    assert_close(bridge.clip_grad_norm_(params, 99, **options), 5)
    assert_close(bridge.clip_grad_norm_(mine(params, []), 99, -1, **options), 3)
    clipper = bridge.Clipper(params, funclip.clip_by_leaf_norm(3.5, track_leaves=True), **options)
    assert_close([clipper(), params[-1].grad], [5, mine(3, 3.5)])
    assert clipper.leaf_norms() == {"0/0": 3, "1/0": 0, "1/1": 4}
    assert_close(clipper.metrics()["clipped_grad_norm"], math.hypot(3, 3.5))


def fsdp1_is_refused_or_right():
    for use_orig_params in (False, True):
        with warnings.catch_warnings(action="ignore"):
            model = FullyShardedDataParallel(
                mlp(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
            )
        twin = mlp()
        for m in (model, twin):
            m(batch(0)).square().sum().backward()
        with pytest.raises(ValueError, match=r"FSDP1.*param_to_pgs"):
            bridge.clip_grad_norm_(model.parameters(), 1.0)
        groups = {p: [model.process_group] for p in model.parameters()}
        norm = bridge.clip_grad_norm_(model.parameters(), 1.0, param_to_pgs=groups)
        assert_close(norm, true_norm(grads_of(twin.parameters())))


def collectives_run(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def collectives_do_not_grow_with_the_tensors():
    def count(n, tx):
        plain = holding(*[[1]] * n)
        shards = [with_dtensor([1], mesh("dp"), [Shard(0)]) for _ in range(n)]
        sums = [with_dtensor([1], mesh("dp"), [Replicate()], [Partial()]) for _ in range(n)]
        clipper = bridge.Clipper(plain + shards + sums, tx, param_to_pgs=over_world(*plain))
        clipper()  # the first call also compares the ranks' settings
        return collectives_run(clipper)

    for name in ("global", "leaf"):
        assert count(1, make(name)) == count(20, make(name)) == 4


def bad_arguments_are_refused_before_any_collective():
    params = [with_dtensor([1], mesh("dp"), [Shard(0)]), *holding([1])]

    def refusals():
        for options in [
            {"max_norm": -1},
            {"norm_type": "fro"},
            {"pipeline_group": 0},
            {"param_to_pgs": {params[1]: dist.group.WORLD}},
            {"param_to_pgs": {params[1]: [dist.group.WORLD] * 2}},
        ]:
            with pytest.raises((TypeError, ValueError), match=next(iter(options))):
                bridge.clip_grad_norm_(params, **{"max_norm": 1, **options})
        with pytest.raises(ValueError, match="fast path"):
            bridge.Clipper(params, optax.scale(2))
        with pytest.raises(ValueError, match="fast path"):
            bridge.Clipper(params[1], optax.scale(2), param_to_pgs=over_world(params[1]))()

    assert collectives_run(refusals) == 0


def the_wrapper_agrees_with_torchrec():
    from torchrec.optim import clipping as torchrec
    from torchrec.optim.keyed import KeyedOptimizerWrapper

    for order in (1, 2, "inf"):
        results = []
        for module in (bridge, torchrec):
            shard, copy = holding(mine([3, -7], [2, 5, 1]), [6, 1])
            keyed = KeyedOptimizerWrapper({"c": copy, "s": shard}, lambda p: torch.optim.SGD(p, 1))
            optimizer = module.GradientClippingOptimizer(
                keyed, module.GradientClipping.NORM, 2.0, order, True, over_world(shard)
            )
            optimizer.step()
            measured = optimizer.compute_total_grad_norm()
            results.append(
                [optimizer.last_total_grad_norm, shard, copy, measured, optimizer.clip_grad_norm_()]
            )
        assert_close(*results, atol=1e-6)


def the_wrapper_clips_shards_by_value():
    shard, dtensor = (
        *holding(mine([3], [-4])),
        with_dtensor(mine([0], [12]), mesh("dp"), [Shard(0)]),
    )
    inner = torch.optim.SGD([shard, dtensor], 1, foreach=False)
    optimizer = bridge.GradientClippingOptimizer(
        inner, VALUE, 3.5, 2, True, over_world(shard), True
    )
    optimizer.step()
    assert_close(
        [optimizer.last_total_grad_norm, shard.grad, whole(dtensor.grad)],
        [13, mine(3, -3.5), 0, 3.5],
    )


def sharded_wrapper(params, clipping, **options):
    groups = {"enable_global_grad_clip": True, "param_to_pgs": over_world(*params)}
    inner = torch.optim.SGD(params, 1)
    return bridge.GradientClippingOptimizer(inner, clipping, 1.0, **groups, **options)


def one_rank_may_watch():
    for options in ({"log_every": 1}, {"track_grad_norm": True}):
        params = holding(mine([3], [-4]))
        optimizer = sharded_wrapper(params, VALUE, **mine(options, {}))
        with redirect_stderr(io.StringIO()):
            optimizer.step()
        assert_close([params[0].grad, optimizer.last_total_grad_norm], [mine(1, -1), 5])
    params = [with_dtensor(mine([3], [4]), mesh("dp"), [Shard(0)]), *holding([0], [12])]
    tx = funclip.clip_by_global_norm(1.0, track_leaves=mine(True, False))
    assert_close(bridge.Clipper(params, tx)(), 13)


def settings_that_decide_must_match():
    for options in ({"norm_type": 1}, {"skip_nonfinite": False}):
        params = holding([3])
        with pytest.raises(ValueError, match="All ranks must clip alike"):
            sharded_wrapper(params, NORM, **mine(options, {})).step()
        assert params[0].grad == 3


def one_rank_may_raise():
    params = holding(mine([math.nan], [1]))
    with mine(pytest.raises(RuntimeError, match=r"On this rank: Not finite: '0'"), nullcontext()):
        bridge.clip_grad_norm_(params, 1, 2, mine(True, False), param_to_pgs=over_world(*params))


def a_change_on_one_rank_makes_all_clip_again():
    params = holding(mine([3, 4], None))
    optimizer = sharded_wrapper(params, NORM)
    assert optimizer.clip_grad_norm_() == 5
    if params[0].grad is not None:
        params[0].grad *= 2
    optimizer.step()
    assert_close([optimizer.last_total_grad_norm, params], [2, mine([0.4, 0.2], [1, 1])], 1e-5)


def every_rank_skips_together():
    params = holding([1, 1], [3, 4])
    inner = torch.optim.AdamW(params)
    options = {"enable_global_grad_clip": True, "param_to_pgs": over_world(*params)}
    optimizer = bridge.GradientClippingOptimizer(inner, NORM, 1.0, skip_above=100.0, **options)
    optimizer.step()
    before = [x.clone() for p in params for x in (p, *inner.state[p].values())]
    for bad in (math.nan, 1000):
        params[0].grad[0] = mine(bad, 1)
        optimizer.step()
    assert_close([x for p in params for x in (p, *inner.state[p].values())], before, rtol=0)
    assert optimizer.metrics()["skipped_total"] == 2


def fsdp2_under_a_scaler_backs_off_on_every_rank():
    model, scaler = parallel("fsdp2"), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = bridge.GradientClippingOptimizer(torch.optim.AdamW(model.parameters()), NORM, 1.0)
    twin = mlp()
    twin(batch(0)).sum().backward()
    for overflow in (True, False):
        optimizer.zero_grad()
        scaler.scale(model(batch(0)).sum()).backward()
        if overflow and dist.get_rank() == 1:
            model[0].bias.grad.to_local()[0] = math.inf
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_close(optimizer.last_total_grad_norm, true_norm(grads_of(twin.parameters())))


def accelerate_on_two_processes():
    gc.collect()  # an earlier case's Trainer has its loader in Accelerate's state until then
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    ours, theirs = train_with_accelerate(True), train_with_accelerate(False)
    assert ours[2] == 2
    assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


def experts_and_several_groups():
    params = holding([1])
    assert_close(bridge.clip_grad_norm_(params, 9, param_to_pgs=over_world(*params)), 2)
    rows, columns = mesh("dp", "tp").get_all_groups()
    rank = dist.get_rank()
    both, by_row, by_column, copy = params = holding(
        [rank + 1], [rank // 2 + 5], [rank % 2 + 7], [9]
    )
    groups = [(both, [rows, columns]), (by_row, [rows]), (by_column, [columns]), (copy, [])]
    groups = dict(groups[:: -1 if rank % 2 else 1])  # the order of the mapping doesn't matter
    for order in ORDERS:
        norm = bridge.clip_grad_norm_(params, 99, order, param_to_pgs=groups)
        assert_close(norm, true_norm(torch.arange(1.0, 10), order))
    bridge.Clipper(params, funclip.clip_by_leaf_norm(1.0), param_to_pgs=groups)()
    assert_close(both.grad, (rank + 1) / 30**0.5)


def two_meshes():
    def on(sub, values):
        parameter = torch.nn.Parameter(distribute_tensor(torch.ones(len(values)), sub, [Shard(0)]))
        parameter.grad = distribute_tensor(
            torch.tensor(values), sub, [Shard(0)], src_data_rank=None
        )
        return parameter

    grid = mesh("dp", "tp")
    norm = bridge.clip_grad_norm_([on(grid["dp"], [1.0, 2, 2]), on(grid["tp"], [2.0] * 4)], 9)
    assert type(norm) is torch.Tensor
    assert_close(norm, 5)

    params = [on(DeviceMesh("cpu", [0, 1]), [1.0, 2, 2]), on(DeviceMesh("cpu", [2, 3]), [2.0] * 4)]
    with pytest.raises(ValueError, match="pipeline_group"):
        bridge.clip_grad_norm_(params, 9)
    assert_close(bridge.clip_grad_norm_(params, 9, pipeline_group=grid.get_group("dp")), 5)
