"""A stacked leaf holds many layers in one array. Each of them is a part of its own."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Layers(NamedTuple):
    """How a leaf is cut into parts. Without `dims` it is one part."""

    dims: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()  # the layers along each, on all devices together
    splits: tuple[tuple[Hashable, ...], ...] = ()  # the axes of a shard_map that split each

    @classmethod
    def of(cls, axes: Any, name: str, shape: Sequence[int], splits: Sequence[Any] = ()) -> Self:
        """From a leaf's entry in `layer_axes`."""
        axes = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
        if not all(isinstance(a, int | np.integer) and not isinstance(a, bool) for a in axes):
            raise TypeError(
                f"layer_axes must hold ints, tuples of ints or None, but has {axes[0]!r} for "
                f"{name!r}. Under inject_hyperparams, list it in static_args."
            )
        dims = sorted({int(a) % len(shape) for a in axes if -len(shape) <= a < len(shape)})
        if len(dims) < len(axes):
            raise ValueError(f"layer_axes {axes} don't fit leaf {name!r} of shape {tuple(shape)}.")
        split = tuple(splits[dim] if splits else () for dim in dims)
        sizes = (shape[dim] * _devices(axes) for dim, axes in zip(dims, split, strict=True))
        return cls(tuple(dims), tuple(sizes), split)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def names(self, leaf: str) -> list[str]:
        if not self.shape:  # ndindex is slow, and a step may ask for thousands
            return [leaf]
        return [leaf + "".join(f"[{i}]" for i in index) for index in np.ndindex(*self.shape)]

    def within(self, ndim: int) -> tuple[int, ...]:
        """The dimensions of one layer."""
        return tuple(dim for dim in range(ndim) if dim not in self.dims)

    def as_parts(self, local: Array, elsewhere: float) -> Array:
        """From a value for each layer on this device, to a vector with an entry for every part."""
        sharding = jax.typeof(local).sharding
        if any(sharding.spec):  # explicit mesh axes; these few numbers go to every device
            local = jax.sharding.reshard(local, sharding.update(spec=jax.sharding.PartitionSpec()))
        if any(self.splits):
            whole = jnp.full(self.shape, elsewhere, local.dtype)
            local = lax.dynamic_update_slice(whole, local, self._window()[0])
        return local.ravel()

    def along(self, by_part: Array, ndim: int) -> Array:
        """The reverse, shaped to broadcast against the leaf."""
        if not self.dims:
            return by_part[0]
        values = by_part.reshape(self.shape)
        if any(self.splits):
            values = lax.dynamic_slice(values, *self._window())
        return jnp.expand_dims(values, self.within(ndim))

    def _window(self) -> tuple[list[Any], list[int]]:
        sizes = [n // _devices(axes) for n, axes in zip(self.shape, self.splits, strict=True)]
        places = [lax.axis_index(axes) if axes else jnp.int32(0) for axes in self.splits]
        return [place * size for place, size in zip(places, sizes, strict=True)], sizes


def vmap_over(function: Callable[[Any], Array], dims: Sequence[int]) -> Callable[[Any], Array]:
    """Map over several dimensions, which lead the result in their order."""
    for done, dim in reversed(list(enumerate(dims))):
        function = jax.vmap(function, in_axes=dim - done)
    return function


def _devices(axes: tuple[Hashable, ...]) -> int:
    return lax.axis_size(axes) if axes else 1
