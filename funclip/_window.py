"""A ring buffer of the latest norms, for rules that look back."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from funclip._checks import check_size

MAX_WINDOW = 100_000  # every step reads the whole window


class NormWindow(NamedTuple):
    recent_norms: Array
    cursor: Array  # counts up to twice the length, then returns to the length

    @classmethod
    def empty(cls, size: int, like: Array) -> Self:
        return cls(jnp.zeros((size, *like.shape), like.dtype), jnp.zeros((), jnp.int32))

    @property
    def filled(self) -> Array:
        return jnp.minimum(self.cursor, len(self.recent_norms))

    @property
    def is_filled(self) -> Array:
        """A mask that broadcasts against `recent_norms`."""
        slots = jnp.arange(len(self.recent_norms), dtype=jnp.int32)
        return (slots < self.cursor).reshape(-1, *[1] * (self.recent_norms.ndim - 1))

    def push(self, norm: Array, size: int) -> Self:
        if len(self.recent_norms) != size:  # some checkpointers restore any length unchecked
            raise ValueError(
                f"The state has a window of {len(self.recent_norms)} norms, but window is {size}."
            )
        recent = jnp.asarray(self.recent_norms, norm.dtype).at[self.cursor % size].set(norm)
        return type(self)(recent, jnp.where(self.cursor + 1 < 2 * size, self.cursor + 1, size))


def check_window(window: int, least: int) -> None:
    check_size("window", window, least, MAX_WINDOW)
