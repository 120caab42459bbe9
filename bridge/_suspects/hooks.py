"""Estimate each example's gradient norm from the gradients at a model's normalization layers.

The gradient of a layer's output, summed over an example's tokens, is that example's gradient for a
bias there, whether or not there is one that trains. See Gray et al., arXiv 2411.00999.
"""

import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from funclip.bridge._compat.torch_autograd import backward_pass_id, is_compiled
from funclip.bridge._compat.torch_tensors import PLAIN_TYPES
from funclip.bridge._suspects.batches import Batch

_CHANNELS_FIRST = re.compile(r"(Batch|Group|Instance)Norm")
_MOST_PASSES = 4096  # in a step; a model that runs while its optimizer doesn't step adds no more
_INSTEAD = "Use bridge.clipped_backward to measure each example, or leave track_examples off."

# Batches are the model's calls; or a trainer tells of them; or that tells the exact norms too.
Source = Literal["calls", "batches", "norms"]


@dataclass
class Pass:
    """What one backward pass has shown. Each tensor has a row for each example."""

    batch: Batch
    pass_id: int | None = None
    sums: list[Tensor] = field(default_factory=list)  # of each layer's gradient, over the tokens
    tokens: Tensor | None = None  # that count in the loss
    exact: Tensor | None = None

    def figures(self, loss_scale: Tensor | None = None) -> Tensor:
        """The norm for each example's own mean loss, whatever its length and the batch's size."""
        if self.exact is not None:
            return self.exact
        assert self.tokens is not None
        device = self.tokens.device
        norms = torch.linalg.vector_norm(torch.cat([x.to(device) for x in self.sums], 1), dim=1)
        self.sums = [norms[:, None]]  # which is all that a later call needs
        count = self.tokens.sum() if self.batch.loss_terms is None else self.batch.loss_terms
        figures = norms * (count * self.batch.weight / self.tokens.clamp(min=1))
        figures = figures if loss_scale is None else figures / loss_scale.to(device)
        if (is_bad := self.batch.has_bad_input) is None:
            return figures
        # BatchNorm spreads one example's NaN to all the others.
        is_bad = is_bad.to(device)
        return torch.where(is_bad, torch.nan, figures.where(figures.isfinite() | ~is_bad.any(), 0))


class _Hook:
    """It doesn't keep its owner alive, and does nothing in a copy of the model."""

    def __init__(self, owner: "ExampleHooks | None", method: str = "") -> None:
        self._owner, self._method = owner and weakref.ref(owner), method

    def __call__(self, *arguments: Any) -> None:
        if self._owner and (owner := self._owner()) is not None:
            getattr(owner, self._method)(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)


class ExampleHooks:
    """They only read, so the gradients stay the same to the bit."""

    def __init__(self, model: nn.Module, source: Source) -> None:
        layers = [] if source == "norms" else _layers_of(model)
        handles = [x.register_forward_hook(_Hook(self, "_after_layer")) for x in layers]
        if source == "calls":
            hook = _Hook(self, "_before_model")
            handles.append(model.register_forward_pre_hook(hook, with_kwargs=True))
        self.remove: Callable[[], object] = weakref.finalize(self, _remove, handles)
        self._batch, self._passes = Batch(), list[Pass]()
        self._has_run_backward = self._was_compiled = self._has_followed = False
        self._other_shape: tuple[int, ...] | None = None

    def begin(self, batch: Batch) -> None:
        self._batch, self._has_run_backward = batch, False

    def add_exact(self, norms: Tensor) -> None:
        """In place of an estimate, for the batch that has begun. They have no loss scale."""
        self._passes.append(Pass(self._batch, exact=norms))

    def take(self) -> list[Pass]:
        """Those since the last call."""
        passes, self._passes = self._passes, []
        return passes

    def check(self) -> None:
        """Raises unless a backward pass has been followed, now or before."""
        self._has_followed |= bool(self._passes)
        if self._has_followed:
            return
        if self._was_compiled:
            raise _compiled_error()
        if self._other_shape is not None:
            raise ValueError(
                f"track_examples needs the examples on the first axis, but a batch of "
                f"{self._batch.size} gave a layer an output of shape {self._other_shape}. Packed "
                f"and flattened batches can't be followed. {_INSTEAD}"
            )
        raise ValueError(
            "track_examples saw no gradient at any normalization layer. They may all lie below "
            f"what trains, or in a graph that was compiled before. {_INSTEAD}"
        )

    def _before_model(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            self._was_compiled = True
        elif torch.is_grad_enabled() and backward_pass_id() is None:
            self.begin(Batch.of((args, kwargs)))

    def _after_layer(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling():
            self._was_compiled = True
            return
        # Checkpointing runs a layer again during the backward pass.
        is_rerun = backward_pass_id() is not None
        if self._has_run_backward and not is_rerun:  # a batch that nobody has told us of
            self.begin(Batch())
        output = output[0] if isinstance(output, tuple) else output  # beside a residual
        if type(output) not in PLAIN_TYPES or output.ndim < 2:
            return
        batch = self._batch
        batch.size = batch.size or len(output)
        if len(output) != batch.size:  # as in a mixture of experts
            self._other_shape = tuple(output.shape)
            return
        if batch.has_bad_input is None and _CHANNELS_FIRST.search(type(layer).__name__) and inputs:
            batch.has_bad_input = ~inputs[0].detach().flatten(1).amax(1).isfinite()
        if output.requires_grad:
            channels = _channel_axis(layer, output)
            output.register_hook(partial(self._on_gradient, batch, channels, is_rerun))

    def _on_gradient(self, batch: Batch, channels: int, is_nested: bool, grad: Tensor) -> None:
        if grad is None or torch.is_grad_enabled():  # as for a gradient penalty
            return
        self._has_run_backward = True
        current = self._pass_of(batch, None if is_nested else backward_pass_id())
        others = [axis for axis in range(1, grad.ndim) if axis != channels]
        total = (
            grad.sum(others, dtype=torch.float32) if others else grad.to(torch.float32, copy=True)
        )
        if current.tokens is None:  # the layer nearest to the loss comes first
            current.tokens = _tokens_in_the_loss(grad, total, channels)
        current.sums.append(total)

    def _pass_of(self, batch: Batch, pass_id: int | None) -> Pass:
        """A checkpoint's pass inside another has an id of its own, which is given as None."""
        for known in reversed(self._passes[-8:]):  # one loss may be of several calls of the model
            if known.batch is batch and (
                None in (pass_id, known.pass_id) or known.pass_id == pass_id
            ):
                known.pass_id = known.pass_id if pass_id is None else pass_id
                return known
        if self._passes:
            self._passes[-1].figures()  # frees its sums
        self._passes = [*self._passes[1 - _MOST_PASSES :], Pass(batch, pass_id)]
        return self._passes[-1]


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


def _channel_axis(layer: nn.Module, output: Tensor) -> int:
    width = getattr(getattr(layer, "weight", None), "shape", (None,))[-1:]
    fits_second_alone = output.ndim > 3 and width == output.shape[1:2] != output.shape[-1:]
    is_channels_first = _CHANNELS_FIRST.search(type(layer).__name__) or fits_second_alone
    return 1 if is_channels_first else output.ndim - 1


def _tokens_in_the_loss(grad: Tensor, total: Tensor, channels: int) -> Tensor:
    """Those with a gradient; but 1 if all have the same, as when the loss is of their mean."""
    if (grad.ndim, channels) != (3, 2):
        return total.new_ones(len(total))
    sizes = torch.linalg.vector_norm(grad, dim=2, dtype=torch.float32)
    differ = torch.linalg.vector_norm(total, dim=1) < 0.999 * sizes.sum(1)
    return torch.where(differ.any(), sizes.count_nonzero(1), 1).float()


def _compiled_error() -> ValueError:
    return ValueError(
        "track_examples can't follow a compiled model: its hooks would break the graph at every "
        "layer. Turn compiling off while you look for the data."
    )


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
