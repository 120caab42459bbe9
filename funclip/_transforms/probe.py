"""Preview an optax optimizer's step, from one trace of its `update`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.extend.core import Literal

from funclip._base.equations import evaluate_only
from funclip._base.order import EUCLIDEAN
from funclip._base.trees import PyTree
from funclip._steps.combine import local_norm, tree_norms
from funclip._steps.layout import Layout
from funclip._steps.preview import Preview, in_step_units
from funclip._transforms.growth import ARITHMETIC, degrees
from funclip._transforms.moments import Moments, find_moments


class Probe:
    """`update(grads, state)`, traced for gradients like those of `layout`."""

    def __init__(
        self, update: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], layout: Layout, state: Any
    ) -> None:
        self.layout, self.moments = layout, find_moments(state)
        sample = self.moments[0].sample if self.moments else jnp.zeros(())

        def traced(values: list[Array], moment: Array) -> tuple[list[Array], list[Array]]:
            old = jax.tree.map(lambda x: moment if x is sample else x, state)
            updates, new = update(layout.leaves.rebuild(values), old)
            steps = layout.leaves.find_in(trained(updates), "stabilize")
            return steps, [x.sample for x in find_moments(new)[:1]]

        self.sample, self.program = sample, jax.make_jaxpr(traced)(layout.leaves.values, sample)
        count, jaxpr = len(layout.places), self.program.jaxpr
        found = degrees(jaxpr, [1.0] * count + [None])
        self.steps, self.degrees = jaxpr.outvars[:count], found[:count]
        self.moment_degree = found[-1] if self.moments else None

    def preview(self, norms: Array, params: PyTree, with_lengths: bool, float64: bool) -> Preview:
        """`norms` are those of the gradients' parts, unscaled."""
        kinds = set(self.degrees) - {None}  # frozen leaves are of no kind
        preview = Preview(kinds == {0}, kinds == {1}, self._is_finite(), self._moment_scale(norms))
        if not with_lengths or kinds <= {0}:
            return preview
        weights = self.layout.leaves.find_in(trained(params), "stabilize")
        rates, held = (
            tree_norms(self.layout.holding(lax.stop_gradient(x)), EUCLIDEAN, float64).parts
            for x in (self._responses(), weights)
        )
        rates = rates.astype(norms.dtype) / self._by_part(self._probe_norms(), norms.dtype)
        is_normalized = self._by_part([degree == 0 for degree in self.degrees], bool)
        others = jnp.where(is_normalized & (norms > 0), held, 0)
        return preview.with_lengths(rates * in_step_units(norms), held, others)

    def _responses(self) -> list[Array]:
        """What a large gradient adds to each step. The difference leaves out momentum and noise."""
        values = self.layout.leaves.values
        grows = [i for i, degree in enumerate(self.degrees) if degree not in (0, None)]
        signs = [jnp.where(x.real < 0, -1, 1).astype(x.dtype) * _probe_size(x) for x in values]
        with_probe, without = (
            self._evaluate([self.steps[i] for i in grows], grads)
            for grads in (signs, list(map(jnp.zeros_like, values)))
        )
        found = {i: a - b for i, a, b in zip(grows, with_probe, without, strict=True)}
        return [found[i] if i in found else jnp.zeros_like(x) for i, x in enumerate(values)]

    def _probe_norms(self) -> list[float]:
        """For each leaf, the norm of the probe in one of its parts, over all devices."""
        norms = []
        for x, place in zip(self.layout.leaves.values, self.layout.places, strict=True):
            size = x.size * math.prod(map(lax.axis_size, place.placement.shards))
            norms.append(_probe_size(x) * math.sqrt(max(1, size / max(1, place.layers.size))))
        return norms

    def _is_finite(self) -> Any:
        """Whether the scalars that the updates are sure to take in, such as the rate, are."""
        jaxpr, scalars = self.program.jaxpr, {}
        varying, reached = set(map(id, jaxpr.invars)), set(map(id, self.steps))
        for equation in jaxpr.eqns:
            if not varying.isdisjoint(map(id, equation.invars)):
                varying.update(map(id, equation.outvars))
        for equation in reversed(jaxpr.eqns):
            if equation.primitive.name in ARITHMETIC and id(equation.outvars[0]) in reached:
                for var in equation.invars:
                    # One that varies between devices would give each a verdict of its own.
                    if var.aval.shape or id(var) in varying or var.aval.manual_axis_type.varying:
                        reached.add(id(var))
                    else:
                        scalars[id(var)] = var
        # Each leaf has its own copy of the rate, which XLA merges.
        literals = [x.val for x in scalars.values() if isinstance(x, Literal)]
        is_finite: Any = not any(map(np.isnan, literals))
        for x in self._evaluate([x for x in scalars.values() if not isinstance(x, Literal)]):
            is_finite &= ~jnp.isnan(x)
        return is_finite

    def _moment_scale(self, norms: Array) -> Any:
        if not self.moments:
            return 1.0
        first = self.moments[0]
        if self.moment_degree in {0, 1} - {first.power}:  # as for Adamax's maximum
            return 0.0
        covered = {path for x in self.moments for path in x.paths}
        is_covered = [path in covered for path in self.layout.leaves.paths]
        scale = jnp.asarray(first.scale(self._decay(first)), norms.dtype)
        if all(is_covered) or not any(is_covered):
            return scale
        # Beside Muon, Adam's moments are of some leaves only. This gradient tells their share.
        theirs = local_norm([norms * self._by_part(is_covered, norms.dtype)])
        return scale * local_norm([norms]) / jnp.where(theirs > 0, theirs, jnp.inf)

    def _decay(self, moments: Moments) -> Any:
        """No state holds it, but it is the scalar that the old moment is multiplied by."""
        jaxpr = self.program.jaxpr
        # Under shard_map it is first marked as varying between devices, which a limit must not.
        marks = [x for x in jaxpr.eqns if x.primitive.name == "pvary"]
        unmarked = {id(x.outvars[0]): x.invars[0] for x in marks}
        for equation in jaxpr.eqns:
            others = [var for var in equation.invars if var is not jaxpr.invars[-1]]
            if equation.primitive.name == "mul" and len(others) == 1 and not others[0].aval.shape:
                (decay,) = self._evaluate([unmarked.get(id(others[0]), others[0])])
                return jnp.real(decay).astype(jnp.float32)
        return moments.usual_decay

    def _evaluate(self, wanted: Sequence[Any], grads: list[Array] | None = None) -> list[Any]:
        return evaluate_only(
            self.program, wanted, [*(grads or self.layout.leaves.values), self.sample]
        )

    def _by_part(self, by_leaf: Sequence[float], dtype: Any) -> np.ndarray:
        found = np.repeat(by_leaf, [place.layers.size for place in self.layout.places])
        return (found if found.size else np.ones(1)).astype(dtype)


def trained(tree: PyTree) -> PyTree:
    """Of weights or updates, those that the gradients are of."""
    return tree.fast if isinstance(tree, optax.LookaheadParams) else tree


def _probe_size(x: Array) -> float:
    """Beside values this large, an optimizer that normalizes in some unknown way hardly moves."""
    return 2.0 ** min(16, jnp.finfo(x.dtype).maxexp // 4)
