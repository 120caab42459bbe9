"""What the autograd graph says before any pass runs."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funclip.bridge._compat.torch_autograd import describe

_REENTRANT = (
    "Reentrant checkpointing hides its layers from clipped_backward. Pass use_reentrant=False."
)
_COMPILED = (
    "A compiled backward pass shows no operators, so its examples can't be told apart. Call the "
    "model without torch.compile, or pass a scalar loss to clip the batch as one example."
)


class Graph(NamedTuple):
    parameters: list[Tensor]  # those that the losses depend on
    key: bytes  # the same for graphs of the same operators, shapes and integer settings


def read_graph(losses: Tensor, parameters: Sequence[Tensor]) -> Graph:
    wanted, found = {id(p) for p in parameters}, []
    nodes: list[Any] = [losses.grad_fn]
    places, lines = {losses.grad_fn: 0}, []
    for node in nodes:
        if (name := node.name()) == "CheckpointFunctionBackward":
            raise ValueError(_REENTRANT)
        if name == "CompiledFunctionBackward" and losses.numel() > 1:
            raise ValueError(_COMPILED)
        if is_wanted := id(getattr(node, "variable", None)) in wanted:
            found.append(node.variable)
        for child, _ in node.next_functions:
            if child is not None and child not in places:
                places[child] = len(nodes)
                nodes.append(child)
        edges = [(places.get(child), n) for child, n in node.next_functions]
        shapes, *settings = describe(node)
        lines.append((name, is_wanted, edges, shapes, list(map(_structural, settings))))
    return Graph(found, hashlib.sha256(repr((losses.device, lines)).encode()).digest())


def _structural(setting: Any) -> Any:
    """A float can scale a row, but not move it."""
    if isinstance(setting, tuple | list):
        return list(map(_structural, setting))
    return setting if isinstance(setting, int | str | slice) else None
