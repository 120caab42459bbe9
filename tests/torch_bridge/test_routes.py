"""What crosses between torch and XLA on each route."""

import math
import weakref
from collections import Counter

import jax
import optax
import pytest
import torch
from catalog import CLIPPERS, make
from oracles import assert_close
from routes import Route, route_of, take
from tensors import READS, grads_of, holding
from torch.overrides import TorchFunctionMode

import funclip
from funclip import bridge
from funclip.bridge._grads import dlpack

pytestmark = pytest.mark.routes
NORM = bridge.GradientClipping.NORM


class Traffic(TorchFunctionMode):
    """Counts imports, exports, launches, and the host's reads of a tensor."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = Counter()
        for owner, name, key in [
            (jax.dlpack, "from_dlpack", "imports"),
            (torch, "from_dlpack", "exports"),
            (dlpack.running_on, "__enter__", "launches"),
        ]:
            monkeypatch.setattr(owner, name, self.counted(getattr(owner, name), key))

    def counted(self, function, key):
        return lambda *args: self.counts.update([key]) or function(*args)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts.update(["reads"] * (function.__name__ in READS))
        return function(*args, **kwargs or {})

    def of(self, step):
        step()
        self.counts.clear()
        with self:
            step()
        return dict(self.counts)


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch).of


def model(layers):
    return holding(*(torch.randn(shape) for shape in [(300, 300), (7,)] * layers))


@pytest.mark.parametrize("name", ["drop-in", *CLIPPERS])
@pytest.mark.parametrize("route", [Route.DEVICE, Route.HOST], ids=str)
def test_traffic_does_not_grow_with_the_tensors(monkeypatch, traffic, route, name):
    take(route, monkeypatch)

    def count(params):
        if name == "drop-in":
            return traffic(lambda: bridge.clip_grad_norm_(params, 1e-3))
        return traffic(bridge.Clipper(params, make(name)))

    few, many = count(model(1)), count(model(9))
    if (name, route) == ("unitwise", Route.HOST):  # it looks at each factor, on the host
        few, many = few["launches"], many["launches"]
    assert few == many
    if name == "drop-in" or (name, route) == ("global", Route.HOST):  # torch decides
        assert many == {}
    elif name not in ("value", "unitwise") and route is Route.HOST:
        assert many == {"launches": 1, "reads": 1}
    elif name not in ("value", "unitwise"):
        assert many == {"launches": 1, "imports": 1, "exports": 1}
    elif route is Route.DEVICE:
        assert "reads" not in many


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_waits_of_clipped_backward_do_not_grow_with_the_parameters(traffic, dtype):
    def reads(depth):
        layers = (x for _ in range(depth) for x in (torch.nn.Linear(32, 32), torch.nn.Tanh()))
        net, x = torch.nn.Sequential(*layers).to(dtype), torch.randn(4, 3, 32, dtype=dtype)
        return traffic(lambda: bridge.clipped_backward(net(x).sum((1, 2)), net, 0.1))["reads"]

    assert reads(1) == reads(6)


@pytest.mark.parametrize("route", [Route.DEVICE, Route.HOST], ids=str)
def test_all_metrics_cross_in_one_copy_and_none_is_read(monkeypatch, traffic, route):
    take(route, monkeypatch)
    (optimizer := bridge.stabilize(torch.optim.SGD(model(2)))).step()
    assert len(optimizer.metrics()) > 10
    assert traffic(optimizer.metrics) == {"launches": 1, "exports": 1}


@pytest.mark.parametrize("tx", [funclip.zclip(), optax.scale(0.5)], ids=["fast", "general"])
def test_what_crossed_lives_until_the_stream_has_passed_it(on_device, monkeypatch, tx):
    crossed, clipper = [], bridge.Clipper(model(1), tx)

    def watch(owner):
        def watched(x, original=owner.from_dlpack):
            crossed.append(weakref.ref(view := original(x)))
            return view

        monkeypatch.setattr(owner, "from_dlpack", watched)

    watch(torch)
    watch(jax.dlpack)
    with monkeypatch.context() as busy:
        busy.setattr(torch.cpu.Event, "query", lambda _: False)
        clipper()
        clipper.metrics()
        assert all(ref() is not None for ref in crossed) and len(crossed) > 2  # noqa: PT018
    clipper()
    assert all(ref() is None for ref in crossed)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this jaxlib has an accelerator")
def test_a_device_that_jax_lacks_is_decided_on_the_host():
    assert route_of(torch.device("cuda:0")) is Route.HOST
    assert route_of(torch.device("mps")) is Route.HOST_FLOAT32


def test_a_device_without_float64_is_not_asked_for_it(monkeypatch):
    class NoFloat64(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_wide = isinstance(result, torch.Tensor) and result.dtype == torch.float64
            assert not is_wide or result.numel() < 10, "only norms are, once on the host"
            assert "norm" not in function.__name__ or not is_wide
            return result

    take(Route.HOST_FLOAT32, monkeypatch)
    for order in (2, 1, "inf", -1):
        params = holding(torch.full((99,), 1e30), torch.ones(99).half())
        with NoFloat64():
            assert bridge.clip_grad_norm_(params, 1.0, order).isfinite()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [funclip.clip_by_global_norm, funclip.clip_by_value])
def test_a_bad_limit_leaves_the_weights_untouched(cpu_route, clip, fused):
    params = holding([3, 4])
    optimizer = bridge.GradientClippingOptimizer(
        torch.optim.AdamW(params, fused=fused), clip(lambda _: -1.0)
    )
    if cpu_route is Route.DEVICE and fused:  # the verdict is never read, so it can't raise
        optimizer.step()
        assert optimizer.metrics()["skipped"] == 1
    else:
        with pytest.raises(ValueError, match="negative or NaN limit"):
            optimizer.step()
    assert params[0].tolist() == [1, 1]


def test_an_unread_bad_limit_gives_a_clipper_zero_gradients(on_device):
    params = holding([3, 4])
    clipper = bridge.Clipper(params, funclip.clip_by_global_norm(lambda _: -1.0))
    clipper()
    assert_close([grads_of(params), clipper.metrics()["clip_threshold"]], [0, 0, math.nan])


def test_a_skipped_first_step_leaves_fused_sgd_no_momentum(device):
    params = holding(torch.tensor([math.nan, 1], device=device))
    inner = torch.optim.SGD(params, 1.0, momentum=0.9, dampening=0.5, fused=True)
    optimizer = bridge.GradientClippingOptimizer(inner, NORM, 1.0, skip_nonfinite=True)
    optimizer.step()
    params[0].grad = torch.tensor([3.0, 4.0], device=device)
    optimizer.step()
    assert_close(inner.state[params[0]]["momentum_buffer"], [0.6, 0.8])


def test_a_device_without_memory_is_refused():
    with pytest.raises(ValueError, match="no memory"):
        route_of(torch.device("xla"))


@pytest.mark.parametrize("rows", [2, 2**16])
def test_a_huge_gradient_is_clipped_by_unit_and_not_zeroed(device, rows):
    params = holding(torch.full((rows, 2), 1e36, device=device))
    bridge.Clipper(params, funclip.adaptive_grad_clip(0.01))()
    torch.testing.assert_close(params[0].grad, torch.full_like(params[0], 0.01))
