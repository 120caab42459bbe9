"""Backward passes that we watch operator by operator. The sums in a pass are numbered in order."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from funclip.bridge._compat.torch_autograd import DispatchMode, mutates
from funclip.bridge._per_example.layers import LAYERS, ExamplesMix
from funclip.bridge._per_example.owners import Rows, Sizes
from funclip.bridge._per_example.sums import SUMS, Sum
from funclip.bridge._per_example.unsummed import (
    RELABELLINGS,
    Unsummed,
    for_each_example,
    replaced,
    tensors_in,
)

_MATCHERS = SUMS | LAYERS
# These take indices or masks, but move no value from one row to another.
_WITHIN_ROWS = "nll_loss", "max_pool", "dropout", "attention", "masked_fill", "margin_loss"


class Source(NamedTuple):
    """Where a cotangent came from."""

    operator: str = ""  # the last that could have summed
    sums: int = 0  # a bit for each numbered sum on the way


class Pass(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.moves_rows = False  # whether the data decided where a row went, as for experts
        self._sources: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()  # by storage

    def run(self, losses: Tensor, parameters: Sequence[Tensor], seeds: Tensor, retain: bool) -> Any:
        self._sources[seeds.untyped_storage()] = Source()
        with self:
            return torch.autograd.grad(losses, parameters, seeds, retain, allow_unused=True)

    def source(self, x: Any) -> Source | None:
        if isinstance(x, Unsummed) or x.layout != torch.strided:
            return Source(str(x.layout))
        return self._sources.get(x.untyped_storage())

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in(args, kwargs)
        known = [(x, source) for x in tensors if (source := self.source(x)) is not None]
        if not known or _reads_only_shapes(operator):
            args, kwargs = replaced(_blank, args, kwargs) if known else (args, kwargs)
            return operator(*args, **kwargs)
        source, found = known[-1][1], None
        for _, other in known[:-1]:
            source = Source(source.operator or other.operator, source.sums | other.sums)
        if not (operator.is_view or torch.Tag.pointwise in operator.tags):
            source = source._replace(operator=str(operator))
        if operator in _MATCHERS and all(x.numel() or x.ndim < 2 for x in tensors):
            found = self.match(operator, args, kwargs)
        result = self.call(operator, args, kwargs, [x for x, _ in known], found, source)
        if found is not None:
            source, self.count = source._replace(sums=source.sums | 1 << self.count), self.count + 1
        for x in tensors_in([result], {}):
            if self.source(x) is None or (type(x) is Tensor and mutates(operator)):
                self._sources[x.untyped_storage()] = source
        return result

    def match(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Sum | None:
        """On stand-ins for sums that weren't carried out, so that all passes count alike."""
        blanks: list[Tensor] = []
        args, kwargs = replaced(lambda x: blanks.append(_blank(x)) or blanks[-1], args, kwargs)  # type: ignore[func-returns-value]
        self._sources.update({x.untyped_storage(): Source() for x in blanks})
        return _MATCHERS[operator](operator, lambda x: self.source(x) is not None, *args, **kwargs)

    def call(
        self, operator: Any, args: Any, kwargs: Any, grads: list[Any], found: Any, source: Source
    ) -> Any:
        raise NotImplementedError


class Seen(NamedTuple):
    operator: Any
    role: str
    sizes: list[Sizes]


class Probe(Pass):
    """A plain pass that measures the rows of each sum.

    Args:
        spreads_nan: let a NaN through masks too, to show where a gradient could go on other data.
    """

    def __init__(self, spreads_nan: bool = False) -> None:
        super().__init__()
        self.spreads_nan, self.seen = spreads_nan, list[Seen]()
        self.dtypes: set[torch.dtype] = set()
        self.followed = 0  # a bit for each sum whose result goes into another

    def call(
        self, operator: Any, args: Any, kwargs: Any, grads: list[Any], found: Any, source: Source
    ) -> Any:
        self.dtypes.update(x.dtype for x in grads)
        self.moves_rows |= (found is None or found.role == "scatter") and _may_move_rows(
            operator, args, kwargs
        )
        if found is not None:
            self.seen.append(Seen(operator, found.role, list(map(Sizes.of, found.cotangent()))))
            self.followed |= source.sums
        result = operator(*args, **kwargs)
        if self.spreads_nan and type(result) is Tensor and result.is_floating_point():
            for grad in grads if result.layout == torch.strided else ():
                _spread_nan_(operator, grad, result)
        return result


def _spread_nan_(operator: Any, grad: Tensor, result: Tensor) -> None:
    is_backward = "_backward." in str(operator)
    if (is_backward or torch.Tag.pointwise in operator.tags) and grad.shape == result.shape:
        result.masked_fill_(grad.isnan(), torch.nan)
    elif is_backward and _stays_in_rows(operator) and grad.shape[:1] == result.shape[:1] != ():
        result[grad[..., None].flatten(1).isnan().any(1)] = torch.nan


class Separating(Pass):
    """The pass that leaves the planned sums unsummed, and notes which it `used`."""

    def __init__(self, plan: Mapping[int, tuple[Any, Rows | None]]) -> None:
        super().__init__()
        self.plan, self.used = plan, set[int]()

    def call(
        self, operator: Any, args: Any, kwargs: Any, grads: list[Any], found: Any, source: Source
    ) -> Any:
        if unsummed := [x for x in grads if isinstance(x, Unsummed)]:
            if len(unsummed) == len(grads):
                return _on_unsummed(operator, args, kwargs, unsummed)
            if operator is torch.ops.aten.add.Tensor and not kwargs and _adds_zero(*grads):
                self.moves_rows = True  # as for an expert that got no token
                return unsummed[0].shaped(unsummed[0].shape)
            if mutates(operator) and isinstance(args[0], Unsummed):
                raise NotImplementedError(str(operator))
            args, kwargs = replaced(lambda x: x.each().sum(0), args, kwargs)
        elif found is not None and self.count in self.plan:
            planned, rows = self.plan[self.count]
            if planned is not operator:
                raise NotImplementedError(str(operator))
            if rows is None:
                raise ExamplesMix(f"a row of {operator} serves several, as in a contrastive loss")
            self.used.add(self.count)
            return found.unsummed(rows)
        self.moves_rows |= _may_move_rows(operator, args, kwargs)
        return operator(*args, **kwargs)


def _on_unsummed(operator: Any, args: Any, kwargs: Any, inputs: list[Unsummed]) -> Any:
    is_pairwise, target = any(x.is_pairwise for x in inputs), args[0]
    if is_pairwise and operator in _MATCHERS:
        others = (x for x in tensors_in(args, kwargs) if not isinstance(x, Unsummed))
        if not all(x.requires_grad for x in others):  # data, and not merely computed weights
            raise ExamplesMix("each is compared with the others, as in a contrastive loss")
    if mutates(operator) and (
        not isinstance(target, Unsummed) or target.is_aliased or "out" in kwargs
    ):
        raise NotImplementedError(str(operator))
    result = RELABELLINGS[operator](*args, **kwargs) if operator in RELABELLINGS else None
    result = for_each_example(operator, args, kwargs) if result is None else result
    if mutates(operator):
        target.terms, result = result.terms, target
    for x in (*inputs, *tensors_in([result], {})):
        x.is_pairwise = is_pairwise  # type: ignore[attr-defined]
        x.is_aliased |= operator.is_view  # type: ignore[attr-defined]
    return result


def _adds_zero(x: Tensor, y: Tensor) -> bool:
    plain = y if isinstance(x, Unsummed) else x
    return x.shape == y.shape and plain.layout == torch.strided and not plain.any()


def _may_move_rows(operator: Any, args: Any, kwargs: Any) -> bool:
    takes_indices = not all(map(Tensor.is_floating_point, tensors_in(args, kwargs)))
    return takes_indices and not _stays_in_rows(operator)


def _blank(x: Tensor) -> Tensor:
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)


@cache
def _reads_only_shapes(operator: Any) -> bool:
    name = str(operator).split(".")[1]
    return name.startswith("new_") or name.endswith("_like") or name == "is_same_size"


@cache
def _stays_in_rows(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or any(x in str(operator) for x in _WITHIN_ROWS)
