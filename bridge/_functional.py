"""Replacements for the clipping functions of `torch.nn.utils`."""

import itertools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from funclip._base.checks import check_number
from funclip._base.order import EUCLIDEAN, Order
from funclip._observe.log_lines import log_interval
from funclip.bridge._compat.torch_tensors import check_not_traced, is_traced
from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._grads.parameters import Tensors, as_list, distinct, parameter_list
from funclip.bridge._operators import operands, operator
from funclip.bridge._ranks.gradients import gather
from funclip.bridge._ranks.groups import NO_GROUPS, Groups, ParamToGroups
from funclip.bridge._step.report import log_step
from funclip.bridge._step.step import Step, stateless_decider

_logged_calls = itertools.count(1)  # a function has no state in which to count its steps


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    param_to_pgs: ParamToGroups | None = None,
    pipeline_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Multiply the gradients in place by `min(1, max_norm / (norm + 1e-6))`.

    Args:
        parameters: a tensor or an iterable of tensors, whose `.grad` are clipped.
        max_norm: the limit. An infinite one only measures.
        norm_type: the order p: any number, or text such as "inf".
        error_if_nonfinite: raise, with the gradients untouched, if the norm is NaN or inf.
        foreach: False multiplies the tensors one by one.
        param_to_pgs: for each plain parameter that is a shard, the groups that it is split over.
        pipeline_group: a group with one rank of each pipeline stage.

    Returns:
        The norm before clipping: a plain scalar tensor on the first gradient's device.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> bridge.clip_grad_norm_([weight], 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    parameters = as_list("parameters", parameters, stacklevel=2)
    if (
        is_traced()
        and not (param_to_pgs or pipeline_group)
        and (grads := operands(parameters, True))
    ):
        limit = _as_tensor(max_norm)
        return _clip_norm_(grads, limit, None, float(norm_type), error_if_nonfinite, foreach)
    limit_, order = as_limit("max_norm", max_norm), Order.parse(norm_type)
    groups = Groups.of(param_to_pgs, pipeline_group)
    parameters = parameter_list(parameters)
    return _run(parameters, None, groups, order, limit_, error_if_nonfinite, foreach)


def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    param_to_pgs: ParamToGroups | None = None,
    pipeline_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """The norm of the tensors themselves, taken as one vector.

    The arguments are those of `clip_grad_norm_`. The keys of `param_to_pgs` may be the tensors, or
    the parameters whose gradients they are. `foreach` has nothing to choose here.
    """
    tensors = as_list("tensors", tensors, stacklevel=2)
    if is_traced() and not (param_to_pgs or pipeline_group) and (found := operands(tensors, False)):
        return _total_norm([x.detach() for x in found], float(norm_type), error_if_nonfinite)
    order, groups = Order.parse(norm_type), Groups.of(param_to_pgs, pipeline_group)
    tensors = distinct("tensors", tensors)
    owners = {id(p.grad): p for p in param_to_pgs or () if p.is_leaf}
    parameters = [owners.get(id(t), t) for t in tensors]
    return _run(parameters, tensors, groups, order, None, error_if_nonfinite)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Multiply the gradients in place by `min(1, max_norm / (total_norm + 1e-6))`."""
    if not isinstance(total_norm, Tensor) or total_norm.numel() != 1:
        raise TypeError(f"total_norm must be a tensor with one value, got {total_norm!r}.")
    parameters = as_list("parameters", parameters, stacklevel=2)
    total = (total_norm.full_tensor() if is_dtensor(total_norm) else total_norm).detach()
    if is_traced() and (grads := operands(parameters, True)):
        _clip_norm_(grads, _as_tensor(max_norm), total, 2.0, False, foreach)
        return
    limit, parameters = as_limit("max_norm", max_norm), parameter_list(parameters)
    _run(parameters, None, NO_GROUPS, EUCLIDEAN, limit, False, foreach, total)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp the gradients in place to `[-clip_value, clip_value]`.

    One clamp a tensor makes half the passes of torch's `foreach` form, so that is never used.
    """
    parameters = as_list("parameters", parameters, stacklevel=2)
    if is_traced() and (grads := operands(parameters, True)):
        _clip_value_(grads, _as_tensor(clip_value))
    else:
        limit = as_limit("clip_value", clip_value)
        _clamp(parameter_list(parameters), None, limit)


def as_limit(name: str, value: object) -> float:
    try:
        limit = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, got {value!r}.") from None
    check_number(name, limit, "zero or more", lambda x: x >= 0)
    return limit


@torch.compiler.disable
@torch.no_grad()
def _run(
    parameters: list[Tensor],
    grads: list[Tensor] | None,
    groups: Groups,
    order: Order,
    limit: float | None,
    error_if_nonfinite: bool,
    foreach: bool | None = None,
    total: Tensor | None = None,
) -> Tensor:
    """Without a `limit`, only measure. Given the `total` norm, only clip."""
    check_not_traced()
    every = log_interval("every", None) if limit is not None and total is None else 0
    float64 = total is not None and total.dtype == torch.float64
    gradients = gather(parameters, groups, grads, float64, raising=error_if_nonfinite)
    if gradients.shape_only is not None:
        return gradients.shape_only
    step = Step(stateless_decider(order), gradients)
    if total is None:
        step.measure()
    else:
        step.norms = total.reshape(1, 1).to(gradients.dtype)
    step.decide(None, limit=None if limit is None else np.array(limit))
    if error_if_nonfinite:
        step.check_finite()
    if limit is not None:
        step.apply_(foreach)
    if every and (count := next(_logged_calls)) % every == 0:
        log_step(count, step.verdict._asdict() | {"clip_threshold": limit, "skipped": None})
    return step.norm()


@torch.compiler.disable
@torch.no_grad()
def _clamp(parameters: list[Tensor], grads: list[Tensor] | None, limit: float) -> None:
    check_not_traced()
    gradients = gather(parameters, NO_GROUPS, grads)
    gradients.check_real()
    if gradients.shape_only is None:
        gradients.clamp_(limit)


def _as_tensor(limit: Any) -> Tensor:
    """For an operator. torch.compile would make a graph for each value of a float."""
    return (
        limit
        if isinstance(limit, Tensor)
        else torch.ones((), dtype=torch.float64, device="cpu") * limit
    )


@operator
def _clip_norm_(
    tensors: list[Tensor],
    limit: Tensor,
    total: Tensor | None,
    order: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
) -> Tensor:
    settings = Order.parse(order), as_limit("max_norm", limit), error_if_nonfinite
    return _run(tensors, tensors, NO_GROUPS, *settings, foreach, total)


@operator
def _total_norm(tensors: list[Tensor], order: float, error_if_nonfinite: bool) -> Tensor:
    return _run(tensors, tensors, NO_GROUPS, Order.parse(order), None, error_if_nonfinite)


@operator
def _clip_value_(tensors: list[Tensor], limit: Tensor) -> None:
    _clamp(tensors, tensors, as_limit("clip_value", limit))
