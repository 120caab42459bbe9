"""What only a GPU can show. The `device` fixture runs many other tests on one too."""

import io
import subprocess
import sys
from copy import deepcopy
from functools import partial

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from awkward import MODELS
from catalog import make
from looping import compare
from oracles import assert_close, true_norm
from peers import need
from routes import Route, route_of, take
from tensors import grads_of, holding
from torch.distributed.fsdp import fully_shard

import funclip
from funclip import bridge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=[Route.DEVICE, Route.HOST], ids=lambda route: route.name)
def gpu(request, monkeypatch):
    device = torch.device("cuda", 0)
    if request.param is Route.DEVICE and route_of(device) is not Route.DEVICE:
        pytest.skip("needs a JAX for CUDA")
    take(request.param, monkeypatch, device)
    return device


@pytest.fixture
def nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def small_model(device):
    layers = torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 8)
    return torch.nn.Sequential(*layers).to(device)


def test_work_is_ordered_on_a_side_stream():
    params = holding(torch.zeros(2**23, device="cuda"), torch.zeros(9, device="cuda"))
    bridge.clip_grad_norm_(params, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        for grad in grads_of(params):
            grad.fill_(1)
        norm = bridge.clip_grad_norm_(params, 1.0)
    torch.cuda.synchronize()
    assert_close([norm, true_norm(grads_of(params))], [(2**23 + 9) ** 0.5, 1])


@pytest.mark.parametrize("who", ["drop-in", "Clipper", "fused", "fused, scaled"])
def test_the_host_does_not_wait(gpu, who):
    model = small_model(gpu)
    inner = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer = bridge.stabilize(inner, model=model) if "fused" in who else inner
    clipper = bridge.Clipper(model, funclip.clip_by_global_norm(1.0))
    scaler = torch.amp.GradScaler(enabled="scaled" in who)
    x = torch.randn(8, 64, device=gpu)
    for is_busy in [False] * 8 + [True]:
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        torch.cuda._sleep(10**10 * is_busy)
        if who == "drop-in":
            bridge.clip_grad_norm_(model.parameters(), 1.0)
        elif who == "Clipper":
            clipper()
        scaler.step(optimizer)
        scaler.update()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_no_norm_is_stale_in_a_deep_queue(gpu):
    params = holding(*(torch.zeros(n, device=gpu) for n in [2**20] * 4 + [33] * 40))
    root = sum(p.numel() for p in params) ** 0.5
    clipper = bridge.Clipper(params, funclip.clip_by_global_norm(1.0))
    ratios = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 201):
            torch.cuda._sleep(10**7)
            for p in params:
                p.grad = torch.full_like(p, step)
            norm = clipper() if step % 2 else bridge.clip_grad_norm_(params, 1.0)
            ratios += [norm / step / root, params[0].grad[0] * root]
            torch.full((64,), torch.nan, device=gpu)  # into any memory that was freed too early
    torch.cuda.synchronize()
    assert_close(ratios, [1] * len(ratios), 1e-4)
    assert_close(clipper.metrics()["grad_norm"], 199 * root)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("way", ["float32", "float16", "compiled", "ddp", "fsdp2"])
def test_it_gives_the_weights_of_torch_s_clip(gpu, nccl, way, fused):
    model = small_model(gpu)
    twin = deepcopy(model)
    prepare = {
        "compiled": partial(torch.compile, mode="reduce-overhead"),
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp2": fully_shard,
    }
    run = prepare[way](model) if way in prepare else model
    ours, theirs = (torch.optim.AdamW(m.parameters(), eps=0.1, fused=fused) for m in (model, twin))
    ours = bridge.stabilize(ours, model=model)
    scalers = [torch.amp.GradScaler(init_scale=2.0**18, enabled=way == "float16") for _ in "ab"]
    for _ in range(30):
        x = torch.randn(32, 64, device=gpu)
        for forward, optimizer, scaler in zip((run, twin), (ours, theirs), scalers, strict=True):
            optimizer.zero_grad()
            with torch.autocast("cuda", enabled=way == "float16"):
                loss = (forward(x).float() - 1).square().sum()
            scaler.scale(loss).backward()
            if optimizer is theirs:
                scaler.unscale_(theirs)
                torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    weights = [p.full_tensor() if way == "fsdp2" else p for p in model.parameters()]
    assert_close(weights, list(twin.parameters()), 1e-3, 1e-5)
    assert scalers[0].get_scale() == scalers[1].get_scale()


@pytest.mark.parametrize("name", ["global", "zclip"])
def test_a_checkpoint_goes_on_without_the_gpu(gpu, name):
    def train(devices):
        torch.manual_seed(0)
        model = torch.nn.Linear(16, 16)
        saved = io.BytesIO()
        for device in devices:
            inner = torch.optim.AdamW(model.to(device).parameters(), eps=0.1, fused=True)
            optimizer = bridge.GradientClippingOptimizer(inner, make(name))
            if saved.tell():
                saved.seek(0)
                optimizer.load_state_dict(torch.load(saved, map_location="cpu"))
            for size in range(1, 7):
                optimizer.zero_grad()
                model(torch.randn(8, 16).to(device) * size).square().sum().backward()
                optimizer.step()
            saved = io.BytesIO()
            torch.save(optimizer.state_dict(), saved)
        return [*model.parameters(), *optimizer.metrics().values()]

    assert_close(train([gpu, "cpu"]), train(["cpu", "cpu"]), 1e-4, 1e-6)


def test_gradients_spread_over_every_device():
    devices = [*reversed(range(torch.cuda.device_count())), "cpu"]
    params = holding(*(torch.ones(n, device=d) for d in devices for n in (2**23, 9)))
    expected = true_norm(grads_of(params))
    norm = bridge.clip_grad_norm_(params, 1.0)
    assert norm.device == params[0].device
    assert_close([norm, true_norm(grads_of(params))], [expected, 1])


def test_jax_leaves_the_memory_to_torch():
    script = """
import torch
from funclip import bridge
x = torch.ones(9, device="cuda")
before, total = torch.cuda.mem_get_info()
bridge.get_total_norm(x).item()
assert before - torch.cuda.mem_get_info()[0] < total / 4
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_cuda_graph_replays_the_drop_in(gpu, dtype):
    params = holding(*(torch.ones(n, device=gpu, dtype=dtype) for n in (7, 9)))
    bridge.clip_grad_norm_(params, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        norm = bridge.clip_grad_norm_(params, 1.0)
    for value in (0.125, 2, 64):
        for grad in grads_of(params):
            grad.fill_(value)
        graph.replay()
        assert_close([norm, true_norm(grads_of(params))], [4 * value, min(1, 4 * value)])


def test_the_wrapper_in_a_cuda_graph_points_to_the_drop_in():
    params = holding(torch.ones(9, device="cuda"))
    optimizer = bridge.stabilize(torch.optim.AdamW(params, fused=True, capturable=True))
    optimizer.step()
    graph = torch.cuda.graph(torch.cuda.CUDAGraph())
    with pytest.raises(RuntimeError, match="clip_grad_norm_"), graph:  # noqa: PT012
        params[0].grad.mul_(2)
        optimizer.step()


def test_the_current_device_stays():
    params = holding(torch.ones(9, device=f"cuda:{torch.cuda.device_count() - 1}"))
    with torch.cuda.device(0):
        bridge.Clipper(params, funclip.zclip())()
        assert torch.cuda.current_device() == 0


@pytest.mark.filterwarnings("ignore:clipped_backward has no quick way")
@pytest.mark.parametrize("name", ["MLP", "norms", "routed", "time-major", "convnet", "LSTM"])
def test_examples_are_clipped_as_on_the_cpu(name):
    model, losses, make_batch = MODELS[name]()
    x, found = make_batch(4, 3), []
    for device in ("cpu", "cuda", "cuda"):
        model.to(device).zero_grad()
        norms = bridge.clipped_backward(losses(x.to(device)), model, 1.0).grad_norms
        found.append(torch.cat([norms, *(p.grad.flatten() for p in model.parameters())]).cpu())
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("left_over", [1, 1e-2, 1e-3])
def test_no_example_adds_more_than_the_limit_under_tf32(request, left_over):
    """The second half of the tokens cancels the first, but for what is `left_over`."""
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    rng = np.random.default_rng(0)
    x, y = 100 * rng.standard_normal((2, 2, 16, 256), np.float32)
    x[:, 8:] = x[:, :8]
    y[:, 8:] = y[:, 8:] * left_over - y[:, :8]
    y[1] = 0
    clipped = funclip.clipped_grad(lambda w, xy: (xy[0] @ w * xy[1]).sum(), 1.0, reduction="sum")
    in_jax, _ = jax.jit(clipped)(np.zeros((256, 256), np.float32), (x, y))
    layer = torch.nn.Linear(256, 256, bias=False, device="cuda")
    losses = (layer(torch.tensor(x).cuda()) * torch.tensor(y).cuda()).sum((1, 2))
    bridge.clipped_backward(losses, layer, 1.0, reduction="sum")
    assert max(true_norm([in_jax]), true_norm([layer.weight.grad])) < 1 + 1e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_trainer_gets_the_weights_of_its_own_clipping(gpu, tmp_path, precision):
    transformers = need("transformers")

    def train(callbacks):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        settings = {precision: True, "max_grad_norm": 0 if callbacks else 1, "adam_epsilon": 0.01}
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=12, learning_rate=0.01, report_to="none", **settings
        )
        rows = [{"input_ids": x, "labels": x} for x in torch.randint(64, (96, 16))]
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train()
        return list(model.parameters())

    callback = need("funclip.bridge.huggingface").ClipCallback.stabilize(record=False)
    assert_close(train([callback]), train([]), 1e-2, 1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_lightning_survives_a_nan(gpu, tmp_path, precision):
    lightning = need("lightning.pytorch")

    class Model(lightning.LightningModule):
        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    model = Model()
    model.net = small_model("cpu")
    data = torch.randn(160, 64)
    data[50] = torch.nan
    callback = need("funclip.bridge.lightning").ClipCallback.stabilize()
    trainer = lightning.Trainer(
        max_epochs=1,
        devices=1,
        callbacks=[callback],
        precision=precision,
        default_root_dir=tmp_path,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, 8))
    assert all(x.isfinite().all() for x in model.state_dict().values())
    assert [(x.kind, x.step) for x in callback.incidents()] == [("nonfinite", 7)]


def test_clipped_backward_on_a_model_that_spans_two_devices():
    model = torch.nn.ModuleList([torch.nn.Linear(32, 32), torch.nn.Linear(32, 32).cuda()])

    def losses(x):
        return model[1](model[0](x).tanh().cuda()).square().sum(1).cpu()

    compare(model, losses, torch.randn(4, 32), 1e-4)


def test_healing_s_copies_make_no_step_wait():
    model = torch.nn.Linear(2048, 2048, device="cuda")
    inner = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    optimizer = bridge.stabilize(inner, model=model, heal=True)
    for step in range(1, 58):
        optimizer.zero_grad()
        (loss := model(torch.randn(64, 2048, device="cuda")).square().mean()).backward()
        torch.cuda._sleep(10**9 * (step == 56))
        optimizer.step(value=loss)
        if step == 56:
            assert not torch.cuda.current_stream().query()
            expected = model.weight.detach().clone()
    torch.cuda.synchronize()
    copy = optimizer._watch.healer.healing._copies[-1]
    assert copy.step == 56
    assert copy.weights[id(model.weight), ""].equal(expected.cpu())
