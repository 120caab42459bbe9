"""Where a tree's parts lie: in which leaves, on which devices, and in which groups."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from funclip._base.layers import Layers
from funclip._base.trees import Leaves, PyTree, by_prefix, evaluated, is_fp8_state, leaf_name
from funclip._steps.shards import Placement, find_placement


class Place(NamedTuple):
    """All that is known of a leaf at compile time."""

    placement: Placement = Placement()
    layers: Layers = Layers()
    group: str | None = None


class Layout(NamedTuple):
    """The leaves that are measured, and the place of each."""

    leaves: Leaves
    places: tuple[Place, ...]

    @classmethod
    def of(
        cls, leaves: Leaves, shard_specs: PyTree, layer_axes: PyTree = None, strict: bool = True
    ) -> Self:
        """`init` is not `strict`: it may run outside the `shard_map` that the specs are for."""
        layer_axes = evaluated("layer_axes", layer_axes, leaves, lambda axes: axes is None)
        spec_of = by_prefix("shard_specs", shard_specs)
        axes_of, places = by_prefix("layer_axes", layer_axes, leaves.tree), []
        for path, x in zip(leaves.paths, leaves.values, strict=True):
            name, axes = leaf_name(path), None if is_fp8_state(path) else axes_of(path)
            placement = Placement()
            if shard_specs is not None and (strict or axes is not None):
                placement = find_placement(x, spec_of(path), strict)
            elif strict and (varying := jax.typeof(x).manual_axis_type.varying):
                raise ValueError(
                    f"Leaf {name!r} varies over the mesh axes {sorted(varying, key=str)}, so its "
                    "local norm is not the gradient's. Pass shard_specs, the PartitionSpecs of the "
                    "gradients; if they are per-device gradients, average them first."
                )
            places.append(Place(placement, Layers.of(axes, name, jnp.shape(x), placement.by_dim)))
        return cls(leaves, tuple(places))

    @property
    def part_names(self) -> list[str]:
        pairs = zip(self.leaves.names, self.places, strict=True)
        return [part for name, place in pairs for part in place.layers.names(name)]

    @property
    def part_groups(self) -> list[str | None]:
        return [place.group for place in self.places for _ in range(place.layers.size)]

    @property
    def aside(self) -> Leaves:
        """The other gradients of the tree."""
        every, measured = Leaves.of(self.leaves.tree), set(self.leaves.slots)
        return every.only([i for i, slot in enumerate(every.slots) if slot not in measured])

    def holding(self, values: Sequence[Array]) -> Self:
        return self._replace(leaves=self.leaves._replace(values=list(values)))

    def of_tree(self, tree: PyTree) -> Self:
        """The same layout, for a tree of the same form."""
        leaves, slots = Leaves.of(tree), set(self.leaves.slots)
        leaves = leaves.only([i for i, slot in enumerate(leaves.slots) if slot in slots])
        return self._replace(leaves=leaves).holding([jnp.asarray(x) for x in leaves.values])

    def only(self, group: str) -> Self:
        indices = [i for i, place in enumerate(self.places) if place.group == group]
        return type(self)(self.leaves.only(indices), tuple(self.places[i] for i in indices))

    def merged(self, by_group: Mapping[str, Sequence[Array]]) -> list[Array]:
        """From values for the leaves of each group, to values for all in their order."""
        queues: dict[str | None, list[Array]] = {k: [*reversed(x)] for k, x in by_group.items()}
        return [queues[place.group].pop() for place in self.places]


def part_ranges(layers: Sequence[Layers]) -> list[range]:
    """The entries of each leaf in a vector of parts."""
    return [range(*ends) for ends in pairwise(accumulate((x.size for x in layers), initial=0))]
