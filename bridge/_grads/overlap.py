"""Find gradients that share memory. A change in place would reach those values twice."""

from itertools import takewhile
from operator import add, attrgetter, lt
from types import SimpleNamespace

import numpy as np
from torch import Tensor


def overlapping(tensors: list[Tensor], contiguous: bool) -> set[int]:
    """The positions of the tensors that share a value with another, or hold one twice."""
    if contiguous:  # the usual answer, at a fraction of the cost
        starts = list(map(Tensor.data_ptr, tensors))
        ends = sorted(map(add, starts, map(attrgetter("nbytes"), tensors)))
        if not any(map(lt, sorted(starts)[1:], ends)):
            return set()
    found = {i for i, tensor in enumerate(tensors) if _may_repeat(tensor)}
    spans = sorted((t.data_ptr(), _end(t), i) for i, t in enumerate(tensors))
    for n, (_, end, i) in enumerate(spans):
        for _, _, j in takewhile(lambda span: span[0] < end, spans[n + 1 :]):  # noqa: B023
            # Views may interleave and share nothing, as the columns of a matrix do.
            if np.shares_memory(_addresses(tensors[i]), _addresses(tensors[j])):
                found |= {i, j}
    return found


def _may_repeat(tensor: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def _end(tensor: Tensor) -> int:
    last = sum(step * (size - 1) for step, size in zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array over the tensor's addresses. They may be a GPU's, so it must never be read."""
    layout = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
