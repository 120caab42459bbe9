"""What the autograd graph says before its pass runs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

NO_DATA_PARALLEL = "DataParallel adds up its replicas' gradients unseen. Use DDP."
_REFUSED = {
    "CheckpointFunctionBackward": (
        "Reentrant checkpointing hides its layers from clipped_backward. Pass use_reentrant=False."
    ),
    "CompiledFunctionBackward": (
        "A compiled backward pass shows no operators, so its examples can't be told apart. Call "
        "the model without torch.compile, or pass a scalar loss to clip the batch as one example."
    ),
}
# Most of a graph. Their operators can always be followed, so they are spared the cost of hooks.
_PLAIN = {
    f"{name}Backward0"
    for names in (
        "View UnsafeView Clone ToCopy T Transpose Permute Expand Unsqueeze Slice Select Split Cat",
        "Add Mul Div Neg Pow Rsqrt Mm Addmm Bmm Convolution Embedding NativeLayerNorm",
        "Relu Gelu Silu Tanh Sigmoid Softmax",
    )
    for name in names.split()
}


class Graph(NamedTuple):
    parameters: list[Tensor]  # those that the losses depend on
    other_leaves: list[Tensor]
    custom: list[Any]  # the nodes of custom functions
    unusual: list[Any]  # the others that may have to run again for each example


def read_graph(losses: Tensor, parameters: Sequence[Tensor]) -> Graph:
    wanted, graph = set(map(id, parameters)), Graph([], [], [], [])
    for node in _nodes_below([losses.grad_fn]):
        if (leaf := getattr(node, "variable", None)) is not None:
            (graph.parameters if id(leaf) in wanted else graph.other_leaves).append(leaf)
        elif isinstance(node, BackwardCFunction):
            _check_custom(node, losses.numel())
            graph.custom.append(node)
        elif node.name() not in _PLAIN:
            graph.unusual.append(node)
    return graph


def leaves_below(nodes: Iterable[Any]) -> set[int]:
    return {id(node.variable) for node in _nodes_below(nodes) if hasattr(node, "variable")}


def _nodes_below(roots: Iterable[Any]) -> Iterator[Any]:
    nodes = list(dict.fromkeys(filter(None, roots)))
    seen = set(nodes)
    for node in nodes:
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)


def _check_custom(node: Any, count: int) -> None:
    name = node.name()
    if name in _REFUSED and (count > 1 or name != "CompiledFunctionBackward"):
        raise ValueError(_REFUSED[name])
    if name == "BroadcastBackward" and hasattr(node, "input_device"):
        raise ValueError(NO_DATA_PARALLEL)
    if name == "_DDPSinkBackward" and node.ddp_weakref().static_graph:
        raise ValueError(
            "With static_graph=True, DDP would not reduce the clipped gradients. Turn it off."
        )
