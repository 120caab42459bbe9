"""Find the sums over examples in a backward pass, and keep that plan while it must hold."""

import math
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funclip.bridge._per_example.graph import Graph
from funclip.bridge._per_example.owners import MIXED, UNKNOWN, Rows, find_owners, seed_factors
from funclip.bridge._per_example.passes import Probe, Seen, Separating
from funclip.bridge._per_example.terms import Dense, Gradient
from funclip.bridge._per_example.unsummed import Unsummed

Plan = dict[int, tuple[Any, Rows | None]]  # by a sum's number; None where the examples mix

_MOST_KEPT = 512
_kept: OrderedDict[bytes, tuple[int, Plan]] = (
    OrderedDict()
)  # by a graph's key, with its sums' count


class Separated(NamedTuple):
    gradients: list[Gradient]
    left: list[Tensor]  # the parameters whose gradients were summed after all
    operators: set[str]  # that did so
    has_strays: bool = False  # whether rows that aren't finite could be traced to no example


def separate(losses: Tensor, graph: Graph, seeds: Tensor) -> Separated:
    if graph.key in _kept:
        return _by_kept_plan(losses, graph, seeds)
    plain = Probe()
    totals = plain.run(losses, graph.parameters, seeds, retain=True)
    plan = _find_plan(losses, graph, seeds, plain)
    separating = Separating(plan)
    try:
        grads = separating.run(losses, graph.parameters, seeds, retain=True)
    except NotImplementedError as error:
        return Separated([], graph.parameters, {str(error)})
    used: Any = {i: plan[i] for i in separating.used}
    strays = (plain.seen[i].sizes[0].is_bad & (x.owners == UNKNOWN) for i, (_, x) in used.items())
    found = Separated([], [], set(), any(map(np.any, strays)))
    is_half = any(dtype.itemsize <= 2 for dtype in plain.dtypes)
    fits = _add_up_to(grads, totals, graph.parameters, 0.05 if is_half else 1e-3)
    for parameter, grad, gradient in zip(graph.parameters, grads, fits, strict=True):
        if gradient is not None:
            found.gradients.append(gradient)
        elif type(grad) is Tensor and grad.layout == torch.strided and not grad.any():
            separating.moves_rows = True  # as for an expert that got no token
            zeros = Dense(grad.new_zeros(len(losses), 1))
            found.gradients.append(Gradient([zeros], parameter))
        elif grad is not None:
            found.left.append(parameter)
            source = None if isinstance(grad, Unsummed) else separating.source(grad)
            found.operators.add(
                source.operator if source and source.operator else "a custom function"
            )
    is_regular = not separating.moves_rows and all(rows.is_certain for _, rows in used.values())
    if is_regular and not found.left and _can_never_mix(losses, graph, seeds, used):
        _kept[graph.key] = separating.count, used
        if len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
    return found


def _by_kept_plan(losses: Tensor, graph: Graph, seeds: Tensor) -> Separated:
    count, plan = kept = _kept.pop(graph.key)
    separating = Separating(plan)
    grads = separating.run(losses, graph.parameters, seeds, retain=False)
    pairs = [(x, p) for x, p in zip(grads, graph.parameters, strict=True) if x is not None]
    is_same = (separating.count, separating.used, separating.moves_rows) == (
        count,
        set(plan),
        False,
    )
    if not (is_same and all(isinstance(x, Unsummed) for x, _ in pairs)):
        raise RuntimeError(
            "A hook or a custom function made this backward pass differ from the last of the same "
            "graph. No gradient has changed. Run the batch again."
        )
    _kept[graph.key] = kept
    return Separated([Gradient(x.terms, p) for x, p in pairs], [], set())


def _find_plan(losses: Tensor, graph: Graph, seeds: Tensor, plain: Probe) -> Plan:
    count, factors = len(losses), seed_factors(torch.float16 in plain.dtypes)
    probes = [Probe() for _ in range(math.ceil(math.log(count, len(factors)) - 1e-9))]
    for place, probe in enumerate(probes):
        digits = np.arange(count) // len(factors) ** place % len(factors)
        probe.run(losses, graph.parameters, seeds * seeds.new_tensor(factors[digits]), retain=True)
    # Where rows move, a pattern may be chance, and would give one example's NaN to another.
    may_infer = not plain.moves_rows or bool(losses.isfinite().all())
    plan: Plan = {}
    for i, seen in enumerate(plain.seen):
        owners = [
            find_owners(sizes, [probe.seen[i].sizes[axis] for probe in probes], factors, count)
            for axis, sizes in enumerate(seen.sizes)
        ]
        if MIXED not in owners[0]:
            if _is_over_examples(seen, owners[0], is_last=not plain.followed >> i & 1):
                plan[i] = seen.operator, Rows(owners[0], count, may_infer)
        elif all(MIXED in x and len(x) > 1 for x in owners) and (
            seen.role == "layer" or owners[1:]
        ):
            plan[i] = seen.operator, None
    return plan


def _is_over_examples(seen: Seen, owners: np.ndarray, is_last: bool) -> bool:
    if seen.role == "layer" or is_last:
        return True
    is_bad, known = seen.sizes[0].is_bad, owners >= 0
    has_bad_example = bool(is_bad.any() and not (is_bad & known).any())
    return seen.role == "sum" and len(set(owners[known].tolist())) + has_bad_example > 1


def _add_up_to(grads: Any, totals: Any, parameters: Any, tolerance: float) -> list[Gradient | None]:
    """Each gradient, unless its terms miss some of the plain one."""
    pairs = zip(grads, parameters, strict=True)
    found = [Gradient(x.terms, p) if isinstance(x, Unsummed) else None for x, p in pairs]
    norms = [None if x is None else x.squared_norms()[1].sqrt() for x in found]
    least = 1e-2 * max((float(x.sum()) for x in norms if x is not None), default=0)
    for i, (gradient, each) in enumerate(zip(found, norms, strict=True)):
        if gradient and each is not None:
            error = (gradient.weighted_sum(torch.ones_like(each)) - totals[i]).norm()
            if math.inf > error > tolerance * max(float(each.sum()), least):
                found[i] = None
    return found


def _can_never_mix(losses: Tensor, graph: Graph, seeds: Tensor, plan: Any) -> bool:
    """Examples may be apart only because a weight is zero today. A NaN gets past that."""
    for example in (0, len(losses) - 1):
        probe, poisoned = Probe(spreads_nan=True), seeds.clone()
        poisoned[example] = torch.nan
        probe.run(losses, graph.parameters, poisoned, retain=True)
        for i, (_, rows) in plan.items():
            if (probe.seen[i].sizes[0].is_bad & (rows.owners != example)).any():
                return False
    return True
