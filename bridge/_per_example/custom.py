"""Nodes of the graph that may do what no operator shows, as custom kernels and NumPy do.

Each runs as usual. If its results turn out to have no sure owners, it runs again for each example.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from funclip.bridge._compat.torch_autograd import backward_pass_id
from funclip.bridge._per_example.graph import Graph
from funclip.bridge._per_example.owners import Spoiled
from funclip.bridge._per_example.repeat import DoesNotAddUp, for_each_example
from funclip.bridge._per_example.trace import Trace
from funclip.bridge._per_example.unsummed import Unsummed

Grads = Sequence[Tensor | None]


@contextmanager
def watching_nodes(graph: Graph, trace: Trace) -> Iterator[None]:
    with ExitStack() as hooks:
        for node in (*graph.custom, *graph.in_place):
            watch = _Watch(node, trace, is_custom=hasattr(node, "apply"))
            hooks.enter_context(node.register_prehook(watch.before))
            hooks.enter_context(node.register_hook(watch.after))
        yield


@contextmanager
def refusing_other_passes(losses: Tensor, parameters: Sequence[Tensor]) -> Iterator[None]:
    """A pass inside ours would add to `.grad` by itself, unclipped."""
    ours: list[int | None] = []

    def check(_: Tensor) -> None:
        if backward_pass_id() not in ours:
            raise ValueError(
                "A custom function runs a backward pass of its own, as reversible layers do, so "
                "clipped_backward can't clip what that adds."
            )

    with ExitStack() as hooks:
        hooks.enter_context(losses.register_hook(lambda _: ours.append(backward_pass_id())))
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(check))
        yield


class _Watch:
    def __init__(self, node: Any, trace: Trace, is_custom: bool) -> None:
        self._node, self._trace, self._is_custom = node, trace, is_custom
        self._grads: Grads = ()

    def before(self, grads: Grads) -> Grads | None:
        """It gets copies, which it may overwrite, and which have memory for a kernel to read."""
        self._grads = grads
        if not self._is_custom:
            return None
        self._trace.watched = {}
        return tuple(None if x is None else self._copy(x) for x in grads)

    def after(self, results: Grads, _: Grads) -> Grads | None:
        trace, grads, self._grads = self._trace, self._grads, ()
        watched, trace.watched = trace.watched or {}, None
        with trace.paused():
            has_hidden_change = not all(x.equal(copy) for x, copy in watched.values())
            if not (has_hidden_change or any(map(self._is_unsure, results))):
                return None
            if any(x is not None and self._spoiled(x) for x in grads):
                return None
            try:
                repeated = self._repeated(grads, results)
            except (DoesNotAddUp, CheckpointError) as error:
                raise ValueError(
                    f"clipped_backward can't follow the examples through {self._node.name()}, nor "
                    "run that again for each. It may overwrite what it saved, or lie in a "
                    "checkpoint. Use plain torch operators in its place."
                ) from error
        kind = "custom function" if self._is_custom else "node"
        trace.slow[f"the {kind} {self._node.name()}"].append(self._node)
        return repeated

    def _copy(self, x: Tensor) -> Tensor:
        if not isinstance(x, Unsummed):
            return x.clone()
        with self._trace.paused():
            total = x.clone()
        self._trace.ledger.spoil(total, Spoiled(self._node.name(), is_linear=True))
        return total

    def _spoiled(self, x: Tensor) -> Spoiled | None:
        is_plain = not isinstance(x, Unsummed) and self._trace.ledger.has(x)
        return self._trace.ledger.spoiled(x) if is_plain else None

    def _is_unsure(self, x: Tensor | None) -> bool:
        if x is None or self._trace.is_cotangent(x):
            return x is not None and (cause := self._spoiled(x)) is not None and cause.is_linear
        return bool(x.to_dense().any())

    def _repeated(self, grads: Grads, results: Grads) -> Grads:
        def run(*its: Tensor | None) -> list[Tensor]:
            found = self._node.apply(*its) if self._is_custom else self._node(*its)
            found = found if isinstance(found, tuple) else (found,)
            if self._is_custom:  # it has a result for each argument, and the graph for each tensor
                found = [
                    x for x, needs in zip(found, self._node.needs_input_grad, strict=False) if needs
                ]
                found = iter(found)
                found = [next(found) if edge else None for edge, _ in self._node.next_functions]
            pairs = zip(found, results, strict=True)
            return [
                x.sum_to_size(like.shape).to(like.dtype) for x, like in pairs if like is not None
            ]

        whole = [x.clone() for x in results if x is not None]
        trace = self._trace
        each = iter(for_each_example(run, grads, {}, trace.ledger, trace.count, whole))
        return tuple(None if x is None else next(each) for x in results)
