"""What only a GPU can show. The `device` fixture runs many other tests on one too."""

import subprocess
import sys

import pytest
import torch
from awkward import MODELS
from looping import compare
from oracles import assert_close, true_norm
from routes import Route, route_of
from tensors import grads_of, holding

import funclip
from funclip import bridge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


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


@pytest.mark.parametrize("clip", [funclip.clip_by_global_norm, funclip.clip_by_leaf_norm])
def test_the_host_does_not_wait(clip):
    if route_of(torch.device("cuda", 0)) is not Route.DEVICE:
        pytest.skip("needs a JAX for CUDA")
    params = holding(torch.ones(2**23, device="cuda"), torch.ones(9, device="cuda"))
    clipper = bridge.Clipper(params, clip(1.0))
    for busy in (False, True):
        torch.cuda._sleep(10**10 * busy)
        bridge.clip_grad_norm_(params, 1.0)
        clipper()
        clipper.metrics()
    assert not torch.cuda.current_stream().query()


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


def test_a_cuda_graph_is_refused():
    params = holding(torch.ones(9, device="cuda"))
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):  # noqa: PT012
        params[0].grad.mul_(2)
        bridge.clip_grad_norm_(params, 1.0)


def test_the_current_device_stays():
    params = holding(torch.ones(9, device=f"cuda:{torch.cuda.device_count() - 1}"))
    with torch.cuda.device(0):
        bridge.Clipper(params, funclip.zclip())()
        assert torch.cuda.current_device() == 0


@pytest.mark.filterwarnings("ignore:clipped_backward has no quick way")
@pytest.mark.parametrize("name", ["MLP", "norms", "routed", "time-major", "convnet", "LSTM"])
def test_examples_are_clipped_as_on_the_cpu(name):
    model, losses, make = MODELS[name]()
    x, found = make(4, 3), []
    for device in ("cpu", "cuda", "cuda"):
        model.to(device).zero_grad()
        norms = bridge.clipped_backward(losses(x.to(device)), model, 1.0).grad_norms
        found.append(torch.cat([norms, *(p.grad.flatten() for p in model.parameters())]).cpu())
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=1e-2, atol=1e-3)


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
