"""Backward operators of whole layers. Each gives its input's gradient, and sums for its weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import unfold

from funclip._per_example.choices import factors_pay_off
from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.owners import Rows
from funclip.bridge._per_example.sums import IsCotangent, Matcher, Sum, added_up
from funclip.bridge._per_example.terms import Product
from funclip.bridge._per_example.unsummed import Unsummed

aten = torch.ops.aten


class ExamplesMix(ValueError):
    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(
            f"The examples mix, so none has a gradient of its own: {cause}. {way_out}To clip each "
            "micro-batch as one example instead, pass a scalar loss."
        )


def _convolution(operator: Any, _: IsCotangent, *args: Any) -> Sum:
    grad, x, weight, _, stride, padding, dilation, transposed, output_padding, groups, wanted = args

    def of_weight(rows: Rows) -> Unsummed:
        tokens, sides = grad[:, 0].numel() // rows.count, (len(weight), weight[0].numel())
        is_plain = x.ndim == 4 and groups == 1 and not transposed
        if is_plain and factors_pay_off(tokens * sum(sides), tokens, weight.numel()):
            patches = unfold(x, weight.shape[2:], dilation, padding, stride)
            left, right = (rows.by_example(y.flatten(2).mT).flatten(1, 2) for y in (grad, patches))
            return Unsummed([Product(left, right, sides)], weight.shape, weight.dtype)
        # One convolution, in which each row of the batch is a group with weights of its own.
        joined = [y.flatten(0, 1)[None] for y in (grad, x)]
        stack = weight.new_empty(len(x) * len(weight), *weight.shape[1:])
        settings = stride, padding, dilation, transposed, output_padding, groups * len(x)
        each = operator(*joined, stack, None, *settings, [False, True, False])[1]
        return added_up(rows, each.unflatten(0, (len(x), -1)), weight.dtype)

    def unsummed(rows: Rows) -> Any:
        return (
            operator(*args[:-1], [True, False, False])[0] if wanted[0] else None,
            of_weight(rows) if wanted[1] else None,
            added_up(rows, _by_channel(grad), grad.dtype) if wanted[2] else None,
        )

    return Sum(lambda: [grad], unsummed, "layer")


def _affine(operator: Any, args: Any, weight: Any, grad: Tensor, normalized: Any, fold: Any) -> Sum:
    """A normalization's gain and bias. `fold` sums each row down to the shape of those."""

    def unsummed(rows: Rows) -> Any:
        wanted, dtype = args[-1], (grad if weight is None else weight).dtype
        return (
            operator(*args[:-1], [True, False, False])[0] if wanted[0] else None,
            added_up(rows, fold(normalized().mul_(grad)), dtype) if wanted[1] else None,
            added_up(rows, fold(grad), dtype) if wanted[2] else None,
        )

    return Sum(lambda: [fold(grad.abs())], unsummed, "layer")


def _by_channel(x: Tensor) -> Tensor:
    return widen(x)[..., None].flatten(2).sum(2)


def _layer_norm(operator: Any, _: IsCotangent, *args: Any) -> Sum:
    grad, x, shape, mean, scale, weight = args[:6]

    def normalized() -> Tensor:
        return (widen(x) - mean).mul_(scale)

    return _affine(operator, args, weight, grad, normalized, lambda y: y.reshape(-1, *shape))


def _group_norm(operator: Any, _: IsCotangent, *args: Any) -> Sum:
    grad, x, mean, scale, weight = args[:5]

    def normalized() -> Tensor:
        groups = widen(x).reshape(*mean.shape, -1)
        return (groups - mean[..., None]).mul_(scale[..., None]).reshape(x.shape)

    return _affine(operator, args, weight, grad, normalized, _by_channel)


def _batch_norm(operator: Any, _: IsCotangent, *args: Any) -> Sum | None:
    grad, x, weight, mean, variance, _, _, is_training, eps, _ = args
    if is_training:
        _batch_norm_in_training(operator, _, grad)
        return None

    def normalized() -> Tensor:
        shape = -1, *[1] * (x.ndim - 2)
        return (widen(x) - mean.view(shape)).mul_((widen(variance) + eps).rsqrt().view(shape))

    return _affine(operator, args, weight, grad, normalized, _by_channel)


def _batch_norm_in_training(_: Any, __: Any, x: Tensor, *___: Any) -> None:
    if len(x) > 1:  # InstanceNorm passes one row, with the examples among its channels
        raise ExamplesMix("BatchNorm is training", "Put it in eval mode, or use GroupNorm. ")


def _lstm(operator: Any, _: IsCotangent, *args: Any) -> Sum:
    """oneDNN's. Its workspace can't be cut up, so each sequence is run forward again."""
    x, weights, starts, grads, settings = args[0], args[1:5], args[5:7], args[10:13], args[13:-1]
    reverse, mode, width, depth, has_biases, training, both_ways, sizes, batch_first = settings
    forward = reverse, sizes, mode, width, depth, has_biases, both_ways, batch_first, training

    def cotangent() -> list[Tensor]:
        return [torch.cat([y.movedim(-2, 0).flatten(1) for y in grads if y is not None], 1)]

    def one(i: int) -> Any:
        given = (x, *starts, *grads)
        own = [None if y is None else y.narrow(-2, i, 1).contiguous() for y in given]
        inputs = own[0], *weights, *own[1:3]
        with torch.enable_grad():  # or it makes no workspace
            *outputs, workspace = aten.mkldnn_rnn_layer(*inputs, *forward)
        return operator(*inputs, *outputs, *own[3:], *settings, workspace)

    def unsummed(rows: Rows) -> Any:
        each = list(zip(*map(one, range(x.shape[1])), strict=True))
        sums = [added_up(rows, torch.stack(y), y[0].dtype) for y in each[1:5]]
        return torch.cat(each[0], -2), *sums, *(torch.cat(y, -2) for y in each[5:])

    return Sum(cotangent, unsummed, "layer")


LAYERS: dict[Any, Matcher] = {
    aten.convolution_backward.default: _convolution,
    aten.native_layer_norm_backward.default: _layer_norm,
    aten.native_group_norm_backward.default: _group_norm,
    aten.native_batch_norm_backward.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_in_training,
    aten.mkldnn_rnn_layer_backward.default: _lstm,
}
