"""The slow, exact way: run a linear function once for each example, with zeros for the others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._grads.views import widen
from funclip.bridge._per_example.owners import NOBODY, Ledger, Owners, RowOwners, as_real
from funclip.bridge._per_example.sums import look_up
from funclip.bridge._per_example.terms import Dense
from funclip.bridge._per_example.unsummed import Unsummed, replaced, tensors_in

_LARGE = 2**16  # values; of a result that may be a table with few rows in use


class DoesNotAddUp(Exception):
    """The function isn't linear, or doesn't repeat itself."""


def for_each_example(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    ledger: Ledger,
    count: int,
    whole: Any = None,
) -> Any:
    """The results, as `Unsummed`. They must add up to those for the `whole` batch, if given."""
    tensors = tensors_in(args, kwargs)
    sums = {id(x): x.each() for x in tensors if isinstance(x, Unsummed)}

    def of_example(i: int, x: Tensor) -> Tensor:
        if id(x) in sums:
            return sums[id(x)][i].clone()
        if ledger.has(x):
            return ledger.only(i, x)
        return x.clone() if x.dtype == torch.uint8 else x  # cuDNN overwrites its workspace

    by_example, structure = [], None
    for i in range(count):
        its_args, its_kwargs = replaced(lambda x: of_example(i, x), args, kwargs)  # noqa: B023
        structure = function(*its_args, **its_kwargs)
        by_example.append(list(map(_Result, tensors_in([structure], {}))))
    by_result = list(zip(*by_example, strict=True))
    results = list(map(_joined, by_result))
    sources = [x for x in tensors if isinstance(x, Unsummed)]
    has_rows = any(id(x) not in sums and ledger.has(x) for x in tensors)
    for result in results:
        result.may_mix = any(x.may_mix for x in sources)
        result.is_compared = has_rows or any(x.is_compared for x in sources)
    for result, total, each in zip(results, tensors_in([whole], {}), by_result, strict=False):
        _check_sum(result, total, each)
    remaining = iter(results)
    return replaced(lambda _: next(remaining), [structure], {})[0][0]


class _Result:
    """One example's. Of a large one, only the rows that aren't zero are kept."""

    def __init__(self, x: Tensor) -> None:
        if not (x.is_floating_point() or x.is_complex()):
            raise DoesNotAddUp
        self.shape, self.is_sparse, self.ids = x.shape, x.is_sparse, None
        if x.is_sparse and x.sparse_dim() == 1:
            x = x.coalesce()
            self.ids, x = x.indices()[0], x.values()
        elif (x := x.to_dense()).ndim > 1 and x.numel() > _LARGE and not x.is_complex():
            self.ids = x.flatten(1).ne(0).any(1).nonzero()[:, 0]
            x = x[self.ids]
        self.values = x.clone()  # a kernel may fill the same buffer again


def _joined(each: Sequence[_Result]) -> Unsummed:
    first, values = each[0], [x.values for x in each]
    if first.ids is None:
        return Unsummed.of(torch.stack(values), first.values.dtype)
    sizes = list(map(len, values))
    rows = RowOwners(np.repeat(np.arange(len(each)), sizes), len(each))
    ids = torch.cat([x.ids for x in each if x.ids is not None])
    result = look_up(rows, ids, torch.cat(values), first.shape)
    result.is_sparse_table = first.is_sparse
    return result


def _check_sum(result: Unsummed, whole: Tensor, each: Sequence[_Result]) -> None:
    def size(x: Tensor) -> Tensor:
        return widen(x).abs().nan_to_num(0, 0).norm()

    tolerance = 0.05 if result.dtype.itemsize <= 2 else 1e-3
    if size(result.total() - whole.to_dense()) > tolerance * sum(size(x.values) for x in each):
        raise DoesNotAddUp


def as_unsummed(x: Tensor, ledger: Ledger, count: int) -> Unsummed:
    """A tensor whose values have owners, or are zeros, as the sum of each one's share."""
    owners = ledger.read(as_real(x)) if ledger.has(x) else np.array(NOBODY)
    if (owners == NOBODY).all():
        return Unsummed([Dense(x.new_zeros(count, 0))], x.shape, x.dtype)
    if x.ndim < 2 or not 1 < owners.size == len(owners) or x.is_complex():
        return Unsummed.of(torch.stack([ledger.only(i, x) for i in range(count)]), x.dtype)
    start, end = np.flatnonzero(owners != NOBODY)[[0, -1]].tolist()
    rows, part = RowOwners(owners.ravel()[start : end + 1], count), x[start : end + 1]
    ids = torch.arange(len(part), device=x.device)
    return look_up(rows, ids, part, part.shape).shaped(x.shape, start * x[0].numel())


def separated(x: Unsummed) -> tuple[Tensor, Owners, bool] | None:
    """Its sum and the owners of that, if no two examples meet in any value.

    Values may be mixed in form and apart in fact, as under a block mask. Exact zeros tell. The flag
    says whether there are NaNs that can be traced to no example.
    """
    each = x.each()
    if not x.numel():
        return each.sum(0), np.array(NOBODY), False
    is_stray = ~each.isfinite().any(0)
    is_held = (each != 0) & ~is_stray
    if (is_held.sum(0) > 1).any():
        return None
    owners = torch.where(is_held.any(0), is_held.byte().argmax(0), NOBODY)
    for axis in reversed(range(owners.ndim)):  # zeros may count as a neighbour's
        top = owners.amax(axis, keepdim=True)
        if top.numel() > 1 and ((owners == top) | (owners == NOBODY)).all():
            owners = top
    return each.sum(0).contiguous(), owners.numpy(force=True), bool(is_stray.any())
