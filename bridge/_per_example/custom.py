"""Nodes of the graph that may do what no operator shows, as custom kernels and NumPy do.

Some of torch's own are as hard to follow: they are linear as a whole, but not step by step.
Each runs as usual. If its results turn out to have no sure owners, it runs again for each example.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from funclip.bridge._compat.torch_autograd import backward_pass_id, has_other_hooks
from funclip.bridge._per_example.graph import Graph
from funclip.bridge._per_example.owners import Spoiled
from funclip.bridge._per_example.repeat import DoesNotAddUp, for_each_example
from funclip.bridge._per_example.trace import Trace
from funclip.bridge._per_example.unsummed import Unsummed

Grads = Sequence[Tensor | None]
_IN_A_CHECKPOINT = "It lies in a checkpoint, which gives what it saved only once. Move it out."
_DIFFERS = "It may overwrite what it saved, or not be linear. Use torch's operators in its place."


@contextmanager
def watching_nodes(graph: Graph, trace: Trace) -> Iterator[None]:
    with ExitStack() as hooks:
        for node in (*graph.custom, *graph.unusual):
            watch = _Watch(node, trace, is_custom=hasattr(node, "apply"))
            hooks.enter_context(node.register_prehook(watch.before))
            after = hooks.enter_context(node.register_hook(watch.after))
            # C++ functions have a namespace. A hook ahead of ours is no part of a second run.
            is_a_formula = not hasattr(node, "apply") and "::" not in node.name()
            watch.is_linear = is_a_formula and not has_other_hooks(after)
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
        self.is_linear = False  # whether that is known, whatever its operators look like

    def before(self, grads: Grads) -> Grads | None:
        """It gets copies, which it may overwrite, and which have memory for a kernel to read."""
        self._grads = grads
        self._trace.can_run_again = self.is_linear
        if not self._is_custom:
            return None
        self._trace.watched = {}
        return tuple(None if x is None else self._copy(x) for x in grads)

    def after(self, results: Grads, _: Grads) -> Grads | None:
        trace, grads, self._grads = self._trace, self._grads, ()
        watched, trace.watched = trace.watched or {}, None
        is_lost = trace.must_run_again
        trace.can_run_again = trace.must_run_again = False
        with trace.paused():
            has_hidden_change = not all(x.equal(copy) for x, copy in watched.values())
            if not (is_lost or has_hidden_change or any(map(self._is_unsure, results))):
                return None
            if any(x is not None and self._is_foreign(x) for x in grads):
                return None
            try:
                repeated = self._repeated(grads, results)
            except (DoesNotAddUp, CheckpointError) as error:
                cause = _IN_A_CHECKPOINT if isinstance(error, CheckpointError) else _DIFFERS
                raise ValueError(
                    f"clipped_backward can't follow the examples through {self._node.name()}, nor "
                    f"run that again for each. {cause}"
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
        if x is None:
            return False
        if cause := self._spoiled(x):
            return cause.is_linear or self.is_linear
        return self._is_foreign(x)

    def _is_foreign(self, x: Tensor) -> bool:
        """Whether it holds values that are no example's."""
        if self._trace.is_cotangent(x):
            return self._spoiled(x) is not None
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

        whole = None if self.is_linear else [x.clone() for x in results if x is not None]
        trace = self._trace
        each = iter(for_each_example(run, grads, {}, trace.ledger, trace.count, whole))
        return tuple(None if x is None else next(each) for x in results)
