"""`backward`, with each example's gradient clipped first."""

import warnings
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from funclip._per_example.choices import auto_limit, check_options
from funclip.bridge._compat.torch_autograd import hooks_held_back
from funclip.bridge._compat.torch_tensors import is_fsdp1, under_fsdp2
from funclip.bridge._functional import as_limit
from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._grads.parameters import Parameters, named_parameters
from funclip.bridge._per_example.clip import Batch, norm_of, scaled
from funclip.bridge._per_example.graph import Graph, read_graph
from funclip.bridge._per_example.plan import separate

_warned: set[str] = set()  # of these operators


class Report(NamedTuple):
    """Of one call of `clipped_backward`.

    Attributes:
        grad_norms: each example's gradient norm, before clipping. A masked example's is zero.
        max_norm: the limit, which "auto" has chosen.
    """

    grad_norms: Tensor
    max_norm: float


@torch.compiler.disable
def clipped_backward(
    losses: Tensor,
    parameters_or_module: Parameters,
    max_norm: float | Literal["auto"],
    *,
    reduction: Literal["mean", "sum"] = "mean",
    mask: Tensor | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Report:
    """Like `losses.mean().backward()`, but each example's gradient is clipped first.

    It adds to `.grad`. An example whose gradient is not finite adds nothing. If all are such, the
    mean is NaN, so that the wrapper or a scaler skips the step. A model whose examples mix is
    refused.

    Args:
        losses: one for each example, not yet scaled. A scalar is one example.
        parameters_or_module: those to clip, and to give gradients.
        max_norm: the limit on each example's 2-norm. Infinity only measures. "auto" is as for
            `funclip.clipped_grad`.
        reduction: the "mean" or the "sum" of the clipped gradients.
        mask: False for examples that are padding. The mean is over the others.
        scaler: the gradients are then at its scale, as after `scaler.scale(loss).backward()`.

    Examples:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> losses = model(torch.tensor([[3.0, 4.0], [0.0, 0.2]]))[:, 0]
        >>> bridge.clipped_backward(losses, model, 1.0).grad_norms, model.weight.grad
        (tensor([5.0000, 0.2000]), tensor([[0.3000, 0.5000]]))
    """
    limit = max_norm if isinstance(max_norm, str) else as_limit("max_norm", max_norm)
    check_options(limit, reduction)
    kept = _checked_mask(losses, mask)
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, got {scaler!r}.")
    with torch.enable_grad():
        flat = losses.reshape(-1)
    graph = read_graph(flat, _checked_parameters(parameters_or_module))
    if not graph.parameters:
        raise ValueError("The losses depend on none of these parameters.")
    scale = 1.0 if scaler is None else float(scaler.scale(torch.ones((), device=losses.device)))
    # The seeds of the plain backward pass, so that half precision has the range that it had.
    seeds = torch.full_like(flat, scale / max(1, kept.sum() if reduction == "mean" else 1))

    without_autocast = torch.autocast(losses.device.type, enabled=False)
    with torch.no_grad(), without_autocast, hooks_held_back(graph.parameters):
        batch = _measured(flat, graph, seeds, kept)
        norms = batch.norms / float(seeds[:1].sum() or 1)
        limit = float(auto_limit(norms, np)) if isinstance(limit, str) else limit
        is_good = kept & np.isfinite(norms)
        weights = np.divide(
            limit, norms, out=is_good.astype(float), where=is_good & (norms > limit)
        )
        sums = batch.weighted_sums(weights)
    is_lost = kept & ~is_good
    # Under loss scaling a sound example may overflow. The scaler must see that, to back off.
    overflowed = scale != 1 and (is_lost & flat.isfinite().numpy(force=True)).any()
    if overflowed or (reduction == "mean" and is_lost.any() and not is_good.any()):
        sums = [x * torch.nan for x in sums]
    _accumulate(batch.parameters, sums)
    dtype = torch.promote_types(losses.dtype, torch.float32)
    return Report(torch.tensor(norms, dtype=dtype, device=losses.device).view(losses.shape), limit)


class _Whole:
    """A batch of one example, or of none, needs only the plain pass."""

    def __init__(self, losses: Tensor, graph: Graph, seeds: Tensor, mask: np.ndarray) -> None:
        self.parameters = graph.parameters
        self.grads = torch.autograd.grad(losses, self.parameters, seeds, materialize_grads=True)
        self.norms = np.where(mask, norm_of(self.grads), 0)

    def weighted_sums(self, weights: np.ndarray) -> list[Tensor]:
        return [scaled(x, weights[0]) if weights.any() else torch.zeros_like(x) for x in self.grads]


def _measured(losses: Tensor, graph: Graph, seeds: Tensor, mask: np.ndarray) -> Batch | _Whole:
    if len(losses) < 2:
        return _Whole(losses, graph, seeds, mask)
    found = separate(losses, graph, seeds)
    if new := sorted(found.operators - _warned):
        _warned.update(new)
        warnings.warn(
            f"clipped_backward can't follow the examples through {', '.join(new)}. The result is "
            f"exact, but {len(found.left)} parameters take a backward pass for each example.",
            stacklevel=4,
        )
    return Batch(losses, seeds, found, mask)


def _accumulate(parameters: list[Tensor], sums: list[Tensor]) -> None:
    """Through autograd, so that hooks run and DDP reduces. It takes over a sum that is let go."""

    class Given(torch.autograd.Function):
        @staticmethod
        def forward(context: object, *_: Tensor) -> Tensor:
            return parameters[0].new_zeros(())

        @staticmethod
        def backward(context: object, *_: Tensor) -> tuple[Tensor, ...]:
            return tuple(sums.pop(0).to(p.dtype) for p in parameters)

    with torch.enable_grad():
        Given.apply(*parameters).backward()


def _checked_mask(losses: Tensor, mask: Tensor | None) -> np.ndarray:
    if not (isinstance(losses, Tensor) and losses.is_floating_point() and losses.ndim < 2):
        found = f"{losses.dtype} {tuple(losses.shape)}" if isinstance(losses, Tensor) else losses
        raise ValueError(f"losses must be a real scalar, or one for each example, got {found!r}.")
    if not losses.requires_grad:
        raise ValueError("losses has no graph. Compute it with gradients enabled.")
    if mask is None:
        return np.ones(losses.numel(), bool)
    values = torch.as_tensor(mask).cpu()
    if values.shape != losses.shape or not ((values == 0) | (values == 1)).all():
        raise ValueError(
            f"mask must be True or False for each loss, of shape {tuple(losses.shape)}."
        )
    return values.bool().reshape(-1).numpy()


def _checked_parameters(source: Parameters) -> list[Tensor]:
    is_module = isinstance(source, nn.Module)
    named = named_parameters(source.named_parameters() if is_module else source, stacklevel=3)  # type: ignore[union-attr]
    sharded = under_fsdp2()
    if any(is_dtensor(p) or is_fsdp1(p) or id(p) in sharded for p in named.values()):
        raise ValueError(
            "No rank has an example's whole gradient under FSDP or tensor parallelism. Use DDP, or "
            "clip the batch with bridge.stabilize."
        )
    for name, p in named.items():
        if p.requires_grad and (p.is_complex() or not p.is_leaf):
            raise ValueError(
                f"Parameter {name!r} must be a real leaf tensor, as an nn.Parameter is."
            )
    return [p for p in named.values() if p.requires_grad]
