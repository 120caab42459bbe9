import pytest
import torch
from peers import need

from funclip.bridge import _apply, _dlpack, _fast, _fused, _stepper, _units

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", "cpu, never read", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """The middle one runs the accelerator's code, which looks at no value, on CPU tensors."""
    if request.param == "cpu, never read":
        for module in (_apply, _dlpack, _fast, _fused, _stepper, _units):
            monkeypatch.setattr(module, "on_host", lambda device: False)
    return request.param.split(",")[0]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def torchrec():
    return need("torchrec.optim")
