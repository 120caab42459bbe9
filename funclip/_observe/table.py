"""Named numbers, row by row. They stay on their devices until they are read, or long computed."""

import sys
from bisect import bisect_left
from collections.abc import Mapping
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_IN_FLIGHT = 256  # copies that may stay on the device

Contents = tuple[list[str], np.ndarray, np.ndarray]  # see `Table.read`


class Block(NamedTuple):
    row: int
    names: tuple[str, ...]
    values: Any  # one entry, or one vector, for each name


class Table:
    def __init__(self) -> None:
        self.settled: list[Block] = []
        self.in_flight: list[Block] = []
        self.name_lists: dict[tuple[str, ...], tuple[str, ...]] = {}

    def add(self, blocks: list[Block]) -> None:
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

    def among(self, rows: np.ndarray) -> list[Block]:
        """The blocks, cut down to a mask of rows."""
        self.settle(len(self.in_flight))
        before = np.cumsum(rows) - rows
        return [
            Block(int(before[row]), names, values[:, rows[row : row + values.shape[1]]])
            for row, names, values in self.settled
            if rows[row : row + values.shape[1]].any()
        ]

    def read(self, length: int, start: int = 0) -> Contents:
        """The names; each one's values from row `start` on; and which of those were recorded."""
        self.settle(len(self.in_flight))
        blocks = self.settled[bisect_left(self.settled, start, key=lambda block: block.row) :]
        index = {name: i for i, name in enumerate(dict.fromkeys(chain(*self.name_lists)))}
        rows = {names: np.array([index[name] for name in names]) for names in self.name_lists}
        dtype = np.result_type(np.float32, *{block.values.dtype for block in blocks})
        table = np.full((len(index), length - start), np.nan, dtype)
        recorded = np.zeros(table.shape, bool)
        for row, names, values in blocks:
            cells = rows[names], slice(row - start, row - start + values.shape[1])
            table[cells], recorded[cells] = values, True
        return list(index), table, recorded

    def columns(self, length: int, missing: float) -> dict[str, np.ndarray]:
        names, table, recorded = self.read(length)
        table[~recorded] = missing
        return dict(zip(names, table, strict=True))

    def fill(self, names: list[str], table: np.ndarray, recorded: np.ndarray) -> None:
        """The reverse of `read`."""
        changes = np.flatnonzero((recorded[:, 1:] != recorded[:, :-1]).any(0)) + 1
        for start, end in pairwise([0, *changes.tolist(), table.shape[1]]):
            held = np.flatnonzero(recorded[:, start:end].any(1))
            if held.size:
                self.add([Block(start, tuple(names[i] for i in held), table[held, start:end])])


def copy_blocks(values: Mapping[str, Any], row: int, run_axis: int) -> list[Block]:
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
    blocks = []
    for kind, group in groups.items():
        stacked = stack.get(kind, _stack_torch)(list(group.values()))
        for axis in range(run_axis, 0, -1):  # the runs go first; all three kinds have swapaxes
            stacked = stacked.swapaxes(axis, axis + 1)
        blocks.append(Block(row, tuple(group), stacked))
    return blocks


@jax.jit
def _stack_jax(values: list[jax.Array]) -> jax.Array:
    return jnp.stack([x.astype(float if x.dtype.itemsize > 4 else jnp.float32) for x in values])


def _stack_torch(values: list[Any]) -> Any:
    wide = [x.detach().double() if x.itemsize > 4 else x.detach().float() for x in values]
    return sys.modules["torch"].stack(wide)


def _is_torch(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))
