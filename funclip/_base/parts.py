"""Parts and groups.

Measuring gives one norm for each **part** of the gradients, which is a leaf or one layer of a
stacked leaf. A grouping says what one limit bounds: all the parts, or each by itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from funclip._base.order import ABSENT, Order


class Norms(NamedTuple):
    """All that a clipper needs to know of the gradients. An empty part has norm zero."""

    total: Array
    parts: Array
    sharded: Array
    replicated: Array
    groups: Mapping[str, "Norms"] = {}  # the same for each group of `clip_by_group`

    def rescale(self, order: Order, factor: Array) -> "Norms":
        return jax.tree.map(lambda norm: order.rescale(norm, factor.astype(norm.dtype)), self)

    def with_aside(self, is_finite: Array) -> "Norms":
        """Gradients that are set aside count in no norm, but a NaN or inf in them spoils it."""
        return self._replace(total=jnp.where(is_finite, self.total, jnp.nan))


class Grouping(Protocol):
    """Limits, factors and the state of a rule all take the shape of `group_norms`."""

    @property
    def tells_parts_apart(self) -> bool:
        """If not, ranks need only exchange totals."""

    def group_norms(self, norms: Norms) -> Array:
        """The norms that the limit bounds."""

    def total(self, order: Order, clipped: Array, norms: Norms) -> Array:
        """The norm of the whole, once the groups' norms have become `clipped`."""


@dataclass(frozen=True)
class OneGroup:
    """Global clipping."""

    tells_parts_apart = False

    def group_norms(self, norms: Norms) -> Array:
        return norms.total

    def total(self, order: Order, clipped: Array, norms: Norms) -> Array:
        return clipped


@dataclass(frozen=True)
class GroupPerPart:
    """Per-leaf clipping."""

    tells_parts_apart = True

    def group_norms(self, norms: Norms) -> Array:
        return norms.parts

    def total(self, order: Order, clipped: Array, norms: Norms) -> Array:
        # A part of norm zero may be an empty one, which a negative order must pass over.
        kept = (norms.parts != 0) | (norms.total == 0)
        return order.combine(jnp.where(kept, lax.stop_gradient(clipped), ABSENT))
