"""Step 1, measure: one read of each gradient gives one number a part."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funclip._base.layers import Layers
from funclip._base.order import ABSENT, Order
from funclip._steps.squares import BATCH, WHOLE, float64_norms, safe_norms

T = TypeVar("T")

_CHUNK = 2**18  # values that stay in a CPU's cache
_SMALL = 2**14  # values in a leaf that costs more to compile than to copy
_ROW = 2**8  # small leaves are padded to a multiple of this, so that many shapes share a kernel
_PACKS = 32  # and copied in packs, of which it takes this many to hold the whole tree


def measure(
    leaves: Sequence[Array], layers: Sequence[Layers], order: Order, dtype: np.dtype
) -> tuple[list[int], Array]:
    """The norms of the leaves' parts, as far as this device holds them, and the leaves' order."""
    packs, runs = _sorted_out(leaves, layers, order)

    def arrays(indices: list[int]) -> list[Array]:
        return [leaves[i] for i in indices]

    def in_dtype(sole_reader: bool = False) -> Array:
        norms: list[Array] = []
        for indices, width in packs:
            rows = _as_rows(arrays(indices), width, after=norms[-1:])
            norms.append(_row_norms(rows, order, dtype)[: len(indices)])
        for run in runs:
            cut, may_slice = layers[run[0]], _on_one_cpu(leaves[run[0]])
            of_run = array_norms(arrays(run), order, dtype, may_slice, sole_reader, cut)
            norms += [cut.as_parts(x, ABSENT) for x in of_run] if cut.dims else [of_run]
        return jnp.concatenate(norms)

    def in_float64() -> Array:
        every = [indices for indices, _ in packs] + runs
        return float64_norms([(arrays(run), layers[run[0]]) for run in every], order)

    ways: dict[str, Callable[[], Array]] = {}
    fits = dtype == np.float32 and order.fits_float64 and order.p < np.inf
    if fits and not all(map(_on_one_cpu, leaves)):  # each way takes time to trace
        ways = {"cuda": in_float64, "rocm": in_float64}
    if any(x.dtype == jnp.bfloat16 and not _on_one_cpu(x) for x in leaves):
        ways["cpu"] = lambda: _apart(lambda: in_dtype(sole_reader=True))  # for one all-reduce
    owners = [i for indices, _ in packs for i in indices] + [i for run in runs for i in run]
    return owners, lax.platform_dependent(default=in_dtype, **ways) if ways else in_dtype()


def _sorted_out(
    leaves: Sequence[Array], layers: Sequence[Layers], order: Order
) -> tuple[list[tuple[list[int], int]], list[list[int]]]:
    """Packs of small leaves, with the width of their rows; and runs of large leaves of one type."""
    small, alike = defaultdict(list), defaultdict(list)
    for i, x in sorted(enumerate(leaves), key=lambda pair: -pair[1].size):
        if x.size <= _SMALL and _on_one_cpu(x) and not layers[i].dims:
            padding = -x.size % _ROW if order.ignores_zeros else 0
            small[x.dtype, x.size + padding].append(i)
        else:
            alike[jax.typeof(x), layers[i]].append(i)
    room = max(2 * _SMALL, sum(x.size for x in leaves) // _PACKS)
    packs = [
        (indices[start : start + room // width], width)
        for (_, width), indices in small.items()
        for start in range(0, len(indices), room // width)
    ]
    runs = []
    for indices in alike.values():
        x = leaves[indices[0]]
        length = room // x.size if _on_one_cpu(x) and x.size <= _CHUNK else 0
        runs += batches(indices, max(length, BATCH))
    return packs, runs


def batches(items: list[T], length: int = BATCH) -> list[list[T]]:
    """Runs of few lengths, so that each shape of array needs few programs."""
    runs = [items[i : i + length] for i in range(0, len(items), length)]
    return [part for run in runs for part in ([run] if len(run) >= BATCH else [[x] for x in run])]


@partial(jax.jit, static_argnames=("order", "dtype"))
def _row_norms(rows: Array, order: Order, dtype: np.dtype) -> Array:
    """The norm of each slice along the first axis."""
    return jax.vmap(lambda row: safe_norms([row], order, dtype)[0])(rows)


@partial(jax.jit, static_argnames=("order", "dtype", "may_slice", "sole_reader", "layers"))
def array_norms(
    arrays: list[Array],
    order: Order,
    dtype: np.dtype,
    may_slice: bool,
    sole_reader: bool = False,
    layers: Layers = WHOLE,
) -> Array:
    """The norms of arrays of one type, or of each of their `layers`.

    We `may_slice` them into chunks if they aren't sharded, and are their `sole_reader` if the
    program has no other use for them.
    """

    def on_cpu(arrays: list[Array]) -> Array:
        # vmap can't batch a branch along an explicit mesh axis.
        branch = not jax.typeof(arrays[0]).sharding.mesh.explicit_axes
        norms = partial(safe_norms, order=order, dtype=dtype, layers=layers, branch=branch)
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
        return _apart(lambda: norms(arrays)) if shared else norms(arrays)

    # An accelerator would wait for the host at a branch, and has arithmetic to spare.
    elsewhere = partial(safe_norms, order=order, dtype=dtype, layers=layers)
    # A TPU's float64 is a pair of float32, with more digits and no more range.
    on_tpu = {"tpu": partial(elsewhere, range_of=np.float32)} if dtype == np.float64 else {}
    return lax.platform_dependent(arrays, cpu=on_cpu, default=elsewhere, **on_tpu)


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

    by_chunk = lax.map(lambda i: norms([chunk(flat, i) for flat in flats]), jnp.arange(count))
    return jnp.vstack([by_chunk, norms([flat[-rest:] for flat in flats])]) if rest else by_chunk


def _apart(norms: Callable[[], Array]) -> Array:
    """Run `norms` in a region of its own, or XLA keeps its float32 copies for later users."""
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, norms, lambda: jnp.zeros_like(norms()))


def _on_one_cpu(x: Array) -> bool:
    """Whether `x` can't be sharded. Slicing or stacking a sharded array would gather it."""
    alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    return alone and jax.typeof(x).sharding.mesh.empty
