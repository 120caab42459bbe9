"""Record metrics over a run, without waiting for the device."""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_IN_FLIGHT = 256  # copies that may stay on the device; older ones are long computed


class History:
    """Collects `metrics` and `leaf_norms` from JAX or torch, for pandas and the plots.

    Examples:
        >>> history = funclip.History()
        >>> history.record({"grad_norm": torch.tensor(5.0)})
        >>> history.record({"grad_norm": jnp.array([3.0, 4.0])})  # two steps, as from lax.scan
        >>> history.columns()
        {'step': array([1, 2, 3]), 'grad_norm': array([5., 3., 4.], dtype=float32)}
    """

    _runs: tuple[()] | list[int] = ()  # the run of each entry of `_steps`, if there are several

    def __init__(self) -> None:
        self._metrics, self._leaves = _Table(), _Table()
        self._steps: list[range] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def record(
        self,
        metrics: Mapping[str, Any],
        leaf_norms: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        run_axis: int | None = None,
    ) -> None:
        """Add one step of scalars, or several steps as vectors of one length.

        Add the loss, or any other number, as further keys. `step` numbers the first of these steps,
        and by default follows the last, from 1. Under `vmap` over seeds, `run_axis` is the further
        axis that counts the runs. `columns` then has "run", and `run` picks one.
        """
        if not isinstance(metrics, Mapping) or not metrics or "step" in metrics:
            raise ValueError('metrics must be a dict of values, without the key "step".')
        values = [*metrics.values(), *(leaf_norms or {}).values()]
        shapes = {tuple(getattr(x, "shape", None) or np.shape(x)) for x in values}
        shape, has_runs = list(next(iter(shapes))), run_axis is not None
        if run_axis is not None and not -len(shape) <= run_axis < len(shape):
            raise ValueError(f"run_axis {run_axis} doesn't fit values of shape {tuple(shape)}.")
        if len(shapes) > 1 or len(shape) > 1 + has_runs:
            raise ValueError(
                f"Values must be all scalars or all vectors alike, not {shapes}. For several runs "
                "at once, pass run_axis."
            )
        if (self._steps and has_runs != bool(self._runs)) or (has_runs and "run" in metrics):
            raise ValueError('Pass run_axis always or never, and with it no key "run".')
        runs_last = run_axis is not None and run_axis % len(shape) == 1
        runs = 1 if run_axis is None else shape.pop(run_axis)
        count = shape[0] if shape else 1
        first = step if step is not None else self._steps[-1].stop if self._steps else 1
        steps = range(first, first + count)
        copies = _copy(metrics, self._length), _copy(leaf_norms or {}, self._length)
        for table, blocks in zip((self._metrics, self._leaves), copies, strict=True):
            table.add(
                [b._replace(values=b.values.swapaxes(1, 2)) if runs_last else b for b in blocks]
            )
        self._steps += [steps] * runs
        self._length += count * runs
        if has_runs:
            self._runs = self._runs or []
            self._runs += range(runs)

    def run(self, index: int) -> "History":
        """The history of one of the runs that were recorded with `run_axis`."""
        if index not in self._runs:
            raise ValueError(f"There is no run {index!r}, only {sorted(set(self._runs))}.")
        one, rows = History(), self.columns()["run"] == index
        one._steps = [steps for steps, n in zip(self._steps, self._runs, strict=True) if n == index]
        one._length = int(rows.sum())
        for theirs, ours in ((one._metrics, self._metrics), (one._leaves, self._leaves)):
            theirs.add(ours.among(rows))
        return one

    def columns(self, missing: float = np.nan) -> dict[str, np.ndarray]:
        """The steps and each metric, for `pandas.DataFrame`. `missing` fills the gaps."""
        steps = np.fromiter((step for steps in self._steps for step in steps), int)
        runs = {"run": np.repeat(self._runs, list(map(len, self._steps)))} if self._runs else {}
        return {"step": steps, **runs, **self._metrics.columns(self._length, missing)}

    def leaf_columns(self) -> dict[str, np.ndarray]:
        """Each leaf's norm at each step, and zero where none was recorded."""
        return self._leaves.columns(self._length, missing=0)


class _Block(NamedTuple):
    row: int
    names: tuple[str, ...]
    values: Any  # one entry, or one vector, for each name


class _Table:
    def __init__(self) -> None:
        self.settled: list[_Block] = []
        self.in_flight: list[_Block] = []
        self.name_lists: dict[tuple[str, ...], tuple[str, ...]] = {}

    def add(self, blocks: list[_Block]) -> None:
        self.in_flight += [
            b._replace(names=self.name_lists.setdefault(b.names, b.names)) for b in blocks
        ]
        if len(self.in_flight) > _IN_FLIGHT:
            self.settle(len(self.in_flight) - _IN_FLIGHT // 2)

    def settle(self, count: int) -> None:
        for block in self.in_flight[:count]:
            values = block.values.cpu().numpy() if _is_torch(block.values) else block.values
            self.settled.append(
                block._replace(values=np.array(values).reshape(len(block.names), -1))
            )
        del self.in_flight[:count]

    def among(self, rows: np.ndarray) -> list[_Block]:
        """The blocks, cut down to a mask of rows."""
        self.settle(len(self.in_flight))
        before = np.cumsum(rows) - rows
        return [
            _Block(int(before[row]), names, values[:, rows[row : row + values.shape[1]]])
            for row, names, values in self.settled
            if rows[row : row + values.shape[1]].any()
        ]

    def columns(self, length: int, missing: float) -> dict[str, np.ndarray]:
        self.settle(len(self.in_flight))
        index = {name: i for i, name in enumerate(dict.fromkeys(chain(*self.name_lists)))}
        rows = {names: np.array([index[name] for name in names]) for names in self.name_lists}
        dtype = np.result_type(np.float32, *{block.values.dtype for block in self.settled})
        table = np.full((len(index), length), missing, dtype)
        for row, names, values in self.settled:
            table[rows[names], row : row + values.shape[1]] = values
        return dict(zip(index, table, strict=True))


def _copy(values: Mapping[str, Any], row: int) -> list[_Block]:
    """Copies on the values' own devices: the originals may be donated or overwritten."""
    groups: dict[Any, dict[str, Any]] = {}
    for name, x in values.items():
        if isinstance(x, jax.core.Tracer):
            raise ValueError("Record outside jit: return the metrics from the step.")
        kind = x.device if _is_torch(x) else "jax" if isinstance(x, jax.Array) else "host"
        if kind == "host" and np.asarray(x).dtype.kind in "OSUc":
            raise TypeError(f"Only real numbers can be recorded, but {name!r} is {x!r}.")
        groups.setdefault(kind, {})[str(name)] = x
    stack: dict[Any, Any] = {"jax": _stack_jax, "host": lambda xs: np.array(xs, float)}
    return [
        _Block(row, tuple(group), stack.get(kind, _stack_torch)(list(group.values())))
        for kind, group in groups.items()
    ]


@jax.jit
def _stack_jax(values: list[jax.Array]) -> jax.Array:
    return jnp.stack([x.astype(float if x.dtype.itemsize > 4 else jnp.float32) for x in values])


def _stack_torch(values: list[Any]) -> Any:
    wide = [x.detach().double() if x.itemsize > 4 else x.detach().float() for x in values]
    return sys.modules["torch"].stack(wide)


def _is_torch(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))
