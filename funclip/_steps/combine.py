"""Step 2, combine: across parts and devices, each element counted once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funclip._base.debug_flags import without_false_alarms
from funclip._base.order import ABSENT, EUCLIDEAN, Order
from funclip._base.parts import Norms
from funclip._base.trees import Leaves, PyTree, norm_dtype, widen
from funclip._steps.layout import Layout, Place, part_ranges
from funclip._steps.measure import measure
from funclip._steps.shards import Placement, check_specs


@without_false_alarms
def global_norm(
    tree: PyTree, norm_type: float | str = 2, *, shard_specs: PyTree = None, float64: bool = False
) -> Array:
    """The p-norm of all the values in a tree, taken as one vector.

    Args:
        tree: arrays of any floating or complex dtype. None and float0 leaves are passed over.
        norm_type: the order p: any number, or text such as "inf".
        shard_specs: under `shard_map` or `pmap`, the tree's PartitionSpecs, or a prefix of them.
        float64: accumulate in float64. Otherwise the norm is float32, unless a leaf is wider.

    Notes:
        - It is within 1e-6 of float64 whenever it fits its own dtype, even if the squares don't.
          For orders between -1 and 1 the error grows as 1/|p|. XLA reads float32 and bfloat16
          values below 1.2e-38 as zero.
        - Order 0 counts the values that aren't zero. One NaN or inf shows in a norm of any order.
        - It is differentiable to second order, and its derivative at zero is zero.

    Examples:
        >>> float(funclip.global_norm({"w": jnp.array([3.0]), "b": jnp.array([4.0])}))
        5.0
    """
    order = Order.parse(norm_type)
    check_specs(shard_specs)
    return tree_norms(Layout.of(Leaves.of_gradients(tree), shard_specs), order, float64).total


def tree_norms(layout: Layout, order: Order, float64: bool, groups: Iterable[str] = ()) -> Norms:
    values = layout.leaves.values
    return _compiled_norms(values, order, norm_dtype(values, float64), layout.places, tuple(groups))


@without_false_alarms
def local_norm(values: list[Array]) -> Array:
    """The 2-norm of what this device holds."""
    places = (Place(),) * len(values)
    return _compiled_norms(values, EUCLIDEAN, norm_dtype(values), places, ()).total


def summarize(
    norms: Array, is_sharded: Array | np.ndarray, order: Order, groups: Mapping[str, Sequence[int]]
) -> Norms:
    """Add up a vector of the norms of whole parts, some of which may be ABSENT."""
    if not norms.size:  # it keeps one slot, since checkpointers refuse empty arrays
        norms, is_sharded = jnp.full(1, ABSENT, norms.dtype), np.zeros(1, bool)
    # Each by itself, so that XLA drops those that nobody reads.
    total, sharded, replicated = (
        _total(x, order)
        for x in (norms, jnp.where(is_sharded, norms, ABSENT), jnp.where(is_sharded, ABSENT, norms))
    )
    indices = {label: np.array(members, np.int32) for label, members in groups.items()}
    by_group = {
        label: summarize(norms[i], is_sharded[i], order, {}) for label, i in indices.items()
    }
    return Norms(total, jnp.where(norms < 0, 0, norms), sharded, replicated, by_group)


@partial(jax.jit, static_argnames="order")
def _total(norms: Array, order: Order) -> Array:
    total = order.combine(norms)
    return jnp.where(total < 0, 0, total)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3, 4))
def _norms(
    leaves: list[Array],
    order: Order,
    dtype: np.dtype,
    places: Sequence[Place],
    groups: Sequence[str],
) -> Norms:
    alike = defaultdict(list)  # leaves whose norms share a collective
    for i, (x, place) in enumerate(zip(leaves, places, strict=True)):
        if x.size:
            alike[Placement(place.placement.shards, place.placement.copies)].append(i)
    ranges = part_ranges([place.layers for place in places])
    combined: list[Array] = []
    sources = np.full(sum(map(len, ranges)), -1, np.int32)  # empty leaves take the last entry
    for placement, indices in alike.items():
        layers = [places[i].layers for i in indices]
        owners, local = measure([leaves[i] for i in indices], layers, order, dtype)
        parts = [part for n in owners for part in ranges[indices[n]]]
        sources[parts] = sum(map(len, combined)) + np.arange(len(parts))
        combined.append(placement.combine(local, order))
    norms = jnp.concatenate([*combined, jnp.full(1, ABSENT, dtype)])[sources]
    by_part = [place for place, parts in zip(places, ranges, strict=True) for _ in parts]
    members = {label: [n for n, x in enumerate(by_part) if x.group == label] for label in groups}
    return summarize(norms, np.array([bool(x.placement.shards) for x in by_part]), order, members)


@_norms.defjvp
def _norms_jvp(
    order: Order,
    dtype: np.dtype,
    places: Sequence[Place],
    groups: Sequence[str],
    primals: tuple[list[Array]],
    tangents: tuple[list[Array]],
) -> tuple[Norms, Norms]:
    # Totals are differentiated by the values themselves. By way of the leaves' norms, their
    # second derivative would be wrong wherever a whole leaf is zero.
    values, along = ([widen(x, dtype) for x in leaves] for (leaves,) in (primals, tangents))
    norms = _norms(*primals, order, dtype, places, groups)

    def of_total(norm: Array, indices: Sequence[int]) -> Array:
        def total(terms: list[Array]) -> Array:
            sums = (places[i].placement.sum(x.sum()) for i, x in zip(indices, terms, strict=True))
            return sum(sums, jnp.zeros_like(norm))

        at, changes = ([xs[i] for i in indices] for xs in (values, along))
        return order.derivative(norm, at, changes, total)

    def of_parts(parts: Array, i: int) -> Array:
        (placement, layers, _), ndim = places[i], values[i].ndim

        def total(terms: list[Array]) -> Array:
            return placement.sum(layers.as_parts(terms[0].sum(layers.within(ndim)), 0))

        return order.derivative(layers.along(parts, ndim), [values[i]], [along[i]], total)

    def of_all(norms: Norms, indices: Sequence[int]) -> Norms:
        ranges = zip(indices, part_ranges([places[i].layers for i in indices]), strict=True)
        each = [of_parts(norms.parts[r.start : r.stop], i) for i, r in ranges if r]
        return Norms(
            total=of_total(norms.total, indices),
            parts=jnp.concatenate(each) if each else jnp.zeros_like(norms.parts),
            sharded=of_total(norms.sharded, [i for i in indices if places[i].placement.shards]),
            replicated=of_total(
                norms.replicated, [i for i in indices if not places[i].placement.shards]
            ),
            groups={
                label: of_all(of_group, [i for i in indices if places[i].group == label])
                for label, of_group in norms.groups.items()
            },
        )

    return norms, of_all(norms, range(len(values)))


_compiled_norms = jax.jit(_norms, static_argnums=(1, 2, 3, 4))
