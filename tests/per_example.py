"""The oracle for `clipped_grad`: `vmap(grad)`, clipped and averaged in float64 NumPy."""

import jax
import numpy as np
from oracles import true_norm, wide

import funclip

RNG = np.random.default_rng(0)


def normal(*shape):
    return (0.3 * RNG.standard_normal(shape)).astype(np.float32)


def each_gradient(loss, params, batch):
    grads = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, batch)
    leaves = list(map(wide, jax.tree.leaves(grads)))
    return [[x[i] for x in leaves] for i in range(len(leaves[0]))]


def clipped_mean(examples, limit):
    factors = [min(1, limit / true_norm(x)) if true_norm(x) else 0 for x in examples]
    return [
        sum(f * x for f, x in zip(factors, leaf, strict=True)) / len(examples)
        for leaf in zip(*examples, strict=True)
    ]


def assert_same_gradient(actual, expected, tolerance=1e-5):
    actual, expected = (list(map(wide, jax.tree.leaves(x))) for x in (actual, expected))
    assert [x.shape for x in actual] == [x.shape for x in expected]
    errors = [a - e for a, e in zip(actual, expected, strict=True)]
    assert true_norm(errors) <= tolerance * true_norm(expected)


def compare(loss, params, batch, tolerance=1e-5):
    """Checks against the oracle at a limit that clips some, and gives the dense leaves."""
    examples = each_gradient(loss, params, batch)
    norms = list(map(true_norm, examples))
    grad_fn = funclip.clipped_grad(loss, limit := float(np.median(norms)))
    grads, report = grad_fn(params, batch)
    np.testing.assert_allclose(report.grad_norms, norms, tolerance)
    assert_same_gradient(grads, clipped_mean(examples, limit), tolerance)
    assert [x.dtype for x in jax.tree.leaves(grads)] == [x.dtype for x in jax.tree.leaves(params)]
    return grad_fn.dense_leaves(params, batch)
