"""Plain float64 NumPy, sharing no code with the library."""

import math

import jax
import numpy as np

ORDERS = [2, 1, 3, 0.5, 40, 0, -1, -2.5, math.inf, -math.inf]


def wide(x):
    if hasattr(x, "detach"):
        import torch

        x = x.detach().cpu().to_dense().resolve_conj().resolve_neg()
        return x.to(torch.complex128 if x.is_complex() else torch.float64).numpy().copy()
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def true_norm(tree, p=2):
    values = np.concatenate([np.zeros(0), *(abs(wide(x)).ravel() for x in jax.tree.leaves(tree))])
    if not values.size:
        return 0.0
    unit = (values.max() if p > 0 else values.min()) if p else 1.0
    if unit == 0:
        return 0.0
    with np.errstate(over="ignore"):
        return float(unit * np.linalg.norm(values / unit, p))


def assert_close(actual, expected, rtol=1e-6, atol=0.0):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    if len(actual) != len(expected):  # one side is written as a list of numbers
        actual, expected = (
            [np.concatenate([wide(x).ravel() for x in s])] for s in (actual, expected)
        )
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(wide(a), wide(e), rtol=rtol, atol=atol)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a), np.asarray(e)
        assert (a.dtype, a.shape, a.tobytes()) == (e.dtype, e.shape, e.tobytes())


def rough_gradients(seed, steps=45, size=4):
    """They start huge, have heavy tails, and one is NaN."""
    rng = np.random.default_rng(seed)
    grads = rng.normal(size=(steps, size)) * (1 + rng.pareto(1.0, (steps, 1)))
    grads[:3] *= 1e6
    grads[rng.integers(steps), 0] = np.nan
    return grads.astype(np.float32)
