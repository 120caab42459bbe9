"""The order p of a norm, and how norms of that order are taken, combined and rescaled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Stands for the norm of no values. Zero would not do: it wins every negative order.
ABSENT = -1.0

Values = TypeVar("Values", bound=Any)


@dataclass(frozen=True)
class Order:
    """A p-norm that neither overflows nor underflows, and hides no NaN or inf."""

    p: float

    @classmethod
    def parse(cls, norm_type: float | str) -> Self:
        if isinstance(norm_type, jax.core.Tracer):
            raise TypeError(
                "norm_type must be known at compile time. Under optax.inject_hyperparams, give it "
                'as text (norm_type="1") or list it in static_args.'
            )
        try:
            p = math.nan if isinstance(norm_type, bool) else float(norm_type)
        except (TypeError, ValueError):
            p = math.nan
        if math.isnan(p):
            raise ValueError(
                f'norm_type must be a number or text such as "inf", got {norm_type!r}.'
            )
        return cls(p)

    @property
    def is_euclidean(self) -> bool:
        return self.p == 2

    @property
    def fits_float64(self) -> bool:
        """Whether a plain float64 sum has room for the powers of any float32 values."""
        return 0 < self.p <= 6 or self.p == math.inf

    @property
    def ignores_zeros(self) -> bool:
        """Whether padding with zeros leaves the norm as it is."""
        return self.p >= 0

    def norm(self, magnitudes: Values, axis: Literal[0] | None = None, xp: Any = jnp) -> Values:
        """The norm of non-negative values, or of each column of them. Skips ABSENT entries.

        `xp` is the library of the array: `jax.numpy`, or `torch` for the bridge.
        """
        absent = magnitudes < 0
        largest = xp.amax(magnitudes, axis)
        # A sum carries NaN on every backend; a large max on the CPU drops it.
        poison = xp.sum(xp.where(xp.isfinite(magnitudes), 0, magnitudes), axis)
        if self.p == 0:
            result = xp.sum(xp.where(magnitudes > 0, xp.ones_like(magnitudes), 0), axis)
        elif self.p > 0:
            result = largest
        else:
            result = xp.amin(xp.where(absent, math.inf, magnitudes), axis)
        if 0 < abs(self.p) < math.inf:
            # Relative to the value that dominates the sum, no power is above one.
            powers = xp.where(absent, 0, _divide(magnitudes, result, xp) ** self.p)
            result = xp.where(result == 0, 0, result * xp.sum(powers, axis) ** (1 / self.p))
        return xp.where(poison != 0, poison, xp.where(largest < 0, ABSENT, result))

    def combine(self, norms: Values, axis: Literal[0] | None = None, xp: Any = jnp) -> Values:
        """The norm of a whole, from the norms of its parts."""
        return (Order(1) if self.p == 0 else self).norm(norms, axis, xp)

    def rescale(self, norm: Values, factor: Values) -> Values:
        """What `norm` becomes when every value is multiplied by a positive factor."""
        return norm if self.p == 0 else norm * factor

    def shares(self, norms: np.ndarray) -> np.ndarray:
        """The part of the whole that each of these finite norms makes up."""
        if not norms.any():
            return np.zeros_like(norms)
        dominant = norms.max() if self.p >= 0 else norms[norms > 0].min()
        powers = np.where(norms > 0, np.where(norms > 0, norms / dominant, 1) ** (self.p or 1), 0)
        return powers / powers.sum()

    def derivative(
        self,
        norm: Array,
        values: Sequence[Array],
        tangents: Sequence[Array],
        total: Callable[[list[Array]], Array],
    ) -> Array:
        """The change of `norm` along `tangents`, taken as zero at zero. `total` sums leaves."""
        slopes = [self._slope(x, norm) for x in values]
        change = total([jnp.real(jnp.conj(s) * dx) for s, dx in zip(slopes, tangents, strict=True)])
        if math.isinf(self.p):  # tied values share the derivative
            ties = total([jnp.abs(jax.lax.stop_gradient(s)) for s in slopes])
            change /= jnp.maximum(ties, 1)
        return change

    def _slope(self, x: Array, norm: Array) -> Array:
        if self.is_euclidean:
            return jnp.where(norm == 0, 0, _divide(x, jnp.where(norm == 0, 1, norm)))
        flat = (x == 0) | (norm == 0) | (self.p == 0)
        x = jnp.where(flat, 1, x)
        size = jnp.abs(x)
        if math.isinf(self.p):
            weight = (size == norm).astype(size.dtype)
        else:
            weight = _divide(size, jnp.where(norm == 0, 1, norm)) ** (self.p - 1)
        return jnp.where(flat, 0, _divide(x, size) * weight.astype(x.dtype))


EUCLIDEAN = Order(2)
MAXIMUM = Order(math.inf)


def _divide(x: Values, divisor: Values, xp: Any = jnp) -> Values:
    # XLA may multiply by the reciprocal instead, and that of a huge divisor flushes to zero.
    shift = xp.where(divisor > 1, 0.25, xp.ones_like(divisor))
    divisor = divisor * shift
    if x.dtype != divisor.dtype:  # complex
        shift, divisor = shift.astype(x.dtype), divisor.astype(x.dtype)
    return x * shift / divisor
