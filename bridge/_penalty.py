"""The gradient penalty, in torch's autograd: DLPack would cut the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funclip._transforms.penalty import check_batch, check_penalty, penalize
from funclip.bridge._grads.gradients import is_dtensor
from funclip.bridge._grads.parameters import Tensors, as_list, distinct
from funclip.bridge._grads.views import widen


def gradient_penalty(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensors,
    *,
    scaler: torch.amp.GradScaler | None = None,
    target: float = 0.0,
    power: float = 1,
    per_example: bool = False,
) -> Tensor:
    """`(norm - target) ** power`, for the 2-norm of the gradient of the summed `outputs`.

    Args:
        outputs: a loss, or a critic's scores. Not yet scaled.
        inputs: what to differentiate by. Unused and frozen ones have gradient zero.
        scaler: takes the inner gradient at its scale. The penalty is in true units: add it to the
            loss, and scale the sum as usual.
        target: as in `funclip.gradient_penalty`, and so are `power` and `per_example`.

    Examples:
        >>> x = torch.tensor([3.0, 4.0], requires_grad=True)
        >>> bridge.gradient_penalty(x @ x / 2, x, target=1).item()
        4.0
    """
    check_penalty(target, power)
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise ValueError(f"scaler must be a torch.amp.GradScaler or None, got {scaler!r}.")
    inputs = [x for x in distinct("inputs", as_list("inputs", inputs, 2)) if x.requires_grad]
    if not inputs:
        raise ValueError("None of `inputs` requires grad. Set that before the forward pass.")
    if any(map(is_dtensor, inputs)):
        raise ValueError("`inputs` holds a DTensor. The penalty takes plain tensors.")
    if per_example:
        check_batch([tuple(x.shape) for x in inputs])
    total = torch.stack([widen(y).sum() for y in as_list("outputs", outputs, 2)]).sum()
    # get_scale() would wait for the device.
    scale = total.new_ones(()) if scaler is None else scaler.scale(total.new_ones(()))
    grads = torch.autograd.grad(total * scale, inputs, create_graph=True, materialize_grads=True)
    rows = len(inputs[0]) if per_example else 1
    true = [widen(g.to_dense()).reshape(rows, g.numel() // rows) / scale for g in grads]
    return penalize(_row_norms(torch.cat([g.to(total.device) for g in true], 1)), target, power)


def _row_norms(rows: Tensor) -> Tensor:
    """Differentiable and finite at zero. torch's vector_norm overflows, underflows and drifts."""
    peak = rows.detach().abs().amax(1)
    zero = peak == 0
    relative = rows / torch.where(zero, 1, peak)[:, None]
    return peak * torch.where(zero, 1, (relative * relative.conj()).real.sum(1)).sqrt()
