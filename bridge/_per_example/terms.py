"""A parameter's gradients for a whole batch, dense or as factors: their norms and their sum.

Factors have the axes (example, token, feature), and the tokens are all that the product sums over.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from funclip._per_example.choices import factors_pay_off
from funclip.bridge._grads.views import widen

_PIECE = 256


class Dense(NamedTuple):
    values: Tensor  # (example, value)
    offset: int = 0  # where it starts in the flattened gradient, as one of several experts does

    @property
    def size(self) -> int:
        return self.values.shape[1]

    def dense(self) -> Tensor:
        return widen(self.values)

    def pick(self, examples: slice | Tensor) -> "Dense":
        return self._replace(values=self.values[examples])

    def times(self, factor: Tensor | float) -> "Dense":
        return self._replace(values=widen(self.values) * factor)

    def copied(self) -> "Dense":
        return self._replace(values=self.values.clone())

    def add_to_(self, total: Tensor, weights: Tensor, is_first: bool, may_round: bool) -> None:
        values = self.values.to(total.dtype)
        total.addmv_(values.T, weights.to(total), beta=0 if is_first else 1)


class Product(NamedTuple):
    """A matrix of this `shape`. A factor of integers holds the indices of one-hot rows."""

    left: Tensor
    right: Tensor
    shape: tuple[int, int]
    offset: int = 0

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def transposed(self) -> "Product":
        return Product(self.right, self.left, self.shape[::-1], self.offset)

    def dense(self) -> Tensor:
        if _is_one_hot(self.right):
            flipped = self.transposed()
            return flipped.dense().unflatten(1, flipped.shape).mT.flatten(1)
        right = widen(self.right)
        if not _is_one_hot(self.left):
            return (self.left.to(right.dtype).mT @ right).flatten(1)
        tables = right.new_zeros(len(right), *self.shape)
        return tables.scatter_add_(1, self.left[..., None].expand_as(right), right).flatten(1)

    def pick(self, examples: slice | Tensor) -> "Product":
        return self._replace(left=self.left[examples], right=self.right[examples])

    def times(self, factor: Tensor | float) -> "Product":
        if _is_one_hot(self.right):
            return self.transposed().times(factor).transposed()
        return self._replace(right=widen(self.right) * factor)

    def copied(self) -> "Product":
        return self._replace(left=self.left.clone(), right=self.right.clone())

    def within(self, size: int) -> "Product":
        """As rows of a taller matrix of this size."""
        above, height = self.offset // self.shape[1], size // self.shape[1]
        widths = above, height - above - self.shape[0]
        left = self.left + above if _is_one_hot(self.left) else pad(self.left, widths)
        return Product(left, self.right, (height, self.shape[1]))

    def add_to_(self, total: Tensor, weights: Tensor, is_first: bool, may_round: bool) -> None:
        sides, matrix = [self.left, self.right], total.view(self.shape)
        if _is_one_hot(self.right) or (
            not _is_one_hot(self.left) and self.shape[0] < self.shape[1]
        ):
            sides, matrix = sides[::-1], matrix.T  # the weights go on the smaller factor
        other = sides[0].flatten(0, 1)
        weighted = (sides[1].to(total.dtype) * weights.to(total)[:, None, None]).flatten(0, 1)
        if _is_one_hot(other):
            (matrix.zero_() if is_first else matrix).index_add_(0, other, weighted)
        elif may_round and other.dtype == torch.bfloat16:  # many times quicker on a GPU
            part = other.T @ weighted.to(other.dtype)
            matrix.copy_(part) if is_first else matrix.add_(part)
        else:
            matrix.addmm_(other.to(total.dtype).T, weighted, beta=0 if is_first else 1)


Term = Dense | Product


def cheapest(terms: Sequence[Term]) -> list[Term]:
    """Terms of one block, as one dense term, or with the factors of each kind joined."""
    products = [x for x in terms if isinstance(x, Product)]
    if len(products) == len(terms) and len({x.shape for x in products}) == 1:
        stored = sum(x.left[0].numel() + x.right[0].numel() for x in products)
        kinds = defaultdict(list)
        for x in products:
            kinds[x.left.dtype, x.right.dtype].append(x)
        terms = [_joined(alike) for alike in kinds.values()]
        if factors_pay_off(stored, sum(x.left.shape[1] for x in products), terms[0].size):
            return list(terms)
    first, *others = terms
    return [Dense(sum((x.dense() for x in others), first.dense()), first.offset)]


def densely(terms: Sequence[Term], size: int) -> Tensor:
    """(example, value)"""
    if len(terms) == 1 and terms[0].size == size:
        return terms[0].dense()
    total = None
    for term in terms:
        values = term.dense()
        total = values.new_zeros(len(values), size) if total is None else total
        total[:, term.offset : term.offset + term.size] += values
    assert total is not None
    return total


class Gradient:
    """One parameter's. Its blocks don't overlap, so their squared norms add up."""

    def __init__(self, terms: Sequence[Term], parameter: Tensor, is_sparse: bool = False) -> None:
        self.parameter, self.is_sparse, blocks = parameter, is_sparse, defaultdict(list)
        for term in [term for term in terms if term.size] or terms[:1]:
            blocks[term.offset, term.offset + term.size].append(term)
        self.blocks: list[list[Term]] = list(blocks.values())
        if any(end > start for (_, end), (start, _) in pairwise(sorted(blocks))):
            self.blocks = [[_spanning(x, parameter) for block in self.blocks for x in block]]
        self.blocks = list(map(cheapest, self.blocks))

    def squared_norms(self) -> Tensor:
        """Two rows: each example's, and what it would be if none of its products cancelled."""
        found = []
        for block in self.blocks:
            for a, b in combinations_with_replacement(block, 2):
                if isinstance(a, Product) and isinstance(b, Product):
                    products = _gram(a.left, b.left) * _gram(a.right, b.right)
                    sums = torch.stack([products.sum((1, 2)), products.abs().sum((1, 2))])
                    found.append(sums if a is b else 2 * sums)
                else:
                    found.append(_squares(a.dense()).expand(2, -1))
        return sum(found[1:], found[0])

    def weighted_sum(self, weights: Tensor, examples: slice | Tensor, may_round: bool) -> Tensor:
        """Of these examples alone, so that a NaN in another does no harm."""
        like = self.parameter
        is_whole = sum(block[0].size for block in self.blocks) == like.numel()
        make = like.new_empty if is_whole else like.new_zeros
        total = make(like.numel(), dtype=torch.promote_types(like.dtype, torch.float32))
        for block in self.blocks:
            for i, term in enumerate(block):
                part = total[term.offset : term.offset + term.size]
                term.pick(examples).add_to_(part, weights, i == 0, may_round)
        return total.view(like.shape)


def _spanning(term: Term, parameter: Tensor) -> Term:
    """The same term for the whole parameter. Whole rows, as in `weight[1:]`, stay factored."""
    size = parameter.numel()
    if isinstance(term, Product) and not (term.offset % term.shape[1] or size % term.shape[1]):
        return term.within(size)
    return Dense(densely([term], size))


def _is_one_hot(factor: Tensor) -> bool:
    return not factor.is_floating_point()


def _joined(products: list[Product]) -> Product:
    if len(products) == 1:
        return products[0]
    left, right = (torch.cat([x[side] for x in products], 1) for side in (0, 1))  # type: ignore[misc]
    return products[0]._replace(left=left, right=right)


def _squares(rows: Tensor) -> Tensor:
    """In short pieces, since torch's norm drifts on long rows, and `square` would copy them."""
    count = rows.shape[1] // _PIECE
    pieces, rest = (
        rows[:, : count * _PIECE].unflatten(1, (count, _PIECE)),
        rows[:, count * _PIECE :],
    )
    return torch.cat([torch.linalg.vector_norm(pieces, dim=2), rest], 1).square().sum(1)


def _gram(x: Tensor, y: Tensor) -> Tensor:
    """The inner products of each token of x with each of y."""
    if _is_one_hot(x) and _is_one_hot(y):
        return x[:, :, None] == y[:, None, :]
    if _is_one_hot(x):
        return _gram(y, x).mT
    if _is_one_hot(y):
        return widen(x.gather(2, y[:, None].expand(-1, x.shape[1], -1)))
    if x.shape[1] == y.shape[1] == 1:  # many times quicker than as matrices
        return (widen(x) * widen(y)).sum(2, keepdim=True)
    return widen(x) @ widen(y).mT
