import os

import pytest
import torch
from peers import need
from routes import HOST, Route, route_of, take

# Where a GPU was asked for, its tests must not pass by skipping.
assert os.environ.get("FUNCLIP_TEST_DEVICE") != "cuda" or torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
# The other two differ from these only in how they measure.
MAIN_ROUTES = Route.CPU, Route.DEVICE


def pytest_generate_tests(metafunc):
    is_about_routes = metafunc.definition.get_closest_marker("routes")
    routes = Route if is_about_routes or metafunc.config.option.all_routes else MAIN_ROUTES
    if "place" in metafunc.fixturenames:
        places = [pytest.param(("cpu", route), id=f"cpu-{route.name}") for route in routes]
        for route in (Route.DEVICE, Route.HOST):
            places.append(pytest.param(("cuda", route), id=f"cuda-{route.name}", marks=needs_gpu))
        metafunc.parametrize("place", places)
    if "chosen_route" in metafunc.fixturenames:
        metafunc.parametrize("chosen_route", routes, ids=lambda route: route.name)


@pytest.fixture
def device(place, monkeypatch):
    """Each route. Those of accelerators run on CPU tensors too."""
    kind, route = place
    if (kind, route) == ("cuda", Route.DEVICE) and route_of(torch.device("cuda", 0)) is not route:
        pytest.skip("needs a JAX for CUDA")
    take(route, monkeypatch, HOST if kind == "cpu" else torch.device("cuda", 0))
    return kind


@pytest.fixture
def cpu_route(chosen_route, monkeypatch):
    """Each route, for a test that makes its tensors on the CPU."""
    take(chosen_route, monkeypatch)
    return chosen_route


@pytest.fixture
def on_device(monkeypatch):
    """CPU tensors on the route that reads no value."""
    take(Route.DEVICE, monkeypatch)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def torchrec():
    return need("torchrec.optim")
