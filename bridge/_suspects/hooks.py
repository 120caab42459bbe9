"""Estimate each example's gradient norm from the gradients at a model's normalization layers.

The gradient of a layer's output, summed over an example's tokens, is that example's gradient for a
bias there, whether or not there is one that trains. See Gray et al., arXiv 2411.00999.
"""

import itertools
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from funclip.bridge._compat.torch_autograd import (
    backward_pass_id,
    current_node_number,
    is_compiled,
    last_node_number,
)
from funclip.bridge._compat.torch_modules import Call, Watcher, watch
from funclip.bridge._compat.torch_tensors import PLAIN_TYPES
from funclip.bridge._suspects.batches import Batch

_CHANNELS_FIRST = re.compile(r"(Batch|Group|Instance)Norm")
_MOST_PASSES = 4096  # in a step; a model that runs while its optimizer doesn't step adds no more
_JOINED = -1  # in place of a run's number
_INSTEAD = "Use bridge.clipped_backward to measure each example, or leave track_examples off."

# Batches are the model's calls; or a trainer tells of them; or that tells the exact norms too.
Source = Literal["calls", "batches", "norms"]


@dataclass
class Pass:
    """What backward passes have shown of one batch. Each tensor has a row for each example."""

    batch: Batch
    sums: dict[int, Tensor] = field(default_factory=dict)  # over the tokens, for each layer's run
    tokens: Tensor | None = None  # that count in the loss
    exact: Tensor | None = None
    other_shape: tuple[int, ...] | None = None  # of a gradient without a row for each example

    def shrink(self) -> None:
        """To the norm of the sums, which is all that the figures need."""
        if self.tokens is not None and list(self.sums) != [_JOINED]:
            joined = torch.cat([x.to(self.tokens.device) for x in self.sums.values()], 1)
            self.sums = {_JOINED: torch.linalg.vector_norm(joined, dim=1, keepdim=True)}

    def figures(self, loss_scale: Tensor | None = None) -> Tensor:
        """The norm for each example's own mean loss, whatever its length and the batch's size."""
        if self.exact is not None:
            return self.exact
        assert self.tokens is not None
        self.shrink()
        device = self.tokens.device
        norms = self.sums[_JOINED][:, 0]
        count = self.tokens.sum() if self.batch.loss_terms is None else self.batch.loss_terms
        figures = norms * (count * self.batch.weight / self.tokens.clamp(min=1))
        figures = figures if loss_scale is None else figures / loss_scale.to(device)
        is_bad = self.batch.has_bad_input
        if is_bad is None or len(is_bad) != len(figures):
            return figures
        # BatchNorm spreads one example's NaN to all the others.
        is_bad = is_bad.to(device)
        return torch.where(is_bad, torch.nan, figures.where(figures.isfinite() | ~is_bad.any(), 0))


class ExampleHooks(Watcher):
    """They only read, so the gradients stay the same to the bit. None of them is in the model."""

    def __init__(self, model: nn.Module, source: Source) -> None:
        self._layers = set() if source == "norms" else set(_layers_of(model))
        self._model = model
        self._source = source
        self._numbers = itertools.count()  # in order of time, for batches and for layers' runs
        self._passes: dict[int, Pass] = {}  # by the batch's number
        self._outermost: Call | None = None
        self._earlier_layers: set[nn.Module] = set()  # that ran on this batch, ahead of that call
        self._current_layers: set[nn.Module] = set()
        self._was_compiled = False
        # For layers that ran without a graph: the batch, by the last node that autograd had made.
        self._may_run_again: dict[int, tuple[int, Batch]] = {}
        self.begin(Batch())
        holding_layers = [x for x in model.modules() if not self._layers.isdisjoint(x.modules())]
        self.remove = watch(holding_layers, self)

    def begin(self, batch: Batch) -> None:
        for earlier in self._passes.values():
            earlier.shrink()
        self._number = next(self._numbers)
        self._batch = batch
        self._has_run_backward = False
        self._earlier_layers = set()

    def add_exact(self, norms: Tensor) -> None:
        """In place of an estimate, for the batch that has begun. They have no loss scale."""
        self._passes[next(self._numbers)] = Pass(self._batch, exact=norms)

    def take(self) -> list[Pass]:
        """Those since the last call, in the order of their batches."""
        passes, self._passes = self._passes, {}
        return [x for _, x in sorted(passes.items()) if x.sums or x.exact is not None]

    def check(self) -> None:
        """Raises unless this step's backward passes were followed."""
        was_compiled, self._was_compiled = self._was_compiled, False
        self._may_run_again = {}
        if was_compiled:
            raise _compiled_error()
        for x in self._passes.values():
            if x.other_shape is not None and not x.sums:
                raise ValueError(
                    f"track_examples needs the examples on the first axis, but a batch of "
                    f"{x.batch.size} gave a layer an output of shape {x.other_shape}. Packed and "
                    f"flattened batches can't be followed. {_INSTEAD}"
                )
        if not self._passes:
            raise ValueError(
                "track_examples saw no gradient at any normalization layer in this step. They may "
                "all lie below what trains, or in a compiled function, or the gradients came from "
                f"no plain backward pass. {_INSTEAD}"
            )

    def before(self, call: Call) -> None:
        self._was_compiled |= call.is_compiled and torch.is_grad_enabled()
        if self._outermost is not None or backward_pass_id() is not None:
            return
        self._outermost = call
        if call.module is self._model and self._source == "calls":
            self.begin(Batch.of((call.args, call.kwargs)) if torch.is_grad_enabled() else Batch())

    def after(self, call: Call, output: Any) -> None:
        if call.module in self._layers:
            output = output[0] if isinstance(output, tuple) else output  # beside a residual
            if type(output) in PLAIN_TYPES and output.ndim >= 2:
                self._after_layer(call, output)
        if call is self._outermost:
            self._outermost = None
            self._earlier_layers |= self._current_layers
            self._current_layers = set()

    def _after_layer(self, call: Call, output: Tensor) -> None:
        layer = call.module
        is_rerun = backward_pass_id() is not None  # by checkpointing
        number, batch = self._batch_of_rerun() if is_rerun else self._batch_of_run(layer)
        is_first_to_mix = batch.has_bad_input is None and _is_channels_first(layer)
        if is_first_to_mix and call.args and batch.size in (0, len(output)):
            batch.has_bad_input = ~call.args[0].detach().flatten(1).amax(1).isfinite()
        if output.requires_grad:
            batch.size = batch.size or len(output)
            run = next(self._numbers)
            channels = _channel_axis(layer, output)
            output.register_hook(partial(self._on_gradient, number, batch, run, channels))

    def _batch_of_run(self, layer: nn.Module) -> tuple[int, Batch]:
        # A method such as `model.loss` calls only the model's parts, and each once for a batch.
        is_next_call = self._source == "calls" and layer in self._earlier_layers
        if is_next_call or self._has_run_backward:
            self.begin(Batch())
        self._current_layers.add(layer)
        if not torch.is_grad_enabled() and len(self._may_run_again) < _MOST_PASSES:
            self._may_run_again.setdefault(last_node_number(), (self._number, self._batch))
        return self._number, self._batch

    def _batch_of_rerun(self) -> tuple[int, Batch]:
        """A reentrant checkpoint makes its node, and then runs its layers without a graph."""
        node = current_node_number()
        later = (batch for number, batch in self._may_run_again.items() if number >= node)
        return next(later, (self._number, self._batch))

    def _on_gradient(
        self, number: int, batch: Batch, run: int, channels: int, grad: Tensor | None
    ) -> None:
        if grad is None or torch.is_grad_enabled():  # as for a gradient penalty
            return
        self._has_run_backward = True
        current = self._passes.setdefault(number, Pass(batch))
        if len(self._passes) > _MOST_PASSES:
            del self._passes[next(iter(self._passes))]
        if len(grad) != batch.size:  # as in a mixture of experts
            current.other_shape = tuple(grad.shape)
            return
        others = [axis for axis in range(1, grad.ndim) if axis != channels]
        total = (
            grad.sum(others, dtype=torch.float32) if others else grad.to(torch.float32, copy=True)
        )
        if current.tokens is None:  # the layer nearest to the loss comes first
            current.tokens = _tokens_in_the_loss(grad, total, channels)
        # Gradients add up, if several losses go backward through one call.
        current.sums[run] = current.sums[run] + total if run in current.sums else total


def _layers_of(model: nn.Module) -> list[nn.Module]:
    for name, module in model.named_modules():
        if is_compiled(module):
            raise _compiled_error()
        if getattr(module, "batch_first", True) is False:
            raise ValueError(
                f"track_examples needs the examples on the first axis, but {name or 'the model'!r} "
                f"has batch_first=False. {_INSTEAD}"
            )
    if layers := list(filter(_is_normalization, model.modules())):
        return layers
    raise ValueError(f"track_examples needs normalization layers, and there is none. {_INSTEAD}")


def _is_normalization(module: nn.Module) -> bool:
    """By name, since each library has its own RMSNorm. A block that only holds one has children."""
    names = [cls.__name__ for cls in type(module).__mro__ if not cls.__name__.startswith("_")]
    is_a_layer = not list(module.children()) or isinstance(getattr(module, "weight", None), Tensor)
    return is_a_layer and any(re.search(r"Norm(?!al)", name) for name in names)


def _is_channels_first(layer: nn.Module) -> bool:
    return bool(_CHANNELS_FIRST.search(type(layer).__name__))


def _channel_axis(layer: nn.Module, output: Tensor) -> int:
    width = getattr(getattr(layer, "weight", None), "shape", (None,))[-1:]
    fits_second_alone = output.ndim > 3 and width == output.shape[1:2] != output.shape[-1:]
    return 1 if _is_channels_first(layer) or fits_second_alone else output.ndim - 1


def _tokens_in_the_loss(grad: Tensor, total: Tensor, channels: int) -> Tensor:
    """Those with a gradient; but 1 if all have the same, as when the loss is of their mean."""
    if (grad.ndim, channels) != (3, 2):
        return total.new_ones(len(total))
    sizes = torch.linalg.vector_norm(grad, dim=2, dtype=torch.float32)
    differ = torch.linalg.vector_norm(total, dim=1) < 0.999 * sizes.sum(1)
    return torch.where(differ.any(), sizes.count_nonzero(1), 1).float()


def _compiled_error() -> ValueError:
    return ValueError(
        "track_examples can't follow a compiled model: it would have to break the graph at every "
        "layer. Turn compiling off while you look for the data."
    )


class _Hook:
    """Models that were pickled whole under funclip 0.3 have this hook, and must still load."""

    def __init__(self, *_: object) -> None:
        pass

    def __call__(self, *_: object) -> None:
        pass
