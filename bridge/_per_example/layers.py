"""Backward operators of whole layers. Each gives its input's gradient, and sums for its weights.

The signatures of those for CUDA, ROCm and MPS are from torch's native_functions.yaml.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import unfold

from funclip._per_example.choices import factors_pay_off
from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.owners import Owners, RowOwners, Tangled, along, collapsed, merged
from funclip.bridge._per_example.rules import Call, Rule
from funclip.bridge._per_example.sums import added_up, product
from funclip.bridge._per_example.terms import Product
from funclip.bridge._per_example.unsummed import Unsummed

aten = torch.ops.aten


class ExamplesMix(ValueError):
    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(
            f"The examples mix, so none has a gradient of its own: {cause}. {way_out}To clip each "
            "micro-batch as one example instead, pass a scalar loss."
        )


def _of_input(call: Call, owners: Owners, mask_at: int = -1) -> Tensor | None:
    """From the operator itself, with the weights' gradients turned off."""
    args = list(call.args)
    is_wanted, *others = args[mask_at]
    args[mask_at] = [True, *[False] * len(others)]
    return call.give(call.operator(*args)[0], owners) if is_wanted else None


def _convolution(call: Call, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups, wanted = rest
    owners = collapsed(call.owners(grad), range(1, grad.ndim))
    rows = call.rows(owners, grad.shape[:1])

    def of_weight() -> Unsummed:
        tokens, sides = grad[:, 0].numel() // rows.count, (len(weight), weight[0].numel())
        is_plain = x.ndim == 4 and groups == 1 and not transposed
        if is_plain and factors_pay_off(tokens * sum(sides), tokens, weight.numel()):
            patches = unfold(x, weight.shape[2:], dilation, padding, stride)
            left, right = (y.flatten(2).mT.flatten(0, 1) for y in (grad, patches))
            pixels = RowOwners(rows.owners.repeat(patches.shape[2]), rows.count)
            return Unsummed([Product(left, right, pixels, sides)], weight.shape, weight.dtype)
        # One convolution, in which each row of the batch is a group with weights of its own.
        joined = [y.contiguous().view(-1).view(1, -1, *y.shape[2:]) for y in (grad, x)]
        stack = weight.new_empty(len(x) * len(weight), *weight.shape[1:])
        settings = stride, padding, dilation, transposed, output_padding, groups * len(x)
        each = call.operator(*joined, stack, None, *settings, [False, True, False])[1]
        return added_up(rows, each.unflatten(0, (len(x), -1)), weight.dtype)

    return (
        _of_input(call, owners),
        of_weight() if wanted[1] else None,
        added_up(rows, _by_channel(grad), grad.dtype) if wanted[2] else None,
    )


def _mps_convolution(call: Call, x: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> Any:
    """As `convolution_backward`, which picks this kernel again. The transposed one has no bias."""
    padding, *output_padding, stride, dilation, groups, wanted = rest
    is_transposed, extra = bool(output_padding), (*output_padding, [0] * len(stride))[0]
    settings = stride, padding, dilation, is_transposed, extra, groups, [*wanted, False][:3]
    args = grad, x, weight, None, *settings
    general = call._replace(operator=aten.convolution_backward.default, args=args)
    return _convolution(general, *args)[: len(wanted)]


def _linear(call: Call, x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    owners = collapsed(call.owners(grad), [-1])
    rows, flat = call.rows(owners, grad.shape[:-1]), grad.reshape(-1, len(weight))
    terms = product(rows, flat, x.reshape(len(flat), -1)) if wanted[1] else None
    return (
        call.give(grad @ weight, owners) if wanted[0] else None,
        terms and Unsummed(terms, weight.shape, weight.dtype),
        added_up(rows, flat, grad.dtype) if wanted[2] else None,
    )


def _affine(
    call: Call,
    grad: Tensor,
    weight: Tensor | None,
    leading: int,
    normalized: Callable[[], Tensor],
    fold: Callable[[Tensor], Tensor],
    mask_at: int = -1,
) -> Any:
    """A normalization of each entry of the `leading` axes. `fold` sums one to a gain's shape."""
    owners = collapsed(call.owners(grad), range(leading, grad.ndim))
    rows, wanted = call.rows(owners, grad.shape[:leading]), call.args[mask_at]
    dtype = (grad if weight is None else weight).dtype
    terms = [lambda: normalized().mul_(grad), lambda: grad]  # of the gain, and of any bias
    pairs = zip(terms, wanted[1:], strict=False)
    sums = [added_up(rows, fold(term()), dtype) if is_wanted else None for term, is_wanted in pairs]
    return _of_input(call, owners, mask_at), *sums


def _by_channel(x: Tensor) -> Tensor:
    return widen(x)[..., None].flatten(2).sum(2)


def _layer_norm(
    call: Call, grad: Tensor, x: Tensor, shape: Any, mean: Any, scale: Tensor, weight: Any, *_: Any
) -> Any:
    def normalized() -> Tensor:
        return (widen(x) - mean).mul_(scale.reshape(*x.shape[: -len(shape)], *[1] * len(shape)))

    return _affine(
        call, grad, weight, x.ndim - len(shape), normalized, lambda y: y.reshape(-1, *shape)
    )


def _rms_norm(call: Call, grad: Tensor, x: Tensor, shape: Any, scale: Tensor, *rest: Any) -> Any:
    return _layer_norm(call, grad, x, shape, 0, scale, *rest)


def _group_norm(
    call: Call, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> Any:
    def normalized() -> Tensor:
        groups = widen(x).reshape(*mean.shape, -1)
        return (groups - mean[..., None]).mul_(scale[..., None]).reshape(x.shape)

    return _affine(call, grad, weight, 1, normalized, _by_channel)


def _batch_norm(call: Call, grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    mean, variance, _, _, is_training, eps, *_ = rest
    if is_training:
        return _batch_norm_in_training(call)

    def normalized() -> Tensor:
        shape = -1, *[1] * (x.ndim - 2)
        return (widen(x) - mean.view(shape)).mul_((widen(variance) + eps).rsqrt().view(shape))

    return _affine(call, grad, weight, 1, normalized, _by_channel, mask_at=9)


def _batch_norm_in_training(call: Call, *_: Any) -> Any:
    """InstanceNorm passes one row, with the examples among its channels."""
    (grad,) = call.cotangents
    try:
        owners = collapsed(call.owners(grad), [0, *range(2, grad.ndim)])
    except Tangled:
        way_out = "Put it in eval mode, or use GroupNorm. "
        raise ExamplesMix("BatchNorm is training", way_out) from None
    of_input, *of_weights = call.operator(*call.args)
    return call.give(of_input, owners), *call.give(of_weights, owners.ravel())


def _cell(*gates_by_bias: int) -> Rule:
    """A fused step of a recurrence. Its last results are the sums of the gates' gradients."""

    def rule(call: Call, *args: Any) -> Any:
        owners = merged(*(collapsed(call.owners(x), [1]) for x in call.cotangents))
        results = call.give(call.operator(*args[:-1], False)[: -len(gates_by_bias)], owners)
        rows, has_biases = call.rows(owners, results[0].shape[:1]), args[-1]
        gates = [results[n] for n in gates_by_bias]
        return *results, *(added_up(rows, x, x.dtype) if has_biases else None for x in gates)

    return rule


def _lstm(call: Call, *args: Any) -> Any:
    """oneDNN's. Its workspace can't be cut up, so each sequence is run forward again."""
    x, weights, starts, grads, settings = args[0], args[1:5], args[5:7], args[10:13], args[13:-1]
    reverse, mode, width, depth, has_biases, training, both_ways, sizes, batch_first = settings
    forward = reverse, sizes, mode, width, depth, has_biases, both_ways, batch_first, training
    others = ([*range(y.ndim - 2), -1] for y in call.cotangents)
    pairs = zip(call.cotangents, others, strict=True)
    owners = merged(*(collapsed(call.owners(y), axes).ravel() for y, axes in pairs))

    def one(i: int) -> Any:
        given = (x, *starts, *grads)
        own = [None if y is None else y.narrow(-2, i, 1).contiguous() for y in given]
        inputs = own[0], *weights, *own[1:3]
        with torch.enable_grad():  # or it makes no workspace
            *outputs, workspace = aten.mkldnn_rnn_layer(*inputs, *forward)
        return call.operator(*inputs, *outputs, *own[3:], *settings, workspace)

    each = list(zip(*map(one, range(x.shape[1])), strict=True))
    rows = RowOwners(np.broadcast_to(owners, x.shape[1]), call.examples)
    sums = [added_up(rows, torch.stack(y), y[0].dtype) for y in each[1:5]]
    joined = [call.give(torch.cat(y, -2), along(owners, 0, 2)) for y in (each[0], *each[5:])]
    return joined[0], *sums, *joined[1:]


LAYERS: dict[str, Rule] = {
    "convolution_backward": _convolution,
    "mps_convolution_backward": _mps_convolution,
    "mps_convolution_transpose_backward": _mps_convolution,
    "linear_backward": _linear,
    "native_layer_norm_backward": _layer_norm,
    "_fused_rms_norm_backward": _rms_norm,
    "native_group_norm_backward": _group_norm,
    "native_batch_norm_backward": _batch_norm,
    "batch_norm_backward": _batch_norm,
    # In eval mode, autograd calls the native one in place of these two.
    "cudnn_batch_norm_backward": _batch_norm_in_training,
    "miopen_batch_norm_backward": _batch_norm_in_training,
    "_thnn_fused_lstm_cell_backward_impl": _cell(0),
    "_thnn_fused_gru_cell_backward": _cell(0, 1),
    "mkldnn_rnn_layer_backward": _lstm,
}
