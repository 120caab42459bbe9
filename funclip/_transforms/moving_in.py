"""A run that takes up `stabilize` midway keeps the limit that its optimizer is used to.

That limit is **inherited**, and needs no field of its own. It is the last entry of a window whose
cursor never gets there: in any other window, such an entry is zero.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from funclip._base.states import NormWindow
from funclip._steps.limits import select

_LEAST = 0.008  # nobody clips at less, so moments this small are of gradients that weren't clipped
_FIRING = 1.25  # usual norms this far above the inherited limit show that it always fired


def moved_in(fresh: NormWindow, size: Array | None, is_scaled: bool) -> NormWindow:
    """A window without a warm-up, that inherits the `size` of the old gradients if that is known.

    Unless it `is_scaled`, the first step multiplies it by `Preview.moment_scale`.
    """
    length = len(fresh.recent_norms)
    if size is None:
        return fresh._replace(cursor=fresh.cursor + length)
    norms = fresh.recent_norms.at[-1].set(size.astype(fresh.recent_norms.dtype))
    moved = NormWindow(norms, fresh.cursor + (length - 1) * is_scaled)
    return select(jnp.isfinite(size) & (size > 0), moved, fresh)  # zero: it has never stepped


def is_fresh(window: NormWindow) -> Array:
    return (window.cursor == 0) & ~has_inherited(window)


def has_inherited(window: NormWindow) -> Array:
    return (window.cursor < len(window.recent_norms)) & (window.recent_norms[-1] > 0)


def own_norms(window: NormWindow, norm: Array) -> NormWindow:
    """The ring of recent norms that lies before the inherited limit, with this one."""
    ring = len(window.recent_norms) - 1
    slot = window.cursor % ring
    norms = jnp.asarray(window.recent_norms, norm.dtype).at[-1].set(0)
    return NormWindow(jnp.where(norm > 0, norms.at[slot].set(norm), norms), slot + 1)


def inherited_limit(
    old: NormWindow, own: NormWindow, usual: Array, moment_scale: ArrayLike, headroom: float
) -> tuple[Array, NormWindow]:
    """The limit, and the window to keep. `usual` is the median of the `own` norms."""
    size: Any = old.recent_norms[-1] * jnp.where(old.cursor == 0, moment_scale, 1)
    size = jnp.where(size >= _LEAST, size, 1).astype(usual.dtype)
    fires, seen = usual > _FIRING * size, jnp.count_nonzero(own.recent_norms)
    limit = jnp.where(fires, size, jnp.where(size > 1, headroom * size, 1))
    # Once the norms have shown the old limit to be idle, it follows them down, as far as 1.
    is_idle = ~fires & (seen == len(own.recent_norms) - 1)
    size = jnp.where(is_idle, jnp.maximum(jnp.minimum(size, own.recent_norms.max()), 1), size)
    return limit, own._replace(recent_norms=own.recent_norms.at[-1].set(size))
