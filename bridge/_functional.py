"""Replacements for the clipping functions of `torch.nn.utils`."""

import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor

from funclip._base.checks import check_number
from funclip._base.order import EUCLIDEAN, Order
from funclip._observe.log_lines import log_interval, log_line
from funclip.bridge._compat.torch_tensors import check_not_traced, is_traced
from funclip.bridge._distributed.collectives import rank
from funclip.bridge._distributed.gradients import collect
from funclip.bridge._distributed.groups import NO_GROUPS, Groups, ParamToGroups
from funclip.bridge._engine.decision import Inputs
from funclip.bridge._engine.errors import check_finite
from funclip.bridge._engine.fixed import FixedLimit
from funclip.bridge._grads.gradients import PartNorms, is_dtensor
from funclip.bridge._grads.parameters import Tensors, as_list, distinct, parameter_list
from funclip.bridge._operators import operands, operator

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

    Notes:
        - Unlike torch 2.13, order 0 counts values and not tensors, and a NaN or inf shows under
          every order. Empty and `meta` gradients are passed over, and sparse and expanded ones are
          clipped. An infinite limit leaves even non-finite gradients untouched.
        - A parameter listed twice counts once, and gradients that share memory are each clipped as
          if alone. A negative or NaN limit, a spent iterator, and gradients in place of parameters
          are a ValueError.
        - On an accelerator with float64 it never waits, and a CUDA graph can capture it.
        - It works inside `torch.compile(fullgraph=True)`, `make_fx` and `torch.func`; with DTensors
          or process groups it is a graph break. If all gradients are `meta` or fake, so is the
          norm. Your own JAX settings, such as a mesh or `debug_nans`, don't reach it.
        - Across ranks, the collectives follow the parameters and `param_to_pgs`, and not the
          gradients: a small gather for each group and for the pipeline, one more for each mesh
          dimension, and under a scaler one more for each group. Every rank must list the parameters
          that have several groups, and those groups, in the same order.
        - `Partial` gradients are added up in one more all-reduce, on a copy. Copies that disagree,
          through a NaN or a None on one rank, count as the largest. An error for a non-finite norm
          names the leaves of the rank that raises it.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> bridge.clip_grad_norm_([weight], 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    parameters = as_list("parameters", parameters, stacklevel=2)
    has_groups = bool(param_to_pgs or pipeline_group)
    if is_traced() and not has_groups and (grads := operands(parameters, take_grads=True)):
        bound = _as_tensor(max_norm)
        return _clip_norm_(grads, bound, None, float(norm_type), error_if_nonfinite, foreach)
    return _run(
        parameter_list(parameters),
        limit=as_limit("max_norm", max_norm),
        order=Order.parse(norm_type),
        groups=Groups.of(param_to_pgs, pipeline_group),
        error_if_nonfinite=error_if_nonfinite,
        foreach=foreach,
    )


def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
    *,
    param_to_pgs: ParamToGroups | None = None,
    pipeline_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """The norm of the tensors themselves, taken as one vector.

    The arguments are those of `clip_grad_norm_`. The keys of `param_to_pgs` may be the tensors, or
    the parameters whose gradients they are. `foreach` has nothing to choose here. The result has
    the `dtype`, if one is given, and float64 also makes it that accurate.

    Notes:
        - It sees only the tensors that it is given, so all ranks must give it the same DTensors.
    """
    tensors = as_list("tensors", tensors, stacklevel=2)
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise TypeError(f"dtype must be a real floating-point dtype or None, got {dtype!r}.")
    has_groups, float64 = bool(param_to_pgs or pipeline_group), dtype == torch.float64
    if is_traced() and not has_groups and (values := operands(tensors, take_grads=False)):
        least = torch.float64 if float64 else torch.bool  # which every dtype is wider than
        values = [x.detach().to(torch.promote_types(x.dtype, least)) for x in values]
        norm = _total_norm(values, float(norm_type), error_if_nonfinite)
    else:
        groups, tensors = Groups.of(param_to_pgs, pipeline_group), distinct("tensors", tensors)
        owners = {id(p.grad): p for p in param_to_pgs or () if p.is_leaf}
        norm = _run(
            [owners.get(id(x), x) for x in tensors],
            tensors,
            order=Order.parse(norm_type),
            groups=groups,
            error_if_nonfinite=error_if_nonfinite,
            float64=float64,
        )
    return norm if dtype is None else norm.to(dtype)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Multiply the gradients in place by `min(1, max_norm / (total_norm + 1e-6))`."""
    if not isinstance(total_norm, Tensor) or total_norm.numel() != 1:
        raise TypeError(f"total_norm must be a tensor with one value, got {total_norm!r}.")
    parameters = as_list("parameters", parameters, stacklevel=2)
    total = (total_norm.full_tensor() if is_dtensor(total_norm) else total_norm).detach()
    if is_traced() and (grads := operands(parameters, take_grads=True)):
        _clip_norm_(grads, _as_tensor(max_norm), total, 2.0, False, foreach)
        return
    limit = as_limit("max_norm", max_norm)
    _run(parameter_list(parameters), limit=limit, foreach=foreach, total=total)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp the gradients in place to `[-clip_value, clip_value]`.

    One clamp a tensor makes half the passes of torch's `foreach` form, so that is never used.
    """
    parameters = as_list("parameters", parameters, stacklevel=2)
    if is_traced() and (grads := operands(parameters, take_grads=True)):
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
    grads: list[Tensor] | None = None,
    *,
    limit: float | None = None,
    order: Order = EUCLIDEAN,
    groups: Groups = NO_GROUPS,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    total: Tensor | None = None,
    float64: bool = False,
) -> Tensor:
    """The four steps, with no state. Without a `limit`, only measure; given `total`, only clip."""
    check_not_traced()
    is_whole_step = limit is not None and total is None
    log_every = log_interval("every", None) if is_whole_step else 0
    float64 = float64 or (total is not None and total.dtype == torch.float64)
    gradients = collect(parameters, groups, grads, float64)
    if gradients.shape_only is not None:
        return gradients.shape_only

    norms = (
        gradients.norms(order) if total is None else PartNorms(total.reshape(1).to(gradients.dtype))
    )
    answer = FixedLimit(math.inf if limit is None else limit, order).answer(
        Inputs(norms), gradients
    )
    if error_if_nonfinite:
        check_finite(answer.read(), gradients, order, names=())
    if limit is not None:
        gradients.scale_(answer.factor, foreach)
    if log_every and (count := next(_logged_calls)) % log_every == 0:
        line = answer.read()._asdict() | {"clip_threshold": limit, "skipped": None}
        log_line(rank(), count, line)
    return answer.norm(gradients)


@torch.compiler.disable
@torch.no_grad()
def _clamp(parameters: list[Tensor], grads: list[Tensor] | None, limit: float) -> None:
    check_not_traced()
    gradients = collect(parameters, NO_GROUPS, grads)
    gradients.check_real()
    if gradients.shape_only is None:
        gradients.clamp_(limit)


def _as_tensor(limit: Tensor | float) -> Tensor:
    """For an operator. torch.compile would make a graph for each value of a float."""
    if isinstance(limit, Tensor):
        return limit
    return torch.ones((), dtype=torch.float64, device="cpu") * limit


@operator
def _clip_norm_(
    tensors: list[Tensor],
    limit: Tensor,
    total: Tensor | None,
    order: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
) -> Tensor:
    return _run(
        tensors,
        tensors,
        limit=as_limit("max_norm", limit),
        order=Order.parse(order),
        error_if_nonfinite=error_if_nonfinite,
        foreach=foreach,
        total=total,
    )


@operator
def _total_norm(tensors: list[Tensor], order: float, error_if_nonfinite: bool) -> Tensor:
    return _run(tensors, tensors, order=Order.parse(order), error_if_nonfinite=error_if_nonfinite)


@operator
def _clip_value_(tensors: list[Tensor], limit: Tensor) -> None:
    _clamp(tensors, tensors, as_limit("clip_value", limit))
