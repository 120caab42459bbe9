"""Split a trainer's scalar loss into its examples' losses.

The loss runs as it is, while we note the terms that go into each mean. Its graph then shows whether
it depends on nothing else, and autograd gives each term's weight. So no divisor is assumed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_OF_CLASSES = {F.cross_entropy, F.nll_loss}
_OF_VALUES = {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
}
_MEANS = {torch.mean, Tensor.mean}
_INSTEAD = (
    "Compute one loss for each example, and end with their .mean(). A loss of the whole batch "
    "can't be split: for experts' load balancing, set router_aux_loss_coef=0 in TRL, or "
    "output_router_logits=False in the model. ClipCallback works with any loss."
)

Edge = tuple[Any, int]  # a node of the autograd graph, and which of its outputs


class _Terms(NamedTuple):
    values: Tensor
    counts: Tensor  # what each adds to the divisor of a mean: 0 if its label is ignored


class Split(NamedTuple):
    """The batch's loss is the sum of `losses * weights`."""

    losses: Tensor  # each example's: the weighted mean of its terms
    weights: np.ndarray


class LossTerms(TorchFunctionMode):
    """Compute a loss under this, and then `split` it."""

    def __init__(self) -> None:
        super().__init__()
        self._noted: list[_Terms] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_grad_enabled() and _is_known_loss(function, kwargs):
            return self._loss(function, args, kwargs)
        result = function(*args, **kwargs)
        if function in _MEANS and result.ndim == 0 and result.requires_grad:
            values = args[0] if args else kwargs["input"]
            if values.ndim:
                self._noted.append(_Terms(values, torch.ones_like(values)))
        return result

    def split(self, loss: Tensor, examples: int) -> Split:
        """The `examples` must lie one after another in the terms. If not, they will seem to mix."""
        terms = self._terms_of(loss)
        self._noted = []
        (slopes,) = torch.autograd.grad(loss, terms.values, create_graph=True)
        if slopes.requires_grad:
            raise ValueError(f"The loss is not linear in its terms. {_INSTEAD}")
        if terms.values.numel() % examples:
            raise ValueError(
                f"The loss has terms of shape {tuple(terms.values.shape)}, which are not those of "
                f"{examples} examples. {_INSTEAD}"
            )
        slopes = _at_least_float32(slopes).where(terms.counts != 0, 0).reshape(examples, -1)
        weights = (slopes * terms.counts.reshape(examples, -1)).abs().sum(1)
        weights = weights.where(weights.isfinite(), 1)  # that example's loss is NaN anyway
        shares = slopes / weights.where(weights > 0, 1)[:, None]
        losses = (terms.values.reshape(examples, -1) * shares).sum(1)
        return Split(losses, weights.cpu().double().numpy())

    def _loss(
        self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor:
        values = function(*args, **kwargs | {"reduction": "none"})
        counts = torch.ones_like(values, dtype=torch.float32)
        labels = args[1]
        if function in _OF_CLASSES and not labels.is_floating_point():
            is_counted = labels != kwargs["ignore_index"]
            if kwargs["weight"] is not None:
                counts = kwargs["weight"][labels.where(is_counted, 0).long()]
            counts = counts * is_counted
        self._noted.append(_Terms(values, counts))
        if kwargs["reduction"] == "none":
            return values
        total = _at_least_float32(values).sum()
        reduced = total / counts.sum() if kwargs["reduction"] == "mean" else total
        return reduced.to(values.dtype)

    def _terms_of(self, loss: Tensor) -> _Terms:
        """The one set of terms through which all of the loss's gradient goes."""
        # Reversed, so that a loss function's own counts win over those of a mean of its terms.
        noted = {_edge(terms.values): terms for terms in reversed(self._noted)}
        edges = [_edge(loss)]
        seen = set(edges)
        for edge in edges:
            if edge in noted:
                continue
            if hasattr(edge[0], "variable"):
                raise ValueError(
                    "The loss, or a part of it, comes from neither a mean nor one of torch's loss "
                    f"functions, so it can't be split by example. {_INSTEAD}"
                )
            new = set(_inputs(edge)) - seen
            edges += new
            seen |= new
        found = [noted[edge] for edge in edges if edge in noted]
        if len(found) != 1:
            raise ValueError(f"The loss is made of {len(found)} means, and not of one. {_INSTEAD}")
        return found[0]


def _is_known_loss(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """torch hands its loss functions' options over by name."""
    if function not in _OF_CLASSES and function not in _OF_VALUES:
        return False
    # These change the reduction in ways of their own.
    options = ["size_average", "reduce", *(["weight"] if function in _OF_VALUES else [])]
    is_plain = all(kwargs.get(name) is None for name in options)
    return is_plain and kwargs["reduction"] in ("none", "mean", "sum")


def _edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _inputs(edge: Edge) -> list[Edge]:
    node, output = edge
    inputs = [x for x in getattr(node, "next_functions", ()) if x[0] is not None]
    if inputs and node.name() == "_DDPSinkBackward":  # it passes all outputs on, each unchanged
        return [inputs[sum(node.needs_input_grad[1 : 1 + output])]]
    return inputs


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
