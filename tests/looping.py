"""The oracle for `clipped_backward`: a loop over the examples, clipped in float64."""

import numpy as np
import pytest
import torch
from oracles import true_norm, wide
from per_example import assert_same_gradient, clipped_mean

from funclip import bridge

quietly = pytest.mark.filterwarnings("ignore:clipped_backward has no quick way")


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def by_loop(model, losses, x):
    weights = trained(model)
    each = (torch.autograd.grad(losses(y[None]), weights, materialize_grads=True) for y in x)
    return [[wide(g.to_dense()) for g in grads] for grads in each]


def grads_of(model):
    return [
        wide(p.grad.to_dense() if p.grad is not None else 0 * p.detach()) for p in trained(model)
    ]


def compare(model, losses, x, tolerance=2e-5, bad=None):
    """At a limit that clips some. Example `bad` is not finite, and must add nothing."""
    examples = by_loop(model, losses, x)
    norms = np.array([np.nan if i == bad else true_norm(g) for i, g in enumerate(examples)])
    if bad is not None:
        examples[bad] = [np.zeros_like(g) for g in examples[bad]]
    model.zero_grad()
    report = bridge.clipped_backward(losses(x), model, limit := np.nanmedian(norms))
    np.testing.assert_allclose(report.grad_norms, norms, tolerance)
    assert_same_gradient(grads_of(model), clipped_mean(examples, limit), tolerance)


def compare_by_loss(model, losses, tolerance=1e-6):
    """For examples that aren't the rows of a batch: one plain backward pass for each loss."""
    weights = trained(model)
    each = (
        torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
        for loss in losses()
    )
    examples = [list(map(wide, grads)) for grads in each]
    norms = list(map(true_norm, examples))
    limit = np.mean(norms) or 1.0
    model.zero_grad()
    report = bridge.clipped_backward(losses(), model, limit)
    np.testing.assert_allclose(report.grad_norms, norms, tolerance)
    assert_same_gradient(grads_of(model), clipped_mean(examples, limit), tolerance)
