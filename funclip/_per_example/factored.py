"""One leaf's gradients for a whole batch, as factors: their norms, and their weighted sum.

Factors have the axes (stack, example, token, feature). The stack is of layers, heads or experts,
and the tokens are all that the product sums over.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from funclip._base.layers import Layers
from funclip._base.order import EUCLIDEAN
from funclip._base.trees import widen
from funclip._per_example.choices import factors_pay_off, tiniest_square
from funclip._per_example.terms import Labels, Operand, Term, Unfactorable
from funclip._steps.limits import Factor
from funclip._steps.measure import array_norms

# Accelerators would otherwise round each factor to 11 bits or fewer, and the bound with it.
_einsum = partial(jnp.einsum, precision="highest")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneHot:
    indices: Array
    count: int = field(metadata={"static": True})


Side = Array | OneHot


def aligned(terms: Sequence[Term]) -> list[Term]:
    """The terms of one leaf with the same axes, which they must share out between factors alike."""
    terms = [term.split(set()) for term in terms]
    cuts = {cut for term in terms for cut in term.cuts}
    terms = [term.split(cuts) for term in terms]
    if len({frozenset(_roles(term)[1:]) for term in terms}) > 1:
        raise Unfactorable
    return terms


def pays_off(terms: Sequence[Term], size: int) -> bool:
    if not terms:
        return True
    stack = math.prod(terms[0].axes[i][1] for i in _roles(terms[0])[0])
    tokens = sum(
        math.prod(x.left.array.shape[x.left.labels.index(n)] for n in _tokens(x)) for x in terms
    )
    return factors_pay_off(sum(term.stored for term in terms), tokens, size, stack)


@dataclass(frozen=True)
class Factored:
    pairs: list[tuple[Side, Side]]
    sizes: tuple[int, ...]  # of the axes of the stack and of both factors, in that order
    order: tuple[int, ...]  # how to transpose those to the leaf's
    shape: tuple[int, ...]
    dtype: np.dtype
    is_scanned: bool  # whether the stack's first axis is one that `scan` runs over

    @classmethod
    def of(cls, terms: Sequence[Term], shape: tuple[int, ...], dtype: np.dtype) -> Self:
        """From `aligned` terms, whose arrays `vmap` has given a first axis of examples."""
        stack, *sides = _roles(terms[0])
        first, second = sorted(sides)  # so that most products need no transposing
        pairs = []
        for term in terms:
            operands = (term.left, term.right)[:: 1 if _roles(term)[1] == first else -1]
            left, right = (
                _as_side(x, term, stack, own, dtype)
                for x, own in zip(operands, (first, second), strict=True)
            )
            pairs.append((left, right))
        places = (*stack, *first, *second)
        sizes = tuple(terms[0].axes[i][1] for i in places)
        is_scanned = bool(stack) and all(x.labels[stack[0]] == x.scanned for x in terms)
        return cls(pairs, sizes, tuple(np.argsort(places).tolist()), shape, dtype, is_scanned)

    @property
    def is_outer_product(self) -> bool:
        """Then nothing can cancel."""
        return len(self.pairs) == 1 and jax.tree.leaves(self.pairs)[0].shape[2] == 1

    def outer_norms(self) -> Array:
        left, right = (
            1 if isinstance(x, OneHot) else norms_along(x, (0, 1), self.dtype)
            for x in self.pairs[0]
        )
        return norms_along(jnp.asarray(left * right), (1,), self.dtype)

    def squared_norms(self) -> tuple[Array, Array]:
        """Each example's squared norm, and what it would be if none of its products cancelled.

        For factors (A, B) and (C, D), the inner product is `sum((A Cᵀ) * (B Dᵀ))`.
        """
        squares, gross = [], []
        lost = tiniest_square(self.dtype)  # what underflow may have taken from a product
        for (i, one), (j, other) in combinations_with_replacement(enumerate(self.pairs), 2):
            left, right = (_gram(x, y, self.dtype) for x, y in zip(one, other, strict=True))
            products = left * right * (1 if i == j else 2)
            squares.append(products.sum((0, 2, 3)))
            gross.append((abs(products) + lost * (abs(left) + abs(right))).sum((0, 2, 3)))
        return sum(squares[1:], squares[0]), sum(gross[1:], gross[0])

    def example(self, index: Array) -> Array:
        """One example's gradient, dense."""
        # A gather fetches one example from a sharded batch. A slice would fetch them all.
        pairs = jax.tree.map(lambda x: jnp.take(x, index[None], axis=1, mode="clip"), self.pairs)
        return replace(self, pairs=pairs)._total()

    def weighted_sum(self, kept: Array, weights: Factor) -> Array:
        def weigh(x: Side, by: list[Array]) -> Side:
            return x if isinstance(x, OneHot) else weighted(x, kept, by, 1)

        pairs = []
        for left, right in self.pairs:
            # Each factor takes a part, since the whole weight may be too small for a float.
            alone = isinstance(left, OneHot) or isinstance(right, OneHot)
            parts = [[*weights]] * 2 if alone else [[weights.value], [weights.shift]]
            pairs.append((weigh(left, parts[0]), weigh(right, parts[1])))
        return replace(self, pairs=pairs)._total()

    def _total(self) -> Array:
        total: Any = None
        pairs: list[Any] = self.pairs
        # Rows are added last, in place.
        for left, right in sorted(pairs, key=lambda pair: OneHot in map(type, pair)):
            if isinstance(left, OneHot):
                total = _add_rows(total, left, right.astype(self.dtype))
            elif isinstance(right, OneHot):
                flipped = None if total is None else total.mT
                total = _add_rows(flipped, right, left.astype(self.dtype)).mT
            else:
                product = self._product(left, right)
                total = product if total is None else total + product
        return total.reshape(self.sizes).transpose(self.order).reshape(self.shape)

    def _product(self, left: Array, right: Array) -> Array:
        def multiply(pair: Sequence[Array]) -> Array:
            return _einsum("seti,seto->sio", *(x.astype(self.dtype) for x in pair))

        if not self.is_scanned:
            return multiply((left, right))
        # A layer at a time. Under FSDP each device would hold the whole stack before scattering it.
        layers = [x.reshape(self.sizes[0], -1, *x.shape[1:]) for x in (left, right)]
        return jax.lax.collapse(jax.lax.map(multiply, layers), 0, 2)


def weighted(x: Array, kept: Array, weights: Sequence[Array], axis: int) -> Array:
    """Each example times its weights. Those not `kept` are zero, even if they hold NaN."""
    others = [dim for dim in range(x.ndim) if dim != axis]
    x = jnp.where(jnp.expand_dims(kept, others), widen(x, weights[0].dtype), 0)
    for weight in weights:
        x *= jnp.expand_dims(weight, others).astype(x.dtype)
    return x


def norms_along(x: Array, dims: tuple[int, ...], dtype: np.dtype) -> Array:
    return array_norms([x], EUCLIDEAN, dtype, False, layers=Layers(dims))[0]


def _roles(term: Term) -> tuple[Labels, ...]:
    """The positions of the product's axes that both factors have, the left, and the right."""
    has = [(term.left.has(label), term.right.has(label)) for label in term.labels]
    roles = (True, True), (True, False), (False, True)
    return tuple(tuple(i for i, x in enumerate(has) if x == role) for role in roles)


def _tokens(term: Term) -> list[int]:
    return [n for n in term.left.labels if n in term.right.labels and n not in term.labels]


def _as_side(x: Operand, term: Term, stack: Labels, own: Labels, dtype: np.dtype) -> Side:
    labels, example = (-1, *x.labels), [-1]
    groups = [[term.labels[i] for i in stack], example, _tokens(term)]
    groups += [] if x.one_hot is not None else [[term.labels[i] for i in own]]
    wanted, sizes = (
        [n for group in groups for n in group],
        dict(zip(labels, x.array.shape, strict=True)),
    )
    summed = [n for n in labels if n not in wanted]
    array = x.array.transpose([labels.index(n) for n in (*wanted, *summed)])
    if any(sizes[n] > 1 for n in summed):
        array = array.sum(range(len(wanted), array.ndim), dtype)
    array = array.reshape([math.prod(sizes[n] for n in group) for group in groups])
    return array if x.one_hot is None else OneHot(array, dict(term.axes)[x.one_hot])


def _gram(x: Side, y: Side, dtype: np.dtype) -> Array:
    """The inner products of each token of x with each of y."""
    if isinstance(x, OneHot) and isinstance(y, OneHot):
        return (x.indices[..., :, None] == y.indices[..., None, :]).astype(dtype)
    if isinstance(x, OneHot):
        return _gram(y, x, dtype).mT
    if isinstance(y, OneHot):
        return jnp.take_along_axis(x, y.indices[:, :, None], axis=-1, mode="clip").astype(dtype)
    if x.dtype != y.dtype or x.itemsize == 1:
        x, y = x.astype(dtype), y.astype(dtype)
    return _einsum("seti,seui->setu", x, y, preferred_element_type=dtype)


def _add_rows(total: Array | None, rows: OneHot, values: Array) -> Array:
    if total is None:
        total = jnp.zeros_like(values, shape=(len(values), rows.count, values.shape[-1]))
    return jax.vmap(lambda table, i, x: table.at[i].add(x))(total, rows.indices, values)
