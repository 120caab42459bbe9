"""A parameter's gradients for a whole batch, dense or as factors: their norms and their sum.

Factors have a row for each token, in any order. Only the norms need those sorted by example.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from funclip._per_example.choices import factors_pay_off
from funclip.bridge._grads.devices import upload
from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.owners import NOBODY, RowOwners

_PIECE = 256


class Dense(NamedTuple):
    values: Tensor  # (example, ...); not flattened, so that to transpose it copies nothing
    offset: int = 0  # where it starts in the flattened gradient, as one of several experts does

    @property
    def size(self) -> int:
        return self.values.shape[1:].numel()

    @property
    def examples(self) -> int:
        return len(self.values)

    def dense(self) -> Tensor:
        return widen(self.values).flatten(1)

    def times(self, factor: Tensor | float) -> "Dense":
        return self._replace(values=widen(self.values) * factor)

    def copied(self) -> "Dense":
        return self._replace(values=self.values.clone())

    def add_to_(self, total: Tensor, weights: np.ndarray, is_first: bool, may_round: bool) -> None:
        used, by = _weighted_rows(weights, total)
        total.addmv_(self.dense()[used].to(total.dtype).T, by, beta=0 if is_first else 1)


class Product(NamedTuple):
    """A matrix of this `shape`. A factor of integers holds the indices of one-hot rows."""

    left: Tensor
    right: Tensor
    rows: RowOwners
    shape: tuple[int, int]
    offset: int = 0

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def examples(self) -> int:
        return self.rows.count

    def transposed(self) -> "Product":
        return self._replace(left=self.right, right=self.left, shape=self.shape[::-1])

    def by_example(self) -> tuple[Tensor, Tensor]:
        """The factors, with the axes (example, token, feature)."""
        return self.rows.by_example(self.left), self.rows.by_example(self.right)

    def dense(self) -> Tensor:
        if _is_one_hot(self.right):
            flipped = self.transposed()
            return flipped.dense().unflatten(1, flipped.shape).mT.flatten(1)
        left, right = self.by_example()
        right = widen(right)
        if not _is_one_hot(left):
            return (left.to(right.dtype).mT @ right).flatten(1)
        tables = right.new_zeros(len(right), *self.shape)
        return tables.scatter_add_(1, left[..., None].expand_as(right), right).flatten(1)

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
        return Product(left, self.right, self.rows, (height, self.shape[1]))

    def add_to_(self, total: Tensor, weights: np.ndarray, is_first: bool, may_round: bool) -> None:
        owners = self.rows.owners
        used, by = _weighted_rows(np.where(owners == NOBODY, 0, weights[owners]), total)
        sides, matrix = [self.left[used], self.right[used]], total.view(self.shape)
        if _is_one_hot(self.right) or (
            not _is_one_hot(self.left) and self.shape[0] < self.shape[1]
        ):
            sides, matrix = sides[::-1], matrix.T  # the weights go on the smaller factor
        other, weighted = sides[0], sides[1].to(total.dtype) * by[:, None]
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
        kinds = defaultdict(list)
        for x in products:
            kinds[x.left.dtype, x.right.dtype].append(x)
        terms = products = [_joined(alike) for alike in kinds.values()]
        stored = sum(x.rows.longest * (_width(x.left) + _width(x.right)) for x in products)
        if factors_pay_off(stored, sum(x.rows.longest for x in products), products[0].size):
            return list(products)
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
        first, *others = (x for block in self.blocks for x in _squared_norms(block))
        return sum(others, first)

    def weighted_sum(self, weights: np.ndarray, may_round: bool) -> Tensor:
        like = self.parameter
        is_whole = sum(block[0].size for block in self.blocks) == like.numel()
        make = like.new_empty if is_whole else like.new_zeros
        total = make(like.numel(), dtype=torch.promote_types(like.dtype, torch.float32))
        for block in self.blocks:
            for i, term in enumerate(block):
                part = total[term.offset : term.offset + term.size]
                term.add_to_(part, weights, i == 0, may_round)
        return total.view(like.shape)


def _squared_norms(block: list[Term]) -> Iterator[Tensor]:
    """The summands of a block's, one for each pair of its terms."""
    factors = [x.by_example() for x in block if isinstance(x, Product)]
    if not factors:
        yield _squares(block[0].dense()).expand(2, -1)
    for a, b in combinations_with_replacement(factors, 2):
        products = _gram(a[0], b[0]) * _gram(a[1], b[1])
        sums = torch.stack([products.sum((1, 2)), products.abs().sum((1, 2))])
        yield sums if a is b else 2 * sums


def _weighted_rows(weights: np.ndarray, like: Tensor) -> tuple[slice | Tensor, Tensor]:
    """Those with a weight, and their weights. The others are left out, since they may be NaN."""
    (used,) = weights.nonzero()
    rows = slice(None) if len(used) == len(weights) else upload(used, like.device)
    return rows, upload(torch.from_numpy(weights[used]).to(like.dtype), like.device)


def _spanning(term: Term, parameter: Tensor) -> Term:
    """The same term for the whole parameter. Whole rows, as in `weight[1:]`, stay factored."""
    size = parameter.numel()
    if isinstance(term, Product) and not (term.offset % term.shape[1] or size % term.shape[1]):
        return term.within(size)
    return Dense(densely([term], size))


def _is_one_hot(factor: Tensor) -> bool:
    return not factor.is_floating_point()


def _width(factor: Tensor) -> int:
    return 1 if _is_one_hot(factor) else factor.shape[1]


def _joined(products: list[Product]) -> Product:
    if len(products) == 1:
        return products[0]
    left, right = torch.cat([x.left for x in products]), torch.cat([x.right for x in products])
    rows = RowOwners(np.concatenate([x.rows.owners for x in products]), products[0].examples)
    return products[0]._replace(left=left, right=right, rows=rows)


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
