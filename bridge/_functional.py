"""Replacements for the clipping functions of `torch.nn.utils`."""

import itertools

import jax
import jax.numpy as jnp
import torch
import torch.distributed as dist
from jax import Array
from torch import Tensor

from funclip._checks import check_number
from funclip._decide import clip_factor
from funclip._logging import log_interval
from funclip._order import Order
from funclip.bridge._apply import scale_
from funclip.bridge._dlpack import running_on, to_jax, to_torch
from funclip.bridge._dtensor import is_dtensor
from funclip.bridge._gradients import Gradients, owned
from funclip.bridge._groups import Groups, ParamToGroups
from funclip.bridge._parameters import Tensors, as_list, distinct, parameter_list
from funclip.bridge._report import log_step, raise_if_nonfinite

TORCH_EPS = 1e-6  # what torch adds to the norm before it divides
_logged_calls = itertools.count(1)  # a function has no state in which to count its steps


@torch.compiler.disable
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

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> bridge.clip_grad_norm_([weight], 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    limit, order = as_limit("max_norm", max_norm), Order.parse(norm_type)
    groups, every = Groups(param_to_pgs, pipeline_group), log_interval("every", None)
    parameters = parameter_list(parameters, stacklevel=3)
    with torch.no_grad():
        gradients = Gradients(parameters, groups)
        norms = gradients.norms(order)
        norm = owned(norms.total)
        if error_if_nonfinite:
            raise_if_nonfinite(norm, gradients, order)
        with running_on(gradients.device):
            factor = to_torch(_factor(norms.total, limit))
            scale_(gradients.kinds, factor, foreach)
    if every and (step := next(_logged_calls)) % every == 0:
        parts = {"sharded_grad_norm": norms.sharded, "replicated_grad_norm": norms.replicated}
        decision = {"clip_threshold": limit, "clip_scale": factor.double().prod()}
        log_step(step, {"grad_norm": norm, **parts, **decision})
    return norm


@torch.compiler.disable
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
    the parameters whose gradients they are. XLA measures, so `foreach` has nothing to choose.
    """
    order = Order.parse(norm_type)
    groups = Groups(param_to_pgs, pipeline_group)
    tensors = distinct("tensors", as_list("tensors", tensors, stacklevel=3))
    owners = {id(p.grad): p for p in param_to_pgs or () if p.is_leaf}
    with torch.no_grad():
        gradients = Gradients([owners.get(id(t), t) for t in tensors], groups, grads=tensors)
        norm = owned(gradients.norms(order).total)
        if error_if_nonfinite:
            raise_if_nonfinite(norm, gradients, order)
    return norm


@torch.compiler.disable
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Multiply the gradients in place by `min(1, max_norm / (total_norm + 1e-6))`."""
    limit = as_limit("max_norm", max_norm)
    if not isinstance(total_norm, Tensor) or total_norm.numel() != 1:
        raise TypeError(f"total_norm must be a tensor with one value, got {total_norm!r}.")
    parameters = parameter_list(parameters, stacklevel=3)
    with torch.no_grad():
        gradients = _local_gradients(parameters)
        total = total_norm.full_tensor() if is_dtensor(total_norm) else total_norm
        total = total.to(gradients.device, torch.promote_types(total.dtype, torch.float32))
        with running_on(gradients.device):
            scale_(gradients.kinds, to_torch(_factor(to_jax(total.reshape(())), limit)), foreach)


@torch.compiler.disable
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp the gradients in place to `[-clip_value, clip_value]`.

    One clamp a tensor makes half the passes of torch's `foreach` form, so that is never used.
    """
    limit = as_limit("clip_value", clip_value)
    parameters = parameter_list(parameters, stacklevel=3)
    with torch.no_grad():
        gradients = _local_gradients(parameters)
        gradients.check_real()
        gradients.clamp_(limit)


def as_limit(name: str, value: object) -> float:
    try:
        limit = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, got {value!r}.") from None
    check_number(name, limit, "zero or more", lambda x: x >= 0)
    return limit


def _local_gradients(parameters: list[Tensor]) -> Gradients:
    """For work that takes no norm, and so need not know whether plain tensors are shards."""
    return Gradients(parameters, Groups({p: [] for p in parameters}))


@jax.jit
def _factor(norm: Array, limit: float) -> Array:
    return jnp.stack(clip_factor(norm + TORCH_EPS, jnp.asarray(limit, norm.dtype)))
