"""Given the model, a skipped step leaves no trace in its statistics. The user's writes stay."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from oracles import assert_close
from peers import need
from tensors import READS, batch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from funclip import bridge


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Past its limit on recompiles, dynamo would run a model as it is."""
    torch.compiler.reset()


class Averaging(nn.Module):
    """Its buffer changes with no sign."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(10**5))

    def forward(self, x):
        self.average.data.lerp_(x.detach().square().mean(), 0.1)
        return x


def stabilized(model, part=None, **options):
    return bridge.stabilize(torch.optim.AdamW((part or model).parameters(), **options), model=model)


def normalizing(**options):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), Averaging())
    return model, stabilized(model, **options)


def train(model, optimizer, steps):
    for step in range(steps):
        model.zero_grad()
        model(batch(step)).square().mean().backward()
        optimizer.step()


def copies(model):
    return [x.clone() for x in model.buffers()]


def assert_a_nan_batch_leaves_no_trace(model, optimizer):
    before = copies(model)
    model(batch(0) * torch.nan).sum().backward()
    optimizer.step()
    assert_close(copies(model), before, 0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_nan_batch_leaves_no_trace(cpu_route, steps, fused):
    model, optimizer = normalizing(fused=fused)
    train(model, optimizer, steps)
    assert bool(model[1].running_mean.any()) == bool(steps)
    for _ in range(2):
        assert_a_nan_batch_leaves_no_trace(model, optimizer)
        train(model, optimizer, 1)


def test_what_the_model_loads_is_not_undone():
    (model, optimizer), other = normalizing(), normalizing()
    train(*other, 3)
    model.load_state_dict(other[0].state_dict())
    assert_a_nan_batch_leaves_no_trace(model, optimizer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_own_buffers(duplicate):
    model, optimizer = duplicate(normalizing())
    train(model, optimizer, 2)
    assert_a_nan_batch_leaves_no_trace(model, optimizer)


def test_the_user_s_changes_outlast_a_skip(cpu_route):
    model, _ = normalizing()
    for name in ("pruning", "attention", "queue"):
        model.register_buffer(name, torch.ones(4))
    train(model, optimizer := stabilized(model), 2)
    model.pruning[:3], model.attention[0], model.queue = 0, -torch.inf, torch.arange(7.0)
    model(batch(0) * torch.nan).sum().backward()
    optimizer.step()
    assert optimizer.metrics()["skipped"]
    assert model.pruning.tolist() == [0, 0, 0, 1]
    assert model.attention.tolist() == [-torch.inf, 1, 1, 1]
    assert model.queue.tolist() == list(range(7))


def test_an_optimizer_that_seldom_steps_has_recent_statistics():
    model, _ = normalizing()
    seldom, often = stabilized(model, model[1]), stabilized(model, model[0])
    train(model, often, 20)
    assert_a_nan_batch_leaves_no_trace(model, seldom)
    assert_a_nan_batch_leaves_no_trace(model, often)


@pytest.mark.parametrize("way", ["healthy", "skipped", "overflow"])
def test_a_gan_s_generator_can_go_on_after_the_critic_s_step(cpu_route, way):
    gan = nn.ModuleList([nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)])
    generator, critic = gan
    optimizer = stabilized(gan, critic, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=way == "overflow")
    for step in range(2):
        fake = generator(batch(step))
        factor = {"healthy": 1, "skipped": torch.nan, "overflow": 1e35}[way]
        scaler.scale(critic(fake.detach()).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.metrics()["skipped"] == (way != "healthy")
        critic(fake).sum().backward()
    assert generator[0].weight.grad.isfinite().all()


def test_a_pass_that_spoils_the_statistics_is_undone_even_if_its_step_is_taken(cpu_route):
    model, optimizer = normalizing()
    train(model, optimizer, 2)
    before = copies(model[1])
    model(batch(0) * 1e21).square().mean().backward()
    assert model[1].running_var.isinf().all()
    optimizer.step()
    assert not optimizer.metrics()["skipped"]
    assert_close(copies(model[1]), before, 0)


def test_a_wide_layer_that_was_frozen_and_an_expanded_buffer(cpu_route):
    model = nn.Sequential(nn.Linear(6, 2**14 + 1), nn.BatchNorm1d(2**14 + 1).eval())
    model.register_buffer("expanded", torch.ones(1).expand(3, 3))
    train(model, optimizer := stabilized(model), 1)
    train(model.train(), optimizer, 1)
    assert_a_nan_batch_leaves_no_trace(model, optimizer)


def test_a_cache_stays_and_a_buffer_may_go_or_change_its_dtype():
    model, _ = normalizing()
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    model.register_buffer("mask", torch.zeros(2))
    train(model, optimizer := stabilized(model), 1)
    model.cache += torch.inf
    del model.mask
    model[2].average = model[2].average.double()
    model[2].forward = lambda x: x
    assert_a_nan_batch_leaves_no_trace(model, optimizer)
    assert model.cache.isinf()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model():
    model = torch.jit.script(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)))
    assert_a_nan_batch_leaves_no_trace(model, stabilized(model))


@pytest.mark.parametrize("has_model", [False, True])
def test_without_the_model_the_warning_points_to_it(caplog, has_model):
    model = nn.BatchNorm1d(6)
    optimizer = bridge.stabilize(
        torch.optim.SGD(model.parameters()), model=[None, model][has_model]
    )
    model(batch(0) * torch.nan).sum().backward()
    optimizer.step()
    assert ["pass model=" in x for x in caplog.messages] == [not has_model]


def network(norm=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), norm or nn.BatchNorm1d(4), nn.Linear(4, 1))


def judging(model, part=None, fused=False):
    inner = torch.optim.AdamW((part or model).parameters(), fused=fused)
    return bridge.stabilize(inner, torch.inf, model=model, skip_loss_above=100.0)


def with_outlier(step, size=1e6):
    x = batch(step).clone()
    x[0, 0] = size
    return x


def loss_of(call, x):
    """BatchNorm would hide an outlier from a loss that didn't look at the input."""
    return (call(x) - x[..., :1]).square().mean()


def take_step(call, optimizer, *batches):
    optimizer.zero_grad()
    losses = []
    for x in batches:
        losses.append(loss_of(call, x))
        losses[-1].backward()
    optimizer.step(value=sum(losses).detach())


def assert_is_as_if_bad_steps_had_not_come(make, steps, call=lambda model: model, fused=False):
    """The oracle is torch's own loop over the other steps."""
    model, twin = make(), make()
    optimizer, run = judging(model, fused=fused), call(model)
    plain = torch.optim.AdamW(twin.parameters(), fused=fused)
    for batches in steps:
        take_step(run, optimizer, *batches)
        if all(x.abs().max() < 100 for x in batches):
            plain.zero_grad()
            for x in batches:
                loss_of(twin, x).backward()
            plain.step()
        assert_close(copies(model), copies(twin), 1e-4)
    assert 0 < optimizer.metrics()["skipped_total"] < len(steps)


def accumulated(size=1e6):
    good, bad = batch(1), with_outlier(2, size)
    return [[bad, good], [good, batch(3)], [good, bad], [bad, good, good], [batch(4)]]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("size", [1e6, 1e21, torch.nan])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_step_that_is_skipped_leaves_no_trace(cpu_route, momentum, size, fused):
    def make():
        return network(nn.BatchNorm1d(4, momentum=momentum))

    assert_is_as_if_bad_steps_had_not_come(make, accumulated(size), fused=fused)


def test_instance_norm():
    def make():
        return network(nn.InstanceNorm1d(len(batch(0)), track_running_stats=True))

    steps = [[x[None] for x in batches] for batches in accumulated()]
    assert_is_as_if_bad_steps_had_not_come(make, steps)


def compiled_in_place(model):
    model.compile(backend="aot_eager")
    return model


CALLS = {
    "plain": lambda model: model,
    "forward": lambda model: model.forward,
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "compiled in place": compiled_in_place,
    "compiled function": lambda model: torch.compile(lambda x: model(x), backend="aot_eager"),
}


@pytest.mark.parametrize("way", CALLS)
def test_however_the_model_is_called(way):
    assert_is_as_if_bad_steps_had_not_come(network, accumulated(), CALLS[way])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    optimizer, before = judging(model := network()), copies(model)
    x = with_outlier(0).requires_grad_()
    take_step(lambda x: checkpoint(model, x, use_reentrant=is_reentrant), optimizer, x)
    assert_close(copies(model), before, 0)


def test_a_teacher_s_pass_is_part_of_the_step():
    take_step(model := network(), optimizer := judging(model), batch(0))
    before = copies(model)
    with torch.no_grad():
        model(with_outlier(1))
    take_step(model, optimizer, with_outlier(1))
    assert_close(copies(model), before, 0)


@pytest.mark.parametrize("way", ["plain", "forward"])
@pytest.mark.parametrize("is_given_the_wrapper", [False, True])
def test_ddp_s_broadcast_is_no_write_of_the_user_s(is_given_the_wrapper, way):
    class Outer(nn.Sequential):
        def forward(self, x):
            return CALLS[way](self[0])(x)

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        ddp = nn.parallel.DistributedDataParallel(Outer(model := network()))
        take_step(ddp, optimizer := judging(ddp if is_given_the_wrapper else model), batch(0))
        before = copies(model)
        take_step(ddp, optimizer, with_outlier(1), batch(2), batch(3))
    finally:
        torch.distributed.destroy_process_group()
    assert_close(copies(model), before, 0)


def load(model):
    other = network()
    other(batch(7) * 3)
    model.load_state_dict(other.state_dict())


WRITES = {
    "load": load,
    "reset": lambda model: model[1].reset_running_stats(),
    "fill": lambda model: model[1].running_mean.fill_(5),
    "inf": lambda model: model[1].running_var.fill_(torch.inf),
    "replace": lambda model: setattr(model[1], "running_var", torch.full((4,), 7.0)),
    "all": lambda model: [x.fill_(3) for x in model.buffers()],
    "data": lambda model: model[1].running_mean.data.fill_(5),
    "update_bn": lambda model: torch.optim.swa_utils.update_bn([batch(7), batch(8)], model),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("way", ["plain", "forward", "compiled", "frozen"])
def test_a_skip_goes_back_to_what_the_user_wrote(way, write):
    optimizer, call = judging(model := network()), CALLS.get(way, CALLS["plain"])(model)
    take_step(call, optimizer, batch(0))
    model.train(way != "frozen")
    WRITES[write](model)
    written = copy.deepcopy(dict(model[1].named_buffers()))
    take_step(call, optimizer, with_outlier(2))
    assert optimizer.metrics()["skipped"]
    assert all(map(torch.equal, model.buffers(), written.values()))


@pytest.mark.parametrize("write", ["load", "reset", "update_bn", "all", "fill", "inf", "replace"])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_write_between_the_passes_of_a_step_stays(is_last, write):
    optimizer, expected = judging(model := network()), network()
    WRITES[write](expected)
    loss_of(model, with_outlier(1)).backward()
    WRITES[write](model)
    if not is_last:
        loss_of(model, with_outlier(2)).backward()
    optimizer.step(value=1e3)
    assert all(map(torch.equal, model.buffers(), expected.buffers()))


@pytest.mark.parametrize("write", ["load", "reset", "update_bn", "fill", "replace"])
def test_writes_stay_though_the_passes_are_in_a_compiled_function(write):
    optimizer, call = judging(model := network()), CALLS["compiled function"](model)
    take_step(call, optimizer, batch(0))
    WRITES[write](model)
    expected = copy.deepcopy(model)
    if write in ("fill", "replace"):  # the pass can't be told from the write, so both stay
        expected(with_outlier(2))
    take_step(call, optimizer, with_outlier(2))
    name = "running_var" if write == "replace" else "running_mean"
    assert_close(getattr(model[1], name), getattr(expected[1], name), 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("is_skipped", [False, True])
@pytest.mark.parametrize("is_after_the_pass", [False, True])
def test_a_buffer_that_is_reset_to_inf_stays_so(cpu_route, is_after_the_pass, is_skipped, fused):
    (model := network()).register_buffer("best", torch.ones(()))
    take_step(model, optimizer := judging(model, fused=fused), batch(0))
    model.best.fill_(1 if is_after_the_pass else torch.inf)
    (loss := loss_of(model, with_outlier(1) if is_skipped else batch(1))).backward()
    if is_after_the_pass:
        model.best.fill_(torch.inf)
    optimizer.step(value=loss)
    assert (optimizer.metrics()["skipped"], model.best) == (is_skipped, torch.inf)


@pytest.mark.parametrize("size", [torch.nan, 1e30])
def test_another_kind_of_buffer_goes_back_to_what_the_user_wrote(cpu_route, size):
    model, optimizer = normalizing(fused=True)
    model.insert(0, first := Averaging())
    train(model, optimizer, 1)
    first.average.fill_(5)
    (model(with_outlier(1, size)).sum() * torch.nan).backward()
    optimizer.step()
    assert first.average.unique().tolist() == [5]


def test_a_nan_from_a_method_that_is_called_directly_is_kept_out():
    (model := network()).register_buffer("average", torch.ones(()))
    optimizer, x = judging(model), with_outlier(0, torch.nan)
    model.average.lerp_(x.mean(), 0.1)
    take_step(model, optimizer, x)
    assert model.average == 1


@pytest.mark.parametrize("way", ["plain", "compiled function"])
@pytest.mark.parametrize("skips", [(True, True), (True, False), (False, True)])
def test_two_optimizers_on_one_pass(skips, way):
    call = CALLS[way](model := network())
    optimizers = judging(model, model[0]), judging(model, model[1:])
    for values in ([0, 0], [1e3 * x for x in skips]):
        before = copies(model)
        loss_of(call, batch(0)).backward()
        for optimizer, value in zip(optimizers, values, strict=True):
            optimizer.step(value=float(value))
    assert_close(copies(model), before, 0)
    assert model[1].num_batches_tracked == 1


def test_a_new_optimizer_s_skip_spares_the_steps_of_an_earlier_one():
    take_step(model := network(), earlier := judging(model), batch(0))
    take_step(model.eval(), judging(model), with_outlier(1))
    assert (earlier.metrics()["skipped"], model[1].num_batches_tracked) == (0, 1)


def test_all_passes_of_a_closure_are_undone():
    model, batches = network(), iter([batch(0), batch(1), with_outlier(2, torch.nan)])
    before = copies(model)
    optimizer = bridge.stabilize(torch.optim.LBFGS(model.parameters(), 0.1), model=model)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, next(batches))).backward()
        return loss

    optimizer.step(closure)
    assert next(batches, None) is None
    assert_close(copies(model), before, 0)


@pytest.mark.parametrize("way", ["step", "fused", "unscale", "clip early"])
@pytest.mark.parametrize("fault", [None, "input", "label"])
def test_a_scaler_s_overflow_is_as_in_torch_s_loop_unless_the_batch_is_bad(cpu_route, fault, way):
    def run(is_ours):
        model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-60)
        optimizer = torch.optim.AdamW(model.parameters(), fused=way == "fused")
        optimizer = bridge.stabilize(optimizer, torch.inf, model=model) if is_ours else optimizer
        for step in range(4):
            is_bad = fault is not None and step == 2
            if is_bad and not is_ours:
                continue
            x = with_outlier(step, torch.nan) if is_bad and fault == "input" else batch(step)
            loss = 1e3 * loss_of(model, x) * (torch.nan if is_bad else 1)
            given = {"value": loss} if is_ours and fault != "input" else {}
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if way in ("unscale", "clip early"):
                scaler.unscale_(optimizer)
            if way == "clip early" and is_ours:
                optimizer.clip_grad_norm_(**given)
            scaler.step(optimizer, **given)
            scaler.update()
        assert scaler.get_scale() < 2.0**127
        return model

    assert_close(copies(run(True)), copies(run(False)), 1e-5)


def test_no_value_is_read_where_no_step_waits(on_device):
    class Unread(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ not in READS
            return function(*args, **kwargs or {})

    model = network().append(Averaging())
    inner = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer = bridge.stabilize(inner, model=model, skip_loss_above=100.0, incidents=False)
    for step, x in enumerate([batch(0), batch(1), with_outlier(2)]):
        with Unread() if step else nullcontext():
            take_step(model, optimizer, x)
    assert model[1].num_batches_tracked == 2


def test_a_lazy_layer_s_first_step():
    model = network(nn.LazyBatchNorm1d(affine=False))
    take_step(model, judging(model), with_outlier(0, torch.nan))
    assert_close(copies(model), copies(network()), 0)


def test_a_layer_that_is_put_in_later():
    take_step(model := network(), optimizer := judging(model), batch(0))
    model.insert(1, nn.BatchNorm1d(4, affine=False))
    take_step(model, optimizer, batch(1))
    before = copies(model)
    take_step(model, optimizer, with_outlier(2))
    assert_close(copies(model), before, 0)


@pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU
@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_in_a_callback(tmp_path, trainer):
    batches = [batch(0), batch(1), with_outlier(2), batch(3), batch(4), batch(5)]
    net, twin = network(), network()
    callback = need(f"funclip.bridge.{trainer}").ClipCallback.stabilize(skip_loss_above=100.0)
    if trainer == "lightning":
        lightning = need("lightning.pytorch")

        class Module(lightning.LightningModule):
            def training_step(self, x):
                return loss_of(self.net, x)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0)

        (module := Module()).net = net
        options = {"accelerator": "cpu", "max_epochs": 1, "accumulate_grad_batches": 2}
        run = lightning.Trainer(default_root_dir=tmp_path, callbacks=[callback], **options)
        run.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    else:
        transformers, unseen = need("transformers"), iter(batches)

        class Model(nn.Sequential):
            def forward(self, labels):
                return {"loss": loss_of(self[0], next(unseen))}

        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        options |= {"max_steps": 3, "learning_rate": 0, "max_grad_norm": 0, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, report_to="none", **options)
        data = [{"labels": 0}] * 6
        transformers.Trainer(
            Model(net), arguments, train_dataset=data, callbacks=[callback]
        ).train()
    for x in batches[:2] + batches[4:]:
        twin(x)
    assert_close(copies(net), copies(twin), 0)
