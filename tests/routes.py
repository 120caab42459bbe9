"""The bridge's routes. Those of accelerators run on CPU tensors too."""

from enum import Enum

from funclip.bridge._grads.devices import ACCELERATORS, HOST, Accelerator, accelerator_of


class Route(Enum):
    CPU = None
    DEVICE = Accelerator(runs_xla=True, has_float64=True)
    HOST = Accelerator(runs_xla=False, has_float64=True)
    HOST_FLOAT32 = Accelerator(runs_xla=False, has_float64=False)


def route_of(device):
    return Route(accelerator_of(device))


def take(route, monkeypatch, device=HOST):
    monkeypatch.setitem(ACCELERATORS, device, route.value)
