"""`backward`, with each example's gradient clipped first."""

import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from funclip._incidents.layers import listing
from funclip._per_example.choices import (
    auto_limit,
    check_can_choose_limit,
    check_options,
    example_factors,
)
from funclip.bridge._compat.torch_autograd import hooks_held_back
from funclip.bridge._compat.torch_tensors import is_fsdp1, under_fsdp2
from funclip.bridge._functional import as_limit
from funclip.bridge._grads.devices import upload
from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._grads.parameters import Parameters, named_parameters
from funclip.bridge._per_example.accumulate import accumulate, refusing_together
from funclip.bridge._per_example.clip import ExampleGradients, norm_of, scaled
from funclip.bridge._per_example.custom import refusing_other_passes, watching_nodes
from funclip.bridge._per_example.graph import NO_DATA_PARALLEL, Graph, leaves_below, read_graph
from funclip.bridge._per_example.terms import Gradient
from funclip.bridge._per_example.trace import Shared, Trace, storages
from funclip.bridge._per_example.unsummed import Unsummed

_ROUNDING = 1.05  # more than bfloat16 can add to a norm that isn't doubtful
_SHARED = (
    " Each example is compared there with rows that were encoded for all. If those come from the "
    "batch, as in a contrastive loss, the examples mix: each loss is clipped, but an example also "
    "acts through the others' losses. If they are constants, make them a buffer of the module."
)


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

    Notes:
        - Hooks on parameters run once, on the clipped sum. A frozen part ahead of all that trains
          is taken as data, since mixing shows only in the backward pass.
        - Also refused: a hook on an activation that isn't linear, or writes in place; a hidden
          kernel that overwrites what it saved, as Liger's do, or lies in a checkpoint; a function
          that calls `backward`, as Reformer's does; `DataParallel`, DDP's `static_graph`, and
          Opacus's wrapped module.
        - Given the DDP module, a refusal on one rank raises on all, and clears `.grad`. Under
          `no_sync` only that rank raises.
        - If an operator that runs once for each example has itself read a NaN, the step is skipped.
        - Each call waits for the device, to read the norms, and so does indexing that moves rows.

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
    if isinstance(limit, str):
        check_can_choose_limit(losses.numel())
    weights = kept / max(1, kept.sum() if reduction == "mean" else 1)
    choose = (lambda norms: auto_limit(norms, np)) if isinstance(limit, str) else lambda _: limit
    return weighted_backward(
        losses, parameters_or_module, choose, weights, scaler, reduction == "mean"
    )


def weighted_backward(
    losses: Tensor,
    source: Parameters,
    choose_limit: Callable[[np.ndarray], float],
    weights: np.ndarray,
    scaler: torch.amp.GradScaler | None,
    needs_one: bool,
) -> Report:
    """For `(losses * weights).sum()`. The norms and the limit are without the `weights`."""
    named = _checked_parameters(source)
    with torch.enable_grad():
        flat = losses.reshape(-1)
    graph = read_graph(flat, list(named.values()))
    if not graph.parameters:
        raise ValueError("The losses depend on none of these parameters.")
    scale = 1.0 if scaler is None else float(scaler.scale(torch.ones((), device=losses.device)))
    # The seeds of the plain backward pass, so that half precision has the range that it had.
    seeds, mask = torch.from_numpy(scale * weights).to(flat.dtype), weights > 0

    without_autocast = torch.autocast(losses.device.type, enabled=False)
    with refusing_together(source, graph.parameters), torch.no_grad(), without_autocast:
        batch = _measured(flat, graph, source, named, upload(seeds, flat.device), mask)
        norms = batch.norms / np.where(mask, seeds.double().numpy(), 1)
        limit, values = float(choose_limit(norms)), flat.cpu().double().numpy(force=True)
        is_kept, factor = example_factors(norms, limit, mask, values, scale != 1, needs_one, np)
        is_void = bool(np.isnan(factor.value).any())
        factors = np.where(is_kept & (not is_void), factor.value * factor.shift, 0)
        sums = batch.weighted_sums(
            factors, may_round=bool((norms[is_kept] * _ROUNDING < limit).all())
        )
    accumulate(source, batch.parameters, [x * torch.nan for x in sums] if is_void else sums)
    dtype = torch.promote_types(losses.dtype, torch.float32)
    return Report(
        upload(torch.from_numpy(norms).to(dtype), losses.device).view(losses.shape), limit
    )


class _Whole:
    """A batch of one example, or of none, needs only the plain pass."""

    def __init__(self, parameters: list[Tensor], grads: list[Tensor], mask: np.ndarray) -> None:
        self.parameters, self.grads = parameters, grads
        self.norms = np.where(mask, norm_of(grads), 0)

    def weighted_sums(self, weights: np.ndarray, may_round: bool) -> list[Tensor]:
        return [scaled(x, weights[0]) if weights.any() else torch.zeros_like(x) for x in self.grads]


def _measured(
    losses: Tensor,
    graph: Graph,
    source: Parameters,
    named: dict[str, Tensor],
    seeds: Tensor,
    mask: np.ndarray,
) -> ExampleGradients | _Whole:
    if len(losses) < 2:
        pairs = zip(graph.parameters, _gradients(losses, graph, named, seeds), strict=True)
        return _Whole(
            graph.parameters, [torch.zeros_like(p) if x is None else x for p, x in pairs], mask
        )
    trace = Trace(len(losses), copies_factors=bool(graph.custom))
    trace.ledger.write(seeds, np.arange(len(seeds)))
    with watching_nodes(graph, trace), trace:
        grads = _gradients(losses, graph, named, seeds)
    pairs = zip(graph.parameters, grads, strict=True)
    gradients = [_by_example(trace, p, grad) for p, grad in pairs if grad is not None]
    del grads, pairs  # or the factors would stay until all the sums are made
    _warn_if_slow(trace, _made_from_data(trace.shared, graph, source), named)
    batch = ExampleGradients(gradients, mask, losses.device)
    if trace.has_strays:  # blame the examples whose loss is bad, or failing those, all
        is_bad = ~losses.isfinite().numpy(force=True)
        batch.norms[mask & (is_bad if is_bad.any() else np.isfinite(batch.norms).all())] = np.nan
    return batch


def _gradients(
    losses: Tensor, graph: Graph, named: dict[str, Tensor], seeds: Tensor
) -> tuple[Tensor | None, ...]:
    """On this thread, whatever the devices. A custom function may hide parameters, so all run."""
    parameters = list(named.values())
    hides_some = bool(graph.custom) and len(graph.parameters) < len(parameters)
    wanted = graph.parameters + graph.other_leaves * hides_some
    with (
        hooks_held_back(graph.parameters),
        refusing_other_passes(losses, parameters if graph.custom else []),
        torch.autograd.set_multithreading_enabled(False),
    ):
        return torch.autograd.grad(losses, wanted, seeds, allow_unused=True)[
            : len(graph.parameters)
        ]


def _by_example(trace: Trace, parameter: Tensor, grad: Tensor) -> Gradient:
    if not isinstance(grad, Unsummed):
        cause = trace.ledger.spoiled(grad) if trace.ledger.has(grad) else None
        if cause is not None or (not trace.ledger.has(grad) and grad.to_dense().any()):
            what = cause.operator if cause else "values of its own"
            raise ValueError(
                f"A hook or a custom function uses {what} on a gradient. That is not linear, so "
                "the batch's gradient is no sum of its examples'. Take it out; hooks on parameters "
                "are fine."
            )
    unsummed = trace.as_unsummed(grad)
    return Gradient(unsummed.terms, parameter, unsummed.is_sparse_table)


def _made_from_data(shared: list[Shared], graph: Graph, source: Parameters) -> list[Shared]:
    """What the module holds is no part of the batch. An input that needs a gradient may be."""
    if not shared:
        return []
    is_module = isinstance(source, nn.Module)
    held = storages([*source.parameters(), *source.buffers()] if is_module else [])  # type: ignore[union-attr]
    inputs = {id(x) for x in graph.other_leaves if not isinstance(x, nn.Parameter)}
    return [x for x in shared if x.data - held or (inputs and inputs & leaves_below([x.node]))]


def _warn_if_slow(trace: Trace, shared: list[Shared], named: dict[str, Tensor]) -> None:
    for step in shared:
        trace.slow[step.operator].append(step.node)
    if trace.slow:
        below = leaves_below(node for nodes in trace.slow.values() for node in nodes)
        names = [name for name, p in named.items() if id(p) in below]
        warnings.warn(
            f"clipped_backward has no quick way through {', '.join(trace.slow)}, on the way to "
            f"{listing(names)}. The result is exact, but that runs once for each example."
            + (_SHARED if shared else ""),
            stacklevel=6,
        )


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


def _checked_parameters(source: Parameters) -> dict[str, Tensor]:
    """Those that train."""
    if isinstance(source, nn.DataParallel):
        raise ValueError(NO_DATA_PARALLEL)
    is_module = isinstance(source, nn.Module)
    named = named_parameters(source.named_parameters() if is_module else source, stacklevel=4)  # type: ignore[union-attr]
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
        if hasattr(p, "grad_sample"):
            raise ValueError(
                "Opacus has wrapped this model, and clips it itself. Pass a plain one."
            )
    return {name: p for name, p in named.items() if p.requires_grad}
