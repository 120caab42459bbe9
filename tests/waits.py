"""Count the host's waits for an accelerator, on CPU tensors that stand in for its own."""

import torch
from tensors import READS
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

STEPS_IN_THE_QUEUE = 4


class Waits(TorchFunctionMode):
    """A wait is a read of a device's tensor, or of an event that it may not have passed yet.

    A tensor is the host's if it was copied there, or made only of such tensors. After one wait the
    queue is empty, so an event or a blocking copy is then no further one.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.step = 0
        self.count = 0
        self.on_host = WeakIdKeyDictionary()

        def record(event, stream=None):
            event.step = self.step

        def synchronize(event):
            if self.step - getattr(event, "step", -STEPS_IN_THE_QUEUE) < STEPS_IN_THE_QUEUE:
                self.count = max(self.count, 1)

        monkeypatch.setattr(torch.cpu.Event, "record", record)
        monkeypatch.setattr(torch.cpu.Event, "synchronize", synchronize, raising=False)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        is_host_s = bool(tensors) and all(x in self.on_host for x in tensors)
        is_copy = function.__name__ == "to" and kwargs.get("copy") and args[1:] == ("cpu",)
        if function.__name__ in READS and not is_host_s:
            self.count += 1
        elif is_copy and not (is_host_s or kwargs.get("non_blocking")):
            self.count = max(self.count, 1)
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and (is_copy or is_host_s):
            self.on_host[result] = True
        return result

    def during(self, step):
        self.step += 1
        self.count = 0
        with self:
            step()
        return self.count
