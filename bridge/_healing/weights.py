"""This rank's shards of what trains and of the running statistics, and their copies on the host."""

from typing import Any

import torch
from torch import Tensor, nn

from funclip.bridge._compat.torch_modules import is_torchs_norm
from funclip.bridge._compat.torch_tensors import persistent_buffers
from funclip.bridge._engine.engine import Engine
from funclip.bridge._grads.gradients import plain

# A parameter's id; or for a buffer, which may be replaced, its module's id and its name.
Key = tuple[int, str]
Copy = dict[Key, Tensor]


class Weights:
    def __init__(self, engine: Engine, model: nn.Module) -> None:
        self._engine = engine
        self._model = model
        self._spares: list[Copy] = []
        self._streams: dict[torch.device, Any] = {}

    def live(self) -> Copy:
        """Autograd doesn't see a write to these."""
        tensors = {(id(p), ""): p for p in self._engine.parameters() if p.requires_grad}
        for module in self._model.modules():
            for name, x in persistent_buffers(module).items():
                if x is not None and (x.is_floating_point() or is_torchs_norm(module)):
                    tensors[id(module), name] = x
        return {key: plain(x.detach()).data for key, x in tensors.items()}

    def reserve(self) -> None:
        """To pin memory stalls a GPU, so that is done before the run needs it."""
        self._spares = [self._blank(), self._blank()]

    def fits(self, copy: Copy) -> bool:
        return _layout(copy) == _layout(self.live())

    def copy(self, spare: Copy | None) -> Copy:
        """On a GPU the parameters are copied beside the next passes, until `wait_for_copy`."""
        spare = self._spares.pop() if spare is None and self._spares else spare
        copy = spare if spare is not None and self.fits(spare) else self._blank()
        live = self.live()
        for device in {x.device for x in live.values() if x.is_cuda}:
            self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        for key, x in live.items():
            is_buffer = bool(key[1])  # which the next pass will write to
            if x.is_cuda and not is_buffer:
                with torch.cuda.stream(self._streams[x.device]):
                    copy[key].copy_(x, non_blocking=True)
            else:
                copy[key].copy_(x, non_blocking=x.is_cuda)
        return copy

    def wait_for_copy(self) -> None:
        """The device does, and not the host."""
        while self._streams:
            device, stream = self._streams.popitem()
            torch.cuda.current_stream(device).wait_stream(stream)

    def put(self, copy: Copy) -> None:
        """It may be a part of one."""
        self.wait_for_copy()
        live = self.live()
        for key, x in copy.items():
            live[key].copy_(x, non_blocking=live[key].is_cuda)

    def _blank(self) -> Copy:
        return {
            key: torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda)
            for key, x in self.live().items()
        }


def _layout(copy: Copy) -> dict[Key, tuple[torch.Size, torch.dtype]]:
    return {key: (x.shape, x.dtype) for key, x in copy.items()}
