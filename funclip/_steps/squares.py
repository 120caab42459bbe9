"""2-norms whose squares neither overflow nor underflow, from one read of the values."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funclip._base.layers import Layers, vmap_over
from funclip._base.order import ABSENT, Order
from funclip._base.trees import widen

WHOLE = Layers()
BATCH = 4  # large arrays that are read side by side. More are given only if they are small.


def safe_norms(
    arrays: list[Array],
    order: Order,
    dtype: np.dtype,
    layers: Layers = WHOLE,
    branch: bool = False,
    range_of: type[np.floating] | None = None,
) -> Array:
    """The norms of arrays of one type, or of each of their `layers`, summed in `dtype`.

    Args:
        branch: read the values again if a sum left the safe range. Otherwise three sums are taken.
        range_of: the type whose exponents `dtype` really has, if not its own.
    """
    if not order.is_euclidean or jnp.iscomplexobj(arrays[0]):
        norm = vmap_over(order.norm, layers.dims)
        return jnp.stack([norm(jnp.abs(widen(x, dtype))) for x in arrays])
    within = layers.within(arrays[0].ndim)

    def squares(shifts: Array | None = None) -> Array:
        values = [x.astype(dtype) for x in arrays]
        if shifts is not None and branch and len(arrays) > BATCH:  # a copy, for fewer kernels
            others = [1 + dim for dim in within]
            return jnp.sum(jnp.square(_shifted(jnp.stack(values), shifts, others)), others)
        if shifts is not None:
            pairs = zip(values, jnp.unstack(shifts), strict=True)
            values = [_shifted(x, s, within if s.ndim else ()) for x, s in pairs]
        return jnp.stack([jnp.sum(jnp.square(x), within) for x in values])

    plain, exponents = squares(), np.finfo(range_of or dtype).maxexp
    if jnp.finfo(arrays[0].dtype).maxexp * 4 < exponents:  # such as float16: every square fits
        return jnp.sqrt(plain)
    # Blue's method (ACM TOMS 4, 1978): if the sum left the safe range, use the sum of values
    # shifted by a power of two. That is exact, and one shift each way covers the dtype.
    up = 2.0 ** (exponents * 5 // 8)
    low, high = plain < 2.0 ** -(exponents // 2), ~jnp.isfinite(plain)
    shifts = jnp.where(low, up, jnp.where(high, 1 / up, jnp.ones_like(plain)))
    if branch:
        total = lax.cond((low | high).any(), squares, lambda _: plain, shifts)
    else:
        # XLA would square a constant shift first, to zero or infinity.
        both = lax.optimization_barrier(np.array([[up], [1 / up]], dtype).repeat(len(arrays), 1))
        total = jnp.where(low, squares(both[0]), jnp.where(high, squares(both[1]), plain))
    return jnp.sqrt(total) / shifts


def _shifted(x: Array, shift: Array, across: Sequence[int]) -> Array:
    # If x is a constant, as an unused weight's gradient is, XLA would square x and the shift apart,
    # to zero times infinity. A zero that it can't see keeps the products apart. A clamp would too,
    # but the CPU then holds a copy of x.
    shift = jnp.expand_dims(shift, across)
    return x * shift + (shift - shift)


def float64_norms(runs: list[tuple[list[Array], Layers]], order: Order) -> Array:
    """For a GPU: the float32 norm of each part, from one float64 sum, which has room for all.

    Each further sum would cost two kernels a leaf. `runs` are arrays of one type, largest first.
    """
    with jax.enable_x64(True):
        by_size = groupby(runs, key=lambda run: run[0][0].size)
        alike = [_joined([_float64_sums(*run, order) for run in same]) for _, same in by_size]
        sums = reduce(_padded_sum, alike)
        return jnp.where(sums < 0, sums, sums ** (1 / order.p)).astype(jnp.float32)


@partial(jax.jit, static_argnames=("layers", "order"))
def _float64_sums(arrays: list[Array], layers: Layers, order: Order) -> Array:
    def sums(x: Array) -> Array:
        powers = jnp.abs(widen(x, np.dtype(np.float64))) ** (2 if order.is_euclidean else order.p)
        return layers.as_parts(powers.sum(layers.within(x.ndim)), ABSENT)

    return _joined([sums(x) for x in arrays])


def _joined(vectors: list[Array]) -> Array:
    half = len(vectors) // 2
    return _padded_sum(_joined(vectors[:half]), _joined(vectors[half:])) if half else vectors[0]


@jax.jit
def _padded_sum(first: Array, second: Array) -> Array:
    """Concatenate, in a way that XLA moves before the all-reduce if both are sums of shards.

    It would otherwise take a kernel to cut each leaf's sum out of the result. Replicated leaves
    must come last for that, and they are the small ones.
    """
    zero = np.zeros((), first.dtype)
    return lax.pad(first, zero, [(0, len(second), 0)]) + lax.pad(second, zero, [(len(first), 0, 0)])
