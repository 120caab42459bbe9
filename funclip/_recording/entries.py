"""What one call of `History.record` gave: checked, and copied without waiting for a device."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Copy(NamedTuple):
    """Values of one device, stacked there. The originals may be donated or overwritten."""

    names: Sequence[str]
    values: Any

    def on_host(self) -> np.ndarray:
        values = self.values.cpu().numpy() if _is_torch(self.values) else self.values
        return np.array(values).reshape(len(self.names), -1)


class Entry(NamedTuple):
    """`count` steps of each run, one run after another."""

    metrics: list[Copy]
    leaves: list[Copy]
    count_of_steps: int
    runs: int | None
    first_step: int | None = None
    steps: np.ndarray | None = None  # if each was given


def as_entry(
    metrics: Mapping[str, Any],
    leaves: Mapping[str, Any],
    step: Any,
    run_axis: int | None,
    nested: bool,
) -> Entry:
    metrics = _numbers_in(metrics)
    key = "_step" if step is None and "step" not in metrics else "step"  # as W&B has it
    if (numbers := metrics.pop(key, None)) is not None and step is not None:
        raise ValueError('Give the step as an argument or as the key "step", not as both.')
    numbers = step if numbers is None else numbers
    shapes = {_shape(x) for x in (*metrics.values(), *leaves.values())} or {_shape(numbers)}
    shape = list(next(iter(shapes)))
    if run_axis is not None and not -len(shape) <= run_axis < len(shape):
        raise ValueError(f"run_axis {run_axis} doesn't fit values of shape {tuple(shape)}.")
    if len(shapes) > 1 or (len(shape) > 1 and run_axis is None and not nested):
        raise ValueError(
            f"Values must be all scalars or all vectors alike, not {shapes}. For several runs at "
            "once, pass run_axis; for the steps of nested loops, nested=True."
        )
    axis, runs = 0, None
    if run_axis is not None:
        axis = run_axis % len(shape)
        numbers = np.take(numbers, 0, axis) if _shape(numbers) == tuple(shape) else numbers
        runs = shape.pop(axis)
    entry = Entry(_copies(metrics, axis), _copies(leaves, axis), math.prod(shape), runs)
    if numbers is None:
        return entry
    if not _shape(numbers):
        return entry._replace(first_step=int(numbers))
    if len(steps := np.ravel(numbers).astype(int)) != entry.count_of_steps:
        raise ValueError(f'"step" has {len(steps)} entries, for {entry.count_of_steps} steps.')
    return entry._replace(steps=steps)


def _numbers_in(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's row may also hold nulls, text and lists. Those are passed over."""
    has_scalars = any(isinstance(x, int | float) for name, x in metrics.items() if name != "step")
    numbers = {}
    for name, x in metrics.items():
        is_needed = str(name).rpartition("/")[2] in ("step", "loss", "grad_norm")
        is_blank = x is None or (isinstance(x, str) and not x.strip()) or _is_pandas_na(x)
        is_list = isinstance(x, list | tuple) and has_scalars
        if is_blank or (not is_needed and (is_list or isinstance(x, Mapping))):
            continue
        try:
            numbers[name] = float(x) if isinstance(x, str) else x
        except ValueError:
            if is_needed:
                raise TypeError(f"{name!r} must be a number, but is {x!r}.") from None
    return numbers


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(x.shape if hasattr(x, "shape") else np.shape(x))


def _copies(values: Mapping[str, Any], run_axis: int) -> list[Copy]:
    groups: dict[Any, dict[str, Any]] = {}
    for name, x in values.items():
        if isinstance(x, jax.core.Tracer):
            raise ValueError("Record outside jit: return the metrics from the step.")
        kind = x.device if _is_torch(x) else "jax" if isinstance(x, jax.Array) else "host"
        if kind == "host" and np.asarray(x).dtype.kind in "OSUc":
            raise TypeError(f"Only real numbers can be recorded, but {name!r} is {x!r}.")
        groups.setdefault(kind, {})[str(name)] = x
    stack: dict[Any, Any] = {"jax": _stack_jax, "host": lambda xs: np.array(xs, float)}
    copies = []
    for kind, group in groups.items():
        stacked = stack.get(kind, _stack_torch)(list(group.values()))
        for axis in range(run_axis, 0, -1):  # the runs go first; all three kinds have swapaxes
            stacked = stacked.swapaxes(axis, axis + 1)
        copies.append(Copy(list(group), stacked))
    return copies


@jax.jit
def _stack_jax(values: list[jax.Array]) -> jax.Array:
    return jnp.stack([x.astype(float if x.dtype.itemsize > 4 else jnp.float32) for x in values])


def _stack_torch(values: list[Any]) -> Any:
    wide = [x.detach().double() if x.itemsize > 4 else x.detach().float() for x in values]
    return sys.modules["torch"].stack(wide)


def _is_torch(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_pandas_na(x: object) -> bool:
    return x is getattr(sys.modules.get("pandas"), "NA", None)
