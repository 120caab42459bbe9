"""An optimizer's moments remember how large its gradients were, after whatever clipped them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath

from funclip._base.trees import Leaves, PyTree
from funclip._steps.combine import global_norm


class Moments(NamedTuple):
    """Of one optax state: averages of squares (`power` 2), or a sum of gradients (`power` 1)."""

    power: int
    paths: list[KeyPath]
    values: list[tuple[Array, int]]  # each with the number of weights that one entry stands for
    steps: Array | None  # if the average starts from zero and so needs correcting

    @property
    def sample(self) -> Array:
        return self.values[0][0]

    @property
    def usual_decay(self) -> float:
        return 0.9 if self.power == 1 else 0.999

    def scale(self, decay: Any) -> Any:
        count = None if self.steps is None else self.steps.astype(jnp.float32)
        return moment_scale(self.power, decay, count)


def moment_scale(power: int, decay: Any, count: Any) -> Any:
    """From the norm of a momentum, or the root of a sum of averaged squares, to a gradient's."""
    if power == 1:  # for gradients that are mostly noise, as they are in the middle of a run
        return (1 - decay**2) ** 0.5
    return 1.0 if count is None else (1 - decay ** (count + (count == 0))) ** -0.5


def find_moments(state: PyTree) -> list[Moments]:
    """The second moments. Only without any does momentum count: it may be of normalized steps."""
    squares, sums = [], []
    for node in _stateful(state):
        if isinstance(node, optax.FactoredState):
            rows, columns, whole = (Leaves.of(x) for x in (node.v_row, node.v_col, node.v))
            # A row's entry is a mean along the longest axis. The unused ones hold a single zero.
            lengths = (max(x.shape, default=1) for x in columns.values)
            values = [*zip(rows.values, lengths, strict=True), *((x, 1) for x in whole.values)]
            squares.append(Moments(2, whole.paths, sorted(values, key=lambda x: -x[0].size), None))
        elif isinstance(node, optax.TraceState):
            leaves = Leaves.of(node.trace)
            sums.append(Moments(1, leaves.paths, [(x, 1) for x in leaves.values], None))
        else:
            leaves, count = Leaves.of(node.nu), node._asdict().get("count")
            squares.append(Moments(2, leaves.paths, [(x, 1) for x in leaves.values], count))
    return [x for x in squares if x.values] or [x for x in sums if x.values]


def moment_norm(state: PyTree) -> Array | None:
    """What `moment_scale` is to multiply, or None if the optimizer keeps no such moments."""
    norms = [
        (repeats * global_norm(x, 1)) ** 0.5 if moments.power == 2 else global_norm(x)
        for moments in find_moments(state)
        for x, repeats in moments.values
    ]
    return global_norm(norms) if norms else None


def _stateful(state: PyTree) -> list[Any]:
    def holds_moments(node: object) -> bool:
        is_known = isinstance(node, optax.FactoredState | optax.TraceState)
        return is_known or "nu" in getattr(node, "_fields", ())

    return list(filter(holds_moments, jax.tree.leaves(state, is_leaf=holds_moments)))
