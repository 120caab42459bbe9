"""Checks of settings. A traced value can't be read, and passes."""

import numbers
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def check_number(
    name: str, value: object, wanted: str, holds: Callable[[Any], Any], max_ndim: int = 0
) -> None:
    """Raise unless `holds(value)` everywhere. `wanted` ends the sentence "name must be ..."."""
    if type(value) is float and holds(value):  # the bridge comes here on every step
        return
    is_real = isinstance(value, numbers.Real) or (
        isinstance(value, jax.Array | np.ndarray | np.generic)
        and any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
    )
    if not is_real or isinstance(value, bool):
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    if (ndim := getattr(value, "ndim", 0)) > max_ndim:
        raise ValueError(f"{name} must have at most {max_ndim} dimensions, but has {ndim}.")
    if not isinstance(value, jax.core.Tracer) and not np.all(holds(np.asarray(value, float))):
        raise ValueError(f"{name} must be {wanted}, got {value}.")


def check_non_negative(name: str, value: object) -> None:
    check_number(name, value, "a finite number, zero or more", lambda x: (x >= 0) & (x < np.inf))


def check_size(name: str, value: object, least: int, most: int = 2**31 - 1) -> None:
    """For a whole number that shapes the program, and so can't be traced."""
    if isinstance(value, jax.Array):
        raise ValueError(f"{name} must be a plain int. Under inject_hyperparams, use static_args.")
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= value <= most:  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {value!r}.")


def check_window(window: int, least: int) -> None:
    check_size("window", window, least, 100_000)  # every step reads the whole window


def check_fields(value: Any, **kinds: Any) -> Any:
    """A dataclass that was read from a file. `kinds` has those that isinstance can't take."""
    for field in fields(value):
        if not isinstance(getattr(value, field.name), kinds.get(field.name, field.type)):
            raise TypeError(f"{field.name} is {getattr(value, field.name)!r}")
    return value
