import os

import pytest
import torch
from peers import need

from funclip.bridge._memory.crossing import HOST, ROUTES, Route, route_of

# Where a GPU was asked for, its tests must not pass by skipping.
assert os.environ.get("FUNCLIP_TEST_DEVICE") != "cuda" or torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
PLACES = [pytest.param(("cpu", route), id=f"cpu-{route.name}") for route in Route] + [
    pytest.param(("cuda", route), id=f"cuda-{route.name}", marks=needs_gpu)
    for route in (Route.DEVICE, Route.HOST)
]


@pytest.fixture(params=PLACES)
def device(request, monkeypatch):
    """Every route. Those of accelerators run on CPU tensors too."""
    kind, route = request.param
    if (kind, route) == ("cuda", Route.DEVICE) and route_of(torch.device("cuda", 0)) is not route:
        pytest.skip("needs a JAX for CUDA")
    monkeypatch.setitem(ROUTES, HOST if kind == "cpu" else torch.device("cuda", 0), route)
    return kind


@pytest.fixture(params=Route, ids=lambda route: route.name)
def cpu_route(request, monkeypatch):
    """Every route, for a test that makes its tensors on the CPU."""
    monkeypatch.setitem(ROUTES, HOST, request.param)
    return request.param


@pytest.fixture
def on_device(monkeypatch):
    """CPU tensors on the route that reads no value."""
    monkeypatch.setitem(ROUTES, HOST, Route.DEVICE)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def torchrec():
    return need("torchrec.optim")
