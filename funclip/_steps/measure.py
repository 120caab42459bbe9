"""Step 1, measure: one read of each gradient gives one number a part."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funclip._base.layers import Layers, vmap_over
from funclip._base.order import Order
from funclip._base.trees import widen

T = TypeVar("T")

_CHUNK = 2**18  # values that stay in a CPU's cache
_SMALL = 2**14  # values in a leaf that costs more to compile than to copy
_ROW = 2**8  # small leaves are padded to a multiple of this, so that many shapes share a kernel
_PACKS = 32  # and copied in packs, of which it takes this many to hold the whole tree
_BATCH = 4  # large arrays that are read side by side
_WHOLE = Layers()


def measure(leaves: Sequence[Array], order: Order, dtype: np.dtype) -> tuple[list[int], Array]:
    """The leaves' norms, as far as this device holds them, and which leaf each is of."""
    small, alike = defaultdict(list), defaultdict(list)
    for i, x in enumerate(leaves):
        if x.size <= _SMALL and _on_one_cpu(x):
            padding = -x.size % _ROW if order.ignores_zeros else 0
            small[x.dtype, x.size + padding].append(i)
        else:
            alike[jax.typeof(x)].append(i)
    norms: list[Array] = []
    room = max(2 * _SMALL, sum(x.size for x in leaves) // _PACKS)
    for (_, width), indices in small.items():
        for start in range(0, len(indices), room // width):
            arrays = [leaves[i] for i in indices[start : start + room // width]]
            rows = _as_rows(arrays, width, after=norms[-1:])
            norms.append(_row_norms(rows, order, dtype)[: len(arrays)])
    for indices in alike.values():
        arrays, may_slice = [leaves[i] for i in indices], _on_one_cpu(leaves[indices[0]])
        norms += [array_norms(batch, order, dtype, may_slice) for batch in batches(arrays)]
    return list(chain(*small.values(), *alike.values())), jnp.concatenate(norms)


def layer_norms(x: Array, layers: Layers, order: Order, dtype: np.dtype) -> Array:
    """The norm of each layer of a stacked leaf, as far as this device holds it."""
    return array_norms([x], order, dtype, _on_one_cpu(x), layers=layers)[0]


def batches(items: list[T]) -> list[list[T]]:
    """Runs of only two lengths, so that each shape of array needs at most two programs."""
    full = len(items) - len(items) % _BATCH
    return [items[i : i + _BATCH] for i in range(0, full, _BATCH)] + [[x] for x in items[full:]]


@partial(jax.jit, static_argnames=("order", "dtype"))
def _row_norms(rows: Array, order: Order, dtype: np.dtype) -> Array:
    """The norm of each slice along the first axis."""
    return jax.vmap(lambda row: _norms([row], order, dtype, branch=False)[0])(rows)


@partial(jax.jit, static_argnames=("order", "dtype", "may_slice", "sole_reader", "layers"))
def array_norms(
    arrays: list[Array],
    order: Order,
    dtype: np.dtype,
    may_slice: bool,
    sole_reader: bool = False,
    layers: Layers = _WHOLE,
) -> Array:
    """The norms of arrays of one type, or of each of their `layers`.

    We `may_slice` them into chunks if they aren't sharded, and are their `sole_reader` if the
    program has no other use for them.
    """

    def on_cpu(arrays: list[Array]) -> Array:
        # vmap can't batch a branch along an explicit mesh axis.
        branch = not jax.typeof(arrays[0]).sharding.mesh.explicit_axes
        norms = partial(_norms, order=order, dtype=dtype, branch=branch, layers=layers)
        stored = arrays[0].dtype
        # XLA streams these sums from memory. For the others it would first copy each array.
        streams = order.is_euclidean and stored in (jnp.bfloat16, jnp.float32, jnp.float64)
        long = _CHUNK < arrays[0].size <= jnp.iinfo(jnp.result_type(int)).max
        if may_slice and long and not streams and layers.dims == (0,):
            by_layer = partial(array_norms, order=order, dtype=dtype, may_slice=True)
            return lax.map(by_layer, arrays).T
        if may_slice and long and not streams and not layers.dims:
            return jax.vmap(order.combine, in_axes=1)(_map_chunks(norms, arrays))
        shared = stored == jnp.bfloat16 and not sole_reader
        return _apart(norms, arrays, dtype, layers) if shared else norms(arrays)

    # An accelerator would wait for the host at a branch, and has arithmetic to spare.
    elsewhere = partial(_norms, order=order, dtype=dtype, branch=False, layers=layers)
    return lax.platform_dependent(arrays, cpu=on_cpu, default=elsewhere)


def _norms(
    arrays: list[Array], order: Order, dtype: np.dtype, branch: bool, layers: Layers = _WHOLE
) -> Array:
    if not order.is_euclidean or jnp.iscomplexobj(arrays[0]):
        norm = vmap_over(order.norm, layers.dims)
        return jnp.stack([norm(jnp.abs(widen(x, dtype))) for x in arrays])
    within = layers.within(arrays[0].ndim)

    def squares(shifts: Array | list[float]) -> Array:
        factors = (jnp.expand_dims(s, within) if jnp.ndim(s) else s for s in shifts)
        shifted = (x.astype(dtype) * shift for x, shift in zip(arrays, factors, strict=True))
        return jnp.stack([jnp.sum(jnp.square(x), within) for x in shifted])

    plain = squares([1.0] * len(arrays))
    exponents = np.finfo(dtype).maxexp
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


def _as_rows(arrays: list[Array], width: int, after: list[Array]) -> Array:
    """A padded copy of each array. Spare rows at the end depend on the results in `after`."""
    # XLA then makes this copy after those results, and reuses the memory of earlier copies.
    spare = [norms[0].astype(arrays[0].dtype) for norms in after]
    parts: list[Array | np.ndarray] = []
    for x in arrays + spare:
        parts += [x.reshape(-1), np.zeros(width - x.size, x.dtype)]
    return lax.concatenate([part for part in parts if part.size], 0).reshape(-1, width)


def _map_chunks(norms: Callable[[list[Array]], Array], arrays: list[Array]) -> Array:
    flats = [x.reshape(-1) for x in arrays]
    count, rest = divmod(flats[0].size, _CHUNK)

    def chunk(flat: Array, i: Array) -> Array:
        if flat.dtype != jnp.bfloat16:
            return lax.dynamic_slice_in_dim(flat, i * _CHUNK, _CHUNK)
        # Slice the raw bits. To slice bfloat16, XLA would widen the whole array first.
        flat, i = lax.optimization_barrier((flat, i))  # or the view is copied, before the loop
        bits = lax.dynamic_slice_in_dim(flat.view(jnp.uint16), i * _CHUNK, _CHUNK)
        return bits.view(jnp.bfloat16)

    found = lax.map(lambda i: norms([chunk(flat, i) for flat in flats]), jnp.arange(count))
    return jnp.vstack([found, norms([flat[-rest:] for flat in flats])]) if rest else found


def _apart(
    norms: Callable[[list[Array]], Array], arrays: list[Array], dtype: np.dtype, layers: Layers
) -> Array:
    """Run `norms` in a region of its own, or XLA keeps its float32 copies for later users."""

    def never(arrays: list[Array]) -> Array:
        summed = (*layers.within(arrays[0].ndim), -1)
        return jnp.stack([jnp.sum(x[..., None][..., :0], summed, dtype) for x in arrays])

    return lax.cond(lax.optimization_barrier(jnp.array(True)), norms, never, arrays)


def _on_one_cpu(x: Array) -> bool:
    """Whether `x` can't be sharded. Slicing or stacking a sharded array would gather it."""
    alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    return alone and jax.typeof(x).sharding.mesh.empty
