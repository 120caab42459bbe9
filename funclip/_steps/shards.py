"""Where each leaf lives under `shard_map` and `pmap`, and the collectives that follow."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from funclip._base.order import MAXIMUM, Order
from funclip._base.trees import PyTree


class Placement(NamedTuple):
    """The mapped axes along which devices hold different shards of a leaf, or copies of it."""

    shards: tuple[Hashable, ...] = ()
    copies: tuple[Hashable, ...] = ()
    by_dim: tuple[tuple[Hashable, ...], ...] = ()  # the axes in `shards`, by what they split

    def combine(self, norms: Array, order: Order) -> Array:
        """From a vector of local norms to the norms of the whole leaves."""
        for axis in self.shards:
            norms = _across(axis, order.combine, norms)
        for axis in self.copies:
            norms = _across(axis, MAXIMUM.norm, norms)
        return norms

    def sum(self, total: Array) -> Array:
        """From local sums to those of the whole leaf."""
        for axis in self.shards:
            total = jnp.sum(_gather(axis, total), axis=0)
        return lax.pmean(total, self.copies) if self.copies else total


def check_specs(shard_specs: PyTree) -> None:
    for spec in jax.tree.leaves(shard_specs):
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"shard_specs must be a tree of PartitionSpec, but holds {spec!r}.")


def find_placement(x: Array, spec: PartitionSpec | None, strict: bool) -> Placement:
    entries = [*(spec or ()), *[None] * (jnp.ndim(x) - len(spec or ()))]
    by_dim = tuple(
        tuple(axis for axis in jax.tree.leaves(entry) if _is_mapped(axis, x, strict))
        for entry in entries
    )
    shards = sorted((axis for axes in by_dim for axis in axes), key=str)
    copies = sorted(jax.typeof(x).manual_axis_type.varying - set(shards), key=str)
    return Placement(tuple(shards), tuple(copies), by_dim)


def mean_over_devices(x: Array) -> Array:
    """Under `shard_map` and `pmap` each device may have its own loss. All need one verdict."""
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        x = lax.pmean(x, axis)  # one at a time, since `x` may vary along only some
    return x


def _is_mapped(axis: Hashable, x: Array, strict: bool) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        meshes = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
        if not strict or any(axis in mesh.axis_names for mesh in meshes):
            return False  # the compiler shards this axis, and we see the whole of it
        raise ValueError(
            f"shard_specs names the axis {axis!r}, but no mesh, shard_map or pmap here has it."
        ) from None
    return True


def _across(axis: Hashable, reduce: Callable[[Array], Array], norms: Array) -> Array:
    return jax.vmap(reduce, in_axes=1)(_gather(axis, norms))


def _gather(axis: Hashable, x: Array) -> Array:
    # Unlike all_gather's, psum's result is known to be the same on every device.
    is_here = jnp.arange(lax.axis_size(axis), dtype=jnp.int32) == lax.axis_index(axis)
    return lax.psum(jnp.where(is_here.reshape(-1, *[1] * x.ndim), x[None], 0), axis)
