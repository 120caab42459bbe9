"""Step 2, combine: across leaves and devices, each element counted once."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funclip._base.order import ABSENT, EUCLIDEAN, Order
from funclip._base.parts import Norms
from funclip._base.trees import Leaves, PyTree, norm_dtype, widen
from funclip._steps.measure import measure
from funclip._steps.shards import Placement, check_specs, find_placements


def global_norm(
    tree: PyTree, norm_type: float | str = 2, *, shard_specs: PyTree = None, float64: bool = False
) -> Array:
    """The p-norm of all the values in a tree, taken as one vector.

    Args:
        tree: arrays of any floating or complex dtype. None and float0 leaves are passed over.
        norm_type: the order p: any number, or text such as "inf".
        shard_specs: under `shard_map` or `pmap`, the tree's PartitionSpecs, or a prefix of them.
        float64: accumulate in float64. Otherwise the norm is float32, unless a leaf is wider.

    Example:
        >>> float(funclip.global_norm({"w": jnp.array([3.0]), "b": jnp.array([4.0])}))
        5.0
    """
    order = Order.parse(norm_type)
    check_specs(shard_specs)
    return tree_norms(Leaves.of_gradients(tree), order, shard_specs, float64).total


def tree_norms(leaves: Leaves, order: Order, shard_specs: PyTree, float64: bool) -> Norms:
    dtype = norm_dtype(leaves.values, float64)
    return _compiled_norms(leaves.values, order, dtype, find_placements(leaves, shard_specs))


def local_norm(values: list[Array]) -> Array:
    """The 2-norm of what this device holds."""
    return _compiled_norms(
        values, EUCLIDEAN, norm_dtype(values), (Placement(),) * len(values)
    ).total


def summarize(norms: Array, is_sharded: Array | np.ndarray, order: Order) -> Norms:
    """Add up a vector of the norms of whole leaves, some of which may be ABSENT."""
    masks = jnp.stack([jnp.ones_like(is_sharded), is_sharded, ~is_sharded])
    parts = jax.vmap(order.combine)(jnp.where(masks, norms[None], ABSENT))
    total, sharded, replicated = jnp.where(parts < 0, 0, parts)
    return Norms(total, jnp.where(norms < 0, 0, norms), sharded, replicated)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _norms(
    leaves: list[Array], order: Order, dtype: np.dtype, placements: Sequence[Placement]
) -> Norms:
    groups = defaultdict(list)
    for i, x in enumerate(leaves):
        if x.size:
            groups[placements[i]].append(i)
    # A tree without leaves keeps one slot, since checkpointers refuse empty arrays.
    norms = jnp.full(len(leaves) or 1, ABSENT, dtype)
    for placement, indices in groups.items():
        measured, local = measure([leaves[i] for i in indices], order, dtype)
        norms = norms.at[np.array(indices)[measured]].set(placement.combine(local, order))
    return summarize(norms, np.array([bool(s.shards) for s in placements or [Placement()]]), order)


@_norms.defjvp
def _norms_jvp(
    order: Order,
    dtype: np.dtype,
    placements: Sequence[Placement],
    primals: tuple[list[Array]],
    tangents: tuple[list[Array]],
) -> tuple[Norms, Norms]:
    # The total is differentiated by the values themselves. By way of the leaves' norms, its
    # second derivative would be wrong wherever a whole leaf is zero.
    (leaves,), (changes,) = primals, tangents
    norms = _norms(leaves, order, dtype, placements)

    def derivative(norm: Array, indices: Sequence[int]) -> Array:
        def total(terms: list[Array]) -> Array:
            sums = (placements[i].sum(term) for i, term in zip(indices, terms, strict=True))
            return sum(sums, jnp.zeros_like(norm))

        values, along = ([widen(xs[i], dtype) for i in indices] for xs in (leaves, changes))
        return order.derivative(norm, values, along, total)

    every = range(len(leaves))
    each = [derivative(norms.parts[i], [i]) for i in every]
    return norms, Norms(
        total=derivative(norms.total, every),
        parts=jnp.stack(each) if each else jnp.zeros_like(norms.parts),
        sharded=derivative(norms.sharded, [i for i in every if placements[i].shards]),
        replicated=derivative(norms.replicated, [i for i in every if not placements[i].shards]),
    )


_compiled_norms = jax.jit(_norms, static_argnums=(1, 2, 3))
