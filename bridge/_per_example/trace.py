"""One backward pass, watched operator by operator, in which no sum over examples is carried out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._compat.torch_autograd import (
    DispatchMode,
    current_node,
    heed_conjugates,
    mutates,
    only_views,
    reshape_,
)
from funclip.bridge._per_example import linear
from funclip.bridge._per_example.layers import LAYERS, ExamplesMix
from funclip.bridge._per_example.owners import NOBODY, Ledger, Spoiled, Tangled, as_real
from funclip.bridge._per_example.repeat import (
    DoesNotAddUp,
    as_unsummed,
    for_each_example,
    separated,
)
from funclip.bridge._per_example.rules import BATCHED, RULES, Call, Rule, batched
from funclip.bridge._per_example.sums import SCATTERS, SUMS
from funclip.bridge._per_example.unsummed import (
    RELABELLINGS,
    Unsummed,
    replaced,
    summed,
    tensors_in,
)

_WEIGHT_SUMS = SUMS | LAYERS
_OVERWRITES = "copy", "zero", "fill"  # they don't read their first argument
_MAKES_ZEROS = "zeros", "zeros_like", "new_zeros", "_efficientzerotensor"
_MOST_DENSE = 2**24  # values; to give up factors for more than this is worth a warning


class Shared(NamedTuple):
    operator: str
    node: Any
    data: set[Any]  # the storages of its operands that need no gradient


class Trace(DispatchMode):
    """A rule gives each operator's results their owners. Without one, it runs for each example.

    Attributes:
        slow: the nodes of the graph that took the slow way, by the operator that made them.
        shared: the steps at which weights met rows that serve several examples.
        has_strays: whether there were NaNs that could be traced to no example.
        watched: inside a custom function, copies of its cotangents, to show changes that we miss.
        can_run_again: inside one of torch's nodes, whether its results can be thrown away.
        must_run_again: whether they have to be.
    """

    def __init__(self, count: int, copies_factors: bool) -> None:
        super().__init__()
        self.count, self.ledger, self._copies_factors = count, Ledger(), copies_factors
        self.slow: dict[str, list[Any]] = defaultdict(list)
        self.shared: list[Shared] = []
        self.has_strays = self._is_paused = False
        self.can_run_again = self.must_run_again = False
        self.watched: dict[Any, tuple[Tensor, Tensor]] | None = None
        self._zeros: WeakSet[Any] = WeakSet()  # storages
        self._factors: WeakSet[Any] = WeakSet()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def is_cotangent(self, x: Tensor) -> bool:
        return isinstance(x, Unsummed) or self.ledger.has(x)

    def as_unsummed(self, x: Tensor) -> Unsummed:
        if isinstance(x, Unsummed):
            return x
        return self._kept(as_unsummed(x, self.ledger, self.count))

    def watch(self, x: Tensor) -> None:
        if self.watched is not None and type(x) is Tensor and self.ledger.has(x):
            whole = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
            self.watched[x.untyped_storage()] = whole, whole.clone()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if only_views(operator) and not isinstance(args[0], Unsummed):
            return operator(*args, **kwargs)
        heed_conjugates()
        name = _name(operator)
        settings = {key: x for key, x in kwargs.items() if key != "out"}
        read = tensors_in(args[1:] if name in _OVERWRITES else args, settings)
        cotangents = [] if self._is_paused else list(filter(self.is_cotangent, read))
        target = kwargs.get("out", args[0]) if mutates(operator) else None
        if type(target) is Tensor and target.layout == torch.strided:
            self._before_change(target)
        if not cotangents or _reads_only_shapes(name):
            return self._plain(operator, name, args, kwargs, target)
        call = Call(operator, args, kwargs, cotangents, self.ledger, self.count)
        result = self._followed(call, name)
        for x in tensors_in([result], {}) if self.watched is not None else ():
            self.watch(x)
        return result

    def _before_change(self, x: Tensor) -> None:
        self._zeros.discard(x.untyped_storage())
        if x.untyped_storage() in self._factors:
            raise ValueError(
                "A hook changed a gradient in place, which clipped_backward still needs. Return a "
                "new tensor from it."
            )

    def _plain(self, operator: Any, name: str, args: Any, kwargs: Any, target: Any) -> Any:
        args, kwargs = replaced(_blank if _reads_only_shapes(name) else summed, args, kwargs)
        result = operator(*args, **kwargs)
        if self._is_paused or type(result) is not Tensor or result.layout != torch.strided:
            return result
        if target is not None and self.ledger.has(target):  # a cotangent's buffer, filled anew
            self._expect_zeros(result, operator)
            self.watch(result)
        is_zero = name in _MAKES_ZEROS or (name == "scalar_tensor" and args[0] == 0)
        if is_zero and self.watched is None:  # or a kernel that we don't see may go on to fill it
            self._zeros.add(result.untyped_storage())
        return result

    def _expect_zeros(self, x: Tensor, operator: Any) -> None:
        if x.any():
            self.ledger.spoil(x, Spoiled(str(operator), is_linear=True))
        else:
            self.ledger.write(x, np.array(NOBODY))

    def _followed(self, call: Call, name: str) -> Any:
        """The results, with owners or as `Unsummed`; or failing those, plain and spoiled."""
        plain = [x for x in call.cotangents if not isinstance(x, Unsummed)]
        inherited = next(filter(None, map(self.ledger.spoiled, plain)), None)
        cause = inherited or self._misuse(call, name)
        if cause is None:
            is_owned = len(plain) == len(call.cotangents)
            is_empty = not any(x.numel() for x in call.cotangents)
            if is_empty and not (is_owned and name == "mm"):  # an idle expert stays factored
                return self._of_nothing(call, name)
            with suppress(DoesNotAddUp):
                result = self._of_owned(call, name) if is_owned else self._of_unsummed(call, name)
                if not _needs_a_sum_in_place(call, result):
                    return result
        args, kwargs = replaced(summed, call.args, call.kwargs)
        result = call.operator(*args, **kwargs)
        for x in filter(_may_have_owners, tensors_in([result], {})):
            self.ledger.spoil(x, cause or Spoiled(str(call.operator), mutates(call.operator)))
        return result

    def _misuse(self, call: Call, name: str) -> Spoiled | None:
        def is_known(x: Tensor) -> bool:
            return self.is_cotangent(x) or (not x.is_sparse and x.untyped_storage() in self._zeros)

        has_no_rule = _rule(name) is None and not only_views(call.operator)
        is_product = linear.is_product_of_cotangents(name, call.args, call.cotangents)
        if is_product or (has_no_rule and linear.is_never_linear(call.operator, name)):
            return Spoiled(str(call.operator), is_linear=False)
        if linear.adds_a_constant(name, call.args, is_known):  # or a hidden kernel's result
            return Spoiled(str(call.operator), is_linear=self.watched is not None)
        return None

    def _of_nothing(self, call: Call, name: str) -> Any:
        """Every cotangent is empty, so no rule has to allow for that."""
        args, kwargs = replaced(summed, call.args, call.kwargs)
        results = call.operator(*args, **kwargs)
        for x in filter(_may_have_owners, tensors_in([results], {})):
            if _rule(name) is None and x.numel():  # it may add values of its own
                self._expect_zeros(x, call.operator)
            else:
                self.ledger.write(x, np.array(NOBODY))
        return results

    def _of_owned(self, call: Call, name: str) -> Any:
        is_dense = all(x.layout == torch.strided for x in tensors_in(call.args, call.kwargs))
        if is_dense and (rule := _rule(name)) is not None:
            with suppress(Tangled):
                results = self._kept(rule(call, *call.args, **call.kwargs))
                if self.ledger.looked_up and name in RULES:
                    self._pass_on_looked_up(call, results)
                return results
        if name == "add":
            return self._of_unsummed(call, name)
        results = self._repeated(call, name, is_slow=True)
        if _rule(name) is batched:  # as for attention over packed documents
            return replaced(lambda x: self._with_owners(call, x), [results], {})[0][0]
        # These operators' first result is the gradient of the rows that they have mixed.
        first = results[0] if isinstance(results, tuple) else results
        if first is not None and (name in RULES or name in LAYERS):
            first.may_mix = True
        return results

    def _of_unsummed(self, call: Call, name: str) -> Any:
        sums = [x for x in call.cotangents if isinstance(x, Unsummed)]
        if name in _WEIGHT_SUMS and (apart := self._apart(call, name, sums)) is not None:
            return self._of_owned(apart, name)
        owned = [x for x in call.cotangents if not isinstance(x, Unsummed)]
        rows = [x for x in owned if len(np.setdiff1d(call.owners(as_real(x)), NOBODY)) > 1]
        meets_own_rows = not all(map(self._is_looked_up, rows))
        result = None
        if name in RELABELLINGS and "out" not in call.kwargs:
            is_a_term = name in ("add", "cat")
            args, _ = replaced(self.as_unsummed, call.args, {}) if is_a_term else (call.args, {})
            result = RELABELLINGS[name](*args, **call.kwargs)
        if result is None:
            gives_up_factors = any(
                x.is_factored and self.count * x.numel() > _MOST_DENSE for x in sums
            )
            result = self._repeated(call, name, is_slow=gives_up_factors)
        if mutates(call.operator) and isinstance(target := call.args[0], Unsummed):
            changes_a_view = target.is_aliased and not only_views(call.operator)
            if changes_a_view and not self.can_run_again:
                raise ValueError(
                    f"clipped_backward can't follow {call.operator} on a view of a sum. Don't "
                    "change a gradient in place, in a hook or a custom function."
                )
            self.must_run_again |= changes_a_view
            if target.shape != result.shape:  # as by squeeze_
                reshape_(target, result)
            target.terms = result.terms
            result = target
        for x in tensors_in([result], {}):
            assert isinstance(x, Unsummed)
            x.inherit(sums)
            x.may_mix |= meets_own_rows
            x.is_compared |= bool(rows)
        makes_a_view = only_views(call.operator) and not mutates(call.operator)
        for x in (*sums, *tensors_in([result], {})) if makes_a_view else ():
            x.is_aliased = True  # type: ignore[attr-defined]
        return result

    def _is_looked_up(self, x: Tensor) -> bool:
        return x.untyped_storage() in self.ledger.looked_up

    def _pass_on_looked_up(self, call: Call, results: Any) -> None:
        if all(map(self._is_looked_up, call.cotangents)):
            self.ledger.looked_up.update(x.untyped_storage() for x in tensors_in([results], {}))

    def _apart(self, call: Call, name: str, sums: list[Unsummed]) -> Call | None:
        """The call on tensors with owners again, if the examples are apart in fact."""
        plain = {id(x): self._with_owners(call, x) for x in sums}
        if not any(isinstance(x, Unsummed) for x in plain.values()):
            args, kwargs = replaced(lambda x: plain.get(id(x), x), call.args, call.kwargs)
            cotangents = [plain.get(id(x), x) for x in call.cotangents]
            return call._replace(args=args, kwargs=kwargs, cotangents=cotangents)
        if any(x.may_mix for x in sums):
            raise ExamplesMix(
                f"a row that reaches {call.operator} serves both its own example and others, as "
                "under a contrastive loss or a mean over the batch"
            )
        # No graph tells encoded classes from the other examples, so this is only worth a warning.
        if any(x.is_compared for x in sums):
            operands = (x for x in tensors_in(call.args[:2], {}) if not self.is_cotangent(x))
            data = storages(x for x in operands if not x.requires_grad)
            self.shared.append(Shared(str(call.operator), current_node(), data))
        return None

    def _with_owners(self, call: Call, x: Tensor) -> Tensor:
        """The sum, if no two examples meet in it."""
        found = separated(x) if isinstance(x, Unsummed) else None
        if found is None:
            return x
        total, owners, has_strays = found
        self.has_strays |= has_strays
        return call.give(total, owners)

    def _repeated(self, call: Call, name: str, is_slow: bool) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = replaced(summed, args, kwargs)
            if mutates(call.operator):
                args, kwargs = replaced(Tensor.clone, args, kwargs)
            return call.operator(*args, **kwargs)

        is_known = _rule(name) is not None or only_views(call.operator)
        whole = None if is_known else run(*call.args, **call.kwargs)
        if not (is_known or tensors_in([whole], {})):  # such as item()
            raise DoesNotAddUp
        result = for_each_example(run, call.args, call.kwargs, self.ledger, self.count, whole)
        if is_slow:
            self.slow[str(call.operator)].append(current_node())
        return result

    def _kept(self, results: Any) -> Any:
        """Factors are needed after the pass, so nothing may write into them."""
        for x in tensors_in([results], {}):
            if isinstance(x, Unsummed):
                if self._copies_factors:
                    x.terms = [term.copied() for term in x.terms]
                self._factors.update(
                    y.untyped_storage() for t in x.terms for y in tensors_in(t, {})
                )
        return results


def storages(tensors: Iterable[Tensor]) -> set[Any]:
    return {x.untyped_storage() for x in tensors if x.layout == torch.strided}


def _may_have_owners(x: Tensor) -> bool:
    return x.layout == torch.strided and (x.is_floating_point() or x.is_complex())


def _needs_a_sum_in_place(call: Call, result: Any) -> bool:
    is_plain_target = not isinstance(call.args[0], Unsummed) or "out" in call.kwargs
    return mutates(call.operator) and is_plain_target and isinstance(result, Unsummed)


def _reads_only_shapes(name: str) -> bool:
    return name.startswith("new_") or name.endswith("_like")


def _blank(x: Tensor) -> Tensor:
    is_a_sum = isinstance(x, Unsummed)
    return torch.empty(x.shape, dtype=x.dtype, device=x.device) if is_a_sum else x


@cache
def _name(operator: Any) -> str:
    return operator.overloadpacket.__name__.removesuffix("_")


@cache
def _rule(name: str) -> Rule | None:
    is_batched = any(part in name for part in BATCHED) and not name.startswith("mkldnn")
    return (RULES | SCATTERS | _WEIGHT_SUMS).get(name, batched if is_batched else None)
