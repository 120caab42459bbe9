"""Where each leaf lives under `shard_map` and `pmap`, and the collectives that follow."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from funclip._base.order import MAXIMUM, Order
from funclip._base.trees import Leaves, PyTree, leaf_name


class Placement(NamedTuple):
    """The mapped axes along which devices hold different shards of a leaf, or copies of it."""

    shards: tuple[Hashable, ...] = ()
    copies: tuple[Hashable, ...] = ()

    def combine(self, norms: Array, order: Order) -> Array:
        """From a vector of local norms to the norms of the whole leaves."""
        for axis in self.shards:
            norms = _across(axis, order.combine, norms)
        for axis in self.copies:
            norms = _across(axis, MAXIMUM.norm, norms)
        return norms

    def sum(self, x: Array) -> Array:
        total = jnp.sum(x)
        for axis in self.shards:
            total = jnp.sum(_gather(axis, total))
        return lax.pmean(total, self.copies) if self.copies else total


def check_specs(shard_specs: PyTree) -> None:
    for spec in jax.tree.leaves(shard_specs):
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"shard_specs must be a tree of PartitionSpec, but holds {spec!r}.")


def find_placements(leaves: Leaves, shard_specs: PyTree) -> tuple[Placement, ...]:
    placements = []
    for path, x, by_dim in zip(
        leaves.paths, leaves.values, mapped_axes(leaves, shard_specs), strict=True
    ):
        varying = jax.typeof(x).manual_axis_type.varying
        if varying and shard_specs is None:
            raise ValueError(
                f"Leaf {leaf_name(path)!r} varies over the mesh axes {sorted(varying, key=str)}, "
                "so its local norm is not the gradient's. Pass shard_specs, the PartitionSpecs of "
                "the gradients; if they are per-device gradients, average them first."
            )
        shards = sorted((axis for axes in by_dim for axis in axes), key=str)
        placements.append(Placement(tuple(shards), tuple(sorted(varying - set(shards), key=str))))
    return tuple(placements)


def mapped_axes(leaves: Leaves, shard_specs: PyTree) -> Iterator[list[tuple[Hashable, ...]]]:
    """For each leaf, the mapped axes that split each of its dimensions."""
    # Matching by path also serves the pruned trees that `masked` and `partition` hand over.
    specs = dict(jax.tree.leaves_with_path(shard_specs, is_leaf=lambda spec: spec is None))
    for path, x in zip(leaves.paths, leaves.values, strict=True):
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in specs), None)
        if prefix is None:
            raise ValueError(f"shard_specs has no entry for leaf {leaf_name(path)!r}.")
        entries = list(specs[prefix] or ())
        entries += [None] * (x.ndim - len(entries))
        yield [tuple(a for a in jax.tree.leaves(entry) if _is_mapped(a, x)) for entry in entries]


def _is_mapped(axis: Hashable, x: Array) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        meshes = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
        if any(axis in mesh.axis_names for mesh in meshes):
            return False  # the compiler shards this axis, and we see the whole of it
        raise ValueError(
            f"shard_specs names the axis {axis!r}, but no mesh, shard_map or pmap here has it."
        ) from None
    return True


def _across(axis: Hashable, reduce: Callable[[Array], Array], norms: Array) -> Array:
    return jax.vmap(reduce, in_axes=1)(_gather(axis, norms))


def _gather(axis: Hashable, x: Array) -> Array:
    # Unlike all_gather's, psum's result is known to be the same on every device.
    mine = jnp.arange(lax.axis_size(axis), dtype=jnp.int32) == lax.axis_index(axis)
    return lax.psum(jnp.where(mine.reshape(-1, *[1] * x.ndim), x[None], 0), axis)
