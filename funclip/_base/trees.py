"""Which leaves of a pytree are gradients, and what they are called."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey

PyTree = Any


class Leaves(NamedTuple):
    """The floating-point leaves of a tree. Others (float0, integers, keys) are left alone."""

    paths: list[KeyPath]
    values: list[Array]
    slots: list[int]  # their positions among all the leaves
    tree: PyTree

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        every = jax.tree.leaves_with_path(tree)
        slots = [i for i, (_, x) in enumerate(every) if is_float(x)]
        paths, values = [every[i][0] for i in slots], [every[i][1] for i in slots]
        # Emptied and not left out, so that they keep their entries in saved states.
        values = [
            np.zeros(0, jnp.result_type(x)) if is_fp8_state(path) else x
            for path, x in zip(paths, values, strict=True)
        ]
        return cls(paths, values, slots, tree)

    @classmethod
    def of_gradients(cls, tree: PyTree) -> Self:
        leaves = cls.of(check_gradients(tree))
        return leaves._replace(values=[jnp.asarray(x) for x in leaves.values])

    @property
    def names(self) -> list[str]:
        return [leaf_name(path) for path in self.paths]

    def only(self, indices: Sequence[int]) -> Self:
        def picked(field: list[Any]) -> list[Any]:
            return [field[i] for i in indices]

        return type(self)(picked(self.paths), picked(self.values), picked(self.slots), self.tree)

    def find_in(self, params: PyTree, needed_by: str) -> list[Array]:
        """The weight of each of these gradients."""
        leaves = self.of(params)
        weights = dict(zip(leaves.paths, leaves.values, strict=True))
        if missing := [leaf_name(path) for path in self.paths if path not in weights]:
            raise ValueError(f"{needed_by} needs params, with a weight for {missing[0]!r}.")
        return [jnp.asarray(weights[path]) for path in self.paths]

    def rebuild(self, values: Iterable[Array]) -> PyTree:
        every, structure = jax.tree.flatten(self.tree)
        for slot, path, x in zip(self.slots, self.paths, values, strict=True):
            every[slot] = every[slot] if is_fp8_state(path) else x
        return jax.tree.unflatten(structure, every)


def check_gradients(tree: PyTree, counts: Callable[[KeyPath], bool] = lambda _: True) -> PyTree:
    """A leaf that holds numbers and would go unmeasured is an error."""
    for path, x in jax.tree.leaves_with_path(tree):
        fits = is_float(x) or getattr(x, "dtype", None) == jax.dtypes.float0
        if not fits and not is_fp8_state(path) and counts(path):
            raise TypeError(
                f"Gradients must be floating point, None or float0, but leaf "
                f"{leaf_name(path)!r} is {getattr(x, 'dtype', type(x).__name__)}."
            )
    return tree


def trained(tree: PyTree) -> PyTree:
    """Of weights or updates, those that the gradients are of."""
    return tree.fast if isinstance(tree, optax.LookaheadParams) else tree


def is_fp8_state(path: KeyPath) -> bool:
    """flax's fp8 layers hand back their next scales where a gradient would be."""
    return DictKey("_overwrite_with_gradient") in path


def leaf_name(path: KeyPath) -> str:
    if path and path[-1] == GetAttrKey("value"):  # the box of a flax Variable
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaf_ids(names: Sequence[str]) -> np.ndarray:
    """Checksums of names: a state can't hold text, yet must say which leaves it covers."""
    return np.array([zlib.crc32(name.encode(errors="replace")) for name in names], np.uint32)


def by_prefix(setting: str, prefix: PyTree, partly_of: PyTree = None) -> Callable[[KeyPath], Any]:
    """Look up a leaf's entry in a prefix of its tree. None and tuples of ints are entries.

    Names match, and not types. So a dict can describe any tree, and the whole tree's prefix
    serves the pruned trees that `masked` and `partition` hand over.

    Args:
        partly_of: the tree, if leaves may go without an entry. Each entry must then be of a leaf.
    """

    def is_entry(x: object) -> bool:
        return x is None or (type(x) is tuple and all(isinstance(n, int) for n in x))

    with_paths = jax.tree.leaves_with_path(prefix, is_leaf=is_entry)
    entries = {leaf_name(path).replace(".", "/"): x for path, x in with_paths}

    def entry(leaf: KeyPath) -> Any:
        path = tuple(step for key in leaf for step in _undotted(key))
        for n in range(len(path), -1, -1):
            # Not `leaf_name`, which would drop a module's field that is called "value".
            if (name := jax.tree_util.keystr(path[:n], simple=True, separator="/")) not in entries:
                continue
            below = path[n] if n < len(path) else None
            if not (isinstance(below, SequenceKey) and type(entries[name]) is tuple):
                return entries[name]
            if below.idx < len(entries[name]):  # the tree has a sequence here too
                return entries[name][below.idx]
        if partly_of is not None and isinstance(prefix, Mapping) and entries and not strays():
            return None
        hint = (
            f" Its entry {strays()[0]!r} names none." if partly_of is not None and strays() else ""
        )
        raise ValueError(f"{setting} has no entry for leaf {leaf_name(leaf)!r}.{hint}")

    @cache
    def strays() -> list[str]:
        every = jax.tree.leaves_with_path(partly_of, is_leaf=lambda x: not jax.tree.leaves(x))
        names = [leaf_name(path).replace(".", "/") + "/" for path, _ in every]
        return [x for x in entries if not any(name.startswith(x + "/") for name in names)]

    return entry


def _undotted(key: Any) -> list[Any]:
    """A name of torch's is a path too: "actor" is a prefix of "actor.0.weight"."""
    is_name = isinstance(key, DictKey) and isinstance(key.key, str)
    return [DictKey(step) for step in key.key.split(".")] if is_name else [key]


def evaluated(
    setting: str, prefix: PyTree, leaves: Leaves, is_void: Callable[[Any], bool]
) -> PyTree:
    """A prefix that may be given as a function of the tree. `is_void` knows a useless result."""
    if not is_function(prefix):
        return prefix
    if not leaves.paths:  # optax probes `init` with a placeholder
        return None
    if is_void(result := prefix(leaves.tree)) and len(jax.tree.leaves(leaves.tree)) > 1:
        raise ValueError(
            f"The function for {setting} gave {result!r} for the whole tree. It is called once, "
            "with the tree, and not with each name: use jax.tree.map_with_path in it."
        )
    return result


def is_function(setting: object) -> bool:
    """An equinox module is callable too, but is a tree."""
    return callable(setting) and jax.tree_util.all_leaves([setting])


def norm_dtype(leaves: Iterable[Array], float64: bool = False) -> np.dtype:
    """float32, unless a leaf is wider or the caller asks for more."""
    has_x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
    if float64 and not has_x64:
        raise ValueError('float64=True needs jax.config.update("jax_enable_x64", True).')
    wide = float64 or any(jnp.finfo(jnp.result_type(x)).bits == 64 for x in leaves)
    return np.dtype(np.float64 if wide else np.float32)


def widen(x: Array, dtype: np.dtype) -> Array:
    """`x` in the precision of the real `dtype`; complex stays complex."""
    return x.astype(np.result_type(dtype, np.complex64) if jnp.iscomplexobj(x) else dtype)


def is_float(x: object) -> bool:
    dtype = getattr(x, "dtype", None)
    return isinstance(x, float | complex) if dtype is None else jnp.issubdtype(dtype, jnp.inexact)
