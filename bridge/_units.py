"""adaptive_grad_clip on torch's layout: XLA finds a factor for each unit, and torch multiplies."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.typing import ArrayLike
from torch import Tensor

from funclip._combine import Norms
from funclip._order import EUCLIDEAN
from funclip._shards import Spread
from funclip._units import Units, ratio_factor, unit_factor
from funclip.bridge._dlpack import on_host, running_on, to_jax, to_torch
from funclip.bridge._dtensor import is_dtensor, local_part, sharded_dims
from funclip.bridge._gradients import Gradients
from funclip.bridge._views import stored_values


def check_units(units: Units, names: Sequence[str], gradients: Gradients) -> None:
    for name, p, grad in zip(names, gradients.parameters, gradients.local, strict=True):
        axes, fault = units.axes(name, tuple(p.shape), output_axis_first=True), None
        if grad is not None and stored_values(grad) is not grad:
            fault = "its gradient is sparse or expanded"
        elif is_dtensor(p) and is_dtensor(p.grad) and p.grad.placements != p.placements:
            fault = "its gradient is placed differently"
        elif gradients.groups.spread_of.get(id(p)):
            fault = "param_to_pgs doesn't say whether its units are split between ranks"
        elif len(axes) < p.ndim and sharded_dims(p) & set(axes):
            fault = "its units are split between ranks"
        if fault:
            raise ValueError(f"adaptive_grad_clip can't clip {name!r}: {fault}.")


def clip_units_(
    units: Units, gradients: Gradients, norms: Norms, limit: Array, eps: ArrayLike, mine: slice
) -> list[Tensor | None]:
    """Returns how much each unit lost. All ranks must call together."""
    weights = [local_part(p) for p in gradients.parameters]
    axes = [units.axes("", tuple(p.shape), output_axis_first=True) for p in gradients.parameters]
    # A tensor that is one unit needs only its two norms, which may then come from many ranks.
    single = [w if len(a) == w.ndim else None for w, a in zip(weights, axes, strict=True)]
    weight_norms = gradients.norms(EUCLIDEAN, of=single).leaves
    by_leaf = to_torch(_leaf_factors(norms.leaves, weight_norms, limit, eps))[mine]
    losses: list[Tensor | None] = []
    for i, grad in enumerate(gradients.local):
        if grad is None or not grad.numel():
            losses.append(None)
            continue
        factor = by_leaf[i].to(grad.device)
        if single[i] is None:
            local = to_jax(to_torch(limit).to(grad.device))
            with running_on(grad.device):
                factor = to_torch(
                    _unit_factors(to_jax(grad), to_jax(weights[i]), local, eps, axes[i])
                )
        if not on_host(grad.device) or (factor != 1).any():
            torch.atleast_1d(grad).mul_(torch.atleast_1d(factor))
        losses.append(1 - factor)
    return losses


@jax.jit
def _leaf_factors(grad_norms: Array, weight_norms: Array, limit: Array, eps: ArrayLike) -> Array:
    return jnp.multiply(*ratio_factor(grad_norms, weight_norms, limit, eps))


@partial(jax.jit, static_argnames="axes")
def _unit_factors(
    grad: Array, weight: Array, limit: Array, eps: ArrayLike, axes: tuple[int, ...]
) -> Array:
    return jnp.multiply(*unit_factor(grad, weight, limit, eps, axes, Spread()))
