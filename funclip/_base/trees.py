"""Which leaves of a pytree are gradients, and what they are called."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath

PyTree = Any


class Leaves(NamedTuple):
    """The floating-point leaves of a tree. Others (float0, integers, keys) are left alone."""

    paths: list[KeyPath]
    values: list[Array]
    tree: PyTree

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        found = [(path, x) for path, x in jax.tree.leaves_with_path(tree) if is_float(x)]
        return cls([path for path, _ in found], [x for _, x in found], tree)

    @classmethod
    def of_gradients(cls, tree: PyTree) -> Self:
        """As `of`, but a leaf that holds numbers and would go unmeasured is an error."""
        for path, x in jax.tree.leaves_with_path(tree):
            if not is_float(x) and getattr(x, "dtype", None) != jax.dtypes.float0:
                raise TypeError(
                    f"Gradients must be floating point, None or float0, but leaf "
                    f"{leaf_name(path)!r} is {getattr(x, 'dtype', type(x).__name__)}."
                )
        leaves = cls.of(tree)
        return leaves._replace(values=[jnp.asarray(x) for x in leaves.values])

    @property
    def names(self) -> list[str]:
        return [leaf_name(path) for path in self.paths]

    def rebuild(self, values: Iterable[Array]) -> PyTree:
        values = iter(values)
        return jax.tree.map(lambda x: next(values) if is_float(x) else x, self.tree)


def leaf_name(path: KeyPath) -> str:
    if path and path[-1] == GetAttrKey("value"):  # the box of a flax Variable
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaf_ids(names: Sequence[str]) -> np.ndarray:
    """Checksums of names: a state can't hold text, yet must say which leaves it covers."""
    return np.array([zlib.crc32(name.encode(errors="replace")) for name in names], np.uint32)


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
