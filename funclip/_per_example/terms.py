"""A gradient as a product that hasn't been carried out.

A dense layer's gradient is `einsum("ti,to->io", inputs, cotangents)`. The two factors are far
smaller than their product, and are all that its norm needs. A term is such an einsum.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from operator import mul
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

Labels = tuple[int, ...]


class Unfactorable(Exception):
    """The result of an operation is no product of two factors."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """A factor, with a label for each axis.

    With `one_hot`, the array holds indices, and stands for a factor with that further axis.
    """

    array: Array
    labels: Labels = field(metadata={"static": True})
    one_hot: int | None = field(default=None, metadata={"static": True})

    def has(self, label: int) -> bool:
        return label in self.labels or label == self.one_hot

    def split(self, label: int, labels: Labels, sizes: Sequence[int]) -> Self:
        if label == self.one_hot:
            raise Unfactorable
        if label not in self.labels:
            return self
        at, shape = self.labels.index(label), self.array.shape
        array = self.array.reshape(*shape[:at], *sizes, *shape[at + 1 :])
        return replace(self, array=array, labels=self.labels[:at] + labels + self.labels[at + 1 :])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """The product's `axes` are pairs of a label and a size. Other labels are summed over.

    The axes give the order of the values, and not the shape, so a reshape changes nothing.
    """

    left: Operand  # only this one may be one-hot
    right: Operand
    axes: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    scanned: int | None = field(default=None, metadata={"static": True})  # the layers' label

    @property
    def stored(self) -> int:
        return self.left.array.size + self.right.array.size

    @property
    def labels(self) -> Labels:
        return tuple(label for label, _ in self.axes)

    @property
    def cuts(self) -> set[int]:
        return cuts_of(size for _, size in self.axes)

    def new_labels(self, count: int) -> Labels:
        first = 1 + max((*self.left.labels, *self.right.labels, *self.labels), default=0)
        return tuple(range(first, first + count))

    def split(self, cuts: set[int]) -> Self:
        """With axes that end wherever the product of the sizes so far is one of `cuts`."""
        term, before = self, 1
        for label, size in self.axes:
            inside = sorted(cut for cut in cuts if before < cut < before * size)
            ends, before = list(pairwise([before, *inside, before * size])), before * size
            if any(end % start for start, end in ends):
                raise Unfactorable
            if inside:
                labels, sizes = term.new_labels(len(ends)), [end // start for start, end in ends]
                at = term.labels.index(label)
                axes = (*term.axes[:at], *zip(labels, sizes, strict=True), *term.axes[at + 1 :])
                left, right = (x.split(label, labels, sizes) for x in (term.left, term.right))
                term = replace(term, left=left, right=right, axes=axes)
        return replace(term, axes=tuple(axis for axis in term.axes if axis[1] > 1))

    def by_dim(self, shape: Sequence[int]) -> tuple[Self, list[list[tuple[int, int]]]]:
        """The term, split to fit a shape, and the axes that make up each dimension."""
        term = self.split(cuts_of(shape))
        axes, dims = iter(term.axes), []
        for size in shape:
            dim: list[tuple[int, int]] = []
            while math.prod(n for _, n in dim) < size:
                dim.append(next(axes))
            dims.append(dim)
        return term, dims

    def keeping(self, shape: Sequence[int], kept: Iterable[int]) -> Self:
        """These dimensions in this order, summed over the others."""
        term, dims = self.by_dim(shape)
        term = replace(term, axes=tuple(axis for dim in kept for axis in dims[dim]))
        if term.left.one_hot not in (None, *term.labels):
            raise Unfactorable
        return term

    def times(self, scalar: Array) -> Self:
        array = self.right.array
        dtype = jnp.promote_types(array.dtype, jnp.result_type(scalar))
        scaled = array.astype(dtype) * jnp.reshape(scalar, ()).astype(dtype)
        return replace(self, right=replace(self.right, array=scaled))

    def dot(
        self, shape: Sequence[int], dims: Labels, other: Array, other_dims: Labels, first: bool
    ) -> Self:
        """Contract `dims` with those of an array, within one factor. The term may be `first`."""
        term, own_axes = self.by_dim(shape)
        summed = [label for dim in dims for label, _ in own_axes[dim]]
        sides = [x for x in (term.left, term.right) if any(map(x.has, summed))]
        if len(sides) != 1 or (side := sides[0]).one_hot is not None:
            raise Unfactorable
        free = list(zip(term.new_labels(other.ndim), other.shape, strict=True))
        by_dim = [
            own_axes[dims[other_dims.index(d)]] if d in other_dims else [x]
            for d, x in enumerate(free)
        ]
        labels, sizes = zip(*(axis for dim in by_dim for axis in dim), strict=True)
        result = tuple(label for label in (*side.labels, *labels) if label not in summed)
        other = other.reshape(sizes).astype(side.array.dtype)
        product = Operand(jnp.einsum(side.array, side.labels, other, labels, result), result)
        added = [axis for dim, axis in enumerate(free) if dim not in other_dims]
        rest = [axis for axis in term.axes if axis[0] not in summed]
        axes = (*rest, *added) if first else (*added, *rest)
        left, right = (product if x is side else x for x in (term.left, term.right))
        return replace(term, left=left, right=right, axes=axes)

    def stacked(self, length: int | None) -> Self:
        """Once `scan` has stacked the factors: as a first axis of that `length`, or summed over."""
        new = self.new_labels(1)
        left, right = (replace(x, labels=new + x.labels) for x in (self.left, self.right))
        if length is None:
            return replace(self, left=left, right=right)
        return type(self)(left, right, ((new[0], length), *self.axes), new[0])

    def dense(self, shape: Sequence[int], dtype: jnp.dtype) -> Array:
        left, labels = self.left.array, self.left.labels
        if (label := self.left.one_hot) is not None:
            left, labels = jax.nn.one_hot(left, dict(self.axes)[label]), (*labels, label)
        operands = left.astype(dtype), labels, self.right.array.astype(dtype), self.right.labels
        return jnp.einsum(*operands, self.labels).reshape(shape)


def cuts_of(sizes: Iterable[int]) -> set[int]:
    return set(accumulate(sizes, mul))
