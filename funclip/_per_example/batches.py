"""A batch: its checks, its keys, its devices and its micro-batches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funclip._base.trees import PyTree, leaf_name


def checked_mask(batch: PyTree, mask: Array | None) -> Array:
    """True for each example that counts."""
    leaves = jax.tree.leaves_with_path(batch)
    lengths = {leaf_name(path): getattr(x, "shape", ())[:1] for path, x in leaves}
    if len(shapes := set(lengths.values())) > 1 or () in shapes:
        raise ValueError(
            "Each leaf of the batch must be an array with one entry an example, but their lengths "
            f"are { ({name: n[0] if n else None for name, n in lengths.items()}) }."
        )
    if not shapes:
        raise ValueError("The batch is empty: it has no arrays.")
    if mask is None:
        return jax.vmap(lambda _: jnp.array(True))(leaves[0][1])  # sharded as the batch is
    if {(mask := jnp.asarray(mask)).shape} != shapes:
        raise ValueError(f"mask must have the shape {shapes.pop()}, but has {mask.shape}.")
    return mask != 0


def in_microbatches(
    function: Callable[[PyTree, Array], tuple[PyTree, PyTree]],
    batch: PyTree,
    mask: Array,
    size: int,
) -> tuple[PyTree, PyTree]:
    """`function(batch, mask)` gives sums, which are added up, and values for each example."""
    length = len(mask)
    if size >= length:
        return function(batch, mask)
    if padding := -length % size:
        batch = jax.tree.map(lambda x: jnp.concatenate([x, x[:padding]]), batch)
        mask = jnp.pad(mask, (0, padding))

    def step(total: PyTree, inputs: Any) -> tuple[PyTree, PyTree]:
        sums, each = function(*inputs)
        return jax.tree.map(jnp.add, total, sums), each

    # Every n-th example, so that each micro-batch draws on all shards of the batch.
    inputs = jax.tree.map(
        lambda x: x.reshape(size, len(x) // size, *x.shape[1:]).swapaxes(0, 1), (batch, mask)
    )
    function = jax.jit(function)  # so that it is traced once
    zeros = jax.tree.map(jnp.zeros_like, function(*jax.tree.map(lambda x: x[0], inputs))[0])
    total, each = jax.lax.scan(step, zeros, inputs)
    return total, jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(len(mask), *x.shape[2:])[:length], each
    )


def with_keys(batch: PyTree, key: Array | None, mask: Array, axes: tuple[Any, ...]) -> PyTree:
    if key is None:
        return batch, {}
    # The keys of the whole batch, of which this device takes its share.
    keys = jax.random.split(key, (lax.axis_size(axes) if axes else 1, len(mask)))
    keys = keys[lax.axis_index(axes) if axes else 0]
    sharding = jax.typeof(mask).sharding
    return batch, {"key": jax.sharding.reshard(keys, sharding) if any(sharding.spec) else keys}


def varying_axes(tree: PyTree) -> tuple[Any, ...]:
    varying = {
        axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).manual_axis_type.varying
    }
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in varying)


def varying(x: Array, axes: tuple[Any, ...]) -> Array:
    return lax.pcast(x, tuple(a for a in axes if a not in varying_axes(x)), to="varying")


def on_every_device(values: Array, axes: tuple[Any, ...]) -> Array:
    """From a value for each of this device's examples, to those of the whole batch."""
    if axes:
        is_here = jnp.arange(lax.axis_size(axes)) == lax.axis_index(axes)
        return lax.psum(jnp.where(is_here[:, None], values, 0), axes).ravel()
    sharding = jax.typeof(values).sharding
    whole = sharding.update(spec=jax.sharding.PartitionSpec())
    return jax.sharding.reshard(values, whole) if any(sharding.spec) else values


def check_sees_whole_batch() -> None:
    """Without `check_vma`, as under `pmap`, nothing shows whether the devices split the batch."""
    manual = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    if manual and not varying_axes(varying(jnp.zeros(()), manual)):
        raise ValueError(
            'Under pmap or check_vma=False, "auto" and a masked mean would see only this device\'s '
            'examples. Use jit or shard_map; or pass a number and reduction="sum", and divide by '
            "the count of all devices' examples."
        )
