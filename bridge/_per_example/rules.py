"""Where an operator's results get their owners from, for those that add up no examples.

A rule takes a `Call` and the operator's own arguments, and returns the operator's results. If the
owners don't allow it, it raises `Tangled` before it has changed anything.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._per_example.owners import (
    NOBODY,
    Ledger,
    Owners,
    RowOwners,
    Tangled,
    along,
    collapsed,
    compact,
    merged,
)
from funclip.bridge._per_example.unsummed import tensors_in


class Call(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    cotangents: list[Tensor]  # among the arguments
    ledger: Ledger
    examples: int

    def owners(self, x: Tensor) -> Owners:
        """What is no cotangent, yet is added to one, has been found to be zero."""
        return self.ledger.read(x) if self.ledger.has(x) else np.full([1] * x.ndim, NOBODY)

    def run(self, owners: Owners) -> Any:
        """The results, all with these owners."""
        return self.give(self.operator(*self.args, **self.kwargs), owners)

    def give(self, results: Any, owners: Owners) -> Any:
        for x in tensors_in([results], {}):
            self.ledger.write(x, owners)
        return results

    def rows(self, owners: Owners, shape: Sequence[int]) -> RowOwners:
        """For the leading axes, of this `shape`, taken as one."""
        leading = collapsed(owners, range(len(shape), owners.ndim))
        leading = leading.reshape(leading.shape[: len(shape)])
        return RowOwners(np.broadcast_to(leading, tuple(shape)).ravel(), self.examples)


Rule = Callable[..., Any]


def pointwise(call: Call, *_: Any, **__: Any) -> Any:
    return call.run(merged(*map(call.owners, call.cotangents)))


def of_one_example(call: Call) -> Any:
    """For an operator that is given an axis of a scalar, which has none."""
    each = (collapsed(call.owners(x), range(x.ndim)).reshape(()) for x in call.cotangents)
    return call.run(merged(*each))


def _copy(call: Call, _: Tensor, source: Tensor, *__: Any, **___: Any) -> Any:
    return call.run(call.owners(source))


def _within(axes_of: Callable[..., int | Iterable[int]]) -> Rule:
    """For an operator that mixes values along some axes, and keeps the others apart."""

    def rule(call: Call, *args: Any, **kwargs: Any) -> Any:
        axes = axes_of(*args, **kwargs)
        axes = [axes] if isinstance(axes, int) else list(axes)
        return call.run(merged(*(collapsed(call.owners(x), axes) for x in call.cotangents)))

    return rule


def batched(call: Call, *_: Any, **__: Any) -> Any:
    """For one that works on each entry of the first axis by itself."""
    first = merged(*(collapsed(call.owners(x), range(1, x.ndim)).ravel() for x in call.cotangents))
    results = call.operator(*call.args, **call.kwargs)
    if any(x.shape[:1] != call.cotangents[0].shape[:1] for x in tensors_in([results], {})):
        raise Tangled  # as for an image without a batch axis
    for x in tensors_in([results], {}):
        call.give(x, along(first, 0, x.ndim))
    return results


def _unfold(call: Call, grad: Tensor, shape: Any, axis: int, *_: Any) -> Any:
    if not shape:
        return of_one_example(call)
    return call.run(collapsed(call.owners(grad), [axis % (grad.ndim - 1), -1])[..., 0])


def _moved(call: Call, x: Tensor, axes: Iterable[int], move: Callable[[Tensor], Tensor]) -> Owners:
    """What moves values along these axes, and fills up with zeros, moves their owners too."""
    owners, axes = call.owners(x), {axis % max(1, x.ndim) for axis in axes}
    shape = [x.shape[axis] if axis in axes else n for axis, n in enumerate(owners.shape)]
    return compact(move(torch.from_numpy(np.asarray(owners + 1)).expand(shape)).numpy() - 1)


def _is_elsewhere(owners: Owners, axes: Iterable[int]) -> bool:
    """Whether the examples lie along other axes alone, as they usually do."""
    return owners.size > 1 and all(owners.shape[axis] == 1 for axis in axes)


def _move(axes_of: Callable[..., Iterable[int]]) -> Rule:
    def rule(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        axes = list(axes_of(x, *args, **kwargs))
        if _is_elsewhere(call.owners(x), axes):
            return call.run(call.owners(x))
        on_host = [y.cpu() if isinstance(y, Tensor) else y for y in args]
        return call.run(_moved(call, x, axes, lambda y: call.operator(y, *on_host, **kwargs)))

    return rule


def _embed(call: Call, grad: Tensor, shape: Sequence[int], axis: int, *place: Any) -> Any:
    """The gradient of a slice, or of one entry, within zeros."""
    axis, owners, is_slice = axis % len(shape), call.owners(grad), grad.ndim == len(shape)
    spread = owners if is_slice else np.expand_dims(owners, axis)
    if _is_elsewhere(spread, [axis]):
        return call.run(spread)
    small = [shape[axis] if a == axis else n for a, n in enumerate(spread.shape)]
    return call.run(
        _moved(call, grad, [axis] * is_slice, lambda x: call.operator(x, small, axis, *place))
    )


def _join(call: Call, parts: list[Tensor], axis: int = 0) -> Any:
    is_stack = call.operator is torch.ops.aten.stack.default
    parts = [x for x in parts if is_stack or x.numel()]
    each = [np.expand_dims(call.owners(x), axis) if is_stack else call.owners(x) for x in parts]
    owned = [x for x in each if x.size > 1 or x.item() != NOBODY]
    if all(_is_elsewhere(x, [axis]) and np.array_equal(x, owned[0]) for x in owned):
        return call.run(owned[0] if owned else np.array(NOBODY))
    shape, whole = list(np.max([x.shape for x in each], axis=0)), []
    for part, owners in zip(parts, each, strict=True):
        shape[axis] = 1 if is_stack else part.shape[axis]
        whole.append(np.broadcast_to(owners, shape))
    return call.run(np.concatenate(whole, axis))


def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    indices = as_positions(indices)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    on_host = [None if index is None else index.cpu() for index in indices]
    return call.run(_moved(call, x, axes, lambda y: call.operator(y, on_host)))


def as_positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """With a vector for each axis of a mask."""
    is_mask = (x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices)
    pairs = zip(indices, is_mask, strict=True)
    return [
        y for x, mask in pairs for y in (x.nonzero().unbind(1) if x is not None and mask else [x])
    ]


def _gather(call: Call, x: Tensor, axis: int, index: Tensor, **_: Any) -> Any:
    if not x.ndim:
        return of_one_example(call)
    if not index.numel():  # which may have any shape
        return call.run(np.array(NOBODY))
    owners = call.owners(x)
    if index.ndim and owners.shape[axis] == 1:  # the index may be shorter along the other axes
        return call.run(owners[tuple(map(slice, index.shape))])
    return call.run(_moved(call, x, range(x.ndim), lambda y: y.gather(axis, index.cpu())))


def _padded_axes(x: Tensor, widths: Sequence[int], *_: Any) -> list[int]:
    return [-1 - n for n in range(len(widths) // 2) if any(widths[2 * n : 2 * n + 2])]


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# By the operator's name, which its in-place form shares.
RULES: dict[str, Rule] = {
    **_each("add sub rsub mul div neg where masked_fill nan_to_num clone _to_copy", pointwise),
    **_each("conj_physical _conj_physical complex xlogy special_xlog1py", pointwise),
    **_each("native_dropout_backward _prelu_kernel_backward", pointwise),
    **{
        f"{name}_backward": pointwise
        for name in [
            "binary_cross_entropy",
            "elu",
            "gelu",
            "hardshrink",
            "hardsigmoid",
            "hardswish",
            "hardtanh",
            "huber_loss",
            "leaky_relu",
            "log_sigmoid",
            "logit",
            "mish",
            "mse_loss",
            "rrelu_with_noise",
            "sigmoid",
            "silu",
            "smooth_l1_loss",
            "soft_margin_loss",
            "softplus",
            "softshrink",
            "tanh",
            "threshold",
        ]
    },
    **_each("tril triu", pointwise),
    "copy": _copy,
    **_each("_softmax_backward_data _log_softmax_backward_data", _within(lambda *args: args[2])),
    "glu_backward": _within(lambda *args: args[2]),
    **_each("cumsum _fft_c2c _fft_r2c _fft_c2r", _within(lambda *args, **_: args[1])),
    "unfold_backward": _unfold,
    "flip": _move(lambda _, axes: axes),
    "roll": _move(lambda x, _, axes=(): axes or range(x.ndim)),
    "index_select": _move(lambda _, axis, __: [axis]),
    "constant_pad_nd": _move(_padded_axes),
    **_each("slice_backward select_backward", _embed),
    **_each("cat stack", _join),
    "index": _index,
    "gather": _gather,
}
# Parts of the names of operators that are `batched`, on any device.
BATCHED = (
    *("_scaled_dot_product_", "_pool", "upsample_", "_pad1d", "_pad2d", "_pad3d", "grid_sampler"),
    *("nll_loss", "margin_loss", "im2col", "col2im", "pixel_", "channel_shuffle", "affine_grid"),
)
