"""Plain float64 NumPy, sharing no code with the library."""

import math

import jax
import numpy as np

ORDERS = [2, 1, 3, 0.5, 40, 0, -1, -2.5, math.inf, -math.inf]
UNBOUNDED = {"min_norm": 0, "max_norm": None}  # stabilize as version 0.2 had it
# A limit and the usual norm: limits that always fired, that never did, and none.
OLD_RUNS = [(1, 15), (0.1, 15), (0.5, 2), (5, 15), (100, 15), (1, 0.05), (1, 1e-4), (math.inf, 15)]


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


def stabilized_sgd(weights, grads, rates, max_step=0.005, momentum=0.9):
    """`stabilize` around SGD with no floor or cap, in float64. Yields (limit, weights)."""
    weights, velocity, seen = np.array(weights, float), 0, []
    for grad in np.array(grads, float):
        norm, done = np.linalg.norm(grad), len(seen)
        if not np.isfinite(norm):
            yield None, weights
            continue
        seen.append(norm)
        limit = 1.5 * np.median(seen[-32:])
        if done < 20:
            limit = min(limit, 1.5 * norm) * 0.01 ** (1 - done / 20)
        room = max_step * max(np.linalg.norm(weights * (np.multiply(rates, grad) != 0)), 1)
        limit = min(limit, norm * room / np.linalg.norm(np.multiply(rates, grad)))
        velocity = momentum * velocity + grad * min(1, limit / norm)
        weights = weights - np.multiply(rates, velocity)
        yield limit, weights


def noisy_gradients(norm, steps, seed=0, size=64):
    """Mostly noise, as in the middle of a run. Their norms lie within some 20% of `norm`."""
    values = np.random.default_rng(seed).normal(0.1, 1, (steps, size))
    return (values * norm / size**0.5).astype(np.float32)


def rough_gradients(seed, steps=45, size=4):
    """They start huge, have heavy tails, and one is NaN."""
    rng = np.random.default_rng(seed)
    grads = rng.normal(size=(steps, size)) * (1 + rng.pareto(1.0, (steps, 1)))
    grads[:3] *= 1e6
    grads[rng.integers(steps), 0] = np.nan
    return grads.astype(np.float32)
