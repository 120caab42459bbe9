"""Which example owns each row of a sum.

The backward pass is linear. Seed one example with a factor, and its rows grow by exactly that.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._grads.devices import float64_home, upload

UNKNOWN, MIXED = -1, -2  # a row that is zero or not finite; one of several examples
_TOLERANCE = 0.01  # kernels that add in no fixed order don't repeat themselves exactly
_LEAST = 1e-30  # smaller values have lost digits


class Sizes(NamedTuple):
    """Of each row: the sum of its finite magnitudes, and whether it has other values too."""

    sums: np.ndarray
    is_bad: np.ndarray

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        def sums(x: Tensor) -> np.ndarray:
            dims = tuple(range(1, x.ndim + 1))
            return x[..., None].sum(dims, dtype=dtype).numpy(force=True).astype(float)

        magnitudes, dtype = rows.abs(), torch.promote_types(rows.real.dtype, torch.float32)
        found = sums(magnitudes)
        if (is_bad := ~np.isfinite(found)).any():
            magnitudes = magnitudes.to(float64_home(rows.device))
            dtype, is_bad = torch.float64, sums(~magnitudes.isfinite()) > 0
            found = sums(magnitudes.nan_to_num(0, 0))
        return cls(found, is_bad)


def seed_factors(has_float16: bool) -> np.ndarray:
    """One for each digit of an example's number. In float16 only 0 and 1 are sure to be exact."""
    return np.array([1.0, 0.0]) if has_float16 else 2.0 ** np.arange(16)


def find_owners(plain: Sizes, seeded: list[Sizes], factors: np.ndarray, count: int) -> np.ndarray:
    """From a pass with seeds of one, and a pass for each digit."""
    is_known = plain.sums > _LEAST
    owners, is_mixed = np.zeros(len(is_known), int), np.zeros(len(is_known), bool)
    for place, sizes in enumerate(seeded):
        is_known &= plain.is_bad | ~sizes.is_bad  # else the seed made it overflow
        expected = plain.sums[:, None] * factors
        fits = abs(sizes.sums[:, None] - expected) <= _TOLERANCE * expected
        owners += fits.argmax(1) * len(factors) ** place
        is_mixed |= ~fits.any(1)
    return np.where(is_known, np.where(is_mixed | (owners >= count), MIXED, owners), UNKNOWN)


class Rows:
    """Sorts rows by example.

    Attributes:
        run: if the examples take turns, the number of rows in a turn. That settles unknown rows.
        is_certain: whether no other length fits, or every example has a row that shows this one.
    """

    def __init__(self, owners: np.ndarray, count: int, may_infer: bool = True) -> None:
        self.count, self.length = count, len(owners)
        (known,), each = np.nonzero(owners >= 0), len(owners) // count
        runs = [] if len(owners) % count else [n for n in range(1, each + 1) if each % n == 0]
        runs = [n for n in runs if may_infer and np.array_equal(known // n % count, owners[known])]
        self.run, self.is_certain = max(runs, default=0), len(runs) == 1
        self.is_certain |= bool(runs) and len(set(owners[known].tolist())) == count
        self._owners = owners[:0] if self.run else owners

    @property
    def owners(self) -> np.ndarray:
        return np.arange(self.length) // self.run % self.count if self.run else self._owners

    def between(self, start: int, end: int) -> "Rows":
        return Rows(self.owners[start:end], self.count, may_infer=False)

    def by_example(self, x: Tensor) -> Tensor:
        """From (row, ...) to (example, row, ...), filled up with zeros."""
        if self.run:
            return x.unflatten(0, (-1, self.count, self.run)).transpose(0, 1).flatten(1, 2)
        (known,) = np.nonzero(self.owners >= 0)
        rows = known[np.argsort(self.owners[known], kind="stable")]
        owners = self.owners[rows]
        places = np.arange(len(rows)) - owners.searchsorted(owners)
        table = x.new_zeros(self.count, places.max(initial=0) + 1, *x.shape[1:])
        table[upload(owners, x.device), upload(places, x.device)] = x[upload(rows, x.device)]
        return table
